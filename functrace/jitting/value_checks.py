"""Checking that many places still hold their values. A model has thousands, so every loop here runs in C."""

from __future__ import annotations

import ctypes
import gc
import itertools
import operator
import types
import weakref
from collections.abc import Callable, Iterator, KeysView, Sequence
from typing import Any, NamedTuple

from functrace import torch_internals
from functrace.state.hidden import is_immutable
from functrace.state.places import MISSING, Contents, Entry, Field, Place, is_equivalent

_KEYS: Any = type({}.keys())
# An unrelated change to one object costs a closer look at the others of its batch.
_BATCH = 128
_MANY = 64  # fewer checks than this are quicker one by one
_FEW = 8  # and so few are quicker in a loop in Python
_SEPARATOR = (MISSING,)
_REFERENTS = ("__dict__", "__code__", "__defaults__", "__kwdefaults__")  # the collector is told of these


class Absent(NamedTuple):
    """Names that `namespace` must not gain."""

    namespace: dict[str, Any]
    names: frozenset[str]


Check = Place | Absent


def _addresses(objects: list[Any]) -> bytes:
    """Comparing these is comparing with `is`, a hundred times as fast."""
    packed = tuple(objects)
    return ctypes.string_at(id(packed) + tuple.__basicsize__, len(packed) * tuple.__itemsize__)


