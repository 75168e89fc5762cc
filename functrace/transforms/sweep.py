"""`sweep`: the derivatives of a `while`, as a loop in which some carries go from the last step to the first.

The operands are the number of steps, a state for each generator, the constants, then the first carries. In each
step, `body` maps the constants and the carries that arrive there, from either side, to those that leave it. The
results are the carries that leave the loop. The body's draws repeat those that were made from the states.

Transposing turns the linear carries around, and so a derivative of any order is another sweep. No type has the
number of steps in it: what passes between the directions is kept only once the sweep runs (see `passes.py`).
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from functrace import primitives as p
from functrace.errors import UnsupportedError
from functrace.ir import Atom, Effect, Primitive, Program, TensorType, current_builder, inline, zeros
from functrace.ir.origin import located
from functrace.ir.primitive import Nesting
from functrace.ir.program import Body, OperandLayout, dependents, live_equations
from functrace.ir.random_state import Source
from functrace.ir.types import require
from functrace.primitives.rules import Batching, Linear, NotLinear, Tangent
from functrace.transforms import nested
from functrace.transforms.bodies import build_body, types_of
from functrace.transforms.flags import Flags, fixed_point, parts, place, present, reject, select
from functrace.transforms.gates import Absent, filler, or_absent
from functrace.transforms.linearize import Linearized, join_halves
from functrace.transforms.masked_prints import apply_masked
from functrace.transforms.passes import emit_replayed_passes, pass_numbers
from functrace.transforms.prune import Pruned, pruned_body, with_inputs
from functrace.transforms.safe_rows import can_fail, where_rows, with_safe_rows


class Sweep(NamedTuple):
    """A sweep's parameters."""

    body: Program
    backward: Flags  # for each carry
    generators: tuple[Source, ...]

    @property
    def consts(self) -> int:
        return len(self.body.inputs) - len(self.backward)

    def emit(self, own: Sequence[Atom], operands: Sequence[Atom]) -> list[Atom]:
        """`own` has the number of steps and the generators' states."""
        return list(sweep_p.many(*own, *operands, **self._asdict()))

    def apart(self, operands: Sequence[Any]) -> list[list[Any]]:
        """Its own operands, and those that the body takes."""
        return parts(operands, 1 + len(self.generators))

    def linearized(self, tangents: Sequence[Tangent], transposing: bool) -> tuple[Flags, Linearized]:
        """Which of the body's inputs have a tangent in some step, and the body's halves for those."""
        active = fixed_point(
            present(tangents),
            self.consts,
            lambda x: nested.linearized_body(self.body, x, transposing).nonzero,
        )
        return active, nested.linearized_body(self.body, active, transposing)

    def tangents(
        self, own: Sequence[Atom], operands: Sequence[Atom], tangents: Sequence[Tangent], transposing: bool
    ) -> list[Tangent]:
        """Those of the results, from a sweep that takes the steps again and is linear in `tangents`."""
        active, (primal, tangent, nonzero) = self.linearized(tangents, transposing)
        carried, fill = active[self.consts :], filler(transposing)
        fixed, state = parts(operands, self.consts)
        d_fixed, d_state = parts(select(map(fill, tangents, operands), active), sum(active[: self.consts]))
        primal = p.without_prints(primal)
        if Effect.IO in primal.effects:
            return place([_refused(x, tangents) for x in d_state], carried)

        def emit(
            fixed: list[Atom], d_fixed: list[Atom], state: list[Atom], d_state: list[Atom]
        ) -> list[Atom]:
            outputs, residuals = parts(inline(primal, fixed + state), len(state))
            d_outputs = place(inline(tangent, residuals + d_fixed + d_state), nonzero)
            return outputs + select(map(fill, d_outputs, outputs), carried)

        body = build_body([types_of(group) for group in (fixed, d_fixed, state, d_state)], emit)
        linear = self._replace(body=body, backward=(*self.backward, *select(self.backward, carried)))
        return place(linear.emit(own, fixed + d_fixed + state + d_state)[len(state) :], carried)


def _refused(like: Atom, tangents: Sequence[Tangent]) -> Atom:
    reason = (
        "This derivative would have to take the steps of a while_loop again, and so repeat a collective, "
        "a gradient hook or another call with side effects inside it."
    )
    advice = "Use scan or jvp, or move that call out of the loop."
    return p.unknown_tangent(*filter(None, tangents), type=like.type, reason=reason, advice=advice)


def _infer(*operands: TensorType, **params: Any) -> list[TensorType]:
    loop = Sweep(**params)
    (trips, *_), inputs = loop.apart(operands)
    require(trips[:2] == ((), torch.int64), "{} is no number of steps", trips)
    nested.require_inputs(loop.body, inputs)
    state, results = inputs[loop.consts :], loop.body.output_types
    require(results == state, "the body of a sweep turns carries {} into {}", state, results)
    return state


