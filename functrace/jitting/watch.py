"""The Python state that has made a function trace again, watched to learn whether it has settled."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from functrace.state.places import ATOMS, Place, is_equivalent

_MAX_PLACES = 16
_UNREAD = object()
# Gives what a trace depends on, of a place's value.
Summary = Callable[[Any], Hashable] | None


class _Watched:
    def __init__(self, place: Place, summary: Summary) -> None:
        self.place, self._summary, self._changes = copy.copy(place), summary, 0
        self.place.value = _UNREAD

    def token(self) -> Hashable:
        value = self.place.read()
        if self._summary:
            return self._summary(value)
        if type(value) in ATOMS:
            self.place.value = None
            return hash(value) if value == value else None  # a NaN's hash is its address
        # A new object may get the address of the last, unless that is kept.
        self._changes += not is_equivalent(value, self.place.value)
        self.place.value = value
        return self._changes


class Watch:
    def __init__(self) -> None:
        self._places: dict[str, _Watched] = {}

    def add(self, places: Iterable[tuple[Place, Summary]]) -> None:
        for place, summary in places:
            if len(self._places) < _MAX_PLACES or place.label in self._places:
                self._places = {**self._places, place.label: _Watched(place, summary)}

    def token(self) -> Hashable:
        """It is the same again only if the state is, as far as that is watched."""
        return tuple([watched.token() for watched in self._places.values()])

    def release_replaced(self) -> None:
        for watched in self._places.values():
            if watched.place.value is not _UNREAD:
                watched.token()
