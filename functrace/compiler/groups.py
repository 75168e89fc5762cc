"""Sets of equations that can share one loop nest.

A kernel's axes are split into *outer* ones, which run in parallel, and *inner* ones, which make up a row.
Each equation in it runs over all axes, over the outer ones, or over none. A reduction either reduces a
row, and may then be used within the kernel, or accumulates across rows, and then may not. Unrolled axes have
no loop, and so take no part in any of that.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from functrace.compiler.axes import (
    MAX_UNROLLED,
    ZERO,
    Affine,
    Axis,
    Coordinates,
    coordinates_in_operand,
    extent,
    flattened,
    leaves,
    likely_extent,
    looped,
    paired,
    unrolled,
)
from functrace.compiler.kinds import through_views
from functrace.compiler.occupancy import Occupancy
from functrace.compiler.pieces import MIN_RUN, SMALL, pieces_of
from functrace.ir import Atom, Equation, Fusion

Axes = frozenset[Axis]
# Two nests over the same elements, which are to run in step.
Link = tuple[list[Axis], list[Axis]]

# Bounds the time to compile one kernel, and the registers that it needs.
_MAX_EQUATIONS = 200
# The most equations that may lose their vectors to be spared a copy of pieces, which has none either.
_MAX_STRIDED = 16
# Rows that run across memory are fused with their uses only while they are this short.
_SHORT_COLUMN = 64
# A few blocks of a GPU get through this many elements sooner than further kernels could be launched.
_FEW_ELEMENTS = 1 << 16


class Node:
    """A fusible equation with a loop axis for each dimension of its domain that is longer than 1."""

    def __init__(self, equation: Equation, position: int) -> None:
        self.equation = equation
        self.position = position
        self.output = equation.outputs[0]
        self.reduces = equation.primitive.combiner is not None
        shape = equation.operands[0].shape if self.reduces else self.output.shape
        axes = [Axis(size) if size > 1 else None for size in shape]
        self.coordinates: Coordinates = [Affine({axis: 1}) if axis else ZERO for axis in axes]
        kept = [dim for dim in range(len(shape)) if not self.reduces or dim not in equation.params["axes"]]
        self.output_coordinates = [self.coordinates[dim] for dim in kept]
        self.domain = [axis for axis in axes if axis]
        self.output_axes = [axis for dim, axis in enumerate(axes) if axis and dim in kept]
        # Whether it reduces an operand in whose memory the rows are interleaved, as channels-last ones are.
        self.has_interleaved_rows = False
        self.pieces = pieces = pieces_of(equation)
        # Whether it has no loops of its own, and is computed at whichever elements its readers want.
        self.is_inlined = False
        # The axis along one of the equal parts, unless each has just one position.
        self._within_part: list[Axis] = []
        if pieces and pieces.parts and (whole := axes[pieces.dim]):
            part = [Axis(pieces.parts, is_unrolled=True)] * (pieces.parts > 1)
            self._within_part = within = [Axis(whole.size // pieces.parts)] * (whole.size > pieces.parts)
            whole.parts = within + part if pieces.is_interleaved else part + within

    @property
    def selects(self) -> bool:
        """Whether it has pieces, and selects among them by position."""
        return self.pieces is not None and not self.pieces.parts

    @property
    def copies(self) -> int:
        """How many times a kernel's body has this equation."""
        return extent(unrolled(self.domain))

    def _piece_coordinates(self, index: int) -> Coordinates | None:
        assert self.pieces is not None
        dim, spans, parts = self.pieces
        if len(spans[index]) == self.output.shape[dim]:
            return self.coordinates
        if not parts:
            return None
        count = len(spans[index]) // extent(self._within_part)
        nest = [Axis(count, is_unrolled=True)] * (count > 1) + self._within_part
        return [*self.coordinates[:dim], Affine.over(nest), *self.coordinates[dim + 1 :]]

    def operand_coordinates(self, index: int) -> Coordinates | None:
        """Where operand `index` is read. The table of a gather is read wherever the data says."""
        if self.pieces:
            return self._piece_coordinates(index)
        if self.equation.primitive.fusion is not Fusion.GATHER:
            return self.coordinates
        return self.coordinates[: self.equation.operands[index].ndim] if index else None

    def reads(self, producers: Mapping[Atom, Equation]) -> list[Read]:
        result = []
        for index, operand in enumerate(self.equation.operands):
            source, chain = through_views(operand, producers)
            if any(view.primitive.fusion is Fusion.BARRIER for view in chain):
                result.append(Read(source, None))
                continue
            coordinates = self.operand_coordinates(index)
            for view in chain:
                coordinates = None if coordinates is None else coordinates_in_operand(view, coordinates)
            position = None if coordinates is None else flattened(coordinates, source.shape)
            result.append(Read(source, position.as_nest(source.type.numel) if position else None))
        return result


