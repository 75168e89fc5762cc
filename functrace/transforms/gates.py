"""Derivatives that are symbolic zeros in some steps of a loop, or for one branch, only.

Python's own loops and branches do no work for the tangent of a constant, or the cotangent of an unused value.
One body for all steps, or one result for both branches, would multiply those zeros by slopes that may be
infinite. So rules mark them as `Absent`, and each derivative that they reach gets a bool beside it, its gate,
which says whether it is there. What comes from absent ones alone is set to zero before it meets anything else.
"""

from __future__ import annotations

import cmath
import enum
import functools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from functrace import primitives as p
from functrace.ir import (
    CPU,
    Atom,
    Builder,
    Effect,
    Equation,
    Literal,
    Origin,
    Program,
    TensorType,
    Var,
    building,
    current_builder,
    inline,
    replay,
    zeros,
)
from functrace.ir.program import Body, OperandLayout
from functrace.ir.types import INEXACT
from functrace.primitives.rules import Tangent, dense
from functrace.transforms.bodies import build_body, memoized, types_of
from functrace.transforms.flags import parts, place, present, select
from functrace.transforms.prune import prune_deeply, prune_nested

_GATE = TensorType((), torch.bool, CPU)


class Absent(Literal):
    """Zeros in place of a derivative, as a first carry or a body's result. `emit_gated` leaves none behind."""

    __slots__ = ()


def or_absent(derivative: Tangent, like: Atom) -> Atom:
    return Absent(0, like.type) if derivative is None else derivative


def filler(is_transposed: bool) -> Callable[[Tangent, Atom], Atom]:
    """Tangents that are going to be transposed need no gates: the cotangents of symbolic zeros are dropped."""
    return dense if is_transposed else or_absent


class _Presence(enum.IntEnum):
    """A carry, or a result of both branches, has the greatest of those of its values."""

    NO_DERIVATIVE, ALWAYS, SOMETIMES = range(3)


class _Gated(NamedTuple):
    """(inputs, the gates of those that are there sometimes) -> (outputs, a gate for each)"""

    program: Program
    presences: tuple[_Presence, ...]


def _need_gates(presences: Sequence[_Presence]) -> list[bool]:
    return [presence is _Presence.SOMETIMES for presence in presences]


class _Emitter:
    """Replays equations, following each derivative's gate. One that is always there has None."""

    def __init__(self, joint: bool) -> None:
        self.gates: dict[Atom, Atom | None] = {}
        self._joint = joint
        self._scaled: dict[Atom, Origin] = {}  # gated values that may be NaN in place of zero

    def presence(self, x: Atom) -> _Presence:
        if isinstance(x, Absent) or self.gates.get(x):
            return _Presence.SOMETIMES
        return _Presence.ALWAYS if x in self.gates else _Presence.NO_DERIVATIVE

    def gate(self, x: Atom) -> Atom:
        return self.gates.get(x) or Literal(not isinstance(x, Absent), _GATE)

    def follow(
        self, values: Sequence[Atom], presences: Sequence[_Presence], gates: Sequence[Tangent]
    ) -> None:
        for x, presence, gate in zip(values, presences, gates, strict=True):
            if presence is not _Presence.NO_DERIVATIVE:
                self.gates[x] = gate if presence is _Presence.SOMETIMES else None

    def masked(self, x: Atom) -> Atom:
        if x not in self._scaled:
            return zeros(x.type) if isinstance(x, Absent) else x
        builder = current_builder()
        outer, builder.origin = builder.origin, self._scaled[x]
        masked = p.where(p.broadcast_to(self.gate(x), x.shape, x.device), x, 0)
        builder.origin = outer
        return masked

    def _may_scale(self, x: Atom) -> bool:
        if x in self.gates or x.dtype not in INEXACT:
            return False
        return not isinstance(x, Literal) or not cmath.isfinite(x.value)

    def __call__(self, equation: Equation, operands: list[Atom]) -> Sequence[Atom]:
        gates = list(dict.fromkeys(self.gates[x] for x in operands if x in self.gates))
        if (layout := equation.layout) and (gates or _marks_absence(equation)):
            return self._nested(equation, layout, operands)
        if not gates:
            return replay(equation, operands)
        if self._joint and len(equation.outputs) > 1:  # some of its results are no derivatives
            gates.append(None)
        gate = None if None in gates else functools.reduce(operator.or_, gates)
        is_scaled = any(map(self._may_scale, operands)) or equation.primitive.nests
        if len(gates) == 1:
            is_scaled |= any(x in self._scaled for x in operands)
        results = replay(equation, operands if len(gates) == 1 else list(map(self.masked, operands)))
        self.gates.update(dict.fromkeys(results, gate))
        if gate is not None and is_scaled:
            self._scaled.update(dict.fromkeys(results, equation.origin))
        return results

    def _settled(
        self, bodies: Sequence[Body], layout: OperandLayout, inputs: Sequence[Atom]
    ) -> tuple[tuple[_Presence, ...], list[_Presence]]:
        """The presences of the bodies' inputs in any step, and those of their results."""
        given = tuple(map(self.presence, inputs))
        while True:
            results = (_gated(x.program, given, self._joint).presences for x in bodies if not x.is_test)
            found = [max(presences) for presences in zip(*results, strict=True)]
            fixed, carried, rows = parts(given, layout.consts, layout.carries)
            if (grown := (*fixed, *map(max, carried, found), *rows)) == given:
                return given, found
            given = grown

    def _nested(self, equation: Equation, layout: OperandLayout, operands: list[Atom]) -> Sequence[Atom]:
        """The gates of constants and stacks become constants. The others are the first carries, or results."""
        own, inputs = parts(operands, layout.own)
        given, found = self._settled(equation.bodies, layout, inputs)
        takes = parts(_need_gates(given), layout.consts, layout.carries)
        gives = takes[1] + _need_gates(found[layout.carries :])
        of_fixed, of_state, of_rows = parts(
            [*map(self.gate, select(inputs, _need_gates(given)))], sum(takes[0]), sum(takes[1])
        )
        # A stacked result is there if any of its rows is.
        of_stacks: list[Atom] = [Literal(False, _GATE)] * sum(gives[layout.carries :]) if layout.rows else []
        fixed, rest = parts([*map(self.masked, inputs)], layout.consts)

        def with_gates(body: Body) -> Program:
            def emit(*groups: list[Atom]) -> list[Atom]:
                of_fixed, of_rows, fixed, of_state, so_far, rest = groups
                if body.is_test:
                    return inline(body.program, fixed + rest)
                step = _gated(body.program, given, self._joint).program
                outputs, gates = parts(inline(step, fixed + rest + of_fixed + of_state + of_rows), len(found))
                carried, others = parts(select(gates, gives), len(of_state))
                return [*carried, *(map(operator.or_, so_far, others) if so_far else others), *outputs]

            types = [types_of(x) for x in (of_fixed, of_rows, fixed, of_state, of_stacks)]
            return build_body([*types, body.program.input_types[layout.consts :]], emit, body.program.name)

        nesting = equation.primitive.nesting
        params = equation.params | {body.name: with_gates(body) for body in equation.bodies}
        assert nesting and nesting.with_constant and nesting.with_carry
        for _ in of_fixed + of_rows:
            params |= nesting.with_constant(**params)
        # Each goes in front, which moves the carry that the next one belongs to.
        carried = select(range(len(gives)), gives)[: len(of_state + of_stacks)]
        for added, position in enumerate(reversed(carried)):
            params |= nesting.with_carry(like=position + added, **params)
        operands = [*own, *of_fixed, *of_rows, *fixed, *of_state, *of_stacks, *rest]
        gates, results = parts(equation.primitive.bind(operands, params), sum(gives))
        if not (layout.rows and layout.rows.length):  # the first carries may be the last
            found[: layout.carries] = parts(given, layout.consts, layout.carries)[1]
        self.follow(results, found, place(gates, gives))
        return results


