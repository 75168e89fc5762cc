"""`passes`: how a `sweep` runs, as loops over the same steps that go forwards and backwards in turn.

The operands are the number of steps, the constants, then the first carries of each pass. A pass's body maps the
constants, its carries and the values that it reads from the tape to its next carries and the values that it
writes there. The tape has a column for each such value, and is allocated once the number of steps is known.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from functrace.ir import Atom, Effect, Equation, Primitive, Program, TensorType, Var
from functrace.ir.evaluate import evaluate
from functrace.ir.primitive import Nesting
from functrace.ir.program import Body, OperandLayout, dependents
from functrace.ir.random_state import RandomState, Source, generator_of, set_state
from functrace.ir.substitution import evaluated
from functrace.ir.types import require
from functrace.transforms import nested
from functrace.transforms.bodies import build_body, memoized, types_of
from functrace.transforms.flags import Flags, parts


class Pass(NamedTuple):
    """Odd passes go from the last step to the first."""

    carries: int
    columns: tuple[int, ...]  # those that it reads, numbered in the order in which the passes write them


@memoized
def pass_numbers(body: Program, backward: Flags) -> tuple[int, ...]:
    """For each carry of a sweep, the first pass in its direction that can compute it."""
    numbers = tuple(map(int, backward))
    while True:
        known: dict[Atom, int] = dict(
            zip(body.inputs[len(body.inputs) - len(backward) :], numbers, strict=True)
        )
        for equation in body.equations:
            latest = max((known.get(x, 0) for x in equation.operands), default=0)
            known.update(dict.fromkeys(equation.outputs, latest))
        needed = (max(known.get(x, 0), number) for x, number in zip(body.outputs, numbers, strict=True))
        grown = tuple(number + (number + flag) % 2 for number, flag in zip(needed, backward, strict=True))
        if grown == numbers:
            return numbers
        require(max(grown) <= len(backward), "the two directions of a sweep depend on each other")
        numbers = grown


def _is_small_view(equation: Equation) -> bool:
    """Whether its operand takes no more room on the tape than it would."""
    if not nested.is_view(equation):
        return False
    return equation.operands[0].type.numel <= equation.outputs[0].type.numel


class _Division:
    """A sweep's body, with each equation in the first pass that needs it. Later passes read its results."""

    def __init__(self, body: Program, consts: int) -> None:
        self._body, self._producers = body, body.producers()
        drawn = [x for e in body.equations if e.effects - {Effect.CHECK} for x in e.outputs]
        self._varying = dependents(body.equations, [*body.inputs[consts:], *drawn])
        self.homes: dict[Atom, int] = {}  # the pass that has each value
        self.placed: set[Equation] = set()

    def add_pass(
        self, number: int, carries: Sequence[Var], results: Sequence[Atom], effects: Sequence[Equation]
    ) -> tuple[list[Equation], list[Var]]:
        """Its equations, and the values that it reads from earlier passes."""
        self.homes.update(dict.fromkeys(carries, number))
        own, reads = set(effects), dict[Var, None]()
        pending = [*results, *(x for equation in effects for x in equation.operands)]
        while pending:
            var = pending.pop()
            producer = self._producers.get(var)
            is_free = var not in self._varying or (producer is not None and _is_small_view(producer))
            if isinstance(var, Var) and not is_free and self.homes.get(var, number) < number:
                reads[var] = None
            elif producer is not None and producer not in own:
                own.add(producer)
                pending += producer.operands
        for equation in own - self.placed:
            self.homes.update(dict.fromkeys(equation.outputs, number))
        self.placed |= own
        return [equation for equation in self._body.equations if equation in own], list(reads)


@memoized
def _divided(body: Program, backward: Flags, last: int) -> tuple[list[list[int]], dict[str, Any]]:
    """The carries of each pass up to number `last`, and the parameters of `passes`."""
    numbers, consts = pass_numbers(body, backward), len(body.inputs) - len(backward)
    fixed, carries = parts(body.inputs, consts)
    members = [[i for i, own in enumerate(numbers) if own == number] for number in range(last + 1)]
    division, found = _Division(body, consts), []
    for number, own in enumerate(members):
        # Draws repeat those of the first pass. Other effects wait for the one pass that never runs twice.
        is_final = number == max(numbers, default=0)
        effects = [
            e
            for e in body.equations
            if e.effects and e not in division.placed and (is_final or Effect.RANDOM in e.effects)
        ]
        found.append(
            division.add_pass(number, [carries[i] for i in own], [body.outputs[i] for i in own], effects)
        )
    tape = sorted({x: None for _, reads in found for x in reads}, key=division.homes.__getitem__)
    columns = {x: column for column, x in enumerate(tape)}
    bodies = {
        f"pass{number}": Program(
            [*fixed, *(carries[i] for i in own), *reads],
            equations,
            [*(body.outputs[i] for i in own), *(x for x in tape if division.homes[x] == number)],
            body.name,
        )
        for number, (own, (equations, reads)) in enumerate(zip(members, found, strict=True))
    }
    passes = tuple(
        Pass(len(own), tuple(columns[x] for x in reads))
        for own, (_, reads) in zip(members, found, strict=True)
    )
    return members, {"consts": consts, "passes": passes, **bodies}


def row_bytes(body: Program, backward: Flags) -> int:
    """What a sweep's tape takes for each step."""
    params = _divided(body, backward, max(pass_numbers(body, backward), default=0))[1]
    return sum(type.nbytes for type in tape_types(**params))


