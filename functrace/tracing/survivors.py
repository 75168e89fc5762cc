"""Finding the tracers that something still holds when their trace ends."""

from __future__ import annotations

import collections
import gc
import sys
import traceback
from typing import Any

from functrace.tracing.trace import Trace
from functrace.tracing.tracer import Tracer


def alive(trace: Trace) -> list[Tracer]:
    found = (reference() for reference in trace.tracers)
    return [x for x in found if isinstance(x, Tracer) and x._alias.storage.trace is trace]


def survivors(trace: Trace) -> list[Tracer]:
    """Call it while the trace is open, and holding none of its tracers.

    The collector is paused while a program is built, so the trace's own garbage is all in the youngest
    generation, or in the next one if a nested trace has come here.
    """
    if not alive(trace):
        return []
    gc.collect(0 if trace.parent else 1)
    return alive(trace)


def survivors_of_error(trace: Trace, error: BaseException) -> list[Tracer]:
    """Those that will outlive `error` too, whose traceback holds every local variable."""
    doomed = _freed_with(error)
    return [tracer for tracer in survivors(trace) if id(tracer) not in doomed]


def _freed_with(error: BaseException | None) -> set[int]:
    """The ids of what only the error and its frames hold, found by counting references as freeing them would."""
    stack: list[Any] = []
    freed: set[int] = set()
    while error is not None and id(error) not in freed:
        stack += (error, *(frame for frame, _ in traceback.walk_tb(error.__traceback__)))
        freed.update(map(id, stack))
        error = error.__context__
    stack = list({id(x): x for x in stack}.values())
    released: collections.Counter[int] = collections.Counter()
    value = object()
    own = sys.getrefcount(value)  # the references that asking takes, which vary with Python's version
    while stack:
        held = gc.get_referents(stack.pop())
        released.update(map(id, held))
        held = list({id(x): x for x in held}.values())
        while held:
            value = held.pop()
            if id(value) not in freed and sys.getrefcount(value) - own <= released[id(value)]:
                freed.add(id(value))
                stack.append(value)
    return freed
