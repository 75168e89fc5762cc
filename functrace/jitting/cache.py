"""The traces that a jitted function keeps, and what must hold for one to stand for a new call."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from functrace import torch_internals
from functrace.ir import Atom
from functrace.ir.random_state import RandomState, generators_of
from functrace.jitting.checking import Snapshot
from functrace.jitting.fast_path import FastPath
from functrace.jitting.guards import StateGuards
from functrace.jitting.keys import Key, weakly_held
from functrace.jitting.retracing import differences
from functrace.runtime.operands import resolved
from functrace.staging.staged import Passed, Staged
from functrace.staging.wrappers import Function
from functrace.state.changes import Cause, Changes
from functrace.state.reach import Reach
from functrace.tracing.aliasing.overlap import clusters, footprint

# The cache of each jitted function, by id.
_CACHES: weakref.WeakValueDictionary[int, Cache] = weakref.WeakValueDictionary()
_MAX_KEYS = 64
# Traces kept for one key, which differ in the values or the state that they read.
_MAX_ENTRIES = 8


def _sharing(staged: Staged, operands: Sequence[torch.Tensor]) -> dict[int, tuple[int, int]]:
    """For each operand in a cluster with a written one: the cluster's first operand, and the distance from it."""
    places, written = list(map(footprint, operands)), {write.operand for write in staged.writes}
    return {
        index: (cluster[0], places[index].start - places[cluster[0]].start)
        for cluster in clusters(places)
        if not written.isdisjoint(cluster)
        for index in cluster
    }


class CacheEntry:
    """One trace, with all that must still hold for it to stand for another call."""

    def __init__(
        self,
        staged: Staged,
        arguments: Sequence[torch.Tensor],
        reach: Reach,
        changes: Changes,
        donated: Iterable[int],
        snapshot: Snapshot | None,
    ) -> None:
        self.staged, self.stores, self.snapshot = staged, changes.stores, snapshot
        returned = {leaf.operand for leaf in staged.result_leaves if type(leaf) is Passed}
        self.donated = [] if staged.writes else [index for index in donated if index not in returned]
        pinned = {var for guard in staged.guards for equation in guard.equations for var in equation.outputs}
        self._pinned = [var for var in staged.program.inputs if var in pinned]
        captured = staged.captured[: len(staged.captured) - len(self._pinned)]
        staged.captured = []  # the guards supply them, and some are replaced on each call
        self.guards = StateGuards(reach, changes, captured)
        self.fast_path: FastPath | None = None
        self.may_skip_lookup = False
        self._failure: Cause | None = None
        self._generators = generators_of(equation for guard in staged.guards for equation in guard.equations)
        self._before_reads = RandomState(())
        self._sharing = staged.writes and _sharing(staged, [*arguments, *captured])

    def operands_for(self, arguments: list[torch.Tensor]) -> list[torch.Tensor] | None:
        """The program's operands for this call, or None, with nothing changed, if a guard fails."""
        self._failure = None
        if not self.guards.hold():
            return None
        staged, operands = self.staged, arguments + self.guards.captured()
        if staged.writes and _sharing(staged, operands) != self._sharing:
            self._failure = Cause("the memory that its arguments share", "Clone those that it writes to.")
            return None
        if not staged.guards:
            return operands
        values: dict[Atom, torch.Tensor] = dict(zip(staged.program.inputs, resolved(operands), strict=False))
        before = self._before_reads = RandomState(self._generators)
        with torch.no_grad(), torch_internals.without_autocast():
            failed = next((guard for guard in staged.guards if not guard.holds(values)), None)
        if failed is None:
            return operands + [values[var] for var in self._pinned]
        self._failure = Cause(failed.subject, "Move that out of it, or use torch.where or functrace.cond.")
        before.restore()
        return None

    def undo_reads(self) -> None:
        """Put back the numbers that `operands_for` has drawn."""
        self._before_reads.restore()

    def failure(self) -> Cause:
        """Why `operands_for` has given None."""
        advice = "Pass it as an argument, or keep it in a tensor that you update in place."
        return self._failure or Cause(self.guards.failure(), advice)

    def run(self, operands: list[torch.Tensor], backend: str) -> Any:
        staged, returned = self.staged, []
        if not self.stores:
            return staged.results(operands, staged.apply(operands, backend, self.donated))

        def store_all(outputs: list[torch.Tensor]) -> None:
            result, values = staged.results(operands, outputs)
            returned.append(result)
            for store, value in zip(self.stores, values, strict=True):
                store.apply(value)

        staged.apply(operands, backend, self.donated, store_all)
        return returned.pop()


class _Group:
    """The traces for one key, the last to be used first, and why one was last dropped."""

    def __init__(self) -> None:
        self.entries: list[CacheEntry] = []
        self.cause: Cause | None = None
        self.watchers: list[weakref.ref[Any]] = []

    def drop_replaced(self) -> None:
        kept = []
        for entry in self.entries:
            if entry.guards.hold() or not entry.guards.keep_replaced_objects():
                kept.append(entry)
            else:
                self.cause = entry.failure()
        self.entries = kept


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
        entries = group.entries if group else []
        for entry in entries:
            if (operands := entry.operands_for(arguments)) is not None:
                if group and entry is not entries[0]:
                    group.entries = [entry, *(other for other in entries if other is not entry)]
                return entry, operands
        return None

    def drop_replaced(self) -> None:
        """Let go of the traces that hold on to replaced objects. A state of plain values may well come back."""
        self.fast_path = None
        for group in list(self._groups.values()):
            group.drop_replaced()

    def causes(self, key: Key) -> list[Cause]:
        """Why `find` has found nothing."""
        group = self._groups.get(key)
        if group is None:
            return list(differences(self._function, key, self._last_key)) if self._last_key else []
        cause = next((entry.failure() for entry in group.entries), group.cause)
        return [cause] if cause else []

    def add(self, key: Key, entry: CacheEntry) -> None:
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
