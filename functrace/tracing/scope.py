"""Opening and closing traces."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext

import torch

from functrace.ir import building
from functrace.tracing import torch_internals
from functrace.tracing.dispatch import MODE
from functrace.tracing.functions import FunctionMode
from functrace.tracing.interrupts import Interrupts
from functrace.tracing.patches import PATCHES
from functrace.tracing.trace import Trace, state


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
def tracing() -> Iterator[Trace]:
    """Record this thread's torch calls in a new trace, nested in the current one if there is one."""
    torch_internals.ensure_supported()
    parent = state.trace
    with nullcontext(parent.interrupts) if parent else Interrupts() as interrupts, ExitStack() as stack:
        trace = Trace(parent, interrupts)
        stack.enter_context(building(trace.builder))
        stack.callback(setattr, state, "trace", parent)
        state.trace = trace
        stack.enter_context(_without_autocast_cache())
        if parent is None:
            stack.callback(trace.reader.seeding.release)
            stack.enter_context(torch_internals.without_autograd())
            stack.enter_context(torch_internals.dispatching_to(MODE))
            stack.enter_context(FunctionMode())
            stack.enter_context(PATCHES)
        yield trace
        trace.reader.seeding.verify()
