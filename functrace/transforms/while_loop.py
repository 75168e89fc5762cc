"""`while`: a loop whose length comes from data.

The operands are the constants, then the first carries. `test` maps all of them to a 0-dim bool, and `body`
to the next carries. `names` has the user's path for each carry, and so also says how many there are.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from functrace import primitives as p
from functrace.errors import DifferentiationError, UnsupportedError
from functrace.ir import Atom, Effect, Program, TensorType, current_builder, inline
from functrace.ir.evaluate import evaluate
from functrace.ir.origin import located
from functrace.ir.primitive import Nesting
from functrace.ir.program import Body, OperandLayout
from functrace.ir.types import require
from functrace.primitives.rules import Batching, Tangent
from functrace.transforms import nested
from functrace.transforms.bodies import build_body, inline_here, types_of
from functrace.transforms.cond import where_rows, with_safe_rows
from functrace.transforms.flags import Flags, either, fixed_point, parts, place, present, select
from functrace.transforms.gates import or_absent
from functrace.transforms.masked_prints import apply_masked
from functrace.transforms.prune import Pruned, pruned_body, with_inputs

Names = tuple[str, ...]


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
    # Finished examples run on, to no effect. That is harmless unless they can fail or hang.
    risky = any(equation.effects or equation.primitive.nests for equation in test.equations + body.equations)

    def emit(fixed: list[Atom], masks: list[Atom], state: list[Atom]) -> list[Atom]:
        inputs = with_safe_rows(masks[0], fixed + state, flags) if risky else fixed + state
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
    consts = len(operands) - len(names)
    active = fixed_point(present(tangents), consts, lambda x: nested.jvp_body(body, x, reverse).flags)
    step, carried = nested.jvp_body(body, active, reverse), active[consts:]
    fixed, state = parts(operands, consts)
    d_fixed, d_state = parts(select(map(or_absent, tangents, operands), active), sum(active[:consts]))

    def emit(fixed: list[Atom], d_fixed: list[Atom], state: list[Atom], d_state: list[Atom]) -> list[Atom]:
        outputs, d_outputs = nested.apply_jvp(step, fixed + state, d_fixed + d_state)
        return outputs + select(map(or_absent, d_outputs, outputs), carried)

    types = [types_of(group) for group in (fixed, d_fixed, state, d_state)]
    test = build_body(types, lambda fixed, _, state, __: inline(test, fixed + state))
    operands = fixed + d_fixed + state + d_state
    results = while_loop(test, build_body(types, emit), operands, [*names, *select(names, carried)])
    return results[: len(names)], place(results[len(names) :], carried)


def _split_jvp(
    tangents: Sequence[Tangent], operands: Sequence[Atom], reverse: bool, **params: Any
) -> tuple[list[Atom], list[Tangent]]:
    """A loop of unknown length cannot stack residuals, so the tangents come from running it again.

    Reverse mode fails only once a cotangent reaches that second loop, which an auxiliary result's never does.
    """
    results = while_loop(operands=operands, **params)
    params |= {name: p.without_prints(params[name]) for name in ("test", "body")}
    d_results = _joint_jvp(tangents, operands, reverse, **params)[1]
    if not reverse and (params["test"].effects | params["body"].effects) - {Effect.CHECK}:
        message = (
            "linearize and jacfwd would have to repeat the random draws or other effects of a while_loop."
        )
        raise UnsupportedError(located(message, current_builder().origin.location, "Use jvp, or a scan."))
    return results, d_results


def _transpose(cotangents: Sequence[Tangent], _: Sequence[Atom], names: Names, **__: Any) -> Any:
    name, cotangent = next((name, ct) for name, ct in zip(names, cotangents, strict=True) if ct)
    message = (
        f"Reverse mode cannot go through a while_loop, whose number of steps is not known, "
        f"but the gradient needs its result {name}, of type {cotangent.type}."
    )
    advice = "Use scan, or fori_loop with Python ints for bounds; or jvp or jacfwd; or give it a custom_vjp."
    raise DifferentiationError(located(message, current_builder().origin.location, advice))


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
