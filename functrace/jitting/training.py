"""The optimizers among a jitted function's state, and the steps that a `GradScaler` may skip."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from functrace.errors import UnsupportedError
from functrace.ir import Effect
from functrace.ir.origin import located
from functrace.state.bytecode import Use
from functrace.state.changes import Changes
from functrace.state.places import Entry, Place
from functrace.state.reach import Reach
from functrace.state.recording import Recording
from functrace.tracing.modes.optimizers import writes_skipped_if
from functrace.tracing.trace import current_trace


def optimizers_in(reach: Reach) -> list[torch.optim.Optimizer]:
    return [x for x, _ in reach.known.values() if issubclass(type(x), torch.optim.Optimizer)]


def saved_tables(reach: Reach) -> set[int]:
    """The ids of the dicts that go into the `state_dict` of an optimizer or a scheduler."""
    tables = [vars(x) for x, _ in reach.known.values() if issubclass(type(x), LRScheduler)]
    for own in map(vars, optimizers_in(reach)):
        tables += (*own.get("param_groups", ()), *own.get("state", {}).values())
    return set(map(id, tables))


def _trainers(reach: Reach) -> set[int]:
    """The ids of the dicts, and of the objects' attributes, that hold an optimizer. A module's globals are none."""
    optimizers = set(map(id, optimizers_in(reach)))
    holders = (x for x in reach.places.values() if type(x) is Entry and id(x.value) in optimizers)
    return {id(x.namespace) for x in holders if "__builtins__" not in x.namespace}


def _is_a_total(place: Place) -> bool:
    before, now = place.value, place.read()
    return type(before) in (int, float) and (type(now) is not int or now - before != 1)


def keep_counts(reach: Reach, trains: bool) -> None:
    """A checkpoint or the loop reads them, so every call must raise them, even if the function itself reads none.

    They are those of optimizers, schedulers and trainers, and a step's totals, as of examples or tokens.
    """
    tables = saved_tables(reach) | (_trainers(reach) if trains else set())
    for address, place in reach.places.items() if tables or trains else ():
        if place.uses & Use.COUNT and (
            (address[0] in tables and type(place) is Entry) or (trains and _is_a_total(place))
        ):
            place.uses |= Use.READ


def run_unless(skips: torch.Tensor, step: Callable[[], Any]) -> Any:
    """`step` is traced either way, with its writes masked. Only if it does more than write is `skips` read.

    A guard on that would have to compute all the gradients.
    """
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