class _OneByOne:
    def __init__(self, checks: Sequence[Check], exact: set[int]) -> None:
        entries = [x for x in checks if type(x) is Entry]
        fields = [x for x in checks if type(x) is Field and x.value is not MISSING]
        contents = [x for x in checks if type(x) is Contents and x.value]
        self._vacant = [x.views[0] for x in checks if type(x) is Contents and not x.value]
        self._unset = [x for x in checks if type(x) is Field and x.value is MISSING]
        self._absent: list[tuple[KeysView[str], frozenset[str]]] = [
            (x.namespace.keys(), x.names) for x in checks if type(x) is Absent
        ]
        self._namespaces, self._keys = [x.namespace for x in entries], [x.key for x in entries]
        self._missing = [MISSING] * len(entries)
        self._getters, self._owners = [x.getter for x in fields], [x.owner for x in fields]
        self._sized = [x.views[0] for x in contents]
        self._lengths = [len(x.value) // len(x.views) for x in contents]
        self._views = [view for x in contents for view in x.views]
        self.values = [x.value for x in (*entries, *fields)] + [item for x in contents for item in x.value]
        self._addresses = _addresses(self.values)
        self._exact = exact  # containers that an equal one cannot stand for, since they are written to
        places = [x for x in checks if isinstance(x, Place)]
        is_few = len(places) <= _FEW and not any(type(x) is Contents for x in places)
        self._few = [(x.read, x.value) for x in places] if is_few else None

    def matching(self) -> list[Any] | None:
        """What the places hold now, or None unless that is equivalent to `values`."""
        if any(self._vacant) or (self._sized and list(map(len, self._sized)) != self._lengths):
            return None
        if self._absent and not all(itertools.starmap(_KEYS.isdisjoint, self._absent)):
            return None
        if self._unset and any(place.read() is not MISSING for place in self._unset):
            return None
        now, then = list(map(dict.get, self._namespaces, self._keys, self._missing)), self.values
        try:
            now += map(operator.call, self._getters, map(operator.call, self._owners))
            if self._views:
                now += itertools.chain.from_iterable(self._views)
        except (AttributeError, LookupError, TypeError, ValueError, RuntimeError):
            return None  # it is emptied, dead or changing
        if _addresses(now) == self._addresses if len(now) > _MANY else all(map(operator.is_, now, then)):
            return then
        return (
            now
            if all(id(b) not in self._exact and is_equivalent(a, b) for a, b in self.others(now))
            else None
        )

    def others(self, now: list[Any]) -> Iterator[tuple[Any, Any]]:
        """The pairs of a present and an earlier value that are not one object."""
        return itertools.compress(zip(now, self.values, strict=False), map(operator.is_not, now, self.values))

    def hold(self) -> bool:
        if self._few is None:
            return self.matching() is not None
        for read, value in self._few:
            if read() is not value:
                return self.matching() is not None
        return all(itertools.starmap(_KEYS.isdisjoint, self._absent))


class _Seen(NamedTuple):
    addresses: bytes
    kept: list[Any]  # the values and names that matter, so that no others can get their addresses
    equal: list[tuple[Any, Any]]  # containers that stand for the checked ones, and may change by themselves


class _Batch:
    """The checks on some objects. They hold for as long as each object refers to just what it did when they held."""

    def __init__(self, holders: Sequence[tuple[Any, list[Check]]], exact: set[int]) -> None:
        self._checks = _OneByOne([check for _, checks in holders for check in checks], exact)
        self._weak = [holder for holder, _ in holders if type(holder) is weakref.ref]
        strong = [holder for holder, _ in holders if type(holder) is not weakref.ref]
        self._strong = [x for holder in strong for x in (holder, _SEPARATOR)]
        self._keys = [dict.keys(x) for x in strong if issubclass(type(x), dict) and dict.__len__(x)]
        self._seen = _Seen(b"", [], [])

    def hold(self) -> bool:
        objects = gc.get_referents(*self._strong, *map(operator.call, self._weak))
        objects += itertools.chain.from_iterable(self._keys)  # the collector is not told of names
        addresses, seen = _addresses(objects), self._seen
        if addresses == seen.addresses and (
            not seen.equal or all(itertools.starmap(is_equivalent, seen.equal))
        ):
            return True
        now = self._checks.matching()
        if now is not None:
            equal = [pair for pair in self._checks.others(now) if not is_immutable(pair[0])]
            self._seen = _Seen(addresses, now + [x for x in objects if type(x) is str], equal)
        return now is not None


def _holder_of(check: Check) -> Any:
    """The object, or a weak reference to it, whose referents decide the check. None if it is better done alone."""
    if isinstance(check, Field):
        descriptor = getattr(check.getter, "__self__", None)
        is_listed = check.getter is type or (
            type(descriptor) is types.GetSetDescriptorType and descriptor.__name__ in _REFERENTS
        )
        return (check.owner if type(check.owner) is weakref.ref else check.owner()) if is_listed else None
    if isinstance(check, Entry | Absent):
        holder: Any = check.namespace
    else:
        holder = check.container if isinstance(check, Contents) and check.value else None
    if issubclass(type(holder), dict):
        return None if len(gc.get_referents(holder)) < dict.__len__(holder) else holder
    return holder if type(holder) is list else None


def _dict_of(check: Check) -> dict[Any, Any] | None:
    """The dict whose version decides the check. An OrderedDict can be reordered without a new one."""
    if isinstance(check, Entry | Absent):
        holder: Any = check.namespace
    else:
        holder = check.container if isinstance(check, Contents) else None
    return holder if type(holder) is dict and holder else None


class _Versioned:
    """The checks on some dicts. Those on one hold for as long as it has the version that it had when they held."""

    def __init__(self, groups: Sequence[tuple[Any, list[Check]]], exact: set[int]) -> None:
        self._dicts = [holder for holder, _ in groups]
        self._checks = [_OneByOne(checks, exact) for _, checks in groups]
        self._seen: list[Any] = [None] * len(groups)

    def hold(self) -> bool:
        versions, seen = torch_internals.dict_versions(self._dicts), self._seen
        if versions == seen:
            return True
        for index in itertools.compress(itertools.count(), map(operator.ne, versions, seen)):
            checks = self._checks[index]
            now = checks.matching()
            if now is None:
                return False
            # What stands for a value may change by itself, and an empty dict can be filled without a new version.
            is_exact = now is checks.values or all(is_immutable(x) for x, _ in checks.others(now))
            if not (is_exact and self._dicts[index]):
                versions[index] = None
        self._seen = versions
        return True


def value_checks(checks: Sequence[Check], exact: set[int]) -> list[Callable[[], bool]]:
    """Functions that together say whether all of `checks` hold."""
    if len(checks) <= _MANY:
        return [_OneByOne(checks, exact).hold]
    dicts: dict[int, tuple[Any, list[Check]]] = {}
    holders: dict[int, tuple[Any, list[Check]]] = {}
    for check in checks:
        if (holder := _dict_of(check)) is not None:
            dicts.setdefault(id(holder), (holder, []))[1].append(check)
        else:
            holder = _holder_of(check)
            holders.setdefault(id(holder), (holder, []))[1].append(check)
    others, groups = holders.pop(id(None), (None, []))[1], list(holders.values())
    batches = [_Batch(groups[start : start + _BATCH], exact).hold for start in range(0, len(groups), _BATCH)]
    return [_OneByOne(others, exact).hold, _Versioned(list(dicts.values()), exact).hold, *batches]
