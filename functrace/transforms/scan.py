"""`scan`: a loop of a known length.

The operands are the constants, the first carries, then the stacked inputs. The body maps the constants,
the carries and one row of each input to the next carries and one row of each stacked output.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from functrace import primitives as p
from functrace.ir import Atom, Effect, Program, TensorType, current_builder, inline
from functrace.ir.primitive import Nesting
from functrace.ir.program import Body, OperandLayout, Rows, dependents
from functrace.ir.substitution import evaluated
from functrace.ir.types import require
from functrace.primitives.rules import Batching, Linear, NotLinear, Tangent
from functrace.transforms import nested
from functrace.transforms.bodies import build_body, inline_here, types_of
from functrace.transforms.flags import Flags, either, fixed_point, parts, place, present, reject, select
from functrace.transforms.gates import Absent, filler, or_absent
from functrace.transforms.prune import Pruned, pruned_body, with_inputs

T = TypeVar("T")


class _Loop(NamedTuple):
    """A scan's parameters."""

    body: Program
    length: int
    reverse: bool
    consts: int
    carries: int

    def groups(self, items: Sequence[T]) -> list[list[T]]:
        """One item for each operand, as those of the constants, the carries and the stacked inputs."""
        return parts(items, self.consts, self.carries)


def scan(
    body: Program,
    consts: Sequence[Atom],
    carries: Sequence[Atom],
    xs: Sequence[Atom],
    length: int,
    reverse: bool = False,
) -> list[Atom]:
    """The last carries, then the stacked outputs."""
    counts = {"consts": len(consts), "carries": len(carries)}
    return list(scan_p.many(*consts, *carries, *xs, body=body, length=length, reverse=reverse, **counts))


def rows_of(stacks: Sequence[Atom]) -> list[TensorType]:
    return [stack.type.with_shape(stack.shape[1:]) for stack in stacks]


def _stacked(types: Sequence[TensorType], length: int) -> list[TensorType]:
    return [type.with_shape((length, *type.shape)) for type in types]


def _infer(
    *operands: TensorType, body: Program, length: int, reverse: bool, consts: int, carries: int
) -> list[TensorType]:
    fixed, state, rows = parts(body.input_types, consts, carries)
    require(
        list(operands) == fixed + state + _stacked(rows, length), "scan cannot take operands {}", operands
    )
    results, ys = parts(body.output_types, carries)
    require(results == state, "the body of a scan turns carries {} into {}", state, results)
    return state + _stacked(ys, length)


def _run(
    *operands: torch.Tensor, body: Program, length: int, reverse: bool, consts: int, carries: int
) -> list[torch.Tensor]:
    fixed, state, xs = parts(operands, consts, carries)
    ys = [
        torch.empty(shape, dtype=dtype, device=device)
        for shape, dtype, device in _stacked(evaluated(body.output_types[carries:]), length)
    ]
    run, state = nested.stepper(body, consts, state)
    for step in reversed(range(length)) if reverse else range(length):
        results = run([*fixed, *state, *[x[step] for x in xs]])
        state = results[:carries]
        for y, row in zip(ys, results[carries:], strict=True):
            y[step].copy_(row)
    return nested.contiguous_copies(state) + ys


def _batch(
    batching: Batching, operands: Sequence[Atom], batched: Sequence[bool], **params: Any
) -> list[Atom]:
    body, length, reverse, consts, carries = _Loop(**params)
    flags = fixed_point(
        batched, consts, lambda flags: nested.batched_body(body, flags, batching).flags[:carries]
    )
    step = nested.batched_body(body, flags, batching)
    _, carried, mapped = parts(flags, consts, carries)
    wanted = [*carried, *step.flags[carries:]]
    lifted = batching.lift_wanted(operands, batched, flags)
    fixed, state, xs = parts(lifted, consts, carries)
    body = build_body(
        [step.program.input_types], lambda inputs: nested.apply_batched(step, inputs, batching, wanted)
    )
    state, ys = parts(scan(body, fixed, state, _swap_leading(xs, mapped), length, reverse), carries)
    return state + _swap_leading(ys, wanted[carries:])


