"""Places that hold Python state. Reading one runs no code of the user's."""

from __future__ import annotations

import collections
import itertools
import types
import weakref
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np
import torch


class _Missing:
    def __repr__(self) -> str:
        return "<missing>"


MISSING = _Missing()
_NUMBERS = frozenset({bool, int, float, complex, np.bool_, np.int32, np.int64, np.float32, np.float64})
# Immutable, and holding nothing that is mutable.
ATOMS = _NUMBERS | {
    *(str, bytes, range, type(None), type(...), types.CodeType, _Missing),
    *(torch.dtype, torch.device, torch.Size, torch.layout, torch.memory_format),
}
DICTS = (dict, collections.OrderedDict, collections.defaultdict)
CONTAINERS = (dict, list, set, collections.deque)
_PLAIN = frozenset({*CONTAINERS, *DICTS, tuple, frozenset})


def is_simple_key(key: Any) -> bool:
    """Whether a dict can look `key` up without running Python code."""
    kind = type(key)
    return kind in ATOMS or (kind.__hash__ is object.__hash__ and kind.__eq__ is object.__eq__)


def is_same(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b) or type(a) not in ATOMS:
        return a is b
    # repr tells -0.0 from 0.0, and equates NaNs.
    return repr(a) == repr(b) if type(a) in _NUMBERS or type(a) is range else a == b


def is_equivalent(a: Any, b: Any, depth: int = 8) -> bool:
    """`is_same`, or else built-in containers of equivalent items."""
    if a is b or type(a) is not type(b) or type(a) not in _PLAIN:
        return is_same(a, b)
    if len(a) != len(b) or not depth:
        return False
    return all(is_equivalent(x, y, depth - 1) for x, y in zip(items_of(a), items_of(b), strict=True))


class _BaseView:
    """A container as its built-in base class sees it."""

    def __init__(self, container: Any) -> None:
        self._container = container
        self._base: Any = next(x for x in (*CONTAINERS, tuple, frozenset) if issubclass(type(container), x))

    def __len__(self) -> int:
        return self._base.__len__(self._container)

    def __iter__(self) -> Iterator[Any]:
        return self._base.__iter__(self._container)

    def __contains__(self, item: Any) -> bool:
        return any(x is item for x in self)


def views_of(container: Any) -> list[Collection[Any]]:
    """Live views of what a container holds: for a dict its keys, and then its values."""
    if issubclass(type(container), dict):
        base: Any = collections.OrderedDict if issubclass(type(container), collections.OrderedDict) else dict
        return [container if type(container) in _PLAIN else base.keys(container), base.values(container)]
    return [container if type(container) in _PLAIN else _BaseView(container)]


def items_of(container: Any) -> list[Any]:
    return [item for view in views_of(container) for item in view]


class Place:
    """`value` is what it held when the trace first came near it. `uses` are the bits of `bytecode.Use`."""

    __slots__ = ("address", "label", "uses", "value")

    def __init__(self, label: str) -> None:
        self.label, self.uses = label, 0
        self.address: tuple[Any, ...] = ()  # its key in an `Inventory`
        self.value = self.read()

    def read(self) -> Any:
        raise NotImplementedError

    def has_changed(self) -> bool:
        return not is_same(self.read(), self.value)

    def writer(self) -> Callable[[Any], None] | None:
        """What puts a value there, or with MISSING empties it. None if that cannot be done."""
        return None

    def restore(self) -> bool:
        """Put `value` back, if that can be done."""
        if (self.value is not MISSING or type(self) is Entry) and (write := self.writer()):
            write(self.value)
        return not self.has_changed()

    def remove_additions(self) -> None:
        """Empty it again if that can be done, given that it has only been filled."""
        if (self.value is None or type(self) is Entry) and (write := self.writer()):
            write(self.value)


