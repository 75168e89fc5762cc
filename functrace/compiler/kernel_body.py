"""The scalar values of a group of equations, before its axes are put in order."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import torch

from functrace.compiler.axes import (
    ZERO,
    Affine,
    Axis,
    Coordinates,
    combined,
    coordinates_in_operand,
    flattened,
    leaves,
    looped,
    positions_on,
    unrolled,
)
from functrace.compiler.complex_values import Pair, addresses_of_parts, element_dtype, formula_of
from functrace.compiler.groups import Node
from functrace.compiler.kernel import (
    Address,
    Apply,
    Bound,
    Check,
    Constant,
    Convert,
    Load,
    Position,
    Reduce,
    Value,
)
from functrace.compiler.kinds import expression_of, through_views
from functrace.compiler.layouts import Place, place_of_view
from functrace.ir import Atom, Equation, Fusion, Literal, Number, Shape, TensorType, Var
from functrace.ir.primitive import Combiner
from functrace.ir.promotion import compute_dtype
from functrace.ir.strides import Strides, contiguous_strides

# A position on each of an equation's unrolled axes.
Positions = Mapping[Axis, Affine]
# Axes along pieces, each with the position on it in terms of the kernel's axes. That may be out of its range.
Windows = Sequence[tuple[Axis, Affine]]


def _constant(value: Number, dtype: torch.dtype) -> Constant:
    return Constant(dtype, (), repr(Literal(value, TensorType((), dtype)).value))


def _fixed(coordinates: Coordinates, positions: Positions) -> Coordinates:
    return [coordinate.substituted(positions) for coordinate in coordinates]


class Body:
    """Addresses are still affine functions of axes. Each is a placeholder, whose offset is its number in a table."""

    def __init__(
        self, nodes: Sequence[Node], producers: Mapping[Atom, Equation], places: Mapping[Atom, Place]
    ) -> None:
        self._producers, self._places = producers, places
        self.values: dict[Value, int] = {}
        self.addresses: dict[tuple[frozenset[Any], int], int] = {}
        self.reads: dict[Var, int] = {}
        self.checks: dict[Equation, int] = {}
        self.reductions: dict[int, Node] = {}
        # The value of each copy of an equation, by its first element's row-major position in the result.
        self._results: dict[Atom, dict[int, int]] = {}
        self._inlined: dict[Atom, Node] = {node.output: node for node in nodes if node.is_inlined}
        self._inlined_values: dict[Hashable, int] = {}
        self._pairs: dict[int, tuple[int, ...]] = {}
        for node in (node for node in nodes if not node.is_inlined):
            self._results[node.output] = {
                self._first(node, positions): self._compute(node, _fixed(node.coordinates, positions))
                for positions in positions_on(unrolled(node.output_axes))
            }

    @staticmethod
    def _first(node: Node, positions: Positions) -> int:
        return (
            flattened(_fixed(node.output_coordinates, positions), node.output.shape).offset
            if positions
            else 0
        )

    def results(self, node: Node) -> Iterable[tuple[Coordinates, int]]:
        """Each copy of an equation: the elements of the result that it gives, and its value."""
        for positions in positions_on(unrolled(node.output_axes)):
            number = self._results[node.output][self._first(node, positions)]
            yield _fixed(node.output_coordinates, positions), number

    def stores(self, node: Node, strides: Strides) -> Iterable[tuple[Affine, int]]:
        """Where each value goes, for a result with these strides."""
        for at, number in self.results(node):
            addresses = addresses_of_parts(combined(at, strides), node.output.dtype)
            yield from zip(addresses, self._parts(number), strict=True)

    def needed_for(self, stored: Iterable[int]) -> dict[int, Value]:
        """The values without those copies that nothing reads."""
        needed = {part for number in stored for part in self._parts(number)}
        for value, number in reversed(self.values.items()):
            if number in needed or isinstance(value, Check):
                needed.update((number, *value.args))
        return {number: value for value, number in self.values.items() if number in needed}

    def _add(self, value: Value) -> int:
        return self.values.setdefault(value, len(self.values))

    def _parts(self, number: int) -> tuple[int, ...]:
        return self._pairs.get(number, (number,))

    def _whole(self, parts: Iterable[int], dtype: torch.dtype) -> int:
        """The value that has these parts: two if it is complex, and otherwise one."""
        parts = tuple(parts)
        if not dtype.is_complex:
            return parts[0]
        number = self._add(Pair(dtype, parts))
        self._pairs[number] = parts
        return number

    def _literal(self, literal: Literal) -> int:
        value, dtype = literal.value, literal.dtype
        parts = (value.real, value.imag) if dtype.is_complex else (value,)
        return self._whole((self._add(_constant(x, element_dtype(dtype))) for x in parts), dtype)

    def _address(self, affine: Affine) -> tuple[Address, tuple[int, ...], tuple[int, ...]]:
        """A placeholder for the part that depends on axes, then the values and scales of the rest."""
        static = frozenset(affine.axis_terms)
        dynamic = {term: scale for term, scale in affine.terms.items() if isinstance(term, int)}
        number = self.addresses.setdefault((static, affine.offset), len(self.addresses))
        return Address((), number), tuple(dynamic), tuple(dynamic.values())

    def _compute(self, node: Node, coordinates: Coordinates, windows: Windows = ()) -> int:
        equation = node.equation
        fusion = equation.primitive.fusion
        if combiner := equation.primitive.combiner:
            return self._reduce(node, combiner, coordinates)
        if fusion is Fusion.PIECES:
            return self._assemble(node, coordinates, windows)
        if fusion is Fusion.GATHER:
            table, *indices = equation.operands
            rank = indices[0].ndim
            leading = [self._coordinate(self._read(index, coordinates[:rank])) for index in indices]
            return self._read(table, leading + coordinates[rank:])
        args = tuple(self._read(operand, coordinates, windows) for operand in equation.operands)
        return self._elementwise(equation, args)

    def _elementwise(self, equation: Equation, args: tuple[int, ...]) -> int:
        dtype, fusion = equation.outputs[0].dtype, equation.primitive.fusion
        if dtype.is_complex or not self._pairs.keys().isdisjoint(args):
            return self._by_parts(equation, args)
        if fusion is Fusion.CONVERT:
            return self._add(Convert(dtype, args))
        if fusion is Fusion.CHECK:
            return self._add(Check(dtype, args, self.checks.setdefault(equation, len(self.checks))))
        expression = expression_of(equation)
        assert expression is not None
        return args[0] if expression == "{0}" else self._add(Apply(dtype, args, expression))

    def _by_parts(self, equation: Equation, args: tuple[int, ...]) -> int:
        formula = formula_of(equation)
        parts = (part for arg in args for part in self._parts(arg))
        numbers: dict[Atom, int] = dict(zip(formula.inputs, parts, strict=True))

        def number_of(x: Atom) -> int:
            return self._literal(x) if isinstance(x, Literal) else numbers[x]

        for step in formula.equations:
            numbers[step.outputs[0]] = self._elementwise(step, tuple(map(number_of, step.operands)))
        return self._whole(map(number_of, formula.outputs), equation.outputs[0].dtype)

    def _reduce(self, node: Node, combiner: Combiner, coordinates: Coordinates) -> int:
        reduced = [axis for axis in unrolled(node.domain) if axis not in unrolled(node.output_axes)]
        terms = [
            self._parts(self._read(node.equation.operands[0], _fixed(coordinates, positions)))
            for positions in positions_on(reduced)
        ]
        parts = (self._reduce_part(node, combiner, *each) for each in zip(*terms, strict=True))
        return self._whole(parts, node.output.dtype)

    def _reduce_part(self, node: Node, combiner: Combiner, arg: int, *others: int) -> int:
        dtype, expression = element_dtype(node.output.dtype), combiner.name + "({0}, {1})"
        identity = _constant(combiner.identity(dtype), dtype)
        # The terms along unrolled axes are combined first, and not rounded.
        for other in others:
            arg = self._add(Apply(compute_dtype(dtype), (arg, other), expression))
        kept, domain = looped(node.output_axes), looped(node.domain)
        if len(kept) == len(domain):
            return self._add(Apply(dtype, (self._add(identity), arg), expression))
        # The axes are not numbered yet, so `over` holds a placeholder that tells this reduction's apart.
        axes = self._address(Affine.over(kept)), self._address(Affine.over(domain))
        number = self._add(
            Reduce(dtype, (arg,), combiner.name, identity, tuple(address.offset for address, _, _ in axes))
        )
        self.reductions[number] = node
        return number

    def _assemble(self, node: Node, coordinates: Coordinates, windows: Windows) -> int:
        """The last piece that covers the element. Unless unrolling has settled which, it is selected by position."""
        assert node.pieces is not None
        dim, spans, _ = node.pieces
        along = next((at for axis, at in windows if axis in coordinates[dim].terms), coordinates[dim])
        terms, offset = along.resolved()
        result = None
        for piece, span in zip(node.equation.operands, spans, strict=True):
            first, is_between = divmod(offset - span.start, span.step)
            position = Affine({axis: step // span.step for axis, step in terms.items()}, first)
            last = first + sum(step * (axis.size - 1) for axis, step in position.axis_terms)
            if is_between or last < 0 or first >= len(span):
                continue
            before, after = coordinates[:dim], coordinates[dim + 1 :]
            if first >= 0 and last < len(span):
                result = self._read(piece, [*before, position, *after], windows)
                continue
            own = Axis(len(span))
            inside = [*before, Affine({own: 1}) if own.size > 1 else ZERO, *after]
            value = self._read(piece, inside, [*windows, (own, position)])
            if result is not None:
                index = torch.int32 if node.output.shape[dim] < 2**31 else torch.int64
                at = self._integer(Affine(terms, offset), index)
                if last >= len(span) and span is spans[-1]:  # or else the next piece takes over
                    value = self._select_below(at, _constant(span.stop, index), value, result, piece.dtype)
                if first < 0:
                    value = self._select_below(at, _constant(span.start, index), result, value, piece.dtype)
            result = value
        assert result is not None
        return result

    def _select_below(self, at: int, limit: Constant, below: int, otherwise: int, dtype: torch.dtype) -> int:
        is_below = self._add(Apply(torch.bool, (at, self._add(limit)), "lt({0}, {1})"))
        # A choice between two halves needs no rounding.
        part_dtype = compute_dtype(element_dtype(dtype))
        choices = zip(self._parts(below), self._parts(otherwise), strict=True)
        parts = (self._add(Apply(part_dtype, (is_below, *pair), "select({0}, {1}, {2})")) for pair in choices)
        return self._whole(parts, dtype)

    def _coordinate(self, number: int) -> Affine:
        """An integer value as a coordinate. A plain position stays affine, so that loads by it are vectors."""
        value = list(self.values)[number]
        if not isinstance(value, Position):
            return Affine({number: 1})
        terms, offset = list(self.addresses)[value.address.offset]
        return Affine(dict(terms), offset)

    def _read(self, atom: Atom, coordinates: Coordinates, windows: Windows = ()) -> int:
        producers, places = self._producers, self._places
        source, chain = through_views(atom, producers)
        if isinstance(source, Literal):
            return self._literal(source)
        copies = self._results.get(source)
        if copies and len(copies) == 1:
            return copies[0]
        is_iota = source in producers and producers[source].primitive.fusion is Fusion.IOTA
        place = None if is_iota else places.get(source)
        while place and chain and (closer := place_of_view(chain[-1], place)):
            place = closer
            chain.pop()
        for view in chain:
            found = coordinates_in_operand(view, coordinates)
            if found is None:
                found = self._divided(
                    self._through(windows, coordinates), view.outputs[0].shape, view.operands[0].shape
                )
            coordinates = found
        if inlined := self._inlined.get(source):
            key = source, *(axis for axis, _ in windows), *(x.key for x in coordinates)
            if key not in self._inlined_values:
                self._inlined_values[key] = self._compute(inlined, coordinates, windows)
            return self._inlined_values[key]
        coordinates = self._through(windows, coordinates)
        if copies:
            first = flattened(coordinates, source.shape).offset
            # Symbolic positions can be equal as numbers and not as keys. Comparing them leaves a guard.
            return copies[first if first in copies else next(x for x in copies if x == first)]
        if place is None:
            return self._position(coordinates[0].resolved(), source.dtype)
        element = combined(coordinates, place.strides, place.offset)
        addresses = [self._address(part) for part in addresses_of_parts(element, source.dtype)]
        _, args, scales = addresses[0]
        bounds = tuple(
            Bound(self._address(position)[0], axis.size)
            for axis, position in windows
            if args or not element.terms.keys().isdisjoint(position.resolved().terms)
        )
        buffer = self.reads.setdefault(place.base, len(self.reads))
        dtype = element_dtype(source.dtype)
        loads = (self._add(Load(dtype, args, buffer, address, scales, bounds)) for address, _, _ in addresses)
        return self._whole(loads, source.dtype)

    def _through(self, windows: Windows, coordinates: Coordinates) -> Coordinates:
        """The same coordinates, with each window's position in place of its axis."""
        for window, position in windows:
            axes = leaves([window])
            sizes = tuple(axis.size for axis in axes)
            parts = self._divided([position], (window.size,), sizes) if len(axes) > 1 else [position]
            coordinates = [x.substituted(dict(zip(axes, parts, strict=True))) for x in coordinates]
        return coordinates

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
