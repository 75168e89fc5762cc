"""Refusing a step that uses what the hooks of its own backward pass write.

Those hooks are called by the program, so the trace has seen the state as it was without them.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator

import torch

from functrace import torch_internals
from functrace.errors import UnsupportedError
from functrace.ir.origin import located, user_location
from functrace.staging.autograd.callbacks import call_back
from functrace.state.bytecode import Use
from functrace.state.places import CONTAINERS, Contents, Place
from functrace.state.reach import Reach
from functrace.tracing.trace import current_trace

ADVICE = "Use that after the call, or call backward() outside the function."
NOTE = f"Hooks on modules and activations run after the trace, so it cannot see what they store. {ADVICE}"


def _snapshots(place: Place) -> Iterator[Place]:
    twin = copy.copy(place)
    twin.value = twin.read()
    yield twin
    # The function's new container is stored after the run, so a hook would fill the old one.
    if place.uses & Use.STORE and type(place) is not Contents and type(twin.value) in CONTAINERS:
        yield Contents(twin.value, place.label)


class HookWrites:
    """For one backward pass. Only the first run is checked, since it takes a look at each place."""

    def __init__(self) -> None:
        self._location, self._end = user_location(), 0
        self._places: list[Place] = []
        self._tensors: list[torch.Tensor] = []
        self._versions: list[int] = []

    @contextlib.contextmanager
    def around_backward(self) -> Iterator[None]:
        call_back("note_state", self._before, [], [])
        yield
        call_back("check_hooks", self._after, [], [])
        self._end = len(current_trace().builder.equations)

    def watch(self, reach: Reach) -> None:
        """Once the function has returned."""
        trace = current_trace()
        used = {x for equation in trace.builder.equations[self._end :] for x in equation.variables}
        self._tensors = [
            x.source for var, x in trace.externals.items() if var in used and x.source is not None
        ]
        self._places = [
            x for x in reach.places.values() if x.uses & (Use.READ | Use.STORE) and not x.uses & Use.COUNT
        ]

    def _before(self) -> list[torch.Tensor]:
        self._places = [twin for place in self._places for twin in _snapshots(place)]
        self._versions = list(map(torch_internals.version_of, self._tensors))
        return []

    def _after(self) -> list[torch.Tensor]:
        places, tensors, self._places, self._tensors = self._places, self._tensors, [], []
        written = [place.label for place in places if place.has_changed()]
        if self._versions != list(map(torch_internals.version_of, tensors)):
            written.append("a tensor")
        if written:
            message = (
                f"A hook of this backward pass changes {written[0]}, which the jitted function also uses."
            )
            raise UnsupportedError(located(message, self._location, ADVICE))
        return []
