"""Finding the equations that can follow a large product a block at a time, and deciding whether that pays.

The *grid* is the product's stack dimensions and then its rows. A block has one position in the stack, and some rows.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import torch

from functrace import primitives as p
from functrace.compiler.budget.factors import factors_of
from functrace.compiler.kinds import is_fusible, is_pointwise, through_views
from functrace.ir import CPU, Atom, Equation, Program, Shape
from functrace.ir.sizes import are_same, is_same, value_of
from functrace.primitives.tiling import Dims, Factor

# A smaller product's result is still in the last level of cache when it is read.
MIN_BYTES = 8 << 20
# Each block packs a product's other operand again. Past this width, that costs more than the cache saves.
_MAX_WIDTH = 128
# A block has this many rows, twice that after a deep product, or as many more as fit these bytes.
_MIN_ROWS, _BLOCK_BYTES = 96, 1 << 16
_MIN_BLOCKS, _MIN_ELEMENTS = 8, 1 << 12
# The search ends this many equations after the chain's last.
_REACH = 200
SUMMABLE = (torch.float32, torch.float64)

# A value, and for each axis of the grid the dimension that is cut along it, if any.
Cut = tuple[Atom, Dims]


class Link(NamedTuple):
    """An equation, with the cuts of its operands and of its result. A result with no cut for the rows is a sum."""

    equation: Equation
    operands: tuple[Cut, ...]
    result: Cut


class Chain(NamedTuple):
    """The equations from the product to `end` are `before`, the loop over `links`, and `after`."""

    grid: Shape
    rows: int
    links: list[Link]
    results: list[Cut]
    before: list[Equation]
    after: list[Equation]
    end: int


class Graph:
    def __init__(self, program: Program) -> None:
        self._program = program
        self.outputs = set(program.outputs)

    @cached_property
    def producers(self) -> dict[Atom, Equation]:
        return self._program.producers()

    @cached_property
    def positions(self) -> dict[Equation, int]:
        return {equation: position for position, equation in enumerate(self._program.equations)}

    @cached_property
    def readers(self) -> dict[Atom, list[Equation]]:
        readers: dict[Atom, list[Equation]] = collections.defaultdict(list)
        for equation in self._program.equations:
            for operand in equation.variables:
                readers[operand].append(equation)
        return readers

    def add(self, equations: Iterable[Equation]) -> None:
        """Those that they replace still count as readers, which can only make more values be stored."""
        for equation in equations:
            self.producers.update(dict.fromkeys(equation.outputs, equation))
            for operand in equation.variables:
                self.readers[operand].append(equation)

    def is_read_outside(self, x: Atom, inside: set[Equation]) -> bool:
        """Directly, or through views."""
        return x in self.outputs or any(
            reader not in inside
            or (reader.primitive.view and self.is_read_outside(reader.outputs[0], inside))
            for reader in self.readers[x]
        )


def _is_thin_product(equation: Equation) -> bool:
    if equation.primitive not in (p.matmul_p, p.add_matmul) or any(x != 1 for x in equation.params.values()):
        return False
    a, b = equation.operands[-2:]
    width = min(map(value_of, (*a.shape[-2:], b.shape[-1])))
    return a.device == CPU and a.dtype in SUMMABLE and 0 < width <= _MAX_WIDTH


def _factors(equation: Equation) -> list[Factor]:
    """Empty unless a thread can run the equation without Python."""
    if equation.primitive is p.reshape_p:
        atoms = (*equation.operands, *equation.outputs)
        is_native = are_same(*([n for n in x.shape if not is_same(n, 1)] for x in atoms))
    else:
        is_native = bool(equation.primitive.view) or _is_thin_product(equation) or is_fusible(equation, "cpu")
    return factors_of(equation) if is_native and not equation.effects else []


def _link(equation: Equation, known: Mapping[Atom, Dims], grid: Shape) -> Link | None:
    """The way to do `equation` in blocks that agrees with the cuts that are `known` for its operands or its result."""
    atoms, factors = (*equation.operands, *equation.outputs), _factors(equation)
    if not factors:
        return None
    columns = []
    for axis, extent in enumerate(grid):
        wanted = {at: known[x][axis] for at, x in enumerate(atoms) if x in known}
        uncut = [(None,) * len(atoms)] * all(dim is None for dim in wanted.values())
        fitting = (
            dims
            for dims in (*uncut, *(factor.operands + factor.results for factor in factors))
            if all(dims[at] == dim for at, dim in wanted.items())
            and all(dim is None or is_same(x.shape[dim], extent) for x, dim in zip(atoms, dims, strict=True))
        )
        if (column := next(fitting, None)) is None:
            return None
        columns.append(column)
    *operands, result = zip(atoms, zip(*columns, strict=True), strict=True)
    return Link(equation, tuple(operands), result)


def _following(
    first: Link, equations: Sequence[Equation], start: int, grid: Shape
) -> tuple[list[Link], set[Atom]]:
    """The links that follow from the first, and every value that depends on it."""
    links, known, reached = [first], dict([first.result]), {first.result[0]}
    position = last = start
    while (position := position + 1) < min(len(equations), last + _REACH):
        equation = equations[position]
        if reached.isdisjoint(equation.operands):
            continue
        if equation.effects:  # which must keep its place among the others
            break
        is_ready = all(x in known for x in equation.operands if x in reached)
        reached.update(equation.outputs)
        if is_ready and (link := _link(equation, known, grid)):
            result, (*stack, rows) = link.result
            is_cut = all(dim is not None or is_same(n, 1) for dim, n in zip(stack, grid, strict=False))
            if is_cut and (rows is not None or result.dtype in SUMMABLE):
                links.append(link)
                known.update([link.result] * (rows is not None))
                last = position
    return links, reached


def _trimmed(links: Sequence[Link], large: int) -> list[Link]:
    """Those that read a large value of the chain, or lead to one that does."""
    made = {x for _, _, (x, _) in links if value_of(x.type.numel) >= large}
    needed: set[Atom] = set()
    kept = []
    for link in reversed(links):
        equation = link.equation
        if link.result[0] in needed or not (equation.primitive.view or made.isdisjoint(equation.operands)):
            needed.update(equation.operands)
            kept.append(link)
    return kept[::-1]


def _leading(links: Sequence[Link], graph: Graph, grid: Shape, large: int) -> list[Link]:
    """The views that the links read, and the large elementwise values that only they read, such as a mask."""
    inside = {link.equation for link in links}
    wanted: dict[Equation, set[Dims]] = {}

    def want(cuts: Iterable[Cut]) -> None:
        for x, dims in cuts:
            producer = graph.producers.get(x)
            if producer in graph.positions and producer not in inside:
                wanted.setdefault(producer, set()).add(dims)

    want(cut for link in links for cut in link.operands)
    leading = []
    while wanted:
        equation = max(wanted, key=graph.positions.__getitem__)
        x, cuts = equation.outputs[0], sorted(wanted.pop(equation), key=repr)
        is_own = x not in graph.outputs and inside.issuperset(graph.readers[x])
        is_cheap = is_pointwise(equation) and all(dims[-1] is not None for dims in cuts)
        if equation.primitive.view or (is_own and is_cheap and value_of(x.type.numel) >= large):
            found = [link for dims in cuts if (link := _link(equation, {x: dims}, grid))]
            leading += found
            inside.update([equation] * (is_own and len(found) == len(cuts)))
            want(cut for link in found for cut in link.operands)
    return leading[::-1]


def _fills_a_range(cut: Cut) -> bool:
    """Whether a block of a contiguous value is contiguous."""
    x, dims = cut
    moving = [dim for dim, size in enumerate(x.shape) if not is_same(size, 1)]
    *stack, rows = dims
    first = {dim for dim in stack if dim is not None}
    return set(moving[: len(first)]) == first and rows in (None, *moving[len(first) :][:1])


def _pays(links: Sequence[Link], results: Sequence[Cut], graph: Graph, large: int) -> bool:
    """Whether most of the large values that products write or read would no longer be stored."""
    products = [link.equation for link in links if link.equation.primitive.flops]
    touched = {through_views(x, graph.producers)[0] for e in products for x in (*e.operands, *e.outputs)}
    stored = {x for x, _ in results if value_of(x.type.numel) >= large}
    spared = {x for _, _, (x, _) in links if x in touched and value_of(x.type.numel) >= large} - stored
    return len(products) > 1 and len(spared) > len(stored)


def chain_from(equations: Sequence[Equation], start: int, graph: Graph) -> Chain | None:
    product = equations[start]
    if not _is_thin_product(product) or value_of((seed := product.outputs[0]).type.nbytes) < MIN_BYTES:
        return None
    grid, (height, length) = seed.shape[:-1], map(value_of, seed.shape[-2:])
    fitting = _BLOCK_BYTES // (_MIN_ROWS * length * seed.dtype.itemsize)
    rows = _MIN_ROWS * max(fitting, 1 + (value_of(product.operands[-1].shape[-2]) > _MAX_WIDTH // 2))
    blocks = value_of(math.prod(grid[:-1])) * max(1, height // rows)
    large = value_of(seed.type.numel) // 2
    if blocks < _MIN_BLOCKS or height * length < _MIN_ELEMENTS or height == 1:
        return None
    dims = tuple(None if is_same(size, 1) else dim for dim, size in enumerate(grid))
    first = _link(product, {seed: dims}, grid)
    assert first is not None
    links, reached = _following(first, equations, start, grid)
    links = _trimmed(links, large)
    members = {link.equation for link in links}
    results = [x for e, _, x in links if not e.primitive.view and graph.is_read_outside(x[0], members)]
    if not (_pays(links, results, graph, large) and all(map(_fills_a_range, results))):
        return None
    end = equations.index(links[-1].equation, start) + 1
    others = [e for e in equations[start:end] if e not in members or e.primitive.view]
    before, after = ([e for e in others if reached.isdisjoint(e.outputs) == flag] for flag in (True, False))
    links = _leading(links, graph, grid, min(large, height * length)) + links
    return Chain(grid, rows, links, results, before, after, end)
