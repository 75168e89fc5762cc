"""Guards on the Python state that a jitted function refers to."""

from __future__ import annotations

import itertools
import operator
import pickle
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from functrace.jitting.bytecode import is_only_updated, names_in
from functrace.jitting.reachable import MAX_ITEMS, MISSING, VALUES, Name, Reachable, contents, items_of
from functrace.tracing.floats import FloatTracer
from functrace.tracing.tracer import Tracer

_TRACED = frozenset({Tracer, FloatTracer})
_NEW = "new attribute"


class Change(NamedTuple):
    """`name` has a new value or, with `items`, new contents: under `key`, if that is known and is text."""

    name: Name
    items: bool = False
    key: str | None = None

    def __str__(self) -> str:
        if self.key is not None:
            return f"the item {self.key!r} of {self.name}"
        return f"the contents of {self.name}" if self.items else str(self.name)


def _equivalent(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and type(a) in VALUES and repr(a) == repr(b))


def _changed_items(container: Any, name: Name, length: int, before: list[Any]) -> Iterator[Change]:
    now = items_of(container) if len(container) <= MAX_ITEMS >= length else []
    if len(container) == length and all(map(_equivalent, now, before)):
        return
    old = dict(zip(before[:length], before[length:], strict=True)) if isinstance(container, dict) else {}
    keys = [key for key, value in old.items() if not _equivalent(dict.get(container, key, MISSING), value)]
    if keys and len(container) == length and all(type(key) is str for key in keys):
        yield from (Change(name, True, key) for key in keys)
    else:
        yield Change(name, True)


def _state_of(generator: Any) -> Any:
    """Of a generator of Python's or NumPy's, or of the module that has the default one."""
    if hasattr(generator, "getstate"):
        return generator.getstate()
    return pickle.dumps(generator.get_state() if hasattr(generator, "get_state") else generator)


class StateGuards:
    """A snapshot of everything that `roots` refer to.

    A model has thousands of these values, so each kind is read by a loop that runs in C.
    """

    def __init__(self, roots: Iterable[Any]) -> None:
        found = Reachable(roots)
        self.tensors = found.tensors
        self._codes, self._generators, self._iterators = found.codes, found.generators, found.iterators
        self._labels: list[Any] = [name for *_, name in (*found.entries, *found.cells, *found.slots)]
        self._namespaces = [namespace for namespace, _ in found.entries]
        self._names = [name.text for _, name in found.entries]
        self._cells = [cell for cell, _ in found.cells]
        # An owner may be a static argument, which must be free to die.
        self._owners = [weakref.proxy(x) if type(x).__weakrefoffset__ else x for x, _, _ in found.slots]
        self._slots = [slot for _, slot, _ in found.slots]
        self._containers, self._attributes, self._arrays = found.containers, found.attributes, found.arrays
        self._sized = [container for container, _ in found.containers] + found.attributes
        self._absent = [(space.keys(), tuple(names)) for space, names in found.absent.values()]
        self.accept_changes()

    def accept_changes(self) -> None:
        self._lengths = list(map(len, self._sized))
        filled = [x for x, _ in self._containers if 0 < len(x) <= MAX_ITEMS]
        self._views = [
            view for x in filled for view in ((dict.keys(x), dict.values(x)) if isinstance(x, dict) else (x,))
        ]
        self._snapshot = self._read()
        self._bytes = [array.tobytes() for array, _ in self._arrays]
        self._random_states = list(map(_state_of, self._generators))
        # The function assigned a traced value to an attribute, which a call that skips it would not do.
        self.holds_tracers = not _TRACED.isdisjoint(map(type, self._snapshot))

    def _read(self) -> list[Any]:
        try:
            values = list(map(operator.getitem, self._namespaces, self._names))
        except KeyError:
            values = [
                space.get(name, MISSING) for space, name in zip(self._namespaces, self._names, strict=True)
            ]
        values += map(contents, self._cells)
        try:
            values += map(getattr, self._owners, self._slots, itertools.repeat(MISSING))
        except ReferenceError:
            return [MISSING] * (len(self._labels) + 1)
        values += itertools.chain.from_iterable(self._views)
        return values

    def unchanged(self) -> bool:
        if self.holds_tracers or list(map(len, self._sized)) != self._lengths:
            return False
        for names, hidden in self._absent:
            if not names.isdisjoint(hidden):
                return False
        if self._arrays and [array.tobytes() for array, _ in self._arrays] != self._bytes:
            return False
        now, then = self._read(), self._snapshot
        return all(map(operator.is_, now, then)) or all(map(_equivalent, now, then))

    def changes(self) -> Iterator[Change]:
        """What `unchanged` has noticed."""
        for name, now, then in zip(self._labels, self._read(), self._snapshot, strict=False):
            if not _equivalent(now, then):
                yield Change(name)
        lengths, before = iter(self._lengths), iter(self._snapshot[len(self._labels) :])
        for (container, name), length in zip(self._containers, lengths, strict=False):
            count = (length <= MAX_ITEMS) * length * (1 + isinstance(container, dict))
            yield from _changed_items(container, name, length, list(itertools.islice(before, count)))
        for namespace, length in zip(self._attributes, lengths, strict=True):
            if len(namespace) != length:
                yield from (Change(Name(_NEW, text)) for text in list(namespace)[length:] or [""])
        for names, hidden in self._absent:
            yield from (Change(Name("global", text)) for text in hidden if text in names)
        for (array, name), old in zip(self._arrays, self._bytes, strict=True):
            if array.tobytes() != old:
                yield Change(name, items=True)

    def consumed(self) -> str | None:
        """Asked after a trace: a source that has given the function something that it would not give again."""
        if list(map(_state_of, self._generators)) != self._random_states:
            return "Python's or NumPy's random state"
        for name in self._iterators:
            if any("next" in names_in(code) for code in name.codes or self._users(name.text)):
                return str(name)
        return None

    def _users(self, text: str) -> tuple[Any, ...]:
        return tuple(code for code in self._codes if text in names_in(code))

    def changed_state(self) -> Change | None:
        """A change to something that the code computes with, and so not to a mere counter or log."""
        return next((change for change in self.changes() if not self._is_only_updated(change)), None)

    def _is_only_updated(self, change: Change) -> bool:
        users = self._users
        (kind, text, codes), items, key = change
        if kind == _NEW and text and not users(text):
            return True
        if key is not None and users(key):
            return is_only_updated(key, users(key), items)
        return is_only_updated(text, users(text) if codes is None else tuple(codes), items)
