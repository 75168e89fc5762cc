"""Where values lie in memory, as far as that is known before the program runs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from functrace.ir import Atom, Equation, Program, Shape, Var
from functrace.ir.index_maps import ROW_MAJOR, index_map, is_reshape_or_permutation
from functrace.ir.strides import Strides, contiguous_strides, dense_strides, is_dense, reshaped_strides
from functrace.ir.substitution import evaluated


class Place(NamedTuple):
    """A strided window on the memory of `base`, in elements from its first."""

    base: Var
    strides: Strides
    offset: int = 0


def place_of_view(view: Equation, place: Place) -> Place | None:
    """The place of a view's result, or None if strides cannot describe it."""
    indices, shape = index_map(view), view.outputs[0].shape
    base, strides, offset = place
    if indices is ROW_MAJOR:
        reshaped = reshaped_strides(view.operands[0].shape, strides, shape)
        return None if reshaped is None else Place(base, reshaped, offset)
    result = [0] * len(shape)
    for (terms, start), stride in zip(indices, strides, strict=True):
        offset += start * stride
        for dim, step in terms:
            result[dim] += step * stride
    return Place(base, tuple(result), offset)


def result_strides(equation: Equation) -> list[Strides]:
    """The strides that a torch call's results are given."""
    primitive = equation.primitive
    if primitive.strides is None:
        return [contiguous_strides(output.shape) for output in equation.outputs]
    stated = primitive.strides(*[operand.type for operand in equation.operands], **equation.params)
    return [tuple(strides) for strides in primitive.listed(stated)]


def _memory_order(shape: Shape, strides: Strides) -> list[int] | None:
    """The dimensions from the slowest to the fastest, unless that is their own order or some are broadcast."""
    steps = [stride for size, stride in zip(shape, strides, strict=True) if size > 1]
    if 0 in steps or steps == sorted(steps, reverse=True):
        return None
    return sorted(range(len(shape)), key=lambda dim: -strides[dim])


class ExpectedLayouts:
    """An estimate from before fusion of the values that are not row-major: a kernel's results follow its operands."""

    def __init__(self) -> None:
        self._found: dict[Atom, tuple[Strides, list[int]]] = {}

    def note(self, values: Sequence[Atom], all_strides: Sequence[Strides]) -> None:
        for value, strides in zip(values, all_strides, strict=True):
            if order := _memory_order(value.shape, evaluated(strides)):
                self._found[value] = strides, order

    def follow(self, equation: Equation) -> None:
        primitive, outputs, found = equation.primitive, equation.outputs, self._found
        known = [x for x in equation.operands if x in found]
        if primitive.strides:
            self.note(outputs, result_strides(equation))
        elif primitive.view:
            strides = found[known[0]][0] if known else contiguous_strides(equation.operands[0].shape)
            if place := place_of_view(equation, Place(outputs[0], strides)):
                self.note(outputs, [place.strides])
        elif known and (primitive.elementwise or primitive.copies) and known[0].ndim == outputs[0].ndim:
            self.note(outputs, [dense_strides(y.shape, found[known[0]][1]) for y in outputs])

    def fastest_dim(self, x: Atom) -> int | None:
        """The dimension that runs along memory, or None for a value that is expected to be row-major."""
        return [dim for dim in self._found[x][1] if x.shape[dim] > 1][-1] if x in self._found else None


def expected_layouts(program: Program, places: Mapping[Atom, Place]) -> ExpectedLayouts:
    layouts = ExpectedLayouts()
    layouts.note([*places], [place.strides for place in places.values()])
    for equation in program.equations:
        layouts.follow(equation)
    return layouts


def preferred_strides(program: Program, results: Sequence[Strides | None]) -> Mapping[Atom, Strides]:
    """The strides that would spare a copy, for values that are returned or are reshaped for a torch call."""
    wanted = {
        output: strides
        for output, strides in zip(program.outputs, results, strict=True)
        if strides is not None
    }
    called: set[Atom] = set()
    for equation in reversed(program.equations):
        primitive = equation.primitive
        if not is_reshape_or_permutation(equation):
            if primitive.run_into or primitive.strides:
                called.update(equation.operands)
            if primitive.operand_strides:
                for operand, needed in primitive.operand_strides(equation).items():
                    wanted.setdefault(operand, needed)
            continue
        (source,), (output,) = equation.operands, equation.outputs
        strides = wanted.get(output)
        if output in called:
            called.add(source)
        indices = index_map(equation)
        if indices is not ROW_MAJOR:
            strides = strides and tuple([strides[dim] for ((dim, _),), _ in indices])
        elif strides or output in called:
            strides = reshaped_strides(
                output.shape, strides or contiguous_strides(output.shape), source.shape
            )
        if strides and is_dense(source.shape, strides):
            wanted.setdefault(source, strides)
    return wanted
