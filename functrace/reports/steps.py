"""The steps of a call, and the flow of values between them."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from functrace.ir import Location, TensorType
from functrace.ir.printer import routine_last

Phase = Literal["forward", "backward", "recomputed"]
_MOST_TYPES = 24


def listed(items: Iterable[object]) -> str:
    return ", ".join(map(str, items)) or "()"


def listed_types(types: Sequence[TensorType]) -> str:
    """A launch over many tensors has each type once, as in "f32[768]*48"."""
    if len(types) <= _MOST_TYPES:
        return listed(types)
    return listed(str(type) + f"*{count}" * (count > 1) for type, count in collections.Counter(types).items())


def counted(names: Iterable[str]) -> list[str]:
    """Each name once, as in ["tanh", "mul*2"]."""
    counts = collections.Counter(routine_last(names))
    return [name + f"*{count}" * (count > 1) for name, count in counts.items()]


@dataclass(frozen=True)
class KernelReport:
    """One launch of a generated kernel. `source` compiles on its own."""

    name: str
    schedule: str
    source: str
    primitives: tuple[str, ...]
    reads: tuple[TensorType, ...]
    writes: tuple[TensorType, ...]
    lines: tuple[Location, ...]

    def __str__(self) -> str:
        work = " ".join(counted(self.primitives)) + (f"  # {listed(self.lines)}" if self.lines else "")
        return f"kernel {self.name}: {listed_types(self.reads)} -> {listed_types(self.writes)}\n    {work}"


@dataclass(frozen=True)
class ValueReport:
    """A value, by the primitive and the line that made it. As a step, it is a call of torch.

    `times` is how often a recomputed value is computed again, on average if it is in a loop.
    """

    primitive: str
    types: tuple[TensorType, ...]
    line: Location | None
    times: float = 1
    note: str = ""

    def __str__(self) -> str:
        notes = [self.note, f"{self.times:.3g} times" if self.times != 1 else ""]
        text = ", ".join(filter(None, [f"{self.primitive} -> {listed(self.types)}", *notes]))
        return text + (f"  # {self.line}" if self.line else "")


@dataclass(frozen=True)
class Node:
    """A step in its place. Nodes are equal if they do the same work, as those of two like layers do."""

    step: KernelReport | ValueReport
    phase: Phase
    bodies: tuple[Block, ...]
    # Its position among all the steps, and those of the steps in its block whose results it reads.
    number: int = field(compare=False)
    sources: tuple[int, ...] = field(compare=False)


class Block(NamedTuple):
    """The steps of the whole call, or of the body of a loop or a branch."""

    name: str
    runs: int
    nodes: tuple[Node, ...]

    def walk(self) -> Iterator[Node]:
        for node in self.nodes:
            yield node
            for body in node.bodies:
                yield from body.walk()
