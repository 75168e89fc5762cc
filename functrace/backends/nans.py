"""Running a program one equation at a time, to learn which one made a NaN.

Each value that holds a NaN carries the blame for it. Only a NaN that reaches a result is reported, since
derivative rules and users alike make some that a `where` then drops. The program runs once, so its draws and
other effects are those of an ordinary call.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from functrace import primitives as p
from functrace.backends.driver import add_line
from functrace.ir import Atom, Equation, Literal, Program
from functrace.ir.builder import expansion, inline, rewrite
from functrace.ir.evaluate import CheckFailure, CompiledProgram, run_equations, value_of
from functrace.ir.origin import located
from functrace.ir.program import Body
from functrace.ir.strides import Strides
from functrace.ir.substitution import evaluated
from functrace.ir.types import INEXACT


class _Blame(NamedTuple):
    """Of several, the least is reported: one that made a NaN before one that was given it, then the earliest."""

    was_given: bool
    time: int
    message: str


Blames = list[_Blame | None]
# Each loop around an equation, and the step that it is at.
Loops = tuple[tuple[Equation, int], ...]


def _has_nan(x: torch.Tensor) -> bool:
    return x.dtype in INEXACT and not x.is_meta and bool(x.isnan().any())


def _least(blames: Iterable[_Blame | None]) -> _Blame | None:
    return min(filter(None, blames), default=None)


def _message(what: str, equation: Equation, loops: Loops, advice: str = "") -> str:
    origin = equation.origin
    where = "the backward pass of this line" if origin.backward and not origin.recomputed else "this line"
    around = (
        f"That was in step {step} of the {loop.primitive.name}"
        + (f" at {loop.origin.location}." if loop.origin.location else ".")
        for loop, step in reversed(loops)
    )
    return located(f"{what} in {where}:", origin.location, "\n".join(filter(None, [*around, advice])))


def _spelled(equation: Equation, operands: Sequence[torch.Tensor], made: torch.Tensor, output: Atom) -> str:
    """Such as "div(0.0, 0.0) made a NaN at index [2] of f32[3]"."""
    index = made.nonzero()[0].tolist()
    call = equation.primitive.name
    if equation.primitive.elementwise:
        call += f"({', '.join(f'{x[tuple(index)].item():.6g}' for x in operands)})"
    place = f" at index {index} of {output.type}" * bool(index)
    return f"{call} made a NaN{place}"


def _reaching(equation: Equation, operands: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """For each operand of an elementwise equation, where it passes a NaN on."""
    masks = [x.isnan() for x in operands]
    if equation.primitive is p.where:
        masks[1:] = masks[1] & operands[0], masks[2] & ~operands[0]
    return masks


def _inlined(equation: Equation, operands: list[Atom]) -> Sequence[Atom]:
    """A function with a custom rule has lines of its own."""
    if equation.primitive.nests and equation.primitive.run is None:
        return inline(expansion(equation), operands, _inlined)
    return equation.primitive.bind(operands, equation.params)


def _run_plain(equation: Equation, values: dict[Atom, torch.Tensor]) -> None:
    try:
        run_equations([equation], values)
    except Exception as error:
        if not isinstance(error.__context__, CheckFailure):  # which has its line already
            add_line(error, equation)
        raise


class _Watcher:
    def __init__(self) -> None:
        self._clock = itertools.count()
        self._prepared: dict[int, tuple[Program, Program, dict[Atom, Equation]]] = {}

    def _prepare(self, given: Program) -> tuple[Program, dict[Atom, Equation]]:
        """The program to run, and the last reader of each value that it need not return."""
        if id(given) not in self._prepared:
            program = rewrite(given, _inlined)
            last = {x: equation for equation in program.equations for x in equation.variables}
            kept = set(program.outputs)
            self._prepared[id(given)] = given, program, {x: e for x, e in last.items() if x not in kept}
        return self._prepared[id(given)][1:]

    def run(
        self, program: Program, operands: Sequence[torch.Tensor], given: Blames, loops: Loops = ()
    ) -> tuple[list[torch.Tensor], Blames]:
        program, last_reader = self._prepare(program)
        values: dict[Atom, torch.Tensor] = dict(zip(program.inputs, operands, strict=True))
        blames: dict[Atom, _Blame | None] = {}
        unexplained = set()
        for var, operand, blame in zip(program.inputs, operands, given, strict=True):
            if _has_nan(operand):
                blames[var] = blame
                unexplained.update([] if blame else [var])
        for equation in program.equations:
            for x in equation.operands:
                if x in unexplained or (isinstance(x, Literal) and x.value != x.value):
                    blames[x] = self._given(x, equation, loops)
                    unexplained.discard(x)
            incoming = [blames.get(x) for x in equation.operands]
            if (nesting := equation.primitive.nesting) and not nesting.with_carry:
                found = self._run_unfollowed(equation, values, incoming, loops)
            elif nesting:
                found = self._run_nested(equation, values, incoming, loops)
            else:
                _run_plain(equation, values)
                found = [self._blame(equation, values, y, incoming, loops) for y in equation.outputs]
            blames.update(zip(equation.outputs, found, strict=True))
            for x in equation.variables:
                if last_reader.get(x) is equation:
                    values.pop(x, None)
        return [value_of(x, values) for x in program.outputs], [blames.get(x) for x in program.outputs]

    def _given(self, atom: Atom, reader: Equation, loops: Loops) -> _Blame:
        what = f"A NaN was already in an argument or a constant, {atom.type}, which was first read"
        return _Blame(True, next(self._clock), _message(what, reader, loops))

    def _blame(
        self,
        equation: Equation,
        values: dict[Atom, torch.Tensor],
        output: Atom,
        incoming: Blames,
        loops: Loops,
    ) -> _Blame | None:
        if not _has_nan(values[output]):
            return None
        operands, made = [value_of(x, values) for x in equation.operands], values[output].isnan()
        if equation.primitive.elementwise:
            masks = [mask & made for mask in _reaching(equation, operands)]
            incoming = [blame for blame, mask in zip(incoming, masks, strict=True) if blame and mask.any()]
            for mask in masks:
                made = made & ~mask
        elif any(incoming):
            return _least(incoming)
        earlier = _least(incoming)
        if (earlier and not earlier.was_given) or not made.any():
            return earlier
        advice = "An operand was infinite." if any(x.isinf().any() for x in operands) else ""
        message = _message(_spelled(equation, operands, made, output), equation, loops, advice)
        return _Blame(False, next(self._clock), message)

    def _run_unfollowed(
        self, equation: Equation, values: dict[Atom, torch.Tensor], incoming: Blames, loops: Loops
    ) -> Blames:
        """Where values pass between bodies out of sight, each NaN has the least blame that has left a body."""
        least = _least(incoming)

        def watched(body: Body) -> CompiledProgram:
            def run(operands: Sequence[torch.Tensor]) -> list[torch.Tensor]:
                nonlocal least
                results, found = self.run(body.program, operands, [least] * len(operands), loops)
                least = _least([least, *found])
                return results

            return CompiledProgram(body.program, run)

        bodies = {body.name: watched(body) for body in equation.bodies}
        run_equations([equation.replace(params=equation.params | bodies)], values)
        return [least if _has_nan(values[x]) else None for x in equation.outputs]

    def _run_nested(
        self, equation: Equation, values: dict[Atom, torch.Tensor], incoming: Blames, loops: Loops
    ) -> Blames:
        """The blame for a carry goes from step to step, and that for a stack is the least of its rows'."""
        layout = equation.layout
        assert layout is not None, f"{equation} has no operand layout"
        start, carries = layout.own + layout.consts, layout.carries
        rows = evaluated(layout.rows)
        state, steps = list(incoming), itertools.count(rows.first, rows.step) if rows else itertools.count()
        others: Blames = [None] * (len(equation.outputs) - carries)

        def watched(body: Body) -> CompiledProgram:
            def run(operands: Sequence[torch.Tensor]) -> list[torch.Tensor]:
                inside = (*loops, (equation, next(steps))) if body.is_step else loops
                results, found = self.run(body.program, operands, state[layout.own :], inside)
                if not body.is_test:
                    state[start : start + carries] = found[:carries]
                    others[:] = map(_least, zip(others, found[carries:], strict=True))
                return results

            return CompiledProgram(body.program, run)

        bodies = {body.name: watched(body) for body in equation.bodies}
        run_equations([equation.replace(params=equation.params | bodies)], values)
        return state[start : start + carries] + others


def run_watching_nans(
    program: Program, operands: Sequence[torch.Tensor], strides: Sequence[Strides | None] | None
) -> list[torch.Tensor]:
    """What the compiled program would return, unless one of its equations leaves a NaN in that."""
    with torch.no_grad():
        outputs, blames = _Watcher().run(program, operands, [None] * len(operands))
        if blame := _least(blames):
            raise FloatingPointError(blame.message)
        return [
            (x.new_empty(x.shape) if wanted is None else x.new_empty_strided(x.shape, wanted)).copy_(x)
            for x, wanted in zip(outputs, evaluated(strides) or [None] * len(outputs), strict=True)
        ]
