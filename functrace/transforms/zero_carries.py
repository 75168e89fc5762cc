"""Derivatives in a loop's carry that are symbolic zeros in some steps only.

An unrolled loop does no work for the tangent of a constant first carry, or for the cotangent of an unused last
one. A loop has one body for all steps, which would multiply those zeros by slopes that may be infinite. So each
such carry gets a bool beside it, its gate, which says whether it is there in this step. What comes from absent
carries alone is set to zero before it meets anything else.
"""

from __future__ import annotations

import cmath
import functools
import itertools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import torch

from functrace import primitives as p
from functrace.ir import CPU, Atom, Equation, Literal, Program, TensorType, inline, replay
from functrace.ir.program import dependents
from functrace.ir.types import INEXACT
from functrace.transforms.flags import Flags, either, parts, select
from functrace.transforms.nested import build_body

_GATE = TensorType((), torch.bool, CPU)


class Gated(NamedTuple):
    """A body whose first carries are the `gates`, and which of the old body's results a derivative reaches."""

    body: Program
    gates: list[Atom]
    reached: Flags


class _Emitter:
    """Replays a body, following each derivative's gate. One that is there in every step has None."""

    def __init__(self, gates: dict[Atom, Atom | None], joint: bool) -> None:
        self.gates, self._joint = gates, joint
        self.has_masked = False
        self._scaled: set[Atom] = set()  # gated values that may be NaN in place of zero

    def masked(self, x: Atom) -> Atom:
        if x not in self._scaled:
            return x
        self.has_masked = True
        return p.where(p.broadcast_to(self.gates[x], x.shape, x.device), x, 0)  # type: ignore[arg-type]

    def _may_scale(self, x: Atom) -> bool:
        if x in self.gates or x.dtype not in INEXACT:
            return False
        return not isinstance(x, Literal) or not cmath.isfinite(x.value)

    def __call__(self, equation: Equation, operands: list[Atom]) -> Sequence[Atom]:
        gates = list(dict.fromkeys(self.gates[x] for x in operands if x in self.gates))
        if not gates:
            return replay(equation, operands)
        if self._joint and len(equation.outputs) > 1:  # some of its results are no derivatives
            gates.append(None)
        gate = None if None in gates else functools.reduce(operator.or_, gates)
        is_scaled = any(map(self._may_scale, operands)) or equation.primitive.nests
        if len(gates) == 1:
            is_scaled |= not self._scaled.isdisjoint(operands)
        results = replay(equation, operands if len(gates) == 1 else list(map(self.masked, operands)))
        self.gates.update(dict.fromkeys(results, gate))
        if gate is not None and is_scaled:
            self._scaled.update(results)
        return results


def gated(
    body: Program,
    consts: int,
    derivatives: Flags,
    first: Flags,
    length: int | None,
    joint: bool = False,
) -> Gated:
    """`derivatives` marks the inputs that are tangents or cotangents, and `first` the carries that start as one.

    A `joint` body also computes the values that they are derivatives of. A `length` of None is any.
    """
    carries = len(first)
    fixed, carried, rows = parts(derivatives, consts, carries)

    @functools.cache
    def reached_from(state: Flags) -> Flags:
        reached = dependents(body.equations, select(body.inputs, (*fixed, *state, *rows)))
        return tuple(output in reached for output in body.outputs)

    states, last = set(), first
    for step in itertools.count():
        if last not in states and length is not None and step >= length:
            break
        if last in states:  # it goes round from here on, and any state of the round may be the last
            cycle = [last]
            while (following := reached_from(cycle[-1])[:carries]) != last:
                cycle.append(following)
            last = functools.reduce(either, cycle)
            break
        states.add(last)
        last = reached_from(last)[:carries]
    stacked = functools.reduce(either, map(reached_from, states), (False,) * len(body.outputs))[carries:]
    comes_and_goes = [flag and not all(state[i] for state in states) for i, flag in enumerate(carried)]
    unchanged = Gated(body, [], last + stacked)
    if not any(comes_and_goes):
        return unchanged
    emitter = _Emitter({}, joint)

    def emit(fixed: list[Atom], gates: list[Atom], rest: list[Atom]) -> list[Atom]:
        emitter.gates.update(dict.fromkeys(select(fixed + rest, derivatives)))
        emitter.gates.update(zip(select(rest, comes_and_goes), gates, strict=True))
        results = inline(body, fixed + rest, emitter)
        following = [
            emitter.gates.get(x) or Literal(x in emitter.gates, _GATE)
            for x in select(results, comes_and_goes)
        ]
        return following + list(map(emitter.masked, results))

    types = parts(body.input_types, consts)
    program = build_body([types[0], [_GATE] * sum(comes_and_goes), types[1]], emit)
    if not emitter.has_masked:
        return unchanged
    return Gated(program, [Literal(flag, _GATE) for flag in select(first, comes_and_goes)], unchanged.reached)
