"""The traces that a jitted function keeps, and what must hold for one to stand for a new call."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch

from functrace import torch_internals
from functrace.ir import Atom
from functrace.ir.random_state import RandomState, generators_of
from functrace.ir.sizes import bound
from functrace.jitting.calls import Call
from functrace.jitting.checking import Snapshot
from functrace.jitting.fast_path import FastPath, VaryingPath
from functrace.jitting.guards import StateGuards
from functrace.jitting.keys import Key, weakly_held
from functrace.jitting.lookup import Lookup, Reads
from functrace.jitting.patterns import History, Numbers, Pattern
from functrace.jitting.retracing import differences
from functrace.jitting.variables import Variables
from functrace.jitting.watch import Watch
from functrace.runtime.floor import Debt
from functrace.runtime.operands import resolved
from functrace.staging.in_place import InPlaceCall, Separation, targets_of
from functrace.staging.staged import Staged
from functrace.staging.wrappers import Function
from functrace.state.changes import Cause, Changes
from functrace.state.places import Place
from functrace.state.reach import Reach
from functrace.state.unpacking import Unpacked
from functrace.tracing.aliasing.overlap import clusters, contacts, footprint

# What `clear_all_caches` clears, by id.
_CACHES: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
MAX_KEYS = 64
# Traces kept for one key, which differ in the values or the state that they read.
MAX_ENTRIES = 16
_clock = itertools.count()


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
        self.donated = staged.unneeded(donated)
        self.targets = targets_of(staged, [*arguments, *staged.captured])
        pinned = {var for guard in staged.guards for equation in guard.equations for var in equation.outputs}
        self._pinned = [var for var in staged.program.inputs if var in pinned]
        captured = staged.captured[: len(staged.captured) - len(self._pinned)]
        staged.captured = []  # the guards supply them, and some are replaced on each call
        operands = [*arguments, *captured]
        # A gradient is another tensor in each call, so until that is supplied its owner holds its place.
        owners = staged.gradients.operands if staged.gradients else {}
        lasting = [operands[owners.get(i, i)] for i in range(len(arguments), len(operands))]
        self.guards = StateGuards(reach, changes, lasting)
        self.pattern: Pattern | None = None
        self.backend: str | None = None  # in place of the call's
        self.has_edits = False  # to what the call has unpacked
        self.known: frozenset[int] = frozenset()  # the ids of the objects in its state, if it unpacks any
        self.fast_path: FastPath | VaryingPath | None = None
        self.may_skip_lookup = False
        self.has_stored = False  # whether a run has got as far as its writes
        self.reads = Reads(staged.guards)
        self.debt = Debt(())
        self.is_futile = False  # its guards take about as long as the function
        self._has_met_other_state = False
        self._failure: Cause | None = None
        self._generators = generators_of(equation for guard in staged.guards for equation in guard.equations)
        self._before_reads = RandomState(())
        self._sharing = _sharing(staged, operands) if staged.writes else {}
        self._contacts = self._contacts_of(operands) if self._sharing else set()
        self._separation = Separation(staged, operands) if staged.writes else None

    def operands_for(
        self, arguments: list[torch.Tensor], lookup: Lookup, watch: Watch
    ) -> list[torch.Tensor] | None:
        """The program's operands for this call, or None, with nothing changed, if a guard fails."""
        self._failure = None
        if (unpacked := lookup.unpacked) and not self.known.isdisjoint(map(id, unpacked.nodes)):
            self._failure = Cause("an object that it reaches in two ways", "Reach it in one.")
            return None
        if self.pattern is None:
            return self._operands_for(arguments, lookup, watch)
        lookup.binding = self.pattern.match(lookup.numbers)
        if lookup.binding is None:
            self._failure = Cause(
                self.pattern.mismatch(lookup.numbers), "Keep that size out of Python's decisions."
            )
            return None
        with bound(lookup.binding):
            return self._operands_for(arguments, lookup, watch)

    def _operands_for(
        self, arguments: list[torch.Tensor], lookup: Lookup, watch: Watch
    ) -> list[torch.Tensor] | None:
        lookup.note_attempt(self.guards.size, len(self.staged.program.inputs))
        if not self.guards.hold():
            self.report_changes(watch)
            return None
        staged, operands = self.staged, arguments + self.guards.captured()
        if staged.gradients and not staged.gradients.supply(operands):
            self._failure = Cause("the .grad of a tensor, or its hooks", "Clear the gradients in every step.")
            return None
        if self._separation and not self._shares_as_before(self._separation, operands):
            self._failure = Cause("the memory that its arguments share", "Clone those that it writes to.")
            return None
        if not staged.guards:
            return operands
        values: dict[Atom, torch.Tensor] = dict(zip(staged.program.inputs, resolved(operands), strict=False))
        before = self._before_reads = RandomState(self._generators)
        with torch.no_grad(), torch_internals.without_autocast():
            failed = self.reads.first_failure(values, lookup)
        if failed is None:
            return operands + [values[var] for var in self._pinned]
        self._failure = Cause(failed.subject, "Move that out of it, or use torch.where or functrace.cond.")
        before.restore()
        return None

    def _shares_as_before(self, separation: Separation, operands: Sequence[torch.Tensor]) -> bool:
        # `separation` knows the sizes of the traced call, which under a pattern may not be this one's.
        if not self._sharing and self.pattern is None and separation.holds(operands):
            return True
        if _sharing(self.staged, operands) != self._sharing:
            return False
        # Tensors that interleave, such as blocks of columns, can grow into each other from the same starts.
        return not (self._sharing and self.pattern) or self._contacts_of(operands) == self._contacts

    def _contacts_of(self, operands: Sequence[torch.Tensor]) -> set[tuple[int, int]]:
        places = {index: footprint(operands[index]) for index in self._sharing}
        return contacts(places, places.keys() & {write.operand for write in self.staged.writes})

    def report_changes(self, watch: Watch) -> None:
        """Only once, since it looks at each place in Python."""
        if not self._has_met_other_state:
            self._has_met_other_state = True
            watch.add(self.guards.changing())

    def undo_reads(self) -> None:
        """Put back the numbers that `operands_for` has drawn."""
        self._before_reads.restore()

    def failure(self) -> Cause:
        """Why `operands_for` has given None."""
        advice = "Pass it as an argument, or keep it in a tensor that you update in place."
        return self._failure or Cause(self.guards.failure(), advice)

    def run(self, operands: list[torch.Tensor], backend: str, unpacked: Unpacked | None) -> Any:
        staged, returned, nodes = self.staged, [], unpacked.nodes if unpacked else ()
        is_wrapped = self.stores or self.has_edits
        if staged.gradients:
            staged.gradients.release(operands)
        elif not is_wrapped:
            return staged.results(operands, self._apply(operands, backend), nodes)

        def store_all(outputs: list[torch.Tensor]) -> None:
            self.has_stored = True
            outcome = staged.results(operands, outputs, nodes)
            result, values, edits = outcome if is_wrapped else (outcome, (), {})
            returned.append(result)
            for store, value in zip(self.stores, values, strict=True):
                store.apply(value)
            if unpacked:
                unpacked.apply(edits)

        self._apply(operands, backend, store_all)
        return returned.pop()

    def _apply(
        self,
        operands: list[torch.Tensor],
        backend: str,
        also_write: Callable[[list[torch.Tensor]], None] | None = None,
    ) -> list[torch.Tensor]:
        if self.targets:
            return InPlaceCall(self.staged, operands, backend, self.targets)(operands, also_write)
        return self.staged.apply(operands, backend, self.donated, also_write)


