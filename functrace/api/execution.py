"""Applying a program to tensors: inlined into the current trace if there is one, else compiled and run."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from functrace import backends
from functrace.api import bridge
from functrace.api.observed import compile_observed
from functrace.api.staging import Staged
from functrace.backends import ResultStrides
from functrace.errors import UnsupportedError
from functrace.ir import Program
from functrace.ir.builder import collector_paused
from functrace.ir.origin import located
from functrace.tracing import opaque, torch_internals
from functrace.tracing.trace import check_supported, state
from functrace.tracing.tracer import Tracer, leak_error

_PLAIN_TENSORS = frozenset({torch.Tensor, torch.nn.Parameter})
_CACHE_SIZE = 256
# The traces of each jitted function, by id.
caches: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


@functools.lru_cache(maxsize=_CACHE_SIZE)
def derived(transform: Callable[..., Any], program: Program, *settings: Any) -> Any:
    """`transform(program, *settings)`, computed once for all programs of one structure."""
    with collector_paused():
        return transform(program, *settings)


executable_for = functools.lru_cache(maxsize=_CACHE_SIZE)(compile_observed)


def resolved(operands: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """`operands` as plain memory: lazy negations, conjugates and zeros are carried out."""
    if not _PLAIN_TENSORS.issuperset(map(type, operands)):
        for operand in operands:
            if isinstance(operand, Tracer):
                raise leak_error(operand)
            check_supported(operand)
    if torch_internals.is_being_recorded():
        message = "functrace cannot run under torch.jit.trace, make_fx, torch.export or fake tensors."
        raise UnsupportedError(located(message, advice="Use torch.func in code that they are to record."))
    if torch_internals.inside_dual_level() and any(
        forward_ad.unpack_dual(x).tangent is not None for x in operands
    ):
        raise UnsupportedError(located("functrace cannot take dual tensors.", advice="Use functrace.jvp."))
    is_lazy = torch_internals.is_lazy
    return [x.clone() if is_lazy(x) else x for x in operands]


def execute(executable: backends.Executable, operands: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Run with no autograd, and no autocast: its casts are already in the program."""
    if torch_internals.autocast_enabled():
        with torch_internals.without_autocast():
            return executable(*operands)
    return executable(*operands)


def run(
    program: Program, operands: Sequence[torch.Tensor], backend: str, strides: ResultStrides = None
) -> list[torch.Tensor]:
    """The program's outputs, as new tensors with no history. The operands must not need one."""
    operands = resolved(operands)
    return execute(executable_for(program, tuple([x.stride() for x in operands]), backend, strides), operands)


def needs_history(operands: Sequence[torch.Tensor]) -> bool:
    return torch.is_grad_enabled() and any(operand.requires_grad for operand in operands)


def call(
    program: Program,
    operands: Sequence[torch.Tensor],
    backend: str = "auto",
    is_derivative: bool = False,
    strides: ResultStrides = None,
) -> list[torch.Tensor]:
    """Apply `program` wherever we are. The results of a derivative save only its operands for autograd."""
    trace = state.trace
    if trace is not None:
        trace.has_derivatives |= is_derivative
        return trace.inline(program, operands, strides)
    backend = backends.requested(backend)
    if needs_history(operands):
        return bridge.call_with_history(program, operands, backend, is_derivative, strides)
    return run(program, operands, backend, strides)


def call_staged(
    staged: Staged,
    operands: Sequence[torch.Tensor],
    program: Program | None = None,
    backend: str = "auto",
    is_derivative: bool = False,
    strides: ResultStrides = None,
) -> list[torch.Tensor]:
    """`call`, then the function's writes. A `program` derived from the staged one must return those last."""
    inputs = staged.before_writes(operands) if staged.writes and needs_history(operands) else operands
    outputs = call(
        program or staged.program,
        inputs,
        backend,
        is_derivative or staged.has_derivatives,
        strides if program else staged.strides,
    )
    staged.commit(operands, outputs)
    return outputs


def clear_caches() -> None:
    """Forget every trace and compiled program, and free pooled memory. Kernels stay cached on disk."""
    for reference in caches.valuerefs():  # a copy, since another thread may be adding one
        if (cache := reference()) is not None:
            cache.clear()
    derived.cache_clear()
    opaque.clear_caches()
    executable_for.cache_clear()
    backends.release_memory()
