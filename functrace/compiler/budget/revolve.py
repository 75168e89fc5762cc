"""Binomial checkpointing for `scan` (Griewank and Walther's Revolve).

A gradient has one scan that stacks residuals, and one that reads them in the other direction. `revolve`
stands for the second without the stacks: it keeps a few of the first one's carries, and advances from
the nearest to each step whose residuals it needs.

Its operands are a state per generator, then the first scan's operands, then the second's other ones.
`advance` is the first body cut down to its carries. `step` is both bodies in one.
"""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from functrace import primitives as p
from functrace.compiler.budget.room import Params, Room
from functrace.ir import (
    Atom,
    Builder,
    Effect,
    Equation,
    Primitive,
    Program,
    TensorType,
    building,
    current_builder,
    inline,
    replay,
)
from functrace.ir.checker import checked
from functrace.ir.evaluate import evaluate
from functrace.ir.primitive import Nesting
from functrace.ir.program import Body
from functrace.ir.random_state import RandomState, Source, generator_of, generators_of, set_state, state_type
from functrace.ir.sizes import value_of
from functrace.ir.substitution import evaluated
from functrace.transforms.bodies import build_body, types_of
from functrace.transforms.flags import parts, reject
from functrace.transforms.nested import body_results_bytes, contiguous_copies
from functrace.transforms.prune import prune_deeply
from functrace.transforms.scan import scan_p

# The most times that a step is advanced over, which sets the fewest slots.
_MAX_REPEATS = 12


def _repeats(length: int, slots: int) -> int:
    """With the first carry and `slots` more, r repeats can reverse comb(slots + 1 + r, r) steps."""
    return next(r for r in itertools.count() if math.comb(slots + 1 + r, r) >= length)


def advances(length: int, slots: int) -> int:
    repeats = _repeats(length, slots)
    return repeats * length - math.comb(slots + 1 + repeats, slots + 2)


def fewest_slots(length: int) -> int:
    return next(
        slots for slots in itertools.count() if math.comb(slots + 1 + _MAX_REPEATS, _MAX_REPEATS) >= length
    )


def snapshot_stride(length: int, free: int) -> int:
    """How far to advance before the next snapshot, with `length` steps to reverse and `free` slots."""
    if not free:
        return length - 1
    span = free + _repeats(length, free)
    return max(1, math.comb(span - 1, free + 1), length - math.comb(span, free))


class Counts(NamedTuple):
    """How many operands of each kind there are. The second scan's stacked inputs are the rest."""

    states: int
    consts: int
    carries: int
    xs: int
    later_consts: int
    later_carries: int


def _infer(*operands: TensorType, step: Program, length: int, counts: Counts, **_: Any) -> list[TensorType]:
    carries, rows = parts(step.output_types, counts.later_carries)
    return carries + [row.with_shape((length, *row.shape)) for row in rows]


def _run(
    *operands: torch.Tensor,
    advance: Program,
    step: Program,
    length: int,
    reverse: bool,
    counts: Counts,
    slots: int,
    generators: tuple[Source, ...],
) -> list[torch.Tensor]:
    states, consts, first, xs, later_consts, later, later_xs = parts(operands, *counts)
    rows = evaluated(step.output_types[len(later) :])
    ys = [torch.empty((length, *shape), dtype=dtype, device=device) for shape, dtype, device in rows]
    # One block for each carry, so that the snapshots do not fragment the heap.
    stores = [x.new_empty((slots, *x.shape)) for x in (*first, *states)]
    snapshots = [(0, first + states)]
    indices = range(length)[:: -1 if reverse else 1]
    with RandomState(generators).replayed():
        for wanted in reversed(range(length)):
            if snapshots[-1][0] > wanted:
                snapshots.pop()
            position, saved = snapshots[-1]
            carry = saved[: len(first)]
            for generator, state in zip(generators, saved[len(first) :], strict=True):
                set_state(generator_of(generator), state.clone())
            while position < wanted:
                start = position
                position += snapshot_stride(wanted + 1 - start, slots + 1 - len(snapshots))
                for index in indices[start:position]:
                    carry = evaluate(advance, [*consts, *carry, *[x[index] for x in xs]])
                if position < wanted:
                    values = carry + [generator_of(generator).get_state() for generator in generators]
                    slot = len(snapshots) - 1
                    values = [store[slot].copy_(x) for store, x in zip(stores, values, strict=True)]
                    snapshots.append((position, values))
            index = indices[wanted]
            own = [*later_consts, *later, *[x[index] for x in later_xs]]
            results = evaluate(step, [*consts, *carry, *[x[index] for x in xs], *own])
            later = results[: len(later)]
            for y, row in zip(ys, results[len(later) :], strict=True):
                y[index].copy_(row)
    return contiguous_copies(later) + ys


def _snapshot_bytes(advance: Program, generators: Sequence[Source], **_: Any) -> int:
    return sum(type.nbytes for type in (*advance.output_types, *map(state_type, generators)))


def _scratch(equation: Equation, _: object) -> int:
    return 3 * body_results_bytes(equation) + _snapshot_bytes(**equation.params) * equation.params["slots"]


