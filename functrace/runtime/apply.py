"""The one way from a program and its operands to its results."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from functrace.backends import Overwritten, ResultStrides
from functrace.ir import Program
from functrace.runtime.autograd.nodes import History, apply_with_grad_fn
from functrace.runtime.executables import executable_for
from functrace.runtime.kernel_choice import backend_for
from functrace.runtime.operands import donatable, needs_grad_fn, resolved, without_subclasses
from functrace.tracing.trace import state


def apply(
    program: Program,
    operands: Sequence[torch.Tensor],
    backend: str = "auto",
    is_derivative: bool = False,
    strides: ResultStrides = None,
    donated: Sequence[int] = (),
    history: History | None = None,
) -> list[torch.Tensor]:
    """Inline `program` into the current trace, or else run it, as part of autograd's graph if that is needed.

    The results of a derivative save only its operands for autograd. The `donated` operands may be overwritten.
    """
    trace = state.trace
    if trace is not None:
        trace.has_derivatives |= is_derivative
        return trace.inline(program, operands, strides)
    backend, operands = backend_for(program, backend), without_subclasses(resolved(operands))
    if needs_grad_fn(operands):
        return apply_with_grad_fn(program, operands, backend, is_derivative, strides, history)
    if donated:
        donated = donatable(operands, donated)
        torch.autograd.graph.increment_version([operands[index] for index in donated])
    return executable_for(program, operands, backend, strides, Overwritten(tuple(donated)))(*operands)
