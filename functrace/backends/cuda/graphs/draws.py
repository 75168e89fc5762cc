"""Generator states that pass from a forward graph to a backward one, which repeats the draws.

During a capture, torch counts a generator's offset from the graph's start. A replay adds the offset that the
generator then has. So a state that leaves a graph is made absolute, and one that enters is made relative.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import torch

from functrace import primitives as p
from functrace.ir import CPU, Atom, Effect, Program
from functrace.ir.random_state import generator_of, generators_of
from functrace.torch_internals import philox_state, seed_and_offset


def passing_states(program: Program, device: torch.device) -> set[Atom]:
    """The inputs and outputs that are states of the device's own generator, and that a graph can take or give."""
    found: set[Atom] = set()
    for equation in program.equations:
        is_read = not equation.operands and set(generators_of([equation])) == {CPU, device}
        if is_read and all(x.device == CPU for x in equation.outputs):
            found.update(equation.outputs)
    # A replay has one offset to start from, so it cannot both repeat old draws and make new ones.
    if Effect.RANDOM not in program.effects:
        found.update(x for x in program.inputs if x.device == CPU and x.shape and x.dtype == torch.uint8)
        for equation in program.equations:
            found.difference_update(equation.operands[equation.primitive.repeats_draw :])
    return found


class Fixed:
    """One call's values on the host, as a capture fixes them: numbers, and states relative to the earliest."""

    def __init__(self, tensors: Sequence[torch.Tensor], device: torch.device) -> None:
        self._tensors, self._device = tensors, device
        states = {position: seed_and_offset(x) for position, x in enumerate(tensors) if x.dim()}
        self._start = seed, start = min(states.values(), default=(0, 0))
        self._relative = {i: (x - seed, offset - start) for i, (x, offset) in states.items()}
        self.values: list[Any] = [self._relative.get(i) or x.item() for i, x in enumerate(tensors)]

    def during_capture(self) -> list[torch.Tensor]:
        if not self._relative:
            return list(self._tensors)
        generator = generator_of(self._device)
        seed, _ = seed_and_offset(generator.get_state())
        # torch gives a replay the generator's state only if the graph moves it on.
        generator.set_state(philox_state(seed, 4))
        states = {i: philox_state(seed + x, offset) for i, (x, offset) in self._relative.items()}
        return [states.get(position, x) for position, x in enumerate(self._tensors)]

    def during_replay(self) -> contextlib.AbstractContextManager[None]:
        if not self._relative:
            return contextlib.nullcontext()
        return p.drawing_from(philox_state(*self._start), self._device)


def absolute(states: Sequence[torch.Tensor], device: torch.device) -> list[torch.Tensor]:
    """The states that were read during a capture, for a replay that starts now."""
    seed, start = seed_and_offset(generator_of(device).get_state())
    return [philox_state(seed, start + seed_and_offset(state)[1]) for state in states]
