"""Sets of equations that can share one loop nest.

A kernel's axes are split into *outer* ones, which run in parallel, and *inner* ones, which make up a row.
Each equation in it runs over all axes, over the outer ones, or over none. A reduction either reduces a
row, and may then be used within the kernel, or accumulates across rows, and then may not.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from functrace.compiler.axes import (
    ZERO,
    Affine,
    Axis,
    Coordinates,
    coordinates_in_operand,
    extent,
    flattened,
    leaves,
    paired,
)
from functrace.compiler.kinds import through_views
from functrace.compiler.occupancy import Occupancy
from functrace.ir import Atom, Equation, Fusion

Axes = frozenset[Axis]

# Bounds the time to compile one kernel, and the registers that it needs.
_MAX_EQUATIONS = 200
# Rows that run across memory are fused with their uses only while they are this short.
_SHORT_COLUMN = 64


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

    def operand_coordinates(self, index: int) -> Coordinates | None:
        """Where operand `index` is read. The table of a gather is read wherever the data says."""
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


class Reduction(NamedTuple):
    domain: tuple[Axis, ...]
    kept: Axes
    is_used: bool  # within the group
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
            candidates = [outer] if len(fixed) == 1 and rows and _suits_rows(rows[0]) else []
        else:
            kept = [reduction.kept for reduction in self.reductions if reduction.kept][:1]
            candidates = [kept[0], everything - kept[0]] if kept else [everything]
        return [outer for outer in candidates if all(_fits(r, outer, everything) for r in self.reductions)]


def _fits(reduction: Reduction, outer: Axes, everything: Axes) -> bool:
    domain, kept, is_used, _ = reduction
    if len(domain) < len(everything):
        return not kept and not is_used
    return kept == outer or (not is_used and kept in (frozenset(), everything - outer))


def _suits_rows(reduction: Reduction) -> bool:
    rows, elements = extent(reduction.kept), extent(reduction.domain)
    runs_across_memory = bool(reduction.domain) and reduction.domain[-1] in reduction.kept
    return reduction.occupancy.is_kept_busy(rows, elements) and (
        not runs_across_memory or elements <= rows * _SHORT_COLUMN
    )


class Group:
    """Nodes that share their axes."""

    def __init__(self, node: Node, occupancy: Occupancy) -> None:
        self.nodes = [node]
        self._occupancy = occupancy
        self.axes = node.domain
        # A reduction over dimensions of size 1 is elementwise.
        self._reductions = {node: False} if len(node.output_axes) < len(node.domain) else {}
        self._domains = [node.domain]

    def loop_nest(self, renamed: Mapping[Axis, Axis] | None = None, used: Iterable[Node] = ()) -> LoopNest:
        def named(axes: list[Axis]) -> list[Axis]:
            return [renamed.get(axis, axis) for axis in leaves(axes)] if renamed else leaves(axes)

        used = set(used)
        reductions = [
            Reduction(
                tuple(named(node.domain)),
                frozenset(named(node.output_axes)),
                is_used or node in used,
                self._occupancy,
            )
            for node, is_used in self._reductions.items()
        ]
        return LoopNest(named(self.axes), {frozenset(named(domain)) for domain in self._domains}, reductions)

    def absorb(self, other: Group, links: list[tuple[list[Axis], list[Axis]]], used: list[Node]) -> bool:
        """Take in `other`, if one loop nest can run both with each of `links`, (its axes, ours), in step.

        `used` are the nodes of either group that the other reads.
        """
        if len(self.nodes) + len(other.nodes) > _MAX_EQUATIONS:
            return False
        renamed = _matched(links)
        if renamed is None:
            return False
        theirs = [axis for axis in leaves(other.axes) if axis not in renamed]
        ours = [axis for axis in leaves(self.axes) if axis not in renamed.values()]
        if theirs and ours:  # such as a row that one group reduces and the other broadcasts to
            renamed = _matched([*links, (theirs, ours)])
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


def _matched(links: list[tuple[list[Axis], list[Axis]]]) -> dict[Axis, Axis] | None:
    """A one-to-one renaming that turns the left nest of every link into the right one."""
    while True:
        pairs = []
        for left, right in links:
            matched = paired(left, right)
            if matched is None:
                return None
            pairs += matched
        # A later link may have split what an earlier one matched.
        if not any(a.parts or b.parts for a, b in pairs):
            break
    renamed = dict(pairs)
    return renamed if len(set(pairs)) == len(renamed) == len(set(renamed.values())) else None
