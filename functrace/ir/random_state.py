"""Which generators a list of equations draws from, and saving and restoring their states."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch

from functrace import torch_internals
from functrace.ir import CPU, Effect, Equation, TensorType
from functrace.ir.types import is_absent

# A device stands for its default generator. That is only looked up to run a program, so the device may be absent.
Source = torch.Generator | torch.device


def generator_of(source: Source) -> torch.Generator:
    return torch_internals.default_generator(source) if isinstance(source, torch.device) else source


def set_state(generator: torch.Generator, state: torch.Tensor) -> None:
    """Through an alias on CUDA, since setting the generator itself makes cuDNN seed an RNN's dropout again."""
    (generator.graphsafe_get_state() if generator.device.type == "cuda" else generator).set_state(state)


def state_type(source: Source) -> TensorType:
    """Every generator gives its state on the CPU."""
    device = source if isinstance(source, torch.device) else source.device
    # Reading the state would start the driver, and is refused while a graph is captured.
    if device.type in ("cuda", "xpu") or is_absent(device):
        return TensorType((torch_internals.PHILOX_BYTES,), torch.uint8)
    with torch_internals.untraced():
        return TensorType.of(generator_of(source).get_state())


def generators_of(equations: Iterable[Equation]) -> list[Source]:
    found: dict[Source, None] = {}
    for equation in equations:
        if Effect.RANDOM not in equation.effects:
            continue
        for program in equation.subprograms:
            found.update(dict.fromkeys(generators_of(program.equations)))
        if generators := equation.primitive.generators:
            found.update(dict.fromkeys(generators(**equation.params)))
        found.update(dict.fromkeys([CPU, *(output.device for output in equation.outputs)]))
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
        set_state(generator, state)
        self._count()  # another thread may have looked in between

    def on_other_threads(self) -> int:
        return Rewinds._total - self._own


REWINDS = Rewinds()


class RandomState:
    """The states that some generators had when this was made."""

    def __init__(self, sources: Iterable[Source]) -> None:
        self._states = {generator: generator.get_state() for generator in map(generator_of, sources)}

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
