"""Noticing that the traced function has seeded a generator, which no torch hook reports.

Draws are deferred until the program runs, so they would all see the last seed. Seeding before the first
draw is therefore right as long as the function runs on every call, and any later seeding is refused.
"""

from __future__ import annotations

import ctypes
import itertools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from functrace import torch_internals
from functrace.errors import UnsupportedError
from functrace.ir.origin import located
from functrace.ir.random_state import REWINDS

_STAMPS = itertools.count(1)


def _state_of(generator: torch.Generator) -> bytes:
    with torch_internals.without_torch_function():
        state = generator.get_state()
        return ctypes.string_at(state.data_ptr(), state.numel())


def _set_state(generator: torch.Generator, state: bytes) -> None:
    with torch_internals.without_torch_function():
        REWINDS.set_state(generator, torch.frombuffer(bytearray(state), dtype=torch.uint8))


class _Watch:
    """One generator. A stamp on its state changes no number, but exposes a return to an earlier state."""

    def __init__(self, generator: torch.Generator) -> None:
        self.generator = generator
        self.has_drawn = False
        self._rewinds = REWINDS.on_other_threads()
        self._plain = self.expected = _state_of(generator)
        self._seen = [self._plain]  # a set would hash each of these long states
        self._seed = generator.initial_seed()
        # A stamp would undo the draws that another thread makes meanwhile.
        if torch_internals.is_newly_seeded(self._plain) or threading.active_count() == 1:
            self._stamp(self._plain)

    def stamp(self) -> None:
        self._rewinds = REWINDS.on_other_threads()
        self._stamp(_state_of(self.generator))

    def _stamp(self, now: bytes) -> None:
        if now != self.expected:
            self._plain, self._seed = now, self.generator.initial_seed()
        self.expected = torch_internals.stamped_state(self._plain, next(_STAMPS))
        self._seen += now, self.expected
        _set_state(self.generator, self.expected)

    def unstamp(self) -> None:
        if self.expected != self._plain and _state_of(self.generator) == self.expected:
            _set_state(self.generator, self._plain)

    def was_set(self) -> bool:
        now = _state_of(self.generator)
        if now == self.expected:
            return False
        if self._rewinds != REWINDS.on_other_threads():
            return self.generator.initial_seed() != self._seed
        # Other threads may have drawn from it, but that only ever moves it forward.
        moved_back = now in self._seen or torch_internals.is_newly_seeded(now)
        return moved_back or self.generator.initial_seed() != self._seed or threading.active_count() == 1


class Seeding:
    """Watches the generators for as long as an outermost trace is open."""

    def __init__(self, forbid_reuse: Callable[[], None]) -> None:
        self._forbid_reuse = forbid_reuse
        self._watches = {torch.default_generator: _Watch(torch.default_generator)}

    def before_draw(self, generator: torch.Generator | None, device: torch.device, repeats: bool) -> None:
        """`repeats` says that the draw stands for many, as in a loop's body or under vmap."""
        self.verify()
        if generator is None:
            on_cuda = device.type == "cuda" and torch.cuda.is_initialized()
            generator = torch.cuda.default_generators[device.index] if on_cuda else torch.default_generator
        elif generator is not torch.default_generator:
            self._forbid_reuse()  # the function may have made or seeded it before we first met it
        if generator not in self._watches:
            self._watches[generator] = _Watch(generator)
        # torch.manual_seed sets every device's generator, and only the CPU's is watched from the start.
        for watch in {self._watches[generator], self._watches[torch.default_generator]}:
            if watch.was_set():
                if repeats:
                    raise self._refusal("inside a loop's body, a branch or vmap")
                self._forbid_reuse()
                watch.stamp()
            elif torch_internals.is_newly_seeded(_state_of(watch.generator)):
                self._forbid_reuse()  # by the function, or as another thread's trace has left it
        self._watches[generator].has_drawn = True
        self._watches[generator].stamp()

    def verify(self) -> None:
        for watch in self._watches.values():
            if watch.was_set():
                if watch.has_drawn:
                    raise self._refusal("after a draw from it")
                self._forbid_reuse()  # it must be seeded on every call, whether or not a draw follows

    @contextmanager
    def drawing(self) -> Iterator[None]:
        """Around draws that a read carries out while the trace is still open."""
        self.verify()
        self.release()
        try:
            yield
        finally:
            for watch in self._watches.values():
                watch.stamp()

    @contextmanager
    def in_backward(self) -> Iterator[None]:
        """Around a backward function, which is traced long before its time. Its seeding is undone and refused."""
        watch = self._watches[torch.default_generator]
        before, was_set = _state_of(watch.generator), watch.was_set()
        try:
            yield
        finally:
            if watch.was_set() and _state_of(watch.generator) != before:
                _set_state(watch.generator, before if was_set else watch.expected)
                raise self._refusal("in a backward function")

    def release(self) -> None:
        for watch in self._watches.values():
            watch.unstamp()

    @staticmethod
    def _refusal(when: str) -> UnsupportedError:
        message = f"functrace cannot trace seeding a generator, or setting its state, {when}."
        return UnsupportedError(located(message, advice="Seed it before the call."))
