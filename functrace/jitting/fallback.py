"""Which calls of a jitted function run as the plain function. `runtime/floor.py` has the rule."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from functrace import backends
from functrace.jitting.cache import MAX_ENTRIES, MAX_KEYS, Cache, CacheEntry, Found, clear_with_caches
from functrace.jitting.keys import Key
from functrace.jitting.lookup import Lookup
from functrace.jitting.retracing import Retracing
from functrace.runtime.floor import Debt, Floor
from functrace.runtime.operands import needs_grad_fn
from functrace.state.changes import Cause

# Guards that fail may take one part in this many of the work of the plain calls.
_GUARDS_SHARE = 64
# After a trace they may first take this much work, which is little beside the trace's own.
_FIRST_LOOKUPS = 1 << 24
# And that of this many calls, to confirm at once that calls are settling.
_CONFIRMING_CALLS = 16
# Added to a call's work, since guards that take less are no burden on any.
_SLIGHT_WORK = 1 << 20
# Of plain calls between two searches for traces that hold on to replaced objects.
_SWEEP_INTERVAL = 64


class Fallback:
    def __init__(self, cache: Cache, retracing: Retracing) -> None:
        self._cache, self._retracing = cache, retracing
        self.clear()
        clear_with_caches(self)

    def clear(self) -> None:
        self.floor = Floor(MAX_KEYS, MAX_ENTRIES)
        self.debt: Debt | None = None  # of the last trace to run, while that is unpaid
        self.saves_operands = False  # whether a trace has run under autograd
        self._work = _SLIGHT_WORK  # of a plain call, going by the last trace
        self._futile_read: str | None = None  # if that is why the floor was reached
        self._rest = 0  # calls for which guards that are likely to fail are not tried
        self._unrested = 0  # the work of failed guards, since the last trace, that has earned no rest
        self._plain_calls = 0

    def find(self, key: Key, arguments: list[torch.Tensor], lookup: Lookup) -> tuple[Found | None, bool]:
        """The trace for a call if there is one, and whether the call is to be plain."""
        cache, floor = self._cache, self.floor
        if self._rest > 0 and not cache.is_promising(key):
            self._rest -= 1
            return self._plain()
        if found := cache.find(key, arguments, lookup):
            floor.note_hit(key, found[0].debt)
            self._will_run(found[0])
            self.repay()
            return found, False
        if not floor.is_exhausted():
            return None, False
        # Sizes tell calls apart only once a trace with symbols has failed to serve them all.
        variant = cache.watched_state(key), lookup.reads, lookup.numbers if key in cache else ()
        if floor.admits(key, variant, cache.has_room(key)):
            return None, False
        if self._unrested < _FIRST_LOOKUPS + floor.may_be_settling * _CONFIRMING_CALLS * self._work:
            self._unrested += lookup.work
        else:
            self._rest = _GUARDS_SHARE * lookup.work // self._work
        return self._plain()

    def repay(self) -> None:
        """The last trace to run is being reused."""
        if debt := self.debt:
            self.floor.repay(debt)
            self.debt = debt if debt.left > 0 else None

    def note_trace(
        self, entry: CacheEntry, operands: list[torch.Tensor], causes: Sequence[Cause], is_kept: bool
    ) -> None:
        is_recorded = needs_grad_fn(operands)
        passes = 3 if is_recorded else 1  # a backward pass does about twice the work
        self.saves_operands |= is_recorded
        self._unrested = 0
        self._work = _SLIGHT_WORK + passes * backends.work(entry.staged.program.equations)
        entry.debt = self.floor.spend(causes)
        entry.is_futile = is_kept and 4 * entry.reads.costs[-1] >= 3 * self._work
        if entry.is_futile:
            if not self.floor.is_reached:
                self._futile_read = entry.staged.guards[-1].subject
            self.floor.note_futile()
        self._will_run(entry)

    def _will_run(self, entry: CacheEntry) -> None:
        self.debt = None if entry.is_futile else entry.debt
        if entry.is_futile:
            self._rest = _GUARDS_SHARE * entry.reads.costs[-1] // self._work

    def _plain(self) -> tuple[None, bool]:
        if self._plain_calls % _SWEEP_INTERVAL == 0:
            self._cache.drop_replaced()
        self._plain_calls += 1
        self._retracing.report_plain_call(self.floor.causes, self._futile_read)
        return None, True
