"""`while`: a loop whose length comes from data.

The operands are the constants, then the first carries. `test` maps all of them to a 0-dim bool, and `body`
to the next carries. `names` has the user's path for each carry, and so also says how many there are.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from functrace import primitives as p
from functrace.ir import Atom, Effect, Program, TensorType, inline, zeros
from functrace.ir.evaluate import evaluate
from functrace.ir.primitive import Nesting
from functrace.ir.program import Body, OperandLayout
from functrace.ir.random_state import generators_of
from functrace.ir.types import require
from functrace.primitives.rules import Batching, NotLinear, Tangent
from functrace.transforms import nested
from functrace.transforms.bodies import build_body, inline_here, types_of
from functrace.transforms.flags import Flags, either, fixed_point, parts, place, reject, select
from functrace.transforms.masked_prints import apply_masked
from functrace.transforms.prune import Pruned, pruned_body, with_inputs
from functrace.transforms.safe_rows import (
    can_fail,
    where_rows,
    with_rows_made_safe,
    with_safe_rows,
    with_skipped_rows,
)
from functrace.transforms.sweep import Sweep, joint_step, linear_halves, transposed

Names = tuple[str, ...]
# The name of the carry that counts the steps for a derivative.
STEPS = "steps"


def while_loop(test: Program, body: Program, operands: Sequence[Atom], names: Sequence[str]) -> list[Atom]:
    return list(while_p.many(*operands, test=test, body=body, names=tuple(names)))


def _infer(*operands: TensorType, test: Program, body: Program, names: Names) -> list[TensorType]:
    nested.require_inputs(test, operands)
    nested.require_inputs(body, operands)
    require([type[:2] for type in test.output_types] == [((), torch.bool)], "a loop's test must give a bool")
    state = list(operands[len(operands) - len(names) :])
    require(
        body.output_types == state, "the body of a loop turns carries {} into {}", state, body.output_types
    )
    return state


def _run(*operands: torch.Tensor, test: Program, body: Program, names: Names) -> list[torch.Tensor]:
    fixed, state = parts(operands, len(operands) - len(names))
    run, state = nested.stepper(body, len(fixed), state)
    while not (more := evaluate(test, fixed + state)[0]).is_meta and more:
        state = run(fixed + state)
    return nested.contiguous_copies(state)


def _batch(
    batching: Batching,
    operands: Sequence[Atom],
    batched: Sequence[bool],
    test: Program,
    body: Program,
    names: Names,
) -> list[Atom]:
    consts = len(operands) - len(names)

    def batched_carries(flags: Flags) -> Sequence[bool]:
        diverges = nested.batched_body(test, flags, batching).flags[0]
        return [True] * len(names) if diverges else nested.batched_body(body, flags, batching).flags

    flags = fixed_point(batched, consts, batched_carries)
    check, step = nested.batched_body(test, flags, batching), nested.batched_body(body, flags, batching)
    operands = batching.lift_wanted(operands, batched, flags)
    fixed, state = parts(operands, consts)
    if not check.flags[0]:
        body = build_body(
            [types_of(operands)], lambda x: nested.apply_batched(step, x, batching, flags[consts:])
        )
        return while_loop(check.program, body, operands, names)
    nested.require_no_collectives("stop a while_loop at their own step", test, body)
    if not batching.size:
        return state
    # Finished examples run on, to no effect. Unless they can fail or hang, only a derivative could tell.
    made_safe = with_safe_rows if can_fail(test, body) else with_skipped_rows

    def emit(fixed: list[Atom], masks: list[Atom], state: list[Atom]) -> list[Atom]:
        inputs = made_safe(masks[0], fixed + state, flags)
        results = apply_masked(body, masks[0], inputs, flags, batching, flags[consts:])
        (more,) = apply_masked(test, masks[0], inputs[:consts] + results, flags, batching, [True])
        return [masks[0] & more, *(where_rows(masks[0], *pair) for pair in zip(results, state, strict=True))]

    masks = inline_here(check.program, operands)
    types = [types_of(group) for group in (fixed, masks, state)]
    any_left = build_body(types, lambda fixed, masks, state: [p.max(masks[0], (0,))])
    return while_loop(any_left, build_body(types, emit), fixed + masks + state, ["running", *names])[1:]


def _joint_jvp(
    tangents: Sequence[Tangent],
    operands: Sequence[Atom],
    reverse: bool,
    test: Program,
    body: Program,
    names: Names,
) -> tuple[list[Atom], list[Tangent]]:
    body, groups, carried = joint_step(body, operands, tangents, reverse)
    test = build_body(list(map(types_of, groups)), lambda fixed, _, state, __: inline(test, fixed + state))
    results = while_loop(
        test, body, [x for group in groups for x in group], [*names, *select(names, carried)]
    )
    return results[: len(names)], place(results[len(names) :], carried)


def _counted(test: Program, body: Program, operands: Sequence[Atom], names: Names) -> tuple[Atom, list[Atom]]:
    """The number of steps, and the results."""
    fixed, state = parts(operands, len(operands) - len(names))
    zero = zeros(test.outputs[0].type.with_dtype(torch.int64))
    types = [types_of(fixed), [zero.type], types_of(state)]
    trips, *results = while_loop(
        build_body(types, lambda fixed, _, state: inline(test, fixed + state)),
        build_body(types, lambda fixed, counters, state: [counters[0] + 1, *inline(body, fixed + state)]),
        [*fixed, zero, *state],
        [STEPS, *names],
    )
    return trips, results


def _with_test_in_body(
    operands: Sequence[Atom], test: Program, body: Program, names: Names
) -> tuple[list[Atom], dict[str, Any]]:
    """The same loop with one more carry at the end, which is the test's result."""
    consts, first = len(operands) - len(names), inline_here(test, operands)
    types = [types_of(operands), types_of(first)]

    def step(inputs: list[Atom], _: list[Atom]) -> list[Atom]:
        results = inline(body, inputs)
        return results + inline(test, inputs[:consts] + results)

    bodies = {"test": build_body(types, lambda _, more: more), "body": build_body(types, step)}
    return [*operands, *first], {**bodies, "names": (*names, "running")}