def emit_passes(
    body: Program, backward: Flags, trips: Atom, operands: Sequence[Atom], last: int, primitive: Primitive
) -> list[Atom]:
    """The carries of a sweep after its passes up to number `last`. Those of later passes are left as they were."""
    members, params = _divided(body, backward, last)
    fixed, state = parts(operands, params["consts"])
    order = [i for own in members for i in own]
    changed = dict(
        zip(order, primitive.many(trips, *fixed, *(state[i] for i in order), **params), strict=True)
    )
    return [changed.get(i, x) for i, x in enumerate(state)]


def tape_types(passes: Sequence[Pass], consts: int, **bodies: Program) -> list[TensorType]:
    """Of one row of each column."""
    pairs = zip(passes, bodies.values(), strict=True)
    return [type for own, body in pairs for type in body.output_types[own.carries :]]


def trip_count(trips: torch.Tensor) -> int:
    return 0 if trips.is_meta else int(trips)


def _infer(
    trips: TensorType, *operands: TensorType, consts: int, passes: tuple[Pass, ...], **bodies: Program
) -> list[TensorType]:
    require(trips[:2] == ((), torch.int64), "{} is no number of steps", trips)
    fixed, *states, _ = parts(operands, consts, *(own.carries for own in passes))
    tape: list[TensorType] = []
    for own, body, state in zip(passes, bodies.values(), states, strict=True):
        nested.require_inputs(body, [*fixed, *state, *(tape[column] for column in own.columns)])
        results, rows = parts(body.output_types, own.carries)
        require(results == state, "a pass turns carries {} into {}", state, results)
        tape += rows
    return list(operands[consts:])


def _run(
    trips: torch.Tensor, *operands: torch.Tensor, consts: int, passes: tuple[Pass, ...], **bodies: Program
) -> list[torch.Tensor]:
    fixed, *states, _ = parts(operands, consts, *(own.carries for own in passes))
    steps, last = range(trip_count(trips)), []
    tape: list[torch.Tensor] = []
    for number, (own, body, state) in enumerate(zip(passes, bodies.values(), states, strict=True)):
        written = [
            torch.empty((len(steps), *shape), dtype=dtype, device=device)
            for shape, dtype, device in evaluated(body.output_types[own.carries :])
        ]
        run, state = nested.stepper(body, consts, state)
        for step in reversed(steps) if number % 2 else steps:
            state, rows = parts(run([*fixed, *state, *[tape[i][step] for i in own.columns]]), own.carries)
            for column, row in zip(written, rows, strict=True):
                column[step].copy_(row)
        tape += written
        last += nested.contiguous_copies(state)
    return last


def _note(**params: Any) -> str:
    return f"keeping {sum(type.nbytes for type in tape_types(**params))} bytes for each step"


def _scratch(equation: Equation, _: object) -> int:
    """With one row of the tape, since only the data can tell how many there are."""
    row = sum(type.nbytes for type in tape_types(**equation.params))
    return row + nested.body_results_scratch(equation, None)


_NESTING = Nesting(
    bodies=lambda consts, passes, **bodies: [Body(*item, is_step=True) for item in bodies.items()],
    layout=lambda consts, **_: OperandLayout(1, consts),
    with_constant=lambda consts, **_: {"consts": consts + 1},
    note=_note,
)
passes_p = Primitive(
    "passes",
    _infer,
    _run,
    scratch=_scratch,
    nesting=_NESTING,
    multiple=True,
)
# With no layout, no rewrite moves work out of it. Nor out of its `while` in a budget's region, and so both round alike.
budgeted_passes_p = dataclasses.replace(
    passes_p, name="budgeted_passes", nesting=_NESTING._replace(layout=None)
)


def _run_replay(
    trips: torch.Tensor, *operands: torch.Tensor, body: Program, generators: tuple[Source, ...]
) -> list[torch.Tensor]:
    states, rest = parts(operands, len(generators))
    if not trip_count(trips):  # and the states may be the zeros that a branch which was not taken has saved
        return nested.contiguous_copies([*states, *rest[len(rest) - len(body.outputs) :]])
    with RandomState(generators).replayed():
        for generator, state in zip(generators, states, strict=True):
            set_state(generator_of(generator), state.clone(memory_format=torch.contiguous_format))
        results = nested.contiguous_copies(evaluate(body, [trips, *rest]))
        return [*(generator_of(generator).get_state() for generator in generators), *results]


# (steps, a state for each generator, operands) -> (the states afterwards, results). No generator moves.
replay_p = Primitive(
    "replay",
    lambda _, *operands, body, generators: [*operands[: len(generators)], *body.output_types],
    _run_replay,
    effects_of=lambda body, **_: body.effects - {Effect.RANDOM},
    scratch=nested.body_results_scratch,
    nesting=Nesting(bodies=lambda body, generators: [Body("body", body)]),
    multiple=True,
)


def emit_replayed_passes(
    operands: Sequence[Atom],
    body: Program,
    backward: Flags,
    generators: tuple[Source, ...],
    last: int,
    primitive: Primitive = passes_p,
) -> list[Atom]:
    """`emit_passes` for all of a sweep's operands. The generators' states after it come before the carries."""
    (trips,), _, rest = parts(operands, 1, len(generators))
    if not generators:
        return emit_passes(body, backward, trips, rest, last, primitive)
    inner = build_body(
        [[trips.type], types_of(rest)],
        lambda trips, rest: emit_passes(body, backward, trips[0], rest, last, primitive),
    )
    return list(replay_p.many(*operands, body=inner, generators=generators))