def _swap_leading(stacks: Sequence[Atom], batched: Sequence[bool]) -> list[Atom]:
    return [p.move_axis(x, 0, 1) if flag else x for x, flag in zip(stacks, batched, strict=True)]


class _Seeds(NamedTuple):
    """Which operands have a tangent in some step, and those tangents, as constants, carries and stacked inputs."""

    active: Flags
    carried: Flags  # `active` for the carries
    groups: list[list[Atom]]

    @staticmethod
    def of(
        tangents: Sequence[Tangent],
        operands: Sequence[Atom],
        loop: _Loop,
        nonzero: Callable[[Flags], Flags],
        transposing: bool = False,
    ) -> _Seeds:
        """`nonzero` says which of the body's results have a tangent, given which inputs do."""
        active = fixed_point(present(tangents), loop.consts, lambda flags: nonzero(flags)[: loop.carries])
        flags = loop.groups(active)
        groups = list(map(select, loop.groups(list(map(filler(transposing), tangents, operands))), flags))
        return _Seeds(active, tuple(flags[1]), groups)


def _reached(body: Program, consts: int, derivatives: Flags, first: Flags, length: int) -> Flags:
    """Which results the inputs that are `derivatives` reach. `first` marks the carries that start as one."""
    carries = len(first)
    fixed, _, rows = parts(derivatives, consts, carries)

    @functools.cache
    def reached_from(state: Flags) -> Flags:
        reached = dependents(body.equations, select(body.inputs, (*fixed, *state, *rows)))
        return tuple(output in reached for output in body.outputs)

    states, last = set(), first
    for step in itertools.count():
        if last in states:  # it goes round from here on, and any state of the round may be the last
            cycle = [last]
            while (following := reached_from(cycle[-1])[:carries]) != last:
                cycle.append(following)
            last = functools.reduce(either, cycle)
            break
        if step >= length:
            break
        states.add(last)
        last = reached_from(last)[:carries]
    return last + functools.reduce(either, map(reached_from, states), (False,) * len(body.outputs))[carries:]


def _derivative_scan(
    body: Program, groups: Sequence[tuple[list[Atom], list[Atom]]], length: int, reverse: bool
) -> tuple[list[Atom], list[Tangent]]:
    """A scan's results, and the same with None for each that no derivative reaches.

    `groups` has the constants, the carries and the stacked inputs, each as values and then derivatives.
    """
    derivatives = tuple(
        flag for values, seeds in groups for flag in [False] * len(values) + [True] * len(seeds)
    )
    fixed, state, xs = (values + seeds for values, seeds in groups)
    first = tuple(
        flag and not isinstance(x, Absent) for x, flag in zip(state, derivatives[len(fixed) :], strict=False)
    )
    reached = _reached(body, len(fixed), derivatives, first, length)
    results = scan(body, fixed, state, xs, length, reverse)
    return results, place(select(results, reached), reached)


def _joint_jvp(
    tangents: Sequence[Tangent], operands: Sequence[Atom], _: bool, **params: Any
) -> tuple[list[Atom], list[Tangent]]:
    body, length, reverse, _consts, carries = loop = _Loop(**params)
    seeds = _Seeds.of(tangents, operands, loop, lambda active: nested.jvp_body(body, active, False).flags)
    step = nested.jvp_body(body, seeds.active, False)
    (fixed, state, xs), (d_fixed, d_state, d_xs) = loop.groups(operands), seeds.groups

    def emit(*groups: list[Atom]) -> list[Atom]:
        fixed, d_fixed, state, d_state, rows, d_rows = groups
        outputs, d_outputs = nested.apply_jvp(step, fixed + state + rows, d_fixed + d_state + d_rows)
        d_state = select(map(or_absent, d_outputs, outputs), seeds.carried)
        return [*outputs[:carries], *d_state, *outputs[carries:], *filter(None, d_outputs[carries:])]

    joint = build_body([*map(types_of, (fixed, d_fixed, state, d_state)), rows_of(xs), rows_of(d_xs)], emit)
    groups = [(fixed, d_fixed), (state, d_state), (xs, d_xs)]
    results, nonzero = _derivative_scan(joint, groups, length, reverse)
    sizes = carries, len(d_state), len(body.outputs) - carries
    (state, _d_state, ys, _d_ys), (_state, d_last, _ys, d_ys) = parts(results, *sizes), parts(nonzero, *sizes)
    return state + ys, place(d_last + d_ys, seeds.carried + step.flags[carries:])


