"""The calls that ask which tensor a tracer is, or of what class, and not what it holds."""

from __future__ import annotations

import functools
from typing import Any

import torch

from functrace import torch_internals
from functrace.tracing.aliasing.steps import Reshape
from functrace.tracing.trace import current_trace, state
from functrace.tracing.tracer import Tracer, leak_error, set_class


def is_lookup(a: Any, b: Any) -> bool:
    """Whether `a == b` comes from a dict or a set that has found an argument's own tensor among its keys."""
    tracers = [x for x in (a, b) if isinstance(x, Tracer) and x._is_key]
    if not tracers or not (isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor)):
        return False
    origins = [x.origin() if isinstance(x, Tracer) else x for x in (a, b)]
    return origins[0] is origins[1] and any(x.was_just_hashed() for x in tracers)


def is_leaf(function: Any, tensor: torch.Tensor) -> bool:
    """Autograd records nothing while tracing, so to torch every tracer is a leaf."""
    if not isinstance(tensor, Tracer) or not tensor.requires_grad:
        return function(tensor)
    storage = tensor._alias.storage
    if tensor._alias.leaf or not tensor.is_argument() or storage.tracked:
        return bool(tensor._alias.leaf)
    found = storage.source.is_leaf  # type: ignore[union-attr]
    if not isinstance(storage.source, Tracer):
        storage.trace.guard_input(storage, "whether an argument is a leaf", lambda x: x.is_leaf == found)
    return found


@functools.cache
def patch_as_subclass() -> None:
    """torch's own switches the modes off, so it would fail on a tracer, and detach a captured tensor.

    This is never undone: each change to `torch.Tensor` discards what Python has cached about it.
    """
    original = torch.Tensor.as_subclass

    @functools.wraps(original)
    def as_subclass(self: torch.Tensor, cls: type) -> torch.Tensor:
        if state.trace is None or not torch_internals.bypasses_autograd():
            if isinstance(self, Tracer) and state.trace is None:
                raise leak_error(self)
            return original(self, cls)
        trace = current_trace()
        trace.mark()
        with torch_internals.without_torch_function():
            layout = trace.alias(self).layout
            return set_class(trace.view(self, layout, Reshape(layout.shape)), cls)

    torch.Tensor.as_subclass = as_subclass  # type: ignore[assignment, method-assign]