class Read(NamedTuple):
    """`nest` runs through `source` in row-major order. It is None if the reader does anything else."""

    source: Atom
    nest: list[Axis] | None

    @property
    def unrolls(self) -> bool:
        return bool(self.nest and unrolled(self.nest))


class Reduction(NamedTuple):
    domain: tuple[Axis, ...]
    kept: Axes
    is_used: bool  # within the group
    is_interleaved: bool
    occupancy: Occupancy


class LoopNest(NamedTuple):
    """All that decides whether a set of equations fits one loop nest."""

    axes: list[Axis]
    domains: set[Axes]
    reductions: list[Reduction]

    def outer_choices(self) -> list[Axes]:
        """The sets of outer axes that would do."""
        everything = frozenset(self.axes)
        partial = self.domains - {everything, frozenset()}
        used = [reduction for reduction in self.reductions if reduction.is_used]
        fixed = partial | {reduction.kept for reduction in used}
        if fixed:
            outer = next(iter(fixed))
            rows = [r for r in self.reductions if r.kept == outer and len(r.domain) == len(everything)]
            # Without a row reduction, sharing a loop with a broadcast's source would gain nothing.
            candidates = [outer] if len(fixed) == 1 and rows and _suits_rows(rows) else []
        else:
            kept = [reduction.kept for reduction in self.reductions if reduction.kept][:1]
            candidates = [kept[0], everything - kept[0]] if kept else [everything]
        return [outer for outer in candidates if all(_fits(r, outer, everything) for r in self.reductions)]


def _fits(reduction: Reduction, outer: Axes, everything: Axes) -> bool:
    domain, kept, is_used, *_ = reduction
    if len(domain) < len(everything):
        return not kept and not is_used
    return kept == outer or (not is_used and kept in (frozenset(), everything - outer))


def _suits_rows(reductions: list[Reduction]) -> bool:
    reduction = reductions[0]
    rows, elements = likely_extent(reduction.kept), likely_extent(reduction.domain)
    runs_across_memory = bool(reduction.domain) and reduction.domain[-1] in reduction.kept
    runs_across_memory |= elements > _FEW_ELEMENTS and any(each.is_interleaved for each in reductions)
    return reduction.occupancy.is_kept_busy(rows, elements) and (
        not runs_across_memory or elements <= rows * _SHORT_COLUMN
    )