class Entry(Place):
    """A key of a dict, which may hold the globals of a module or the attributes of an object."""

    __slots__ = ("is_writable", "key", "namespace")

    def __init__(self, namespace: dict[Any, Any], key: Any, label: str, is_writable: bool = True) -> None:
        self.namespace, self.key, self.is_writable = namespace, key, is_writable
        super().__init__(label)

    def read(self) -> Any:
        return dict.get(self.namespace, self.key, MISSING)

    def writer(self) -> Callable[[Any], None] | None:
        namespace, key = self.namespace, self.key
        return (lambda value: set_item(namespace, key, value)) if self.is_writable else None


def set_item(mapping: dict[Any, Any], key: Any, value: Any) -> None:
    base: Any = collections.OrderedDict if issubclass(type(mapping), collections.OrderedDict) else dict
    if value is not MISSING:
        base.__setitem__(mapping, key, value)
    elif base.__contains__(mapping, key):
        base.__delitem__(mapping, key)


class Field(Place):
    """What a built-in `getter` gives for an object: a slot, a cell's contents, its class, an array's bytes.

    The object may be a static argument, which must be free to die.
    """

    __slots__ = ("getter", "owner", "setter")

    def __init__(
        self, owner: Any, getter: Callable[[Any], Any], label: str, setter: Callable[..., None] | None = None
    ) -> None:
        self.getter, self.setter = getter, setter
        # `torch.utils.swap_tensors` refuses a tensor that has a weak reference.
        is_weak = type(owner).__weakrefoffset__ and not issubclass(type(owner), torch.Tensor)
        self.owner: Callable[[], Any] = weakref.ref(owner) if is_weak else itertools.repeat(owner).__next__
        super().__init__(label)

    def read(self) -> Any:
        try:
            return self.getter(self.owner())
        except (AttributeError, LookupError, TypeError, ValueError):  # it is empty, or its owner has died
            return MISSING

    def has_changed(self) -> bool:
        now = self.read()  # a getter may make a new tuple each time
        return not (is_equivalent if type(now) is tuple else is_same)(now, self.value)

    def writer(self) -> Callable[[Any], None] | None:
        setter, owner = self.setter, self.owner
        return (lambda value: setter(owner(), value)) if setter else None


class Contents(Place):
    """All that a container holds, as a list. With `keys_only`, a dict's values are places of their own."""

    __slots__ = ("container", "holder", "views")

    def __init__(self, container: Any, label: str, keys_only: bool = False) -> None:
        self.container = container
        self.views = views_of(container)[: 1 if keys_only else 2]
        self.holder: Place | None = None  # for a log, the one place through which the code gets to it
        super().__init__(label)

    def read(self) -> list[Any]:
        return [item for view in self.views for item in view]

    def has_changed(self) -> bool:
        now = self.read()
        return len(now) != len(self.value) or not all(map(is_same, now, self.value))

    def restore(self) -> bool:
        base: Any = next(
            (x for x in (*DICTS[::-1], *CONTAINERS) if issubclass(type(self.container), x)), None
        )
        if base is None:
            return not self.has_changed()
        if base in DICTS and len(self.views) == 1:
            self.remove_additions()
            return not self.has_changed()
        half = len(self.value) // 2
        base.clear(self.container)
        if base in DICTS:
            for key, value in zip(self.value[:half], self.value[half:], strict=True):
                set_item(self.container, key, value)
        else:
            (base.update if base is set else base.extend)(self.container, self.value)
        return True

    def remove_additions(self) -> None:
        container = self.container
        base: Any = next(x for x in CONTAINERS if issubclass(type(container), x))
        before = self.value[: len(self.value) // len(self.views)]
        if base is dict or base is set:
            old = set(map(id, before))
            for key in [key for key in self.views[0] if id(key) not in old]:
                if base is dict:
                    set_item(container, key, MISSING)
                else:
                    set.remove(container, key)
        else:
            base.clear(container)
            base.extend(container, before)