# An entry, and its operands for a call.
Found = tuple[CacheEntry, list[torch.Tensor]]


class _Group:
    """The traces for one key, the last to be used first, and why one was last dropped."""

    def __init__(self) -> None:
        self.entries: list[CacheEntry] = []
        self.cause: Cause | None = None
        self.weak_arguments: list[weakref.ref[Any]] = []
        self.watch = Watch()
        self.is_promising = False  # the last call found a trace, or made one, that is worth its guards
        self.last_used = 0

    def note_use(self, entry: CacheEntry) -> None:
        if not self.entries or entry is not self.entries[0]:
            self.entries = [entry, *(other for other in self.entries if other is not entry)][:MAX_ENTRIES]
        self.is_promising, self.last_used = not entry.is_futile, next(_clock)

    def drop_replaced(self) -> None:
        kept = []
        for entry in self.entries:
            if entry.guards.hold() or not entry.guards.keep_replaced_objects():
                kept.append(entry)
            else:
                self.cause = entry.failure()
                entry.report_changes(self.watch)
        self.entries = kept
        self.watch.release_replaced()


class Cache:
    """One function's traces. There is no lock: at worst, two threads trace the same call."""

    def __init__(self, f: Function, variables: Variables) -> None:
        clear_with_caches(self)
        self._variables = variables
        self.fast_path: FastPath | VaryingPath | None = None
        self._function = f
        self._groups: dict[Key, _Group] = {}
        self._last_key: Key | None = None
        self.histories: dict[Key, History] = {}  # by outline

    def clear(self) -> None:
        self.fast_path, self._groups, self._last_key, self.histories = None, {}, None, {}
        self._variables.clear()

    def find(self, key: Key, arguments: list[torch.Tensor], lookup: Lookup) -> Found | None:
        group = self._groups.get(key)
        if group is None:
            return None
        for entry in group.entries:
            if lookup.rules_out(entry.reads):
                continue
            if (operands := entry.operands_for(arguments, lookup, group.watch)) is not None:
                group.note_use(entry)
                return entry, operands
        group.is_promising = False
        return None

    def add_history(self, outline: Key, history: History) -> History:
        for oldest in list(self.histories)[: 1 - MAX_KEYS]:
            self.histories.pop(oldest, None)
        return self.histories.setdefault(outline, history)

    def changes(self, call: Call) -> list[tuple[Place, list[Numbers] | None]]:
        """The state that has changed since the last trace for a call like this one, or else the last of all."""
        group = self._groups.get(call.outline) or self._groups.get(self._last_key or ())
        return list(group.entries[0].guards.varying()) if group and group.entries else []

    def __contains__(self, key: Key) -> bool:
        return key in self._groups

    def is_promising(self, key: Key) -> bool:
        group = self._groups.get(key)
        return group is not None and group.is_promising

    def has_room(self, key: Key) -> bool:
        group = self._groups.get(key)
        return len(self._groups) < MAX_KEYS if group is None else len(group.entries) < MAX_ENTRIES

    def watched_state(self, key: Key) -> Hashable:
        group = self._groups.get(key)
        return () if group is None else group.watch.token()

    def drop_replaced(self) -> None:
        """Let go of the traces that hold on to replaced objects. A state of plain values may well come back."""
        self.fast_path = None
        for group in list(self._groups.values()):
            group.drop_replaced()

    def causes(self, key: Key, outline: Key | None = None) -> list[Cause]:
        """Why `find` has found nothing."""
        group = self._groups.get(outline or key)
        if group is None:
            return list(differences(self._function, key, self._last_key)) if self._last_key else []
        cause = next((entry.failure() for entry in group.entries), group.cause)
        return [cause] if cause else []

    def add(self, key: Key, entry: CacheEntry, under: Key) -> None:
        self._group_for(under).note_use(entry)
        self._last_key = key

    def note_unkept(self, key: Key, cause: Cause, overwritten: Iterable[Place]) -> None:
        """A trace was good for one call alone."""
        group = self._group_for(key)
        group.cause = cause
        group.watch.add((place, None) for place in overwritten)

    def _group_for(self, key: Key) -> _Group:
        if (group := self._groups.get(key)) is None:
            by_use = sorted(self._groups.copy().items(), key=lambda item: item[1].last_used)
            for unused, _ in by_use[: 1 - MAX_KEYS]:
                self._groups.pop(unused, None)
            group = self._groups[key] = _Group()
            forget = functools.partial(Cache._forget, weakref.ref(self), key)
            group.weak_arguments = [weakref.ref(value, forget) for value in weakly_held(key)]
        return group

    @staticmethod
    def _forget(owner: weakref.ref[Cache], key: Key, _: object) -> None:
        """A static argument has died, so what was captured from it can go too."""
        if (entries := owner()) is not None:
            entries.fast_path = None
            entries._groups.pop(key, None)
            entries._variables.forget_places()


def clear_with_caches(holder: Any) -> None:
    """Have `clear_all_caches` call `holder.clear()`, for as long as that lives."""
    _CACHES[id(holder)] = holder


def clear_all_caches() -> None:
    for reference in _CACHES.valuerefs():  # a copy, since another thread may be adding one
        if (cache := reference()) is not None:
            cache.clear()
