"""Eager's speed as a floor: when compiling for one function's calls has stopped paying, and when to start again.

A call has a *key*, which its arguments give, and a *variant*, which is whatever else is known to set it apart. The
two make its *kind*. Everything here is decided by counts, so a script takes the same path on every run.
"""

from __future__ import annotations

import collections
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

# A compile has paid for itself once it has been reused this often.
_PRICE = 64
# The floor is reached with this many unpaid compiles for one cause, or twice as many in all.
_ALLOWANCE = 8
# Calls have settled when there have lately been this many for each kind. Each time that they seem to have, the
# number grows by this factor, until a compile pays. So false alarms are logarithmic in the number of calls.
_PATIENCE = 4
# Multiples of the patience: the calls that make one kind frequent whatever lies between them, and the calls
# after which compiling is tried with no sign of settling.
_FREQUENT, _OVERDUE = 8, 512
_MAX_KINDS = 256


class Debt:
    """One compile, and the reuses that it still needs."""

    def __init__(self, causes: Sequence[Any]) -> None:
        self.causes, self.left = causes, _PRICE


class _Seen(NamedTuple):
    time: int
    calls: int
    key_hash: int


class Floor:
    """It has no lock: threads can only disturb the counts."""

    def __init__(self, max_keys: int, max_variants: int) -> None:
        """The arguments say how many kinds the cache holds."""
        self.is_reached = False
        self.causes: list[Any] = []
        self.may_be_settling = False  # the last call's kind has come back, with no new kind in between
        self._max_keys, self._max_variants = max_keys, max_variants
        self._unpaid: dict[Debt, None] = {}  # in order, as their causes must be
        self._patience = _PATIENCE
        self._recent: dict[tuple[Hashable, Hashable], _Seen] = {}  # the latest last
        self._time = self._remembered_since = self._last_new = self._refusals = 0
        self._granted: dict[Hashable, int] = {}  # for each key, the compiles that it may have

    def spend(self, causes: Sequence[Any] = ()) -> Debt:
        """Note a compile. One with no causes, as the first is, counts towards each."""
        debt = Debt(causes)
        if not self.is_reached:
            self._unpaid[debt] = None
        return debt

    def repay(self, debt: Debt) -> None:
        debt.left -= 1
        if debt.left == 0:
            self._unpaid.pop(debt, None)
            self._patience = _PATIENCE

    def note_futile(self) -> None:
        """A compile can never pay, however often it is reused. The next is likely to be the same."""
        self.is_reached = True
        self._patience *= _PATIENCE**2

    def note_hit(self, key: Hashable, debt: Debt) -> None:
        """A call has found compiled code. That takes room which other kinds cannot have."""
        if self.is_reached:
            self._note(key, debt)

    def admits(self, key: Hashable, variant: Hashable = None, has_room: bool = True) -> bool:
        """Whether to compile for a call that has found nothing. `has_room` says that this would evict nothing."""
        if not self.is_exhausted():
            return True
        calls = self._note(key, variant)
        if not self._granted.get(key):
            is_due = self._refusals >= _OVERDUE * self._patience
            is_frequent = has_room and calls >= _FREQUENT * self._patience
            settled = self._settled_keys() if 2 * calls >= self._patience else []
            is_settled = key in settled
            if not (is_settled or is_due or is_frequent):
                self._refusals += 1
                return False
            self._granted = collections.Counter(settled if is_settled else [key])
            self._patience *= _PATIENCE
            self._recent, self._remembered_since, self._refusals = {}, self._time, 0
        self._granted[key] = max(self._granted.get(key, 0) - 1, 0)
        return True

    def is_exhausted(self) -> bool:
        """Whether a call that has found nothing must earn its compile. Once it is so, it stays so."""
        if self.is_reached:
            return True
        debts = self._unpaid.copy()
        counts = collections.Counter(cause for debt in debts for cause in dict.fromkeys(debt.causes))
        most = max(counts.values(), default=0)
        if most + sum(not debt.causes for debt in debts) >= _ALLOWANCE or len(debts) >= 2 * _ALLOWANCE:
            self.causes = [cause for cause, count in counts.items() if count == most]
            self.is_reached = True
        return self.is_reached

    def _note(self, key: Hashable, variant: Hashable) -> int:
        """Returns the number of recent calls of this kind."""
        recent, kind = self._recent, (key, variant)
        self._time += 1
        before = recent.pop(kind, None)
        self.may_be_settling = before is not None and before.time >= self._last_new
        self._last_new = self._last_new if before else self._time
        seen = _Seen(self._time, *((before.calls + 1, before.key_hash) if before else (1, hash(key))))
        recent[kind] = seen
        if len(recent) > _MAX_KINDS:
            kept = list(recent.copy().items())[-_MAX_KINDS // 2 - 1 :]
            self._recent, self._remembered_since = dict(kept[1:]), kept[0][1].time
        return seen.calls

    def _settled_keys(self) -> list[Hashable]:
        """If the last so many calls are of few kinds, which all fit the cache: the key of each that should be in it."""
        kinds = list(self._recent.copy().items())[::-1]
        variants: dict[int, int] = {}
        for count, (_, seen) in enumerate(kinds, 1):
            variants[seen.key_hash] = variants.get(seen.key_hash, 0) + 1
            if len(variants) > self._max_keys or variants[seen.key_hash] > self._max_variants:
                break
            since = kinds[count][1].time if count < len(kinds) else self._remembered_since
            if self._time - since >= count * self._patience:
                return [
                    key
                    for (key, variant), seen in kinds[:count]
                    if type(variant) is not Debt and 2 * seen.calls >= self._patience
                ]
        return []
