"""The forward Laplacian: each value travels with its Jacobian and its Laplacian in the program's inputs.

For `y = f(x)`, with a row `v` of x's Jacobian for each input,

    a row of y's Jacobian is  Df[v]
    y's Laplacian is          Df[x's Laplacian] + the sum of D²f[v, v] over the rows

No primitive has a rule for this. Its JVP rule, applied twice, gives all of these terms. The sum over the rows is
then moved up to where two tangents meet, so that the rest is done once. A linear primitive has no such place.
"""

from __future__ import annotations

import enum
import itertools
from collections.abc import Sequence

from functrace import primitives as p
from functrace.ir import Atom, Equation, Program, TensorType, build_program, inline, replay, zeros
from functrace.ir.builder import rewrite
from functrace.ir.checker import checked
from functrace.ir.program import Body, OperandLayout
from functrace.ir.sizes import are_same, is_same
from functrace.ir.types import INEXACT
from functrace.primitives.rules import Batching, Tangent, dense
from functrace.transforms.bodies import Flagged, build_body, memoized, types_of
from functrace.transforms.flags import Flags, either, fixed_point, parts, place, present, select
from functrace.transforms.gates import Absent, emit_gated
from functrace.transforms.jvp import push_forward
from functrace.transforms.vmap import emit_batched, is_batched

# For each of some values in turn, its Jacobian, with the rows in dimension 0, and its Laplacian.
Derivatives = list[Tangent]
Propagated = tuple[list[Atom], Derivatives]


def _derivative_types(types: Sequence[TensorType], rows: Batching) -> list[TensorType]:
    return [x for type in types for x in (type.with_shape((rows.size, *type.shape)), type)]


def _interleaved(jacobians: Sequence[Tangent], laplacians: Sequence[Tangent]) -> Derivatives:
    return list(itertools.chain(*zip(jacobians, laplacians, strict=True)))


def _propagate(program: Program, values: Sequence[Atom], seeds: Derivatives, rows: Batching) -> Propagated:
    """Emit `program` and the derivatives of its outputs."""
    known: dict[Atom, Derivatives] = {x: seeds[2 * i : 2 * i + 2] for i, x in enumerate(program.inputs)}

    def derivatives_of(atoms: Sequence[Atom]) -> Derivatives:
        return [dx for x in atoms for dx in known.get(x, (None, None))]

    def emit(equation: Equation, operands: list[Atom]) -> Sequence[Atom]:
        incoming = derivatives_of(equation.operands)
        if not any(incoming) or not any(y.dtype in INEXACT for y in equation.outputs):
            return replay(equation, operands)
        if layout := equation.layout:
            results, outgoing = _through_bodies(equation, layout, operands, incoming, rows)
        else:
            results, outgoing = _through_jvp_rule(equation, operands, incoming, rows)
        known.update({y: outgoing[2 * i : 2 * i + 2] for i, y in enumerate(equation.outputs)})
        return results

    return inline(program, values, emit), derivatives_of(program.outputs)


def _twice_differentiated(equation: Equation, has_jacobian: Flags, has_laplacian: Flags) -> Flagged:
    """(x, v, u, w) -> (y, then those of Df[v] and D²f[v, u] + Df[w] that are not zero)."""
    types, count = types_of(equation.operands), len(equation.outputs)
    tangents = select(types, has_jacobian)
    # The gradient is that of `grad`, so `torch.no_grad()` stops it, which forward mode would pass through.
    reverse = equation.primitive.detached_operands > 0
    alone = build_program(types, lambda *xs: replay(equation, xs))
    flags: list[bool] = []

    def once(*inputs: Atom) -> list[Atom]:
        xs, vs = parts(inputs, len(types))
        ys, dys = push_forward(alone, xs, place(vs, has_jacobian), reverse)
        flags.extend(present(dys))
        return [*ys, *filter(None, dys)]

    first = build_program(types + tangents, once)

    def twice(*inputs: Atom) -> list[Atom]:
        point, us, ws = parts(inputs, len(first.inputs), len(tangents))
        seeds = place(us, has_jacobian) + select(place(ws, has_laplacian), has_jacobian)
        results, moved = push_forward(first, point, seeds, reverse)
        ddys = place(moved[count:], flags)
        flags.extend(present(ddys))
        return [*results, *filter(None, ddys)]

    program = build_program(first.input_types + tangents + select(types, has_laplacian), twice)
    return Flagged(program, tuple(flags))


class _Depends(enum.Flag):
    """Which of the two directions a value depends on. `w` counts as both."""

    V = enum.auto()
    U = enum.auto()
    BOTH = V | U