def _split_jvp(
    tangents: Sequence[Tangent],
    operands: Sequence[Atom],
    transposing: bool,
    test: Program,
    body: Program,
    names: Names,
) -> tuple[list[Atom], list[Tangent]]:
    """A loop of unknown length cannot stack residuals. So it counts its steps, and a sweep takes them again."""
    if Effect.RANDOM in test.effects:  # a sweep runs only the body, and must make the same draws
        operands, params = _with_test_in_body(operands, test, body, names)
        results, d_results = _split_jvp([*tangents, None], operands, transposing, **params)
        return results[:-1], d_results[:-1]
    loop = Sweep(with_rows_made_safe(body), (False,) * len(names), ())
    primal = loop.linearized(tangents, transposing)[1].primal
    loop = loop._replace(generators=tuple(generators_of(primal.equations)))
    states = [p.generator_state(generator=generator) for generator in loop.generators]
    trips, results = _counted(test, primal.pruned(primal.outputs[: len(names)]), operands, names)
    return results, loop.tangents([trips, *states], operands, tangents, transposing)


def _transpose(
    cotangents: Sequence[Tangent], operands: Sequence[Atom], test: Program, body: Program, names: Names
) -> list[Tangent]:
    """It is linear if the other carries decide its number of steps."""
    test, body = p.without_prints(test), with_rows_made_safe(p.without_prints(body))
    linear, (primal, *_) = linear_halves(body, operands)
    check = pruned_body(test, (True,))
    if any(select(check.flags, linear)) or (test.effects | body.effects) - {Effect.CHECK}:
        raise NotLinear
    known = tuple(reject(names, linear[len(operands) - len(names) :]))
    advance = primal.pruned(primal.outputs[: len(known)])
    trips, _ = _counted(with_inputs(check, [not x for x in linear]), advance, reject(operands, linear), known)
    return transposed(cotangents, [trips, *operands], Sweep(body, (False,) * len(names), ()))[1:]


def _prune(used: Flags, test: Program, body: Program, names: Names) -> Pruned:
    consts, check = len(body.inputs) - len(names), pruned_body(test, (True,))
    used = fixed_point(
        either(used, check.flags[consts:]), 0, lambda used: pruned_body(body, used).flags[consts:]
    )
    step = pruned_body(body, used)
    reads = [*either(check.flags, step.flags)[:consts], *used]
    bodies = {"test": with_inputs(check, reads), "body": with_inputs(step, reads)}
    return Pruned(reads, used, {**bodies, "names": tuple(select(names, used))})


_NESTING = Nesting(
    bodies=lambda test, body, names: [Body("test", test, is_test=True), Body("body", body, is_step=True)],
    layout=lambda test, body, names: OperandLayout(0, len(body.inputs) - len(names), len(names)),
    with_constant=lambda **_: {},
    with_carry=lambda names, **_: {"names": ("gate", *names)},
    prune=_prune,
)
while_p = nested.control_flow("while", _infer, _run, _joint_jvp, _split_jvp, _transpose, _batch, _NESTING)
