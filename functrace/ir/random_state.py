"""Saving and restoring the generators that a list of equations draws from."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch

from functrace.ir import Effect, Equation


def generators_of(equations: Iterable[Equation]) -> list[torch.Generator]:
    found: dict[torch.Generator, None] = {}
    for equation in equations:
        if Effect.RANDOM not in equation.effects:
            continue
        for program in equation.subprograms:
            found.update(dict.fromkeys(generators_of(program.equations)))
        if generators := equation.primitive.generators:
            found.update(dict.fromkeys(generators(**equation.params)))
        found[torch.default_generator] = None
        for device in {output.device for output in equation.outputs if output.device.type == "cuda"}:
            found[torch.cuda.default_generators[device.index]] = None
    return list(found)


class Rewinds(threading.local):
    """Counts the times that functrace itself sets a generator, which a trace must not take for seeding."""

    _total = 0
    _own = 0

    def _count(self) -> None:
        Rewinds._total += 1
        self._own += 1

    def set_state(self, generator: torch.Generator, state: torch.Tensor) -> None:
        self._count()
        generator.set_state(state)
        self._count()  # another thread may have looked in between

    def on_other_threads(self) -> int:
        return Rewinds._total - self._own


REWINDS = Rewinds()


class RandomState:
    """The states that some generators had when this was made."""

    def __init__(self, generators: Iterable[torch.Generator]) -> None:
        self._states = {generator: generator.get_state() for generator in generators}

    def restore(self) -> None:
        for generator, state in self._states.items():
            REWINDS.set_state(generator, state)

    @contextmanager
    def replayed(self) -> Iterator[None]:
        """Draw the same numbers again, and leave the generators where they were."""
        now = RandomState(self._states)
        self.restore()
        try:
            yield
        finally:
            now.restore()