def _expand(*operands: Atom, body: Program, backward: Flags, generators: tuple[Source, ...]) -> list[Atom]:
    last = max(pass_numbers(body, backward), default=0)
    return emit_replayed_passes(operands, body, backward, generators, last)[len(generators) :]


def _batch(
    batching: Batching, operands: Sequence[Atom], batched: Sequence[bool], **params: Any
) -> list[Atom]:
    body, backward, generators = loop = Sweep(**params)
    ((trips, *states), operands), ((diverges, *drew), given) = loop.apart(operands), loop.apart(batched)
    # As for `redraw`, a batched state says that each example had its own draws.
    if generators and not (any(drew) and batching.randomness == "different"):
        batching = batching._replace(randomness="same")
    consts, everything = loop.consts, (True,) * len(backward)
    flags = fixed_point(
        given, consts, lambda x: everything if diverges else nested.batched_body(body, x, batching).flags
    )
    operands = batching.lift_wanted(operands, given, flags)
    fixed, state = parts(operands, consts)
    if not batching.size and (diverges or any(drew)):
        return state
    states = [p.max(x, (0,)) if flag else x for x, flag in zip(states, drew, strict=True)]
    if not diverges:
        step = nested.batched_body(body, flags, batching)
        body = build_body(
            [types_of(operands)], lambda x: nested.apply_batched(step, x, batching, flags[consts:])
        )
        return loop._replace(body=body).emit([trips, *states], operands)
    nested.require_no_collectives("stop a while_loop at their own step", body)
    # The last pass has only derivatives, which are no point at which a slope could be infinite.
    numbers = pass_numbers(body, backward)
    replaced = [*flags[:consts], *(can_fail(body) or number < max(1, *numbers) for number in numbers)]

    def emit(limits: list[Atom], fixed: list[Atom], counters: list[Atom], state: list[Atom]) -> list[Atom]:
        mask = p.broadcast_to(counters[0], trips.shape) < limits[0]
        inputs = with_safe_rows(mask, fixed + state, replaced)
        results = apply_masked(body, mask, inputs, flags, batching, everything)
        return [counters[0] + 1, *(where_rows(mask, *pair) for pair in zip(results, state, strict=True))]

    longest = p.max(trips, (0,))
    masked = build_body([[trips.type], types_of(fixed), [longest.type], types_of(state)], emit)
    loop = loop._replace(body=masked, backward=(False, *backward))
    return loop.emit([longest, *states], [trips, *fixed, zeros(longest.type), *state])[1:]


def _joint_jvp(
    tangents: Sequence[Tangent], operands: Sequence[Atom], reverse: bool, **params: Any
) -> tuple[list[Atom], list[Tangent]]:
    loop = Sweep(**params)
    own, operands = loop.apart(operands)
    body, groups, carried = joint_step(loop.body, operands, loop.apart(tangents)[1], reverse)
    joint = loop._replace(body=body, backward=(*loop.backward, *select(loop.backward, carried)))
    results, d_results = parts(joint.emit(own, [x for group in groups for x in group]), len(carried))
    return results, place(d_results, carried)


def joint_step(
    body: Program, operands: Sequence[Atom], tangents: Sequence[Tangent], reverse: bool
) -> tuple[Program, list[list[Atom]], Flags]:
    """A loop's body with its derivative, its groups of operands, and which carries have a tangent."""
    consts = len(operands) - len(body.outputs)
    active = fixed_point(present(tangents), consts, lambda x: nested.jvp_body(body, x, reverse).flags)
    step, carried = nested.jvp_body(body, active, reverse), active[consts:]
    fixed, state = parts(operands, consts)
    d_fixed, d_state = parts(select(map(or_absent, tangents, operands), active), sum(active[:consts]))

    def emit(fixed: list[Atom], d_fixed: list[Atom], state: list[Atom], d_state: list[Atom]) -> list[Atom]:
        outputs, d_outputs = nested.apply_jvp(step, fixed + state, d_fixed + d_state)
        return outputs + select(map(or_absent, d_outputs, outputs), carried)

    groups = [fixed, d_fixed, state, d_state]
    return build_body(list(map(types_of, groups)), emit), groups, carried


def _split_jvp(
    tangents: Sequence[Tangent], operands: Sequence[Atom], transposing: bool, **params: Any
) -> tuple[list[Atom], list[Tangent]]:
    loop = Sweep(**params)
    (own, operands), (_, tangents) = loop.apart(operands), loop.apart(tangents)
    primal = loop.linearized(tangents, transposing)[1].primal
    results = loop._replace(body=primal.pruned(primal.outputs[: len(loop.backward)])).emit(own, operands)
    return results, loop.tangents(own, operands, tangents, transposing)