def _bodies(advance: Program, step: Program, length: int, slots: int, **_: Any) -> list[Body]:
    return [Body("advance", advance, advances(length, slots), length), Body("step", step, length)]


def _fit(room: Room, **params: Any) -> Params:
    """Memory that the bodies leave goes to more snapshots."""
    spare, length = room.free - room.need(params), params["length"]
    if spare < 0:
        return room.with_limited_bodies(params)
    # A few slots fewer cost almost nothing, and the carries that come and go leave holes in the heap.
    slots = params["slots"] + spare * 4 // 5 // max(value_of(_snapshot_bytes(**params)), 1)
    return params | {"slots": max(fewest_slots(length), min(slots, length - 2))}


def _note(length: int, slots: int, **_: Any) -> str:
    return f"reversing {length} steps from {slots} snapshots"


revolve_p = Primitive(
    "revolve", _infer, _run, scratch=_scratch, nesting=Nesting(_bodies, fit=_fit, note=_note), multiple=True
)


def _groups(scan: Equation, items: Sequence[Any]) -> list[list[Any]]:
    return parts(items, scan.params["consts"], scan.params["carries"])


def _replay_again(equation: Equation, operands: list[Atom]) -> Sequence[Atom]:
    current_builder().origin = equation.origin._replace(backward=False, recomputed=True)
    return replay(equation, operands)


def _emit_revolve(source: Equation, reader: Equation, states: list[Atom], stacks: set[Atom]) -> Equation:
    first, second = p.without_prints(source.params["body"]), reader.params["body"]
    consts, carries, xs = _groups(reader, reader.operands)
    rebuilt = [x in stacks for x in xs]
    fixed, state, rows = _groups(reader, second.inputs)

    def both(inputs: list[Atom], own: list[Atom], given: list[Atom]) -> list[Atom]:
        made = dict(zip(source.outputs, inline(first, inputs, _replay_again), strict=True))
        others = iter(given)
        return inline(second, own + [made[x] if x in stacks else next(others) for x in xs])

    first_consts, count, first_xs = map(len, _groups(source, source.operands))
    length = source.params["length"]
    params: dict[str, Any] = {
        "advance": build_body([first.input_types], lambda xs: inline(first, xs, _replay_again)[:count]),
        "step": build_body(
            [first.input_types, types_of(fixed + state), types_of(reject(rows, rebuilt))], both
        ),
        "length": length,
        "reverse": source.params["reverse"],
        "counts": Counts(len(states), first_consts, count, first_xs, len(consts), len(carries)),
        "slots": fewest_slots(length),
        "generators": tuple(generators_of([source])),
    }
    params.update({name: prune_deeply(params[name]) for name in ("advance", "step")})
    operands = (*states, *source.operands, *consts, *carries, *reject(xs, rebuilt))
    return Equation(revolve_p, operands, reader.outputs, params, reader.origin)


def _reads_backwards(reader: Equation, source: Equation, stack: Atom) -> bool:
    return (
        reader.primitive is scan_p
        and reader.params["reverse"] != source.params["reverse"]
        and reader.effects <= {Effect.CHECK}
        and not any(stack in group for group in _groups(reader, reader.operands)[:2])
    )


def without_stacks(program: Program, covers: Callable[[Equation], bool], worth: int) -> Program:
    """`program` with `revolve` for each scan that reads more than `worth` bytes of another's stacks."""
    scans = [
        e
        for e in program.equations
        if e.primitive is scan_p and covers(e) and Effect.IO not in p.without_nested_prints(e).effects
    ]
    readers = collections.defaultdict(list)
    for equation in program.equations if scans else ():
        for operand in equation.operands:
            readers[operand].append(equation)
    chosen: dict[Equation, tuple[int, Equation, set[Atom]]] = {}
    for source in scans:
        carries, ys = parts(source.outputs, source.params["carries"])
        stacks: set[Atom] = {
            y
            for y in ys
            if y not in program.outputs
            and all(covers(e) and _reads_backwards(e, source, y) for e in readers[y])
        }
        size = value_of(sum(y.type.nbytes for y in stacks))
        slots = fewest_slots(value_of(source.params["length"]))
        kept = (slots + 3) * value_of(sum(x.type.nbytes for x in carries))
        for reader in (reader for y in stacks for reader in readers[y]):
            if size > max(worth, kept, chosen[reader][0] if reader in chosen else 0):
                chosen[reader] = size, source, stacks
    if not chosen:
        return program
    states: dict[Equation, list[Atom]] = {source: [] for _, source, _ in chosen.values()}
    with building(Builder()) as builder:
        for equation in program.equations:
            builder.origin = equation.origin
            if equation in states:
                states[equation] = [p.generator_state(generator=g) for g in generators_of([equation])]
            if equation in chosen:
                _, source, stacks = chosen[equation]
                equation = _emit_revolve(source, equation, states[source], stacks)
            builder.equations.append(equation)
    return checked(prune_deeply(program.replace(equations=builder.equations)))