def _second_order_values(program: Program, sizes: Sequence[int], first_order: int) -> set[Atom] | None:
    """The values that may be summed over the rows, since all that is done to them is linear.

    None if the orders are not apart, as when one loop inside a rule computes them all.
    """
    _, vs, us, ws = parts(program.inputs, *sizes)
    groups = (vs, _Depends.V), (us, _Depends.U), (ws, _Depends.BOTH)
    depends: dict[Atom, _Depends] = {x: kind for group, kind in groups for x in group}
    for equation in program.equations:
        kinds = {depends[x] for x in equation.operands if x in depends}
        if len(kinds) > 1 and (_Depends.BOTH in kinds or len(equation.outputs) > 1):
            return None
        if kinds:
            depends.update(dict.fromkeys(equation.outputs, _Depends.BOTH if len(kinds) > 1 else kinds.pop()))
    values = {x for x, kind in depends.items() if kind is _Depends.BOTH}
    return values if values.isdisjoint(program.outputs[:first_order]) else None


def _through_jvp_rule(
    equation: Equation, operands: list[Atom], incoming: Derivatives, rows: Batching
) -> Propagated:
    program, flags = _twice_differentiated(equation, present(incoming[::2]), present(incoming[1::2]))
    jacobians, laplacians = list(filter(None, incoming[::2])), list(filter(None, incoming[1::2]))
    count = len(equation.outputs)
    if not any(flags):  # as for a GPU's dropout, which would draw other numbers under a batch of rows
        return list(replay(equation, operands)), place([], [False] * 2 * count)
    first_order = count + sum(flags[:count])
    per_row = [*operands, *jacobians, *jacobians]
    summable = _second_order_values(program, [len(operands), len(jacobians), len(jacobians)], first_order)

    def summed(x: Atom, model: Atom) -> Atom:
        return p.sum(rows.lift(x, is_batched(x, model)), (0,))

    if summable is None:
        results = emit_batched(program, per_row + [x / rows.size for x in laplacians], rows)
        ddys = list(map(summed, results[first_order:], program.outputs[first_order:]))
    else:
        inputs, ws = parts(program.inputs, len(per_row))
        early = [e for e in program.equations if summable.isdisjoint(e.operands)]
        late = [e for e in program.equations if not summable.isdisjoint(e.operands)]
        made = {*inputs, *(y for e in early for y in e.outputs)}
        read = [*(x for e in late for x in e.operands), *program.outputs[first_order:]]
        passed = [x for x in dict.fromkeys(read) if x in made]
        results = emit_batched(
            Program(inputs, early, [*program.outputs[:first_order], *passed]), per_row, rows
        )
        pairs = zip(results[first_order:], passed, strict=True)
        sums = [summed(x, model) if model in summable or is_batched(x, model) else x for x, model in pairs]
        ddys = inline(Program([*ws, *passed], late, program.outputs[first_order:]), laplacians + sums)
    # A rule's loop may run for as long as its tangents need. It still gives each row the same value.
    ys = [
        p.reshape(p.slice(y, 0, 0, 1), model.shape) if is_batched(y, model) else y
        for y, model in zip(results, equation.outputs, strict=False)
    ]
    dys = results[count:first_order]
    dys = rows.lift_all(dys, list(map(is_batched, dys, program.outputs[count:])))
    return ys, _interleaved(place(dys, flags[:count]), place(ddys, flags[count:]))


@memoized
def _propagated_body(body: Program, given: Flags, rows: Batching) -> Flagged:
    """(inputs, their `given` derivatives) -> (outputs, their derivatives that are not zero)."""
    flags: list[bool] = []

    def emit(inputs: list[Atom], seeds: list[Atom]) -> list[Atom]:
        outputs, derivatives = _propagate(body, inputs, place(seeds, given), rows)
        flags.extend(present(derivatives))
        return [*outputs, *filter(None, derivatives)]

    types = [body.input_types, select(_derivative_types(body.input_types, rows), given)]
    return Flagged(build_body(types, emit, body.name), tuple(flags))


def _or_absent(derivatives: Derivatives, types: Sequence[TensorType], wanted: Sequence[bool]) -> list[Atom]:
    return select((x or Absent(0, type) for x, type in zip(derivatives, types, strict=True)), wanted)


def _swap_rows_and_steps(stacks: Derivatives) -> Derivatives:
    return _interleaved([x and p.move_axis(x, 0, 1) for x in stacks[::2]], stacks[1::2])