def _invariant_part(body: Program, consts: int, length: int) -> Program:
    """The equations that give the same in every step, as a program of the constants that returns them all."""
    known: dict[Atom, None] = dict.fromkeys(body.inputs[:consts])
    equations = []
    for equation in body.equations if length else ():
        if equation.effects <= {Effect.CHECK} and all(var in known for var in equation.variables):
            equations.append(equation)
            known.update(dict.fromkeys(equation.outputs))
    return Program(body.inputs[:consts], equations, known)


def _split_jvp(
    tangents: Sequence[Tangent], operands: Sequence[Atom], transposing: bool, **params: Any
) -> tuple[list[Atom], list[Tangent]]:
    """One loop that also stacks the residuals which change from step to step, and one that is linear."""
    body, length, reverse, consts, carries = loop = _Loop(**params)
    seeds = _Seeds.of(
        tangents, operands, loop, lambda x: nested.linearized_body(body, x, transposing).nonzero, transposing
    )
    linearized = nested.linearized_body(body, seeds.active, transposing)
    invariant = _invariant_part(linearized.primal, consts, length)
    rows = linearized.primal.inputs[consts + carries :]
    primal, tangent, nonzero = nested.saving_no_views(linearized, [*invariant.outputs, *rows])
    outputs, residuals = parts(primal.outputs, len(nonzero))
    fixed, state, xs = parts(operands, consts, carries)

    unchanging = set(invariant.outputs)
    hoisted = [var for var in residuals if var in unchanging]
    varying = [var for var in residuals if var not in unchanging]
    already_stacked = {*rows, *outputs[carries:]}
    saved = [var for var in varying if var not in already_stacked]
    results = scan(primal.pruned(outputs + saved), fixed, state, xs, length, reverse)
    stacks = dict(zip([*(outputs + saved)[carries:], *rows], [*results[carries:], *xs], strict=True))
    kept = inline_here(invariant.pruned(hoisted), fixed) if hoisted else []

    carried, (d_fixed, d_state, d_xs) = seeds.carried, seeds.groups

    def emit(*groups: list[Atom]) -> list[Atom]:
        kept, d_fixed, d_state, rows, d_rows = groups
        values = dict(zip(hoisted + varying, kept + rows, strict=True))
        inputs = [*(values[var] for var in residuals), *d_fixed, *d_state, *d_rows]
        d_outputs = place(inline(tangent, inputs), nonzero)
        return [
            *select(map(filler(transposing), d_outputs, outputs), carried),
            *filter(None, d_outputs[carries:]),
        ]

    linear = build_body([*map(types_of, (kept, d_fixed, d_state, varying)), rows_of(d_xs)], emit)
    xs = [stacks[var] for var in varying]
    d_results: Sequence[Tangent]
    if transposing:
        d_results = scan(linear, kept + d_fixed, d_state, xs + d_xs, length, reverse)
    else:
        groups = [(kept, d_fixed), ([], d_state), (xs, d_xs)]
        d_results = _derivative_scan(linear, groups, length, reverse)[1]
    return results[: len(outputs)], place(d_results, carried + nonzero[carries:])