def linear_halves(body: Program, operands: Sequence[Atom]) -> tuple[Flags, Linearized]:
    """Which inputs of a loop's body are linear in some step, and the body as the other carries and those."""
    consts = len(operands) - len(body.outputs)

    def linear_carries(flags: Flags) -> list[bool]:
        reached = dependents(body.equations, select(body.inputs, flags))
        return [output in reached for output in body.outputs]

    linear = fixed_point([isinstance(x, Linear) for x in operands], consts, linear_carries)
    reached, nonzero = dependents(body.equations, select(body.inputs, linear)), tuple(linear_carries(linear))
    outputs = reject(body.outputs, linear[consts:])
    primal = live_equations([e for e in body.equations if reached.isdisjoint(e.operands)], outputs)
    known = set(primal)
    rest = [e for e in body.equations if e not in known]
    inputs, seeds = reject(body.inputs, linear), select(body.inputs, linear)
    results = select(body.outputs, nonzero)
    return linear, join_halves(body.name, inputs, primal, outputs, seeds, rest, results, nonzero)


def transposed(cotangents: Sequence[Tangent], operands: Sequence[Atom], loop: Sweep) -> list[Tangent]:
    """A sweep with the linear carries turned around, and a running sum for each linear constant."""
    (own, operands), consts = loop.apart(operands), loop.consts
    linear, (primal, tangent, nonzero) = linear_halves(loop.body, operands)
    if any(isinstance(x, Linear) for x in own) or Effect.RANDOM in tangent.effects:
        raise NotLinear
    residuals = len(tangent.inputs) - sum(linear)

    def step_for(given: Flags) -> tuple[Program, Flags]:
        """With which of the body's inputs it gives a cotangent."""
        takes = (False,) * residuals + (True,) * sum(linear)
        program, flags = nested.transposed_body(tangent, takes, tuple(select(given, nonzero)))
        return program, tuple(map(bool, place(flags[residuals:], linear)))

    first = [ct is not None and flag for ct, flag in zip(cotangents, linear[consts:], strict=True)]
    given = fixed_point(first, 0, lambda given: step_for(given)[1][consts:])
    step, reached = step_for(given)
    if Effect.RANDOM in step.effects:
        message = "A backward function cannot draw random numbers inside a while_loop."
        advice = "Draw them in the forward function, and keep them as residuals."
        raise UnsupportedError(located(message, current_builder().origin.location, advice))
    fixed, state = parts(operands, consts)
    sums: list[Atom] = [Absent(0, x.type) for x in select(fixed, reached)]
    groups = [reject(fixed, linear), reject(state, linear[consts:]), sums]
    groups.append(select(map(or_absent, cotangents, state), given))

    def emit(fixed: list[Atom], known: list[Atom], sums: list[Atom], arriving: list[Atom]) -> list[Atom]:
        known, values = parts(inline(primal, fixed + known), len(known))
        seeds = filter(None, select(place(arriving, given), nonzero))
        of_fixed, of_state = parts(place(inline(step, [*values, *seeds]), reached), consts)
        builder = current_builder()
        builder.origin = builder.origin._replace(backward=True)
        return [
            *known,
            *map(p.add, sums, filter(None, of_fixed)),
            *select(map(or_absent, of_state, state), given),
        ]

    body = build_body(list(map(types_of, groups)), emit)
    kept, turned = reject(loop.backward, linear[consts:]), [not x for x in select(loop.backward, given)]
    # A sum can go either way, so it joins the pass that computes its terms.
    options = [pass_numbers(body, (*kept, *[way] * len(sums), *turned)) for way in (False, True)]
    ways = [back < forth for forth, back in zip(*options, strict=True)][len(kept) :][: len(sums)]
    loop = loop._replace(body=body, backward=(*kept, *ways, *turned))
    results = loop.emit(own, [x for group in groups for x in group])[len(kept) :]
    return [*[None] * len(own), *place(results, [*reached[:consts], *given])]


def _prune(used: Flags, **params: Any) -> Pruned:
    loop = Sweep(**params)
    used = fixed_point(used, 0, lambda used: pruned_body(loop.body, used).flags[loop.consts :])
    step = pruned_body(loop.body, used)
    reads = [*step.flags[: loop.consts], *used]
    changes = {"body": with_inputs(step, reads), "backward": tuple(select(loop.backward, used))}
    return Pruned([*[True] * (1 + len(loop.generators)), *reads], used, changes)


def _layout(body: Program, backward: Flags, generators: tuple[Source, ...]) -> OperandLayout:
    return OperandLayout(1 + len(generators), len(body.inputs) - len(backward), len(backward))


sweep_p = Primitive(
    "sweep",
    _infer,
    joint_jvp=_joint_jvp,
    split_jvp=_split_jvp,
    transpose=lambda cotangents, operands, **params: transposed(cotangents, operands, Sweep(**params)),
    batch=_batch,
    expand=_expand,
    effects_of=lambda body, **_: body.effects - {Effect.RANDOM},
    nesting=Nesting(
        bodies=lambda body, **_: [Body("body", body, is_step=True)],
        layout=_layout,
        with_constant=lambda **_: {},
        with_carry=lambda like, backward, **_: {"backward": (backward[like], *backward)},
        prune=_prune,
    ),
    multiple=True,
)