def _through_bodies(
    equation: Equation, layout: OperandLayout, operands: list[Atom], incoming: Derivatives, rows: Batching
) -> Propagated:
    """The same loop or branch, with derivatives in front of its constants, its carries, and the rest."""
    own, inputs = parts(operands, layout.own)
    seeds, consts, carries = incoming[2 * layout.own :], layout.consts, layout.carries
    steps = [body.program for body in equation.bodies if not body.is_test]

    def reached(given: Flags) -> Flags:
        return tuple(map(any, zip(*(_propagated_body(x, given, rows).flags for x in steps), strict=True)))

    given = fixed_point(present(seeds), 2 * consts, lambda given: reached(given)[: 2 * carries])
    takes = parts(given, 2 * consts, 2 * carries)
    gives = either(reached(given), [*takes[1], *[False] * 2 * (len(equation.outputs) - carries)])

    def with_derivatives(body: Body) -> Program:
        def emit(*groups: list[Atom]) -> list[Atom]:
            values = list(itertools.chain(*groups[1::2]))
            if body.is_test:
                return inline(body.program, values)
            step, flags = _propagated_body(body.program, given, rows)
            ys, found = parts(inline(step, values + list(itertools.chain(*groups[::2]))), len(flags) // 2)
            dys = _or_absent(place(found, flags), _derivative_types(types_of(ys), rows), gives)
            return [*dys[: sum(takes[1])], *ys[:carries], *dys[sum(takes[1]) :], *ys[carries:]]

        groups = zip(parts(body.program.input_types, consts, carries), takes, strict=True)
        types = [x for group, flags in groups for x in (select(_derivative_types(group, rows), flags), group)]
        return build_body(types, emit, body.program.name)

    nesting = equation.primitive.nesting
    assert nesting and nesting.with_constant and nesting.with_carry
    params = equation.params | {body.name: with_derivatives(body) for body in equation.bodies}
    for _ in range(sum(takes[0])):
        params |= nesting.with_constant(**params)
    for added, position in enumerate(reversed(select(range(2 * carries), takes[1]))):
        params |= nesting.with_carry(like=position // 2 + added, **params)
    fixed, state, stacks = parts(inputs, consts, carries)
    d_fixed, d_state, d_stacks = parts(seeds, 2 * consts, 2 * carries)
    first = _or_absent(d_state, _derivative_types(types_of(state), rows), takes[1])
    stacks = [*filter(None, _swap_rows_and_steps(d_stacks)), *stacks]
    results = equation.primitive.bind([*own, *filter(None, d_fixed), *fixed, *first, *state, *stacks], params)
    d_last, last, found, ys = parts(results, len(first), carries, sum(gives[2 * carries :]))
    d_ys: Derivatives = place(found, gives[2 * carries :])
    return [*last, *ys], [*place(d_last, takes[1]), *(_swap_rows_and_steps(d_ys) if layout.rows else d_ys)]


def _identity_blocks(xs: Sequence[Atom], size: int) -> list[Tangent]:
    """The Jacobian of each of `xs` in all of them."""
    blocks: list[Tangent] = []
    start = 0
    for x in xs:
        shape = size, x.type.numel
        hits = p.eq(p.iota(shape, 0, x.device), p.iota(shape, 1, x.device) + start)
        blocks.append(p.reshape(p.convert(hits, x.dtype), (size, *x.shape)) if x.type.numel else None)
        start += x.type.numel
    return blocks


def _without_identity_products(program: Program, identity: Tangent, size: int) -> Program:
    """Most networks begin with a product. Its Jacobian is its matrix, and needs no multiplying by the `identity`."""
    copies = {identity}  # with the same elements in the same order

    def emit(equation: Equation, operands: list[Atom]) -> Sequence[Atom]:
        primitive, found = equation.primitive, [x in copies for x in equation.operands]
        if any(found) and primitive is p.matmul_p and are_same(operands[found[1]].shape, (size, size)):
            return [operands[not found[1]]]
        if any(found) and primitive is p.permute_p:
            moved = [dim for dim in equation.params["order"] if not is_same(operands[0].shape[dim], 1)]
            copies.update(equation.outputs * (moved == sorted(moved)))
        elif any(found) and primitive in (p.reshape_p, p.copy):
            copies.update(equation.outputs)
        return replay(equation, operands)

    return rewrite(program, emit)


def laplacian_program(program: Program, active: Flags, wanted: Flags) -> Program:
    """inputs -> (for each `wanted` output a block for each `active` input and its Laplacian; all outputs)."""
    sizes = [x.type.numel for x in select(program.inputs, active)]
    rows = Batching(sum(sizes), "same")
    identities: list[Tangent] = []

    def body(inputs: list[Atom]) -> list[Atom]:
        def emit(seeds: Sequence[Tangent]) -> list[Tangent]:
            outputs, derivatives = _propagate(program, inputs, list(seeds), rows)
            return [*outputs, *derivatives]

        xs = select(inputs, active)
        identities.extend(_identity_blocks(xs, rows.size))
        seeds = _interleaved(place(identities, active), [None] * len(inputs))
        found, derivatives = parts(emit_gated(emit, seeds, joint=True), len(program.outputs))
        outputs, results = list(filter(None, found)), []
        for y, jacobian, laplacian in select(
            zip(outputs, derivatives[::2], derivatives[1::2], strict=True), wanted
        ):
            blocks = p.split(jacobian or rows.lift(zeros(y.type), False), 0, sizes)
            for block, x in zip(blocks, xs, strict=True):
                results.append(p.reshape(p.move_axis(block, 0, -1), y.shape + x.shape))
            results.append(dense(laplacian, y))
        return results + outputs

    result = build_body([program.input_types], body, f"laplacian_{program.name}")
    return checked(
        _without_identity_products(result, identities[0], rows.size) if len(sizes) == 1 else result
    )
