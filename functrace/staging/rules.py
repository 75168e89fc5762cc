"""Tracing the derivative rules that users write.

A rule is traced when its function is called, while what it closes over is still alive. So the program holds
no Python function, and equals the program of the next call.
"""

from __future__ import annotations

import itertools
import threading
import traceback
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeVar

import torch

from functrace import torch_internals
from functrace.errors import DifferentiationError, UnsupportedError
from functrace.ir import Program, TensorType, Var, zeros
from functrace.ir.origin import located
from functrace.staging.staged import Staged, stage_nested
from functrace.tracing.trace import Trace, current_trace, is_scalar_operand
from functrace.tracing.tracer import type_of
from functrace.transforms.custom_rules import Backward, FailedDerivative, Variant
from functrace.transforms.flags import Flags, merged, place, present, reject, select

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
        error.add_note(
            f"Raised while the rule of {name} was traced:\n{traceback.format_tb(error.__traceback__)[-1]}"
        )
        return FailedDerivative.of(error)
    finally:
        _state.order -= 1


def require_pure(staged: Staged, what: str) -> None:
    if staged.writes:
        advice = "Clone the tensor first, or return the new value."
        message = f"{what} cannot write to its arguments or to captured tensors."
        raise UnsupportedError(located(message, advice=advice))


class StagedBackward(NamedTuple):
    """A variant whose program takes `residuals`, then a cotangent for every result."""

    variant: Variant
    residuals: list[torch.Tensor]


def stage_backward(
    name: str,
    types: Sequence[TensorType],
    operands: Sequence[TensorType],
    backward: Callable[..., list[torch.Tensor | None]],
    given: Flags | None = None,
) -> StagedBackward:
    """Trace `backward(*cotangents)`, which gives gradients for `operands`. It gets None for those not `given`.

    It is traced inside the forward function's trace, so its residuals are just the tensors that it captures.
    """
    flags = given or (True,) * len(types)
    nonzero: list[bool] = []

    def body(trace: Trace) -> list[torch.Tensor | None]:
        trace.unreadable_draws, trace.is_backward = UNREADABLE, True
        cotangents = [trace.placeholder(type, UNREADABLE) for type in types]
        with trace.reader.seeding.in_backward():
            gradients = backward(*place(select(cotangents, flags), flags))
        nonzero.extend(present(gradients))
        return gradients

    with torch_internals.without_autocast():  # the backward pass is outside the forward's autocast
        staged = stage_nested(name, body)
    count, program = len(types), staged.program
    # The forward function's own values are not used again, so backward may take them as scratch space.
    written = [current_trace().alias(staged.captured[write.operand - count]) for write in staged.writes]
    if any(alias.storage.source is not None for alias in written):
        require_pure(staged, f"The backward function of {name}")
    outputs = merged(program.outputs[: staged.result_count], map(zeros, reject(operands, nonzero)), nonzero)
    program = Program([*program.inputs[count:], *program.inputs[:count]], program.equations, outputs, name)
    return StagedBackward(Variant(program.pruned(), tuple(nonzero), flags), staged.captured)


def joined(name: str, found: Sequence[StagedBackward]) -> tuple[Backward, list[torch.Tensor]]:
    """The variants as one backward function, and the residuals that any of them takes."""

    def key(x: torch.Tensor, *place: int) -> Hashable:
        # Equal Python numbers share a tensor. If they shared an operand, values would shape the program.
        return place if is_scalar_operand(x) else id(x)

    keys = [[key(x, i, j) for j, x in enumerate(residuals)] for i, (_, residuals) in enumerate(found)]
    tensors = dict(zip(itertools.chain(*keys), (x for _, own in found for x in own), strict=True))

    def widened(variant: Variant, own: list[Hashable]) -> Variant:
        inputs = variant.program.inputs
        taken = dict(zip(own, inputs, strict=False))
        leading = [taken[k] if k in taken else Var(type_of(x)) for k, x in tensors.items()]
        return variant._replace(program=variant.program.replace(inputs=[*leading, *inputs[len(own) :]]))

    variants = tuple(widened(variant, own) for (variant, _), own in zip(found, keys, strict=True))
    return Backward(name, variants, len(tensors)), list(tensors.values())
