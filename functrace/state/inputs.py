"""The Python state that a function has read, for a cache of its trace that lies outside `jit`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from functrace import torch_internals
from functrace.state.changes import Changes
from functrace.state.places import Field, Place
from functrace.state.recording import Recording

T = TypeVar("T")


def _item(tensor: torch.Tensor) -> Any:
    with torch_internals.untraced():
        return tensor.item()


def _address(place: Place) -> Any:
    """A setting has none, and is known by its getter."""
    return place.address or id(place.owner() if isinstance(place, Field) else place)


class Inputs:
    """What the calls so far have read, each with the value that it had when it was first read."""

    def __init__(self) -> None:
        self._places: dict[Any, Place] = {}
        self.is_complete = True  # False if they may have read more than shows

    def call(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Inside a trace."""
        with contextlib.closing(Recording([function])) as recording:
            with recording.running():
                result = function(*args, **kwargs)
            changes = Changes(recording)
            self.is_complete &= changes.can_restore
            self._places = {_address(x): x for x in changes.unchanged} | self._places
        return result

    def add_number(self, tensor: torch.Tensor) -> None:
        """A 0-dim tensor whose value has become a constant of the trace."""
        self._places = {id(tensor): Field(tensor, _item, "a 0-dim tensor")} | self._places

    def have_changed(self) -> bool:
        return any(place.has_changed() for place in self._places.values())
