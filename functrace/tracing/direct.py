"""The commonest calls, lowered without the round trip through torch's dispatcher that halves tracing speed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from functrace.ir import Atom
from functrace.tracing import torch_internals
from functrace.tracing.lowerings import Lowering, find_lowering
from functrace.tracing.trace import current_trace
from functrace.tracing.tracer import Tracer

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
        value = lowering.rule(*[alias.current() for alias in aliases], *args[len(aliases) :])
    except Exception:
        return NotImplemented
    if not isinstance(value, Atom):
        return NotImplemented
    strides = lowering.layout(value.shape, [alias.layout for alias in aliases])
    return trace.wrap(value, strides, args[0].requires_grad or (type(last) is Tracer and last.requires_grad))
