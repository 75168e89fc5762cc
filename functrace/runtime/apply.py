"""The one way from a program and its operands to its results."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

import torch

from functrace.backends import Overwritten, ResultStrides
from functrace.compiler.writes import Targets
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


def apply_in_place(
    program: Program,
    operands: Sequence[torch.Tensor],
    backend: str,
    strides: ResultStrides,
    targets: Targets,
    before_writes: Callable[[], object],
) -> list[torch.Tensor]:
    """Run a program whose results need no history. An output that it has written to its target is that operand."""
    plain = without_subclasses(resolved(operands))
    if not all(map(operator.is_, plain, operands)):
        targets = tuple(None if i is None or plain[i] is not operands[i] else i for i in targets)
    executable = executable_for(
        program, plain, backend_for(program, backend), strides, Overwritten((), targets)
    )

    def start_writing() -> None:
        before_writes()
        torch.autograd.graph.increment_version([operands[index] for index in targets if index is not None])

    with torch.no_grad():
        return executable(*plain, start_writing)
