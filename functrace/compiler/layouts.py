"""Where values lie in memory, as far as that is known before the program runs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from functrace import primitives as p
from functrace.ir import Atom, Equation, Program, Var
from functrace.ir.strides import Strides, contiguous_strides, is_dense, reshaped_strides


class Place(NamedTuple):
    """A strided window on the memory of `base`, in elements from its first."""

    base: Var
    strides: Strides
    offset: int = 0


def viewed(view: Equation, place: Place) -> Place | None:
    """The place of a view's result, or None if strides cannot describe it."""
    primitive, params, shape = view.primitive, view.params, view.operands[0].shape
    base, strides, offset = place
    if primitive is p.broadcast_p:
        own = dict(zip(params["dims"], strides, strict=True))
        return Place(base, tuple(own.get(dim, 0) for dim in range(len(params["shape"]))), offset)
    if primitive is p.permute_p:
        return Place(base, tuple(strides[dim] for dim in params["order"]), offset)
    if primitive is p.reshape_p:
        reshaped = reshaped_strides(shape, strides, params["shape"])
        return None if reshaped is None else Place(base, reshaped, offset)
    changed = list(strides)
    if primitive is p.slice_p:
        changed[params["axis"]] *= params["step"]
        return Place(base, tuple(changed), offset + params["start"] * strides[params["axis"]])
    for axis in params.get("axes", ()):
        changed[axis] = -strides[axis]
        offset += (shape[axis] - 1) * strides[axis]
    return Place(base, tuple(changed), offset)


def result_strides(equation: Equation) -> list[Strides]:
    """The strides that a torch call's results are given."""
    primitive = equation.primitive
    if primitive.strides is None:
        return [contiguous_strides(output.shape) for output in equation.outputs]
    stated = primitive.strides(*[operand.type for operand in equation.operands], **equation.params)
    return [tuple(strides) for strides in primitive.listed(stated)]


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
        if primitive not in (p.reshape_p, p.permute_p):
            if primitive.run_into or primitive.strides:
                called.update(equation.operands)
            continue
        (source,), (output,) = equation.operands, equation.outputs
        strides = wanted.get(output)
        if output in called:
            called.add(source)
        if primitive is p.reshape_p and (strides or output in called):
            strides = reshaped_strides(
                output.shape, strides or contiguous_strides(output.shape), source.shape
            )
        elif strides:
            strides = tuple(strides[dim] for dim in p.inverse_order(equation.params["order"]))
        if strides and is_dense(source.shape, strides):
            wanted.setdefault(source, strides)
    return wanted
