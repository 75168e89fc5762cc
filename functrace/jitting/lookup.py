"""One call's search among the traces for its key: the values that it has read, and the work that this has taken."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

import torch

from functrace import backends
from functrace.ir import Atom
from functrace.ir.symbols import Binding
from functrace.state.unpacking import Unpacked
from functrace.tracing.reads import Guard, digest

# In the units of `backends.work`: an equation that a guard evaluates, a place that one compares, and an operand.
_EVALUATION_COST, _PLACE_COST, _OPERAND_COST = 8000, 50, 2000

# A guard's subject, and the digest of a value.
Read = tuple[str, int]


class Reads:
    """The guards on the values that one trace has read."""

    def __init__(self, guards: Sequence[Guard]) -> None:
        self._guards = guards

    @functools.cached_property
    def costs(self) -> list[int]:
        """Of checking none of the guards, the first, the first two, and so on."""
        each = (backends.work(guard.equations, _EVALUATION_COST) for guard in self._guards)
        return list(itertools.accumulate(each, initial=0))

    @functools.cached_property
    def expected(self) -> list[Read]:
        return [(guard.subject, digest(guard.seen)) for guard in self._guards if guard.seen is not None]

    def first_failure(self, values: dict[Atom, torch.Tensor], lookup: Lookup) -> Guard | None:
        count = 0
        for number, guard in enumerate(self._guards, 1):
            if not guard.holds(values):
                lookup.work += self.costs[number]
                if guard.atom is not None:
                    lookup.reads = (*self.expected[:count], (guard.subject, digest(values[guard.atom])))
                return guard
            count += guard.atom is not None
        return None


class Lookup:
    __slots__ = ("binding", "numbers", "reads", "unpacked", "work")

    def __init__(self, numbers: tuple[int, ...] = (), unpacked: Unpacked | None = None) -> None:
        self.unpacked = unpacked
        self.numbers = numbers  # the call's sizes, if its key leaves them out
        self.binding: Binding | None = None  # for the trace that has fitted, if that has symbols
        self.reads: tuple[Read, ...] = ()  # the first that this call makes
        self.work = 0  # if no trace has fitted

    def note_attempt(self, places: int, operands: int) -> None:
        self.work += _PLACE_COST * places + _OPERAND_COST * operands

    def rules_out(self, reads: Reads) -> bool:
        """Whether a trace has seen another value at one of the reads that this call is known to make."""
        for known, expected in zip(self.reads, reads.expected, strict=False) if self.reads else ():
            if known != expected:
                return known[0] == expected[0]
        return False
