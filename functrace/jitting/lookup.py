"""One call's search among the traces for its key: the values that it has read, and the work that this has taken."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

import torch

from functrace import backends
from functrace.ir import CPU, Atom, Effect, Equation, Program
from functrace.ir.symbols import Binding
from functrace.state.unpacking import Unpacked
from functrace.tracing.reads import Guard, digest

# In the units of `backends.work`: an equation that a guard evaluates, a place that one compares, and an operand.
_EVALUATION_COST, _PLACE_COST, _OPERAND_COST = 8000, 50, 2000

# A guard's subject, and the digest of a value.
Read = tuple[str, int]
# Of guards on numbers, by their program and its operands.
_Results = dict[tuple[object, ...], list[torch.Tensor]]


def _on_numbers(equations: Sequence[Equation]) -> Program | None:
    """A program with all their results, if they are pure and take only 0-dim tensors on the CPU."""
    outputs = [var for equation in equations for var in equation.outputs]
    made = set(outputs)
    inputs = dict.fromkeys(x for equation in equations for x in equation.variables if x not in made)
    is_pure = all(equation.effects <= {Effect.CHECK} for equation in equations)
    if not (equations and is_pure) or any(x.shape or x.device != CPU for x in (*inputs, *outputs)):
        return None
    return Program(inputs, equations, outputs)


def _holds_like_others(
    guard: Guard, kind: int, program: Program, values: dict[Atom, torch.Tensor], known: _Results
) -> bool:
    """An optimizer takes the same branch for each parameter, from counts that are mostly equal."""
    key = kind, *[repr(values[var].item()) for var in program.inputs]
    if key in known:
        values.update(zip(program.outputs, known[key], strict=True))
        return guard.test(values)
    holds = guard.holds(values)
    known[key] = [values[var] for var in program.outputs]
    return holds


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

    @functools.cached_property
    def _formulas(self) -> list[tuple[int, Program] | None]:
        """For each guard that only computes with numbers, its program, and a number that equal programs share."""
        numbers: dict[Program, int] = {}
        programs = (_on_numbers(guard.equations) for guard in self._guards)
        return [None if x is None else (numbers.setdefault(x, len(numbers)), x) for x in programs]

    def first_failure(self, values: dict[Atom, torch.Tensor], lookup: Lookup) -> Guard | None:
        count = 0
        known: _Results = {}
        for number, (guard, formula) in enumerate(zip(self._guards, self._formulas, strict=True), 1):
            if not (_holds_like_others(guard, *formula, values, known) if formula else guard.holds(values)):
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
