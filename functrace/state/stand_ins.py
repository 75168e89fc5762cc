"""Turning the stand-ins that a trace has left in Python state back into plain numbers."""

from __future__ import annotations

import collections
import contextlib
import types
from collections.abc import Collection, Iterable
from typing import Any

import torch

from functrace.errors import LeakedTracerError
from functrace.ir.sizes import Size, value_of
from functrace.state import attributes
from functrace.state.places import ATOMS, Contents, Place, set_item
from functrace.tracing.counts import STAND_INS
from functrace.tracing.floats import concrete

_NOT_ENTERED = (torch.Tensor, type, types.ModuleType, types.FrameType)


class _Sweep:
    def __init__(self, old: Collection[int]) -> None:
        self._old = old
        self._seen: set[int] = set()
        self._pending: list[Any] = []

    def plain(self, value: Any) -> Any:
        """`value`, or a copy with numbers if it is immutable. Others are edited by `finish`."""
        kind = type(value)
        if kind is Size:
            return value_of(value)
        if kind in STAND_INS:
            with contextlib.suppress(LeakedTracerError):  # an error has kept it from being computed
                return concrete(value)
        elif kind is slice or kind is frozenset or issubclass(kind, tuple):
            old = (value.start, value.stop, value.step) if kind is slice else value
            new = list(map(self.plain, old))
            if any(a is not b for a, b in zip(old, new, strict=True)):
                make: Any = getattr(kind, "_make", kind)
                return slice(*new) if kind is slice else make(new)
        elif not (kind in ATOMS or issubclass(kind, _NOT_ENTERED) or id(value) in self._old):
            self.enter(value)
        return value

    def enter(self, value: Any) -> None:
        if id(value) not in self._seen and not attributes.is_ours(type(value)):
            self._seen.add(id(value))
            self._pending.append(value)

    def finish(self) -> None:
        while self._pending:
            self._edit(self._pending.pop())

    def _edit(self, value: Any) -> None:
        kind = type(value)
        if issubclass(kind, dict):
            self._edit_dict(value)
        elif base := next((x for x in (list, set, collections.deque) if issubclass(kind, x)), None):
            self._edit_items(value, base)
        elif kind is types.FunctionType:
            for cell in value.__closure__ or ():
                self.plain(cell)
        members = [member for _, member in attributes.slots_of(kind)]
        members += [vars(kind)["cell_contents"]] if kind is types.CellType else []
        members += [vars(BaseException)["args"]] if issubclass(kind, BaseException) else []
        for member in members:
            with contextlib.suppress(AttributeError, ValueError):  # it is empty
                if (new := self.plain(old := member.__get__(value))) is not old:
                    member.__set__(value, new)
        if getter := attributes.namespace_getter(kind):
            self._edit_dict(getter(value))

    def _edit_items(self, container: Any, base: Any) -> None:
        old = list(base.__iter__(container))
        new = list(map(self.plain, old))
        if any(a is not b for a, b in zip(old, new, strict=True)):
            base.clear(container)
            (base.update if base is set else base.extend)(container, new)

    def _edit_dict(self, mapping: dict[Any, Any]) -> None:
        base: Any = collections.OrderedDict if isinstance(mapping, collections.OrderedDict) else dict
        items = [(key, self.plain(key), old, self.plain(old)) for key, old in list(dict.items(mapping))]
        has_new_keys = any(key is not new_key for key, new_key, _, _ in items)
        if has_new_keys:
            base.clear(mapping)
        for _, key, old, new in items:
            if has_new_keys or new is not old:
                set_item(mapping, key, new)


def remove_stand_ins(places: Iterable[Place], objects: Iterable[Any], old: Collection[int]) -> None:
    """From `places` and `objects`, and from what they hold, but for the objects whose ids are `old`."""
    sweep = _Sweep(old)
    for place in places:
        if type(place) is Contents:
            sweep.enter(place.container)
        elif (new := sweep.plain(value := place.read())) is not value and (write := place.writer()):
            write(new)
    for value in objects:
        sweep.enter(value)
    sweep.finish()
