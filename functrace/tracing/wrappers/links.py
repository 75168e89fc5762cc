"""Real wrappers and their parts, linked in torch's autograd. A program takes and returns only the parts."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import optree
import torch

from functrace import torch_internals
from functrace.ir.types import INEXACT
from functrace.torch_internals import wrappers as private
from functrace.tracing.monitoring import note_setting
from functrace.tracing.subclasses import real_dict
from functrace.tracing.trace import Trace, state
from functrace.tracing.tracer import Tracer
from functrace.tracing.wrappers.kinds import kind_of
from functrace.tracing.wrappers.protocol import Kind

_OWNER = "_functrace_wrapper"


class _Unwrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, wrapper: torch.Tensor, kind: Kind, outline: Any, parts: list[torch.Tensor]) -> Any:
        ctx.kind, ctx.outline = kind, outline
        ctx.set_materialize_grads(False)
        return tuple(parts)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> Any:
        return ctx.kind.build_gradient(ctx.outline, gradients), None, None, None


class _Wrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kind: Kind, outline: Any, *parts: torch.Tensor) -> torch.Tensor:
        ctx.kind, ctx.outline, ctx.count = kind, outline, len(parts)
        ctx.set_materialize_grads(False)
        return kind.build(outline, [x.detach() for x in parts], False)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> Any:
        parts = [None] * ctx.count if gradient is None else ctx.kind.gradient_parts(ctx.outline, gradient)
        return None, None, *parts


def owner_of(part: Any) -> torch.Tensor | None:
    """The real wrapper that `part` was taken from."""
    return real_dict(part).get(_OWNER) if type(part) is torch.Tensor else None


def linked_parts(kind: Kind, wrapper: torch.Tensor) -> list[torch.Tensor]:
    """New plain tensors with the memory and the history of a real wrapper."""
    parts, outline = kind.parts(wrapper)
    # Even under no_grad, since a function can tell whether its argument requires grad.
    with private.outside_traces() if state.trace or not torch.is_grad_enabled() else nullcontext():
        parts = [private.counting_writes_with(wrapper, x) for x in parts]
        if wrapper.requires_grad and any(x.dtype in INEXACT for x in parts):
            parts = list(_Unwrap.apply(wrapper, kind, outline, parts))
            private.run_first(next(x.grad_fn for x in parts if x.grad_fn))
    for part in parts:
        real_dict(part)[_OWNER] = wrapper
    return parts


class _Watch:
    """Whether a captured wrapper still has the parts that a trace has taken from it."""

    __slots__ = ("_before", "_kind", "_wrapper")  # a guard would hold it only weakly, if it could

    def __init__(self, kind: Kind, wrapper: torch.Tensor) -> None:
        self._kind, self._wrapper = kind, wrapper
        self._before = self._now()

    def _now(self) -> Any:
        wrapper = self._wrapper
        with torch_internals.without_torch_function():
            parts, outline = self._kind.parts(wrapper)
            places = [
                (torch_internals.storage_identity(x), x.storage_offset(), x.shape, x.stride()) for x in parts
            ]
            return places, outline, wrapper.requires_grad, wrapper.grad_fn, private.identity_of(wrapper)

    def __call__(self) -> bool:
        return bool(self._now() == self._before)


# For each outermost trace, the parts of the wrappers that it has captured, by the ids of those.
_CAPTURED: weakref.WeakKeyDictionary[Trace, dict[int, list[torch.Tensor]]] = weakref.WeakKeyDictionary()
# And the wrappers that it has made.
_MADE: weakref.WeakKeyDictionary[Trace, list[weakref.ref[torch.Tensor]]] = weakref.WeakKeyDictionary()


def is_traced(parts: Sequence[torch.Tensor]) -> bool:
    """Whether they are those of a wrapper that a trace has made."""
    return any(isinstance(x, Tracer) or owner_of(x) is not None for x in parts)


def taken_apart(kind: Kind, wrapper: torch.Tensor) -> tuple[list[torch.Tensor], Any]:
    """Plain tensors that stand for `wrapper`, with its memory and its history, and its outline."""
    parts, outline = kind.parts(wrapper)
    if is_traced(parts):
        return parts, outline
    if state.trace is None:
        return linked_parts(kind, wrapper), outline
    captured = _CAPTURED.setdefault(state.trace.lineage()[-1], {})
    if id(wrapper) not in captured:
        captured[id(wrapper)] = linked_parts(kind, wrapper)
        note_setting(
            f"the parts of a captured {type(wrapper).__name__} at {id(wrapper):#x}", _Watch(kind, wrapper)
        )
    return captured[id(wrapper)], outline


def made(value: Any) -> Any:
    """Note the wrappers in a tree that the current trace has made, in case they outlive it."""
    assert state.trace is not None
    found = _MADE.setdefault(state.trace.lineage()[-1], [])
    found += (weakref.ref(x) for x in optree.tree_leaves(value) if kind_of(x))
    return value


def outliving(trace: Trace) -> list[torch.Tensor]:
    return [x for reference in _MADE.pop(trace, ()) if (x := reference()) is not None]


def give_history(wrappers: Sequence[torch.Tensor]) -> None:
    """To those whose parts have become real in place, with a history that the wrapper knows nothing of."""
    for wrapper in wrappers:
        kind: Any = kind_of(wrapper)
        parts, outline = kind.parts(wrapper)
        if not any(isinstance(x, Tracer) for x in parts) and any(x.grad_fn for x in parts):
            with torch.enable_grad():
                torch_internals.swap_contents(wrapper, _Wrap.apply(kind, outline, *parts))


def put_together(kind: Kind, outline: Any, parts: Sequence[torch.Tensor]) -> torch.Tensor:
    """The opposite. Parts that have just been taken from a wrapper give that very one."""
    owner = owner_of(parts[0])
    if owner is not None and all(owner_of(x) is owner for x in parts) and kind.parts(owner)[1] == outline:
        return owner
    requires_grad = any(x.requires_grad for x in parts)
    if state.trace is not None:
        return made(kind.build(outline, parts, requires_grad))
    if not requires_grad:
        return kind.build(outline, parts, False)
    with torch.enable_grad():
        return _Wrap.apply(kind, outline, *parts)
