"""The commonest calls, lowered without the round trip through torch's dispatcher that halves tracing speed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from functrace import torch_internals
from functrace.ir import Atom, Builder, Program, TensorType, Var, building, replay
from functrace.ir.sizes import cached
from functrace.ir.strides import Strides
from functrace.tracing.lowerings import Lowering, find_lowering
from functrace.tracing.monitoring import unobserved
from functrace.tracing.trace import current_trace
from functrace.tracing.tracer import Layout, Tracer

_UNARY = "neg exp log sin cos tanh sigmoid sqrt rsqrt relu sum mean"
_BINARY = "add sub mul div pow matmul"
# For each torch function and method that is its operator and nothing more: its lowering and argument count.
DIRECT: dict[Any, tuple[Lowering, int]] = {
    function: (lowering, count)
    for count, names in enumerate((_UNARY, _BINARY), 1)
    for name in names.split()
    for function in (
        getattr(torch, name),
        getattr(torch.Tensor, name),
        getattr(torch.Tensor, f"__{name}__", None),
    )
    if function and (lowering := find_lowering(name, "")) and not lowering.takes_tensors
}
_OPERANDS = (Tracer, float, int)


class _Recipe(NamedTuple):
    """What a call lowers to for operands of given types. Copying it is quicker than promoting them again."""

    program: Program
    strides: Strides | None

    def emit(self, operands: Sequence[Atom]) -> Atom:
        """Unlike `inline`, at the builder's own origin."""
        first = self.program.equations[0] if self.program.equations else None
        if first and first.operands == self.program.inputs and first.outputs == self.program.outputs:
            return replay(first, operands)[0]
        values: dict[Atom, Atom] = dict(zip(self.program.inputs, operands, strict=True))
        for step in self.program.equations:
            (values[step.outputs[0]],) = replay(step, [values.get(x, x) for x in step.operands])
        return values[self.program.outputs[0]]


@cached(1024)
def _recipe(
    function: Any, default_dtype: torch.dtype, first: TensorType, last: TensorType, *strides: Strides
) -> _Recipe | None:
    """None if the lowering declines, or brings in a value of the trace. `default_dtype` is here as a key."""
    lowering, count = DIRECT[function]
    inputs = [Var(first), Var(last)][:count]
    with building(Builder()) as builder:
        result = lowering.rule(*inputs)
    steps = builder.equations
    known = {*inputs, *(step.outputs[0] for step in steps)}
    is_closed = all(len(step.outputs) == 1 and known.issuperset(step.variables) for step in steps)
    if not is_closed or type(result) is not Var or result not in known:
        return None
    layouts = [Layout(var.shape, own) for var, own in zip(inputs, strides, strict=True)]
    return _Recipe(Program(inputs, steps, [result]), lowering.layout(result.shape, layouts))


@unobserved
def lower_directly(function: Any, args: Sequence[Any]) -> Any:
    """The call's result, or NotImplemented if it must take the usual route, as every faulty call must."""
    lowering, count = DIRECT[function]
    if len(args) != count or type(args[0]) is not Tracer or not torch_internals.dispatches_plainly():
        return NotImplemented
    last = args[-1]
    if type(last) not in _OPERANDS or (type(last) is int and last.bit_length() > 63):
        return NotImplemented
    trace = current_trace()
    trace.mark()
    try:
        aliases = [trace.alias(x) for x in args if type(x) is Tracer]
        atoms, layouts = [alias.current() for alias in aliases], [alias.layout for alias in aliases]
        if len(atoms) == count and type(atoms[0]) is type(atoms[-1]) is Var:
            types = atoms[0].type, atoms[-1].type
            recipe = _recipe(function, torch.get_default_dtype(), *types, *[x.strides for x in layouts])
        else:
            recipe = None
        value = recipe.emit(atoms) if recipe else lowering.rule(*atoms, *args[len(atoms) :])
    except Exception:
        return NotImplemented
    if not isinstance(value, Atom):
        return NotImplemented
    strides = recipe.strides if recipe else lowering.layout(value.shape, layouts)
    return trace.wrap(value, strides, args[0].requires_grad or (type(last) is Tracer and last.requires_grad))
