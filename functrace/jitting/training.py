"""Steps that a `GradScaler` may skip. To read whether it does would take all the gradients, in a guard."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from functrace.errors import UnsupportedError
from functrace.ir import Effect
from functrace.ir.origin import located
from functrace.state.changes import Changes
from functrace.state.recording import Recording
from functrace.tracing.modes.optimizers import writes_skipped_if
from functrace.tracing.trace import current_trace


def run_unless(skips: torch.Tensor, step: Callable[[], Any]) -> Any:
    """`step` is traced either way, with its writes masked. Only if it does more than write is `skips` read."""
    trace = current_trace()
    slots, start = trace.training.slots.values(), len(trace.builder.equations)
    gradients = [slot.value for slot in slots]
    with contextlib.closing(Recording([step])) as recording:
        with writes_skipped_if(skips), recording.running():
            result = step()
        changes = Changes(recording)
        has_effects = any(e.effects - {Effect.CHECK} for e in trace.builder.equations[start:])
        assigns = any(x.is_assigned and x.value is not old for x, old in zip(slots, gradients, strict=False))
        is_lasting = has_effects or assigns or not changes.can_restore
        if not (is_lasting or changes.changed or result is not None) or not skips:
            return result
        if is_lasting or not changes.restore_all():
            message = "GradScaler skips this step, but the optimizer does more than functrace can take back."
            raise UnsupportedError(located(message, advice="Call scaler.step outside the function."))
    return None
