"""Noticing that the traced function has seeded a generator, which no torch hook reports.

Draws are deferred until the program runs, so they would all see the last seed. Seeding before the first
draw is therefore right as long as the function runs on every call, and any later seeding is refused.

A stamp on a generator's state exposes a return to an earlier state. The CPU's stamp changes no number, so it is
there from the start. A GPU's moves the offset, so it only comes with the first draw, and until then the calls
of `torch.cuda.manual_seed` and the like are reported.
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
from functrace.ir.types import CPU, is_absent

_STAMPS = itertools.count(1)


def _state_of(generator: torch.Generator) -> bytes:
    with torch_internals.without_torch_function():
        state = generator.get_state()
        return ctypes.string_at(state.data_ptr(), state.numel())


def _set_state(generator: torch.Generator, state: bytes) -> None:
    with torch_internals.without_torch_function():
        REWINDS.set_state(generator, torch.frombuffer(bytearray(state), dtype=torch.uint8))


def _default_generator(device: torch.device) -> torch.Generator:
    """The CPU's stands in for one that cannot be watched."""
    can_watch = torch_internals.has_default_generator(device) and not is_absent(device)
    return torch_internals.default_generator(device if can_watch else CPU)


class _Watch:
    """One generator."""

    def __init__(self, generator: torch.Generator) -> None:
        self.generator = generator
        self.has_drawn = False
        self._rewinds = REWINDS.on_other_threads()
        self._plain = self.expected = _state_of(generator)
        self._seen = [self._plain]  # a set would hash each of these long states
        self._seed = generator.initial_seed()
        # A stamp would undo the draws that another thread makes meanwhile.
        is_safe = torch_internals.is_newly_seeded(self._plain) or threading.active_count() == 1
        if is_safe and generator.device == CPU:
            self._stamp(self._plain)

    def stamp(self) -> None:
        self._rewinds = REWINDS.on_other_threads()
        self._stamp(_state_of(self.generator))

    def _stamp(self, now: bytes) -> None:
        if now != self.expected:
            self._plain, self._seed = now, self.generator.initial_seed()
        may_stamp = self.has_drawn or self.generator.device == CPU
        self.expected = torch_internals.stamped_state(self._plain, next(_STAMPS)) if may_stamp else now
        self._seen += now, self.expected
        _set_state(self.generator, self.expected)

    def unstamp(self) -> None:
        if self.is_stamped and _state_of(self.generator) == self.expected:
            _set_state(self.generator, self._plain)

    @property
    def is_stamped(self) -> bool:
        return self.expected != self._plain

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
        self._seeded: set[str] = set()  # the types of device that were seeded since the last draw there
        self._drawn: dict[str, _Watch] = {}  # for each type of device, the default generator of the last draw
        if torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing():
            self._watch(_default_generator(torch.device("cuda", torch.cuda.current_device())))

    def _watch(self, generator: torch.Generator) -> _Watch:
        if generator not in self._watches:
            self._watches[generator] = _Watch(generator)
        return self._watches[generator]

    def note_seeding(self, device_type: str) -> None:
        """The function is about to set the default generator of such a device, perhaps to the state that it has."""
        watch = self._drawn.get(device_type)
        if watch and not (watch.is_stamped and watch.generator.device.type == device_type):
            raise self._refusal("after a draw from it")
        self._seeded.add(device_type)
        self._forbid_reuse()

    def before_draw(self, generator: torch.Generator | None, device: torch.device, repeats: bool) -> None:
        """`repeats` says that the draw stands for many, as in a loop's body or under vmap."""
        self.verify()
        default = _default_generator(device)
        own, host = self._watch(generator or default), self._watches[torch.default_generator]
        if own.generator is default:
            self._drawn[device.type] = own
        else:
            self._forbid_reuse()  # the function may have made or seeded it before we first met it
        # torch.manual_seed sets every device's generator, and only on the CPU's does that always show.
        changed = [watch for watch in {own, host} if watch.was_set()]
        if repeats and (changed or device.type in self._seeded):
            raise self._refusal("inside a loop's body, a branch or vmap")
        self._seeded.discard(device.type)
        # A new seed with no stamp is the function's, or is as another thread's trace has left it.
        if changed or torch_internals.is_newly_seeded(_state_of(host.generator)):
            self._forbid_reuse()
        for watch in changed:
            watch.stamp()
        own.has_drawn = True
        own.stamp()
        if not own.is_stamped:  # `fork_rng` and `torch.manual_seed` will show on the CPU's
            host.has_drawn = True
            host.stamp()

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
        before = {watch: (_state_of(watch.generator), watch.was_set()) for watch in self._watches.values()}
        try:
            yield
        finally:
            changed = [
                x for x, (state, _) in before.items() if x.was_set() and _state_of(x.generator) != state
            ]
            for watch in changed:
                state, was_set = before[watch]
                _set_state(watch.generator, state if was_set else watch.expected)
            if changed:
                raise self._refusal("in a backward function")

    def release(self) -> None:
        for watch in self._watches.values():
            watch.unstamp()

    @staticmethod
    def _refusal(when: str) -> UnsupportedError:
        message = f"functrace cannot trace seeding a generator, or setting its state, {when}."
        return UnsupportedError(located(message, advice="Seed it before the call."))
