"""What a tensor must be for a compiled program to take it."""

from __future__ import annotations

import collections
import operator
from collections.abc import Iterable, Sequence

import torch
from torch.autograd import forward_ad

from functrace import torch_internals
from functrace.errors import UnsupportedError
from functrace.ir.origin import located
from functrace.tracing.subclasses import reaches_results
from functrace.tracing.supported import check_supported
from functrace.tracing.tracer import Tracer, leak_error
from functrace.tracing.wrappers.kinds import PENDING, kind_of
from functrace.tracing.wrappers.links import taken_apart

_PLAIN_TENSORS = frozenset({torch.Tensor, torch.nn.Parameter})
_requires_grad = operator.attrgetter("requires_grad")


def resolved(operands: Sequence[torch.Tensor], start: int = 0) -> list[torch.Tensor]:
    """`operands` as plain memory: lazy negations, conjugates and zeros are carried out, from `start` on."""
    if not _PLAIN_TENSORS.issuperset(map(type, operands)):
        # A cotangent may be the result of a collective that is still in flight.
        operands = [taken_apart(PENDING, x)[0][0] if kind_of(x) is PENDING else x for x in operands]
        for operand in operands:
            if isinstance(operand, Tracer):
                raise leak_error(operand)
            check_supported(operand)
    if torch_internals.inside_torch_func():
        for operand in operands:  # its wrappers have the class of a plain tensor
            check_supported(operand)
    if torch_internals.is_being_recorded():
        message = "functrace cannot run under torch.jit.trace, make_fx, torch.export or fake tensors."
        raise UnsupportedError(located(message, advice="Use torch.func in code that they are to record."))
    if torch_internals.inside_dual_level() and any(
        forward_ad.unpack_dual(x).tangent is not None for x in operands
    ):
        raise UnsupportedError(located("functrace cannot take dual tensors.", advice="Use functrace.jvp."))
    is_lazy = torch_internals.is_lazy
    return [*operands[:start], *[x.clone() if is_lazy(x) else x for x in operands[start:]]]


def without_subclasses(operands: list[torch.Tensor]) -> list[torch.Tensor]:
    """Or torch's operators would pass a subclass on to every result, and kernels to none."""
    if _PLAIN_TENSORS.issuperset(map(type, operands)):
        return operands
    return [x.as_subclass(torch.Tensor) if reaches_results(type(x)) else x for x in operands]


def needs_grad_fn(operands: Sequence[torch.Tensor]) -> bool:
    return torch.is_grad_enabled() and any(map(_requires_grad, operands))


def donatable(operands: Sequence[torch.Tensor], offered: Iterable[int]) -> tuple[int, ...]:
    """Only a tensor that is all of its memory, which no other operand shares, is given away."""
    memories = [operand.untyped_storage() for operand in operands]
    users = collections.Counter(memory.data_ptr() for memory in memories)
    return tuple(
        i
        for i in offered
        if users[memories[i].data_ptr()] == 1
        and memories[i].nbytes() == operands[i].nbytes
        and memories[i].resizable()
        and not operands[i].is_inference()
    )