class Group:
    """Nodes that share their axes."""

    def __init__(self, node: Node, occupancy: Occupancy) -> None:
        self.nodes = [node]
        self._occupancy = occupancy
        self.axes = node.domain
        self._reductions = {node: False} if node.reduces else {}
        self._domains = [node.domain]
        self._unrolls = bool(node.pieces and node.pieces.parts)

    @property
    def is_copy(self) -> bool:
        """Whether it only assembles pieces, for which the backends have faster ways than a kernel of its own."""
        return len(self.nodes) == 1 and self.nodes[0].pieces is not None

    def inline(self, other: Group) -> None:
        """Take in a group that only this one reads. Nothing can be absorbed after that."""
        for node in other.nodes:
            node.is_inlined = True
        self.nodes += other.nodes

    def loop_nest(self, renamed: Mapping[Axis, Axis] | None = None, used: Iterable[Node] = ()) -> LoopNest:
        def named(axes: list[Axis]) -> list[Axis]:
            return [renamed.get(axis, axis) for axis in looped(axes)] if renamed else looped(axes)

        used = set(used)
        reductions = [
            Reduction(
                tuple(named(node.domain)),
                frozenset(named(node.output_axes)),
                is_used or node in used,
                node.has_interleaved_rows,
                self._occupancy,
            )
            for node, is_used in self._reductions.items()
        ]
        # A reduction over no loop is elementwise.
        reductions = [r for r in reductions if len(r.kept) < len(r.domain)]
        return LoopNest(named(self.axes), {frozenset(named(domain)) for domain in self._domains}, reductions)

    def absorb(self, other: Group, links: list[Link], used: list[Node]) -> bool:
        """Take in `other`, if one loop nest can run both with each of `links`, (its axes, ours), in step.

        `used` are the nodes of either group that the other reads.
        """
        if len(self.nodes) + len(other.nodes) > _MAX_EQUATIONS:
            return False
        pairs = _matched(links)
        if pairs is None:
            return False
        fresh = _unroll_partners(pairs)
        unrolls = self._unrolls or other._unrolls or bool(fresh)
        if (not unrolls or _unrolling_pays(self, other, fresh)) and self._join(other, links, pairs, used):
            self._unrolls = unrolls
            return True
        for axis in fresh:
            axis.is_unrolled = False
        return False

    def _join(
        self, other: Group, links: list[Link], pairs: list[tuple[Axis, Axis]], used: list[Node]
    ) -> bool:
        renamed = _renaming(pairs)
        if renamed is None:
            return False
        theirs = [axis for axis in looped(other.axes) if axis not in renamed]
        ours = [axis for axis in looped(self.axes) if axis not in renamed.values()]
        if theirs and ours:  # such as a row that one group reduces and the other broadcasts to
            more = _matched([*links, (theirs, ours)])
            renamed = None if more is None else _renaming(more)
            if renamed is None:
                return False
        mine, yours = self.loop_nest(None, used), other.loop_nest(renamed, used)
        axes = max(mine.axes, yours.axes, key=len)
        if not LoopNest(
            axes, mine.domains | yours.domains, mine.reductions + yours.reductions
        ).outer_choices():
            return False
        for axis, target in renamed.items():
            axis.parts = (target,)
        self.nodes += other.nodes
        self.axes = axes
        self._domains = [list(domain) for domain in mine.domains | yours.domains]
        self._reductions.update(other._reductions)
        self._reductions.update({node: True for node in used if node in self._reductions})
        return True


def _matched(links: list[Link]) -> list[tuple[Axis, Axis]] | None:
    """The axes of every link's left nest, each with its partner in the right one."""
    while True:
        pairs = []
        for left, right in links:
            matched = paired(left, right)
            if matched is None:
                return None
            pairs += matched
        # A later link may have split what an earlier one matched.
        if not any(a.parts or b.parts for a, b in pairs):
            return pairs


def _renaming(pairs: list[tuple[Axis, Axis]]) -> dict[Axis, Axis] | None:
    """Loops must pair off one to one. Unrolled axes need not, since the body has every position on each."""
    loops = {pair for pair in pairs if not pair[0].is_unrolled}
    renamed = dict(loops)
    return renamed if len(loops) == len(renamed) == len(set(renamed.values())) else None


def _unroll_partners(pairs: list[tuple[Axis, Axis]]) -> set[Axis]:
    """Unroll each axis whose partner is unrolled, and return those."""
    fresh: set[Axis] = set()
    while uneven := {b if a.is_unrolled else a for a, b in pairs if a.is_unrolled != b.is_unrolled}:
        fresh |= uneven
        for axis in uneven:
            axis.is_unrolled = True
    return fresh


def _unrolling_pays(first: Group, second: Group, fresh: Collection[Axis]) -> bool:
    """The body must stay short. A large equation keeps its vectors, and is not unrolled to suit a small one."""
    nodes = first.nodes + second.nodes
    copies = [node.copies for node in nodes]
    if max(copies) > MAX_UNROLLED or sum(copies) > _MAX_EQUATIONS:
        return False
    smaller = min(max(likely_extent(node.domain) for node in group.nodes) for group in (first, second))
    strided = 0
    for node in nodes:
        axes = leaves(node.domain)
        runs = [likely_extent(axes[i + 1 :]) for i, axis in enumerate(axes) if axis in fresh]
        if runs and likely_extent(axes) > SMALL:
            if likely_extent(axes) > MAX_UNROLLED * smaller:
                return False
            strided += runs[-1] < MIN_RUN
    return strided <= _MAX_STRIDED * any(node.pieces for node in nodes)
