"""Tracing the derivative rules that users write.

A rule is traced when its function is called, while what it closes over is still alive. So the program holds
no Python function, and equals the program of the next call.
"""

from __future__ import annotations

import threading
import traceback
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from functrace.errors import DifferentiationError, UnsupportedError
from functrace.ir import Program, TensorType
from functrace.ir.origin import located
from functrace.staging.staged import Staged, stage_nested
from functrace.tracing.trace import Trace, current_trace
from functrace.transforms.custom_rules import Backward, FailedDerivative
from functrace.transforms.flags import Flags

T = TypeVar("T")
# Rules that call other functions with rules, which call others, are followed to derivatives of this order.
MAX_ORDER = 4
UNREADABLE = "a derivative rule is traced before its tangents, its draws and its function's results exist"


class _State(threading.local):
    order = 0


_state = _State()


def attempt(name: str, trace_rule: Callable[[], T]) -> T | FailedDerivative:
    """`trace_rule()`, or its error put off until a derivative is asked for."""
    _state.order += 1
    try:
        if _state.order > MAX_ORDER:
            message = f"Rules that call one another, as at {name}, are followed to order {MAX_ORDER} only."
            raise DifferentiationError(located(message))
        with torch.enable_grad():
            return trace_rule()
    except Exception as error:
        description = f"{type(error).__name__}: {error}"
        error.add_note(
            f"Raised while the rule of {name} was traced:\n{traceback.format_tb(error.__traceback__)[-1]}"
        )
        error.__cause__ = error.__context__ = None  # frames would keep the call's tensors in the caches
        return FailedDerivative(error.with_traceback(None), description)
    finally:
        _state.order -= 1


def require_pure(staged: Staged, what: str) -> None:
    if staged.writes:
        advice = "Clone the tensor first, or return the new value."
        message = f"{what} cannot write to its arguments or to captured tensors."
        raise UnsupportedError(located(message, advice=advice))


def stage_backward(
    name: str, types: Sequence[TensorType], backward: Callable[..., list[torch.Tensor | None]]
) -> tuple[Backward, Flags, list[torch.Tensor]]:
    """Trace `backward(*cotangents)`. Also returns which gradients it gave, and its residuals.

    It is traced inside the forward function's trace, so its residuals are just the tensors that it captures.
    """
    nonzero: list[bool] = []

    def body(trace: Trace) -> list[torch.Tensor | None]:
        trace.unreadable_draws = UNREADABLE
        gradients = backward(*[trace.placeholder(type, UNREADABLE) for type in types])
        nonzero.extend(gradient is not None for gradient in gradients)
        return gradients

    staged = stage_nested(name, body)
    count, program = len(types), staged.program
    # The forward function's own values are not used again, so backward may take them as scratch space.
    written = [current_trace().alias(staged.captured[write.operand - count]) for write in staged.writes]
    if any(alias.storage.source is not None for alias in written):
        require_pure(staged, f"The backward function of {name}")
    program = program.pruned(program.outputs[: staged.result_count])
    reordered = Program(
        [*program.inputs[count:], *program.inputs[:count]], program.equations, program.outputs, name
    )
    return Backward(name, reordered, len(staged.captured)), tuple(nonzero), staged.captured