def _carry_history(operands: Sequence[Atom], linear: Flags, loop: _Loop) -> list[Atom]:
    """The values that the carries which are not linear, such as a counter, have before each step."""
    body, length, reverse, consts, carries = loop
    flags = parts(linear, consts, carries)
    if all(flags[1]):
        return []
    reached = dependents(body.equations, select(body.inputs, linear))
    known = Program(
        reject(body.inputs, linear),
        [equation for equation in body.equations if reached.isdisjoint(equation.operands)],
        [*reject(body.outputs, flags[1]), *reject(body.inputs[consts:], flags[1])],
    )
    if Effect.COLLECTIVE in known.effects:  # this loop and the transposed one would both run it
        raise NotLinear
    fixed, state, xs = map(reject, parts(operands, consts, carries), flags)
    return scan(p.without_prints(known.pruned()), fixed, state, xs, length, reverse)[len(state) :]


def _transpose(cotangents: Sequence[Tangent], operands: Sequence[Atom], **params: Any) -> list[Tangent]:
    """A loop in the other direction, which also carries a running sum for each linear constant."""
    body, length, reverse, consts, carries = loop = _Loop(**params)
    if Effect.RANDOM in body.effects:
        raise NotLinear

    def linear_carries(flags: Flags) -> list[bool]:
        reached = dependents(body.equations, select(body.inputs, flags))
        return [output in reached for output in body.outputs[:carries]]

    def reached_carries(given: Flags) -> Flags:
        return nested.transposed_body(body, linear, given).flags[consts : consts + carries]

    linear = fixed_point([isinstance(x, Linear) for x in operands], consts, linear_carries)
    given = fixed_point(present(cotangents), 0, reached_carries)
    step = nested.transposed_body(body, linear, given)
    summed, _, mapped = parts(step.flags, consts, carries)
    fixed, state, xs = parts(operands, consts, carries)
    sums: list[Atom] = [Absent(0, x.type) for x in select(fixed, summed)]
    fixed = reject(fixed, linear)
    xs = _carry_history(operands, linear, loop) + reject(xs, linear[consts + carries :])
    ct_state = select(map(or_absent, cotangents, state), given)
    ct_ys = list(filter(None, cotangents[carries:]))

    def emit(*groups: list[Atom]) -> list[Atom]:
        fixed, sums, ct_state, rows, ct_rows = groups
        shares = place(inline(step.program, fixed + rows + ct_state + ct_rows), step.flags)
        of_fixed, of_state, of_rows = parts(shares, consts, carries)
        carried = select(map(or_absent, of_state, state), given)
        builder = current_builder()
        builder.origin = builder.origin._replace(backward=True)
        return [*map(p.add, sums, filter(None, of_fixed)), *carried, *filter(None, of_rows)]

    backward = build_body([*map(types_of, (fixed, sums, ct_state)), rows_of(xs), rows_of(ct_ys)], emit)
    groups = [(fixed, []), ([], sums + ct_state), (xs, ct_ys)]
    results = _derivative_scan(backward, groups, length, not reverse)[1]
    return place(results, [*summed, *given[:carries], *mapped])


def _prune(used: Flags, body: Program, consts: int, carries: int, **__: Any) -> Pruned:
    used = fixed_point(used, 0, lambda used: pruned_body(body, used).flags[consts : consts + carries])
    step = pruned_body(body, used)
    fixed, _, rows = parts(step.flags, consts, carries)
    reads = [*fixed, *used[:carries], *rows]
    params = {"body": with_inputs(step, reads), "consts": sum(fixed), "carries": sum(used[:carries])}
    return Pruned(reads, used, params)


def _layout(length: int, reverse: bool, consts: int, carries: int, **_: Any) -> OperandLayout:
    return OperandLayout(0, consts, carries, Rows(length - 1, length, -1) if reverse else Rows(0, length, 1))


_NESTING = Nesting(
    bodies=lambda body, length, **_: [Body("body", body, length, is_step=True)],
    layout=_layout,
    with_constant=lambda consts, **_: {"consts": consts + 1},
    with_carry=lambda carries, **_: {"carries": carries + 1},
    prune=_prune,
)
scan_p = nested.control_flow("scan", _infer, _run, _joint_jvp, _split_jvp, _transpose, _batch, _NESTING)
