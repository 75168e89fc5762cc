"""Turning tracers that share a storage into tensors that share memory."""

from __future__ import annotations

import collections
import gc
import types
from collections.abc import Iterable, Sequence
from typing import Any, cast

import torch

from functrace import torch_internals
from functrace.ir import Atom
from functrace.runtime.autograd.nodes import follow
from functrace.tracing.aliasing.steps import Detach, Permute, Reshape, Select, Slice
from functrace.tracing.trace import Trace, current_trace
from functrace.tracing.tracer import Alias, Layout, Tracer


class Memory:
    """Tracers that are windows on `value`. If that is an argument or a captured tensor, it is `source`."""

    def __init__(self, value: Atom, layout: Layout, source: torch.Tensor | None) -> None:
        self.value, self.layout, self.source = value, layout, source
        self.tracers: collections.deque[Tracer] = collections.deque()  # `put_back` edits lists
        # Those that the function made leaves of autograd, by the variable that stands for each.
        self.leaves: dict[Atom, torch.Tensor] = {}
        self.tensor = source  # the real one, once there is one

    def fill(self, base: torch.Tensor, is_new: bool) -> None:
        """Make each tracer its window on `base`. If that `is_new`, one of them may take its place."""
        tracers, self.tracers = self.tracers, collections.deque()
        with torch_internals.without_subclass_functions(), torch.enable_grad():
            if is_new and base.stride() != self.layout.strides:
                base = _with_strides(base, self.layout)
            for tracer in sorted(tracers, key=lambda x: len(x._alias.steps)):
                alias = tracer._alias
                is_whole = not alias.steps or _is_apart(alias)
                if is_whole and is_new and not (alias.leaf and base.requires_grad):
                    _take_place(tracer, base)
                    base, is_new = tracer, False
                else:
                    tracer.become(_window(base, self.layout, alias, is_whole))
                if alias.leaf:
                    tracer.requires_grad_()
                _retain_grad(tracer, alias)
            self.tensor = base


class _UsedView(Memory):
    """A view that the function has gone on to use. As an output of its own it gets the gradient of those uses."""

    def __init__(self, alias: Alias, parent: Memory) -> None:
        super().__init__(alias.value, alias.layout, None)
        self._parent = parent

    def fill(self, base: torch.Tensor, is_new: bool) -> None:
        tracer, parent = self.tracers.pop(), self._parent
        alias = tracer._alias
        with torch_internals.without_subclass_functions(), torch.enable_grad():
            _take_place(tracer, base)
            if parent.tensor is not None:
                tracer.data = _window(parent.tensor.detach(), parent.layout, alias, is_whole=False)
            _retain_grad(tracer, alias)


def _retain_grad(tensor: torch.Tensor, alias: Alias) -> None:
    if alias.retains_grad and tensor.requires_grad:
        tensor.retain_grad()


def _is_apart(alias: Alias) -> bool:
    """Whether no strides describe the view, so that it gets memory of its own."""
    return not all(isinstance(step, Reshape | Permute | Slice | Select | Detach) for step in alias.steps)


def _used_views(tracers: Sequence[Tracer]) -> set[Alias]:
    """Only in an outermost trace, which gives real tensors that hooks can be put on."""
    views = [x._alias for x in tracers if x.requires_grad and x._alias.steps and not x._alias.leaf]
    if not views or (trace := cast(Trace, views[0].storage.trace)).parent is not None:
        return set()
    used = {x for equation in trace.builder.equations for x in equation.differentiable_operands}
    return {x for x in views if x.version == x.storage.version and x.value in used and not _is_apart(x)}


def memories_of(tracers: Sequence[Tracer]) -> list[Memory]:
    """They are to be filled in this order."""
    found: dict[object, Memory] = {}
    used, views = _used_views(tracers), []
    for tracer in tracers:
        alias, storage = tracer._alias, tracer._alias.storage
        if _is_apart(alias):
            memory = found.setdefault(alias, Memory(alias.current(), alias.layout, None))
        elif (memory := found.get(storage)) is None:  # type: ignore[assignment]
            source = storage.source
            is_resized = source is not None and source.shape != storage.layout.shape
            memory = found[storage] = Memory(storage.value, storage.layout, None if is_resized else source)
        if alias in used:
            views.append(memory := _UsedView(alias, memory))
        memory.tracers.append(tracer)
        if alias.leaf and not tracer.is_argument():
            memory.leaves[alias.leaf] = tracer
    return [*found.values(), *views]


def _with_strides(tensor: torch.Tensor, layout: Layout) -> torch.Tensor:
    if any(size > 1 and stride == 0 for size, stride in zip(*layout[:2], strict=True)):
        return tensor
    return tensor.new_empty_strided(layout.shape, layout.strides).copy_(tensor)


def _window(base: torch.Tensor, whole: Layout, alias: Alias, is_whole: bool) -> torch.Tensor:
    is_detached = alias.leaf or any(isinstance(step, Detach) for step in alias.steps)
    if is_whole or alias.layout == whole:
        has_derivative = base.requires_grad or isinstance(base, Tracer)
        return base.view_as(base) if has_derivative and not is_detached else base.detach()
    if isinstance(base, Tracer):
        return current_trace().view(base, alias.layout, *alias.steps)
    shape, strides, offset = alias.layout
    window = base.as_strided(shape, strides, base.storage_offset() + offset - whole.offset)
    return window.detach() if is_detached else window


def _take_place(tracer: Tracer, tensor: torch.Tensor) -> None:
    """The tracer gets the `grad_fn` itself. `tensor`, which a backward pass may have kept, views it."""
    if isinstance(tensor, Tracer):
        return tracer.become(Tracer.over(tensor._alias, tensor.requires_grad))
    tracer.become(tensor)
    follow(tracer)
    torch_internals.swap_contents(tensor, tracer.view_as(tracer))


def put_back(tracers: Iterable[Tracer]) -> None:
    """Replace arguments by the caller's own tensors where identity counts: keys, and what may be trained.

    This scans the heap, and reaches dicts, sets, lists, closures and attributes.
    """
    chosen = tuple(x for x in tracers if x.is_argument() and (x._is_key or _may_be_trained(x)))
    sources = {id(x): x._alias.storage.source for x in chosen}

    def replaced(items: Iterable[Any]) -> list[Any]:
        return [sources.get(id(item), item) for item in items]

    for holder in gc.get_referrers(*chosen) if chosen else ():
        kind = type(holder)
        if kind is list:
            holder[:] = replaced(holder)
        elif kind is types.CellType:
            (holder.cell_contents,) = replaced([holder.cell_contents])
        elif issubclass(kind, dict | set) and any(id(key) in sources for key in holder):
            keys = replaced(holder)
            items = dict(
                zip(keys, replaced(holder.values()) if issubclass(kind, dict) else keys, strict=True)
            )
            holder.clear()
            holder.update(items)
        elif issubclass(kind, dict) or (kind.__dictoffset__ and not issubclass(kind, type)):
            items = holder if issubclass(kind, dict) else object.__getattribute__(holder, "__dict__")
            items.update({key: sources[id(x)] for key, x in items.items() if id(x) in sources})


def _may_be_trained(argument: Tracer) -> bool:
    tensor = argument.origin()
    with torch_internals.without_torch_function():
        return isinstance(tensor, torch.nn.Parameter) or (
            not isinstance(tensor, Tracer) and tensor.requires_grad and tensor.is_leaf
        )
