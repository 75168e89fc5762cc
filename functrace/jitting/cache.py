"""The traces that a jitted function keeps, and what must hold for one to stand for a new call."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import torch

from functrace import torch_internals
from functrace.ir import Atom
from functrace.ir.random_state import RandomState, generators_of
from functrace.jitting.fast_path import FastPath
from functrace.jitting.guards import StateGuards
from functrace.jitting.keys import Key, metadata, weakly_held
from functrace.jitting.retracing import Cause, differences
from functrace.runtime.operands import resolved
from functrace.staging.staged import Passed, Staged
from functrace.staging.wrappers import Function
from functrace.tracing.aliasing.overlap import footprint
from functrace.tracing.trace import is_scalar_operand

# The cache of each jitted function, by id.
_CACHES: weakref.WeakValueDictionary[int, Cache] = weakref.WeakValueDictionary()
_MAX_KEYS = 64
# Traces kept for one key, which differ in the values that they read.
_MAX_ENTRIES = 8
# Of the tensors that a function can reach and does not compute with, but may ask for a shape or a dtype.
_MAX_UNUSED = 64


def _unused_tensors(references: StateGuards, operands: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    known = set(map(id, operands))
    plain = (x for x in references.tensors if type(x) in (torch.Tensor, torch.nn.Parameter))
    dense = (x for x in plain if id(x) not in known and x.layout is torch.strided and not x.is_nested)
    return list(itertools.islice(dense, _MAX_UNUSED))


def _sharing(staged: Staged, operands: Sequence[torch.Tensor]) -> list[tuple[int, int, int]]:
    """Which operands share memory with a written one, and at what distance."""
    places = [footprint(operand) for operand in operands]
    spaces: dict[Hashable, list[int]] = {}
    for index, place in enumerate(places):
        spaces.setdefault(place.space, []).append(index)
    return [
        (written, other, places[other].start - places[written].start)
        for written, _ in staged.writes
        for other in spaces[places[written].space]
        if other != written and places[written].meets(places[other])
    ]


class CacheEntry:
    """One trace, with all that must still hold for it to stand for another call."""

    def __init__(
        self,
        staged: Staged,
        arguments: Sequence[torch.Tensor],
        references: StateGuards,
        donated: Iterable[int],
    ) -> None:
        self.staged = staged
        returned = {leaf.operand for leaf in staged.result_leaves if type(leaf) is Passed}
        self.donated = [] if staged.writes else [index for index in donated if index not in returned]
        self.references = references
        pinned = {var for guard in staged.guards for equation in guard.equations for var in equation.outputs}
        self._pinned = [var for var in staged.program.inputs if var in pinned]
        self.captured = staged.captured[: len(staged.captured) - len(self._pinned)]
        self.watched = [x for x in self.captured if not is_scalar_operand(x)]
        self.watched += _unused_tensors(references, [*arguments, *self.captured])
        self._metadata = list(map(metadata, self.watched))
        self.fast_path: FastPath | None = None
        self.is_kept = False
        self.last_failure: Cause | None = None
        self._generators = generators_of(equation for guard in staged.guards for equation in guard.equations)
        self._sharing = staged.writes and _sharing(staged, [*arguments, *self.captured])

    def is_current(self) -> bool:
        return self.references.unchanged() and list(map(metadata, self.watched)) == self._metadata

    def staleness(self) -> Cause:
        change = next(self.references.changes(), "the shape, dtype or requires_grad of a captured tensor")
        return Cause(str(change), "Pass it as an argument, or keep it in a tensor that you update in place.")

    def operands_for(self, arguments: list[torch.Tensor]) -> list[torch.Tensor] | None:
        """The program's operands for this call, or None, with nothing changed, if a guard fails."""
        staged = self.staged
        operands = arguments + self.captured
        if staged.writes and _sharing(staged, operands) != self._sharing:
            self.last_failure = Cause("the memory that its arguments share", "Clone those that it writes to.")
            return None
        if not staged.guards:
            return operands
        values: dict[Atom, torch.Tensor] = dict(zip(staged.program.inputs, resolved(operands), strict=False))
        before = RandomState(self._generators)
        with torch.no_grad(), torch_internals.without_autocast():
            failed = next((guard for guard in staged.guards if not guard.holds(values)), None)
        if failed is None:
            return operands + [values[var] for var in self._pinned]
        self.last_failure = Cause(
            failed.subject, "Move that out of it, or use torch.where or functrace.cond."
        )
        before.restore()
        return None

    def run(self, operands: list[torch.Tensor], backend: str) -> Any:
        return self.staged.results(operands, self.staged.apply(operands, backend, self.donated))


class _Group:
    """The traces for one key, newest first, and why the last one to be dropped was."""

    def __init__(self) -> None:
        self.entries: list[CacheEntry] = []
        self.cause: Cause | None = None
        self.watchers: list[weakref.ref[Any]] = []

    def drop_stale(self) -> list[CacheEntry]:
        """Returns the others."""
        current = []
        for entry in self.entries:
            if entry.is_current():
                current.append(entry)
            else:
                self.cause = entry.staleness()
        self.entries = current
        return current


class Cache:
    """One function's traces. There is no lock: at worst, two threads trace the same call."""

    def __init__(self, f: Function) -> None:
        _CACHES[id(self)] = self
        self.fast_path: FastPath | None = None
        self._function = f
        self._groups: dict[Key, _Group] = {}
        self._last_key: Key | None = None

    def clear(self) -> None:
        self.fast_path, self._groups, self._last_key = None, {}, None

    def find(self, key: Key, arguments: list[torch.Tensor]) -> tuple[CacheEntry, list[torch.Tensor]] | None:
        """The entry for a call, and its operands."""
        group = self._groups.get(key)
        for entry in group.entries if group else ():
            if entry.is_current() and (operands := entry.operands_for(arguments)) is not None:
                return entry, operands
        return None

    def drop_stale(self) -> list[CacheEntry]:
        """Let go of what outdated traces have captured. Returns the others."""
        self.fast_path = None
        return [entry for group in list(self._groups.values()) for entry in group.drop_stale()]

    def causes(self, key: Key) -> list[Cause]:
        """Why `find` has found nothing."""
        group = self._groups.get(key)
        if group is None:
            return list(differences(self._function, key, self._last_key)) if self._last_key else []
        cause = next((entry.last_failure for entry in group.entries), group.cause)
        return [cause] if cause else []

    def add(self, key: Key, entry: CacheEntry) -> None:
        entry.is_kept = True
        group = self._groups.setdefault(key, _Group())
        group.entries = [entry, *group.entries[: _MAX_ENTRIES - 1]]
        forget = functools.partial(Cache._forget, weakref.ref(self), key)
        group.watchers = [weakref.ref(value, forget) for value in weakly_held(key)]
        self._last_key = key
        for oldest in list(self._groups)[:-_MAX_KEYS]:
            self._groups.pop(oldest, None)

    @staticmethod
    def _forget(owner: weakref.ref[Cache], key: Key, _: object) -> None:
        """A static argument has died, so what was captured from it can go too."""
        if (entries := owner()) is not None:
            entries.fast_path = None
            entries._groups.pop(key, None)


def clear_all_caches() -> None:
    for reference in _CACHES.valuerefs():  # a copy, since another thread may be adding one
        if (cache := reference()) is not None:
            cache.clear()
