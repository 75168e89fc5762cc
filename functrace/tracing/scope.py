"""Opening and closing traces."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from functrace import torch_internals
from functrace.ir import building
from functrace.tracing.interrupts import Interrupts
from functrace.tracing.modes.dispatch import MODE
from functrace.tracing.modes.functions import INTERCEPTORS, FunctionMode, Interceptor
from functrace.tracing.modes.identity import patch_as_subclass
from functrace.tracing.modes.patches import Patches
from functrace.tracing.opaque.formulas import TracedFormulas
from functrace.tracing.opaque.outcomes import from_types
from functrace.tracing.trace import Trace, current_trace, state


@contextmanager
def _without_autocast_cache() -> Iterator[None]:
    """Autocast remembers its casts of parameters: tracers would get out, and stale tensors in.

    The function may turn the cache on again, so it is also emptied at both ends.
    """
    enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    torch.clear_autocast_cache()
    try:
        yield
    finally:
        torch.clear_autocast_cache()
        torch.set_autocast_cache_enabled(enabled)


@contextmanager
def _recording(trace: Trace) -> Iterator[Trace]:
    try:
        state.trace = trace
        with building(trace.builder), _without_autocast_cache():
            yield trace
            trace.reader.seeding.verify()
    finally:
        state.trace = trace.parent


def nested_trace() -> AbstractContextManager[Trace]:
    """Record this thread's torch calls in a new trace, inside the current one."""
    parent = current_trace()
    return _recording(Trace(parent, parent.interrupts, parent.formulas))


class Frontend:
    """Opens traces. It is given what stands for `Function.apply`, `BackwardHook` and the calls that need staging."""

    def __init__(
        self, apply_function: Interceptor, backward_hook: type, interceptors: dict[Any, Interceptor]
    ) -> None:
        self._interceptors = {**INTERCEPTORS, **interceptors}
        self._patches = Patches(apply_function, backward_hook)
        self.formulas = TracedFormulas(self.tracing)

    def tracing(self) -> AbstractContextManager[Trace]:
        """Record this thread's torch calls in a new trace, nested in the current one if there is one."""
        return self._outermost_trace() if state.trace is None else nested_trace()

    @contextmanager
    def _outermost_trace(self) -> Iterator[Trace]:
        torch_internals.ensure_supported()
        patch_as_subclass()
        with Interrupts() as interrupts:
            trace = Trace(None, interrupts, self.formulas)
            seeding, trace.interceptors = trace.reader.seeding, self._interceptors
            try:
                with (
                    torch_internals.without_autograd(),
                    torch_internals.dispatching_to(MODE),
                    FunctionMode(self._interceptors),
                    self._patches,
                    _recording(trace),
                ):
                    yield trace
            finally:
                seeding.release()

    def clear_caches(self) -> None:
        from_types.cache_clear()
        self.formulas.clear()
