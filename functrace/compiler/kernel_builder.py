"""From a group of equations to a kernel."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from functrace.compiler.axes import (
    Affine,
    Axis,
    Coordinates,
    combined,
    coordinates_in_operand,
    extent,
    flattened,
    leaves,
)
from functrace.compiler.groups import Axes, Group, Node
from functrace.compiler.kernel import (
    Address,
    Apply,
    Check,
    Constant,
    Convert,
    Kernel,
    Load,
    Position,
    Reduce,
    Store,
    Value,
)
from functrace.compiler.kinds import expression_of, through_views
from functrace.compiler.layouts import Place, place_of_view
from functrace.ir import Atom, Equation, Fusion, Literal, Number, Shape, TensorType, Var
from functrace.ir.primitive import Combiner
from functrace.ir.promotion import compute_dtype
from functrace.ir.strides import Strides, contiguous_strides, dense_strides

# The most columns that each thread keeps partial sums for.
_MAX_COLUMNS = 1 << 16
_LONG_COLUMN = 16


class Launch(NamedTuple):
    """One run of a kernel. Its buffers are `reads`, then `writes`, each passed by its first element."""

    kernel: Kernel
    reads: tuple[Var, ...]
    writes: tuple[Var, ...]
    checks: tuple[Equation, ...]  # by their number in the kernel
    equations: tuple[Equation, ...]

    @property
    def device(self) -> torch.device:
        return self.equations[0].outputs[0].device


class PlanContext(NamedTuple):
    """What building one kernel needs to know of the rest of the plan."""

    producers: Mapping[Atom, Equation]
    places: dict[Atom, Place]  # of everything stored so far; a kernel adds what it writes
    preferred: Mapping[Atom, Strides]
    stored: Collection[Atom]  # the values that are needed outside their own group


def _constant(value: Number, dtype: torch.dtype) -> Constant:
    return Constant(dtype, (), repr(Literal(value, TensorType((), dtype)).value))


class _Body:
    """The scalar values of a group. Addresses are still affine functions of axes, in a table of their own."""

    def __init__(self, nodes: Sequence[Node], context: PlanContext) -> None:
        self._context = context
        self.values: dict[Value, int] = {}
        self.addresses: dict[tuple[frozenset[Any], int], int] = {}
        self.reads: dict[Var, int] = {}
        self.checks: list[Equation] = []
        self.results: dict[Atom, int] = {}
        self.reductions: dict[int, Node] = {}
        for node in nodes:
            self.results[node.output] = self._compute(node)

    def _add(self, value: Value) -> int:
        return self.values.setdefault(value, len(self.values))

    def _address(self, affine: Affine) -> tuple[Address, tuple[int, ...], tuple[int, ...]]:
        """A placeholder for the part that depends on axes, then the values and scales of the rest."""
        static = frozenset(item for item in affine.terms.items() if isinstance(item[0], Axis))
        dynamic = {term: scale for term, scale in affine.terms.items() if isinstance(term, int)}
        number = self.addresses.setdefault((static, affine.offset), len(self.addresses))
        return Address((), number), tuple(dynamic), tuple(dynamic.values())

    def _compute(self, node: Node) -> int:
        equation, dtype = node.equation, node.output.dtype
        fusion = equation.primitive.fusion
        if fusion is Fusion.GATHER:
            table, *indices = equation.operands
            rank = indices[0].ndim
            leading = [self._coordinate(self._read(index, node.coordinates[:rank])) for index in indices]
            return self._read(table, leading + node.coordinates[rank:])
        args = tuple(self._read(operand, node.coordinates) for operand in equation.operands)
        if fusion is Fusion.CONVERT:
            return self._add(Convert(dtype, args))
        if fusion is Fusion.CHECK:
            self.checks.append(equation)
            return self._add(Check(dtype, args, len(self.checks) - 1))
        if combiner := equation.primitive.combiner:
            return self._reduce(node, combiner, args[0])
        expression = expression_of(equation)
        assert expression is not None
        return args[0] if expression == "{0}" else self._add(Apply(dtype, args, expression))

    def _reduce(self, node: Node, combiner: Combiner, arg: int) -> int:
        dtype = node.output.dtype
        identity = _constant(combiner.identity(dtype), dtype)
        if len(node.output_axes) == len(node.domain):
            return self._add(Apply(dtype, (self._add(identity), arg), combiner.name + "({0}, {1})"))
        # The axes are not numbered yet, so `over` holds a placeholder that tells this reduction's apart.
        axes = (
            self._address(Affine.over(leaves(node.output_axes))),
            self._address(Affine.over(leaves(node.domain))),
        )
        number = self._add(
            Reduce(dtype, (arg,), combiner.name, identity, tuple(address.offset for address, _, _ in axes))
        )
        self.reductions[number] = node
        return number

    def _coordinate(self, number: int) -> Affine:
        """An integer value as a coordinate. A plain position stays affine, so that loads by it are vectors."""
        value = list(self.values)[number]
        if not isinstance(value, Position):
            return Affine({number: 1})
        terms, offset = list(self.addresses)[value.address.offset]
        return Affine(dict(terms), offset)

    def _read(self, atom: Atom, coordinates: Coordinates) -> int:
        producers, places = self._context[:2]
        source, chain = through_views(atom, producers)
        if isinstance(source, Literal):
            return self._add(_constant(source.value, source.dtype))
        if source in self.results:
            return self.results[source]
        is_iota = source in producers and producers[source].primitive.fusion is Fusion.IOTA
        place = None if is_iota else places.get(source)
        while place and chain and (closer := place_of_view(chain[-1], place)):
            place = closer
            chain.pop()
        for view in chain:
            found = coordinates_in_operand(view, coordinates)
            if found is None:
                found = self._divided(coordinates, view.outputs[0].shape, view.operands[0].shape)
            coordinates = found
        if place is None:
            return self._position(coordinates[0].resolved(), source.dtype)
        address, args, scales = self._address(combined(coordinates, place.strides, place.offset))
        buffer = self.reads.setdefault(place.base, len(self.reads))
        return self._add(Load(source.dtype, args, buffer, address, scales))

    def _position(self, affine: Affine, dtype: torch.dtype) -> int:
        number = self._integer(affine, torch.int32 if dtype == torch.int32 else torch.int64)
        return number if list(self.values)[number].dtype == dtype else self._add(Convert(dtype, (number,)))

    def _integer(self, affine: Affine, dtype: torch.dtype = torch.int64) -> int:
        address, args, scales = self._address(affine)
        result = self._add(Position(torch.int64 if args else dtype, (), address))
        for arg, scale in zip(args, scales, strict=True):
            factor = self._add(_constant(scale, torch.int64))
            result = self._add(Apply(torch.int64, (result, arg, factor), "{0} + {1} * {2}"))
        return result

    def _divided(self, coordinates: Coordinates, shape: Shape, target: Shape) -> Coordinates:
        """A reshape that no splitting of axes can express."""
        position = self._integer(flattened(coordinates, shape))
        result = []
        for size, stride in zip(target, contiguous_strides(target), strict=True):
            args = (
                position,
                self._add(_constant(stride, torch.int64)),
                self._add(_constant(size, torch.int64)),
            )
            result.append(Affine({self._add(Apply(torch.int64, args, "{0} / {1} % {2}")): 1}))
        return result


def _memory_order(axes: list[Axis], accesses: Sequence[Affine]) -> list[Axis]:
    """`axes` as they lie in the first of the accesses that covers them all."""
    for access in accesses:
        if all(axis in access.terms for axis in axes):
            return sorted(axes, key=lambda axis: -abs(access.terms[axis]))
    return axes


def _choose_outer(choices: list[Axes], order: list[Axis]) -> Axes:
    """A reduction may run along each row or accumulate across rows. Choose the one that follows memory."""
    if len(choices) == 1:
        return choices[0]
    kept, reduced = choices
    if order[-1] in kept:
        return reduced if extent(kept) <= _MAX_COLUMNS and extent(reduced) >= _LONG_COLUMN else kept
    return kept


def _strides_following(node: Node, order: list[Axis]) -> Strides:
    """Dense strides for a node's result, in the kernel's memory order."""
    terms = [coordinate.resolved().terms for coordinate in node.output_coordinates]
    ranks = [next((rank for rank, axis in enumerate(order) if axis in own), -1) for own in terms]
    moving = iter(sorted((dim for dim, rank in enumerate(ranks) if rank >= 0), key=ranks.__getitem__))
    return dense_strides(
        node.output.shape, [next(moving) if rank >= 0 else dim for dim, rank in enumerate(ranks)]
    )


def _coalesced(nest: list[Axis], accesses: Sequence[Affine]) -> list[list[Axis]]:
    """Runs of neighbouring axes that every access steps through as one."""
    runs: list[list[Axis]] = []
    for axis in nest:
        if runs and all(a.terms.get(runs[-1][-1], 0) == a.terms.get(axis, 0) * axis.size for a in accesses):
            runs[-1].append(axis)
        else:
            runs.append([axis])
    return runs


def build_launch(group: Group, context: PlanContext) -> Launch:
    nodes = sorted(group.nodes, key=lambda node: node.position)
    axes = None
    while axes != leaves(group.axes):  # a load may split an axis, and earlier addresses then need it in parts
        axes = leaves(group.axes)
        body = _Body(nodes, context)
    accesses = [Affine(dict(terms), offset) for terms, offset in body.addresses]
    used = [accesses[value.address.offset] for value in body.values if isinstance(value, Load | Position)]
    written = [node for node in nodes if node.output in context.stored]
    loads = [accesses[value.address.offset] for value in body.values if isinstance(value, Load)]
    order = _memory_order(axes, loads)
    targets = []
    for node in written:
        strides = context.preferred.get(node.output) or _strides_following(node, order)
        context.places[node.output] = Place(node.output, strides)
        targets.append(combined(node.output_coordinates, strides))
    outer = _choose_outer(group.loop_nest().outer_choices(), order)
    outer_runs = _coalesced([axis for axis in order if axis in outer], used + targets)
    runs = outer_runs + _coalesced([axis for axis in order if axis not in outer], used + targets)

    def address(affine: Affine) -> Address:
        return Address(tuple(affine.terms.get(run[-1], 0) for run in runs), affine.offset)

    values: list[Value] = []
    numbers: list[int] = []
    for number, value in enumerate(body.values):
        value = dataclasses.replace(value, args=tuple(numbers[arg] for arg in value.args))
        if isinstance(value, Load | Position):
            values.append(dataclasses.replace(value, address=address(accesses[value.address.offset])))
        elif isinstance(value, Reduce):
            values += _scheduled(
                value, body.reductions[number], outer, len(outer_runs), len(runs), len(values)
            )
        else:
            values.append(value)
        numbers.append(len(values) - 1)
    first = len(body.reads)
    stores = [
        Store(first + i, address(targets[i]), numbers[body.results[node.output]])
        for i, node in enumerate(written)
    ]
    reads, writes = tuple(body.reads), tuple(node.output for node in written)
    dtypes = tuple(var.dtype for var in reads + writes)
    kernel = Kernel(tuple(map(extent, runs)), len(outer_runs), dtypes, tuple(values), tuple(stores))
    return Launch(kernel, reads, writes, tuple(body.checks), tuple(node.equation for node in nodes))


def _scheduled(
    value: Reduce, node: Node, outer: Axes, outer_count: int, count: int, number: int
) -> list[Value]:
    """A reduction in terms of the kernel's axes. A total over everything first reduces each row."""
    across, along = tuple(range(outer_count)), tuple(range(outer_count, count))
    kept = frozenset(leaves(node.output_axes))
    if kept == outer:
        return [dataclasses.replace(value, over=along)]
    if kept or frozenset(leaves(node.domain)) == outer:
        return [dataclasses.replace(value, over=across, per_column=bool(kept))]
    row = dataclasses.replace(value, dtype=compute_dtype(value.dtype), over=along)
    return [row, dataclasses.replace(value, args=(number,), over=across)]
