"""The body of a loop, and a branch, are traced once however often they run. So they cannot carry Python state."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch

from functrace.errors import ConcretizationError, LeakedTracerError, UnsupportedError
from functrace.ir import Program
from functrace.ir.origin import located
from functrace.ir.program import dependents
from functrace.staging.objects import holds_tracers
from functrace.staging.stage import stage
from functrace.staging.staged import Staged
from functrace.state.changes import Changes
from functrace.state.comparison import same_traces
from functrace.state.places import MISSING, Contents, Place
from functrace.state.recording import Recording
from functrace.tracing.trace import Trace
from functrace.tracing.tracer import untracked

_ADVICE = "Keep it in the carry or the result, or in a tensor that you update in place."
# True for a body that is sure to run. For another, a function that reads the values which decide that.
Runs = Literal[True] | Callable[[], bool]


class _Outcome(NamedTuple):
    """The names of what one trace changed."""

    read: list[str]  # things that it also reads
    unsettled: list[str]  # those of them that are not just another tensor in the place of one
    lasting: list[str]  # all but the caches that it filled, and the tensors that it replaced
    stores_tensors: bool
    fills: list[Place]


def _is_fill(place: Place) -> bool:
    if type(place) is Contents:
        return len(place.read()) > len(place.value)
    return place.value is MISSING or place.value is None


def _outcome(changes: Changes) -> _Outcome:
    if changes.drawn:
        message = f"A loop's body or a branch is traced once, so it cannot use {changes.drawn.subject}."
        raise UnsupportedError(located(message, advice="Draw with torch, or before the call."))
    places = changes.overwritten + changes.rebound
    traced = [place for place in places if holds_tracers(place.read())]
    replaced = [place for place in traced if not _is_fill(place) and type(place) is not Contents]
    return _Outcome(
        [place.label for place in places] + changes.filled,
        [place.label for place in places if place not in replaced],
        [place.label for place in changes.overwritten if not _is_fill(place)]
        + [store.label for store in changes.stores if not any(store is x for x in changes.rebindings)],
        bool(traced or changes.filled),
        list(filter(_is_fill, places)),
    )


def _refusal(label: str, outcome: _Outcome) -> UnsupportedError:
    for place in outcome.fills:
        place.remove_additions()
    message = f"A loop's body or a branch is traced once, so it cannot assign to {label}."
    return UnsupportedError(located(message, advice=_ADVICE))


def _keep_fills_if(runs: Callable[[], bool], outcome: _Outcome) -> None:
    """A body that does not run fills no cache. What it would have put there may differ from a later value."""
    try:
        if runs():
            return
    except ConcretizationError:
        # It runs for some examples or steps. Libraries memoize plain values all the time, as `logging` does.
        if not outcome.stores_tensors:
            return
        raise _refusal(outcome.fills[0].label, outcome) from None
    for place in outcome.fills:
        place.remove_additions()
    if kept := [place for place in outcome.fills if place.has_changed()]:
        raise _refusal(kept[0].label, outcome)


def _unusable(value: Any) -> Any:
    """What a body that may never run has assigned must not become real, so it is left to raise when it is used."""
    return tuple(map(_unusable, value)) if type(value) is tuple else untracked(value)


def _work_of_a_step(program: Program, count: int) -> list[Any]:
    """The equations that depend on the first `count` inputs."""
    varying = dependents(program.equations, program.inputs[:count])
    steps = [e for e in program.equations if not varying.isdisjoint(e.outputs)]
    return [(e.primitive, [x.type for x in e.outputs]) for e in steps]


def stage_stateless(
    name: str, function: Callable[..., Any], arguments: Callable[[Trace], list[Any]], runs: Runs
) -> tuple[Staged, list[torch.Tensor]]:
    """Trace `function`, unless it changes state in a way that one trace cannot stand for.

    One that changes what it reads may only be filling a cache. A second trace then finds nothing left to change.
    Also returns the captured tensors whose values it read.
    """
    outcomes: list[_Outcome] = []
    read: list[torch.Tensor] = []
    always_runs = runs is True

    def recorded(trace: Trace) -> Any:
        with contextlib.closing(Recording([function])) as recording:
            with recording.running():
                result = function(*arguments(trace))
            changes = Changes(recording)
            outcomes.append(_outcome(changes))
            for store in () if always_runs else changes.rebindings:
                store.apply(_unusable(store.value))
            # What the second trace assigns again is no cache.
            for place in () if always_runs or len(outcomes) == 1 else changes.overwritten:
                if holds_tracers(place.read()) and (write := place.writer()):
                    write(_unusable(place.read()))
        read[:] = [trace.sources[var] for var in trace.reader.values if var in trace.sources]
        return result

    first = stage(name, recorded)
    changed = outcomes[0]
    if changed.lasting and not always_runs:
        raise _refusal(changed.lasting[0], changed)
    if not changed.read:
        return first, read
    try:
        second = stage(name, recorded)
    except LeakedTracerError:
        raise _refusal(changed.read[0], changed) from None
    count = len(first.program.inputs) - len(first.captured)
    is_cache = changed.stores_tensors and not outcomes[1].read
    if outcomes[1].unsettled or not (
        same_traces(first, second)
        or (is_cache and _work_of_a_step(first.program, count) == _work_of_a_step(second.program, count))
    ):
        raise _refusal((outcomes[1].unsettled or changed.read)[0], changed)
    if changed.fills and runs is not True:
        _keep_fills_if(runs, changed)
    return second, read