@memoized
def _gated(body: Program, given: tuple[_Presence, ...], joint: bool) -> _Gated:
    emitter, takes = _Emitter(joint), _need_gates(given)
    presences: list[_Presence] = []

    def emit(inputs: list[Atom], gates: list[Atom]) -> list[Atom]:
        emitter.follow(inputs, given, place(gates, takes))
        results = inline(body, inputs, emitter)
        presences.extend(map(emitter.presence, results))
        return [*map(emitter.masked, results), *map(emitter.gate, results)]

    return _Gated(build_body([body.input_types, [_GATE] * sum(takes)], emit, body.name), tuple(presences))


def _marks_absence(equation: Equation) -> bool:
    return equation.primitive.nests and (
        any(isinstance(x, Absent) for x in equation.operands) or any(map(_has_absent, equation.subprograms))
    )


@memoized
def _has_absent(body: Program) -> bool:
    return any(isinstance(x, Absent) for x in body.outputs) or any(map(_marks_absence, body.equations))


def emit_gated(
    emit: Callable[[Sequence[Tangent]], Sequence[Tangent]], seeds: Sequence[Tangent], joint: bool = False
) -> list[Tangent]:
    """`emit(seeds)`, which derives from those. If `joint`, one equation may give both values and derivatives."""
    stand_ins = [
        Var(seed.type) for seed in filter(None, seeds)
    ]  # so that each derivative depends on a variable
    with building(Builder(current_builder().origin)) as builder:
        results = emit(place(stand_ins, present(seeds)))
    outputs = list(filter(None, results))
    own = {*stand_ins, *(x for equation in builder.equations for x in equation.outputs)}
    read = (*(x for equation in builder.equations for x in equation.operands), *outputs)
    outer = list({x: None for x in read if isinstance(x, Var) and x not in own})
    program = Program(stand_ins + outer, builder.equations, outputs)
    if _has_absent(program):
        given = (_Presence.ALWAYS,) * len(stand_ins) + (_Presence.NO_DERIVATIVE,) * len(outer)
        program = _gated(program, given, joint).program
        program = prune_deeply(program.replace(outputs=program.outputs[: len(outputs)]))
    return place(inline(program, [*filter(None, seeds), *outer]), present(results))


def gates_apart(equation: Equation) -> list[Equation]:
    """A loop or a branch as one for its gates, which are not linear in anything, and one for the rest."""
    if not equation.layout:
        return [equation]
    bodies = {body.name: _with_gates_apart(body.program) for body in equation.bodies}
    equation = equation.replace(params=equation.params | bodies)
    are_gates = [x.dtype == torch.bool for x in equation.outputs]
    if not any(are_gates):
        return [equation]
    gates = prune_nested(equation, are_gates)
    if gates.effects - {Effect.CHECK} or any(x.dtype in INEXACT for x in gates.outputs):
        return [equation]
    return [
        gates,
        equation.replace(outputs=[Var(x.type) if x in gates.outputs else x for x in equation.outputs]),
    ]


@memoized
def _with_gates_apart(body: Program) -> Program:
    if not any(equation.layout for equation in body.equations):
        return body
    return body.replace(equations=[x for equation in body.equations for x in gates_apart(equation)])
