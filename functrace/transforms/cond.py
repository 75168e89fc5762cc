"""`cond`: one of two programs, chosen by a 0-dim bool. Both take the operands that follow it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch

from functrace import primitives as p
from functrace.ir import Atom, Program, TensorType, inline, zeros
from functrace.ir.evaluate import evaluate
from functrace.ir.primitive import Nesting
from functrace.ir.program import Body, OperandLayout
from functrace.ir.types import require
from functrace.primitives.rules import Batching, Linear, NotLinear, Tangent
from functrace.transforms import nested
from functrace.transforms.bodies import build_body, inline_here, types_of
from functrace.transforms.flags import Flags, either, parts, place, present, reject, select
from functrace.transforms.gates import filler, or_absent
from functrace.transforms.masked_prints import apply_masked
from functrace.transforms.prune import Pruned, pruned_body, with_inputs
from functrace.transforms.safe_rows import where_rows, with_safe_rows


def cond(predicate: Atom, if_true: Program, if_false: Program, operands: Sequence[Atom]) -> list[Atom]:
    return list(cond_p.many(predicate, *operands, if_true=if_true, if_false=if_false))


def emit_cond(predicate: Atom, branch: Callable[..., Sequence[Atom]], *groups: Sequence[Atom]) -> list[Atom]:
    """A `cond` that gives `branch(0, *groups)` if the predicate holds and `branch(1, *groups)` if not."""
    types = [types_of(group) for group in groups]
    if_true = build_body(types, lambda *inputs: branch(0, *inputs))
    if_false = build_body(types, lambda *inputs: branch(1, *inputs))
    return cond(predicate, if_true, if_false, [operand for group in groups for operand in group])


def emit_switch(
    numbers: range, index: Atom, branch: Callable[[int, list[Atom]], Sequence[Atom]], operands: list[Atom]
) -> list[Atom]:
    """`branch(index, operands)` for an index among `numbers`, as a balanced tree of `cond`s."""
    if len(numbers) == 1:
        return inline_here(build_body([types_of(operands)], functools.partial(branch, numbers[0])), operands)
    halves = numbers[: len(numbers) // 2], numbers[len(numbers) // 2 :]

    def half(which: int, indices: list[Atom], inputs: list[Atom]) -> list[Atom]:
        return emit_switch(halves[which], indices[0], branch, inputs)

    return emit_cond(index < halves[1][0], half, [index], operands)


def _infer(
    predicate: TensorType, *operands: TensorType, if_true: Program, if_false: Program
) -> list[TensorType]:
    require(predicate[:2] == ((), torch.bool), "cond cannot choose by {}", predicate)
    nested.require_inputs(if_true, operands)
    nested.require_inputs(if_false, operands)
    require(if_true.output_types == if_false.output_types, "the branches of a cond differ in type")
    return if_true.output_types


def _run(
    predicate: torch.Tensor, *operands: torch.Tensor, if_true: Program, if_false: Program
) -> list[torch.Tensor]:
    return nested.contiguous_copies(
        evaluate(if_true if predicate.is_meta or predicate else if_false, operands)
    )


def _run_where(
    mask: Atom, body: Program, operands: Sequence[Atom], batched: Flags, batching: Batching
) -> list[Atom]:
    """The branch's batched results, which mean something only where `mask` holds."""
    branch, everything = nested.batched_body(body, batched, batching), [True] * len(body.outputs)
    if not branch.program.equations:
        return nested.apply_batched(branch, operands, batching, everything)
    blanks = batching.lift_all([zeros(type) for type in branch.program.output_types], branch.flags)

    def emit(skipped: int, masks: list[Atom], inputs: list[Atom]) -> list[Atom]:
        if skipped:
            return blanks
        inputs = with_safe_rows(masks[0], inputs, batched)
        return apply_masked(body, masks[0], inputs, batched, batching, everything)

    return emit_cond(p.max(mask, (0,)), emit, [mask], operands) if batching.size else blanks


def _batch(
    batching: Batching, operands: Sequence[Atom], batched: Sequence[bool], if_true: Program, if_false: Program
) -> list[Atom]:
    (predicate, *operands), flags = operands, tuple(batched[1:])
    branches = [nested.batched_body(branch, flags, batching) for branch in (if_true, if_false)]
    if batched[0]:
        nested.require_no_collectives("choose their own branch of cond", if_true, if_false)
        taken = _run_where(predicate, if_true, operands, flags, batching)
        others = _run_where(~predicate, if_false, operands, flags, batching)
        return [where_rows(predicate, x, y) for x, y in zip(taken, others, strict=True)]
    wanted = either(branches[0].flags, branches[1].flags)
    return emit_cond(
        predicate,
        lambda which, inputs: nested.apply_batched(branches[which], inputs, batching, wanted),
        operands,
    )


def _joint_jvp(
    tangents: Sequence[Tangent], operands: Sequence[Atom], _: bool, if_true: Program, if_false: Program
) -> tuple[list[Atom], list[Tangent]]:
    branches = [nested.jvp_body(branch, present(tangents[1:]), False) for branch in (if_true, if_false)]
    nonzero = either(branches[0].flags, branches[1].flags)

    def emit(which: int, inputs: list[Atom], seeds: list[Atom]) -> list[Atom]:
        outputs, d_outputs = nested.apply_jvp(branches[which], inputs, seeds)
        return outputs + select(map(or_absent, d_outputs, outputs), nonzero)

    results = emit_cond(operands[0], emit, operands[1:], list(filter(None, tangents)))
    return results[: len(nonzero)], place(results[len(nonzero) :], nonzero)


def _split_jvp(
    tangents: Sequence[Tangent], operands: Sequence[Atom], reverse: bool, if_true: Program, if_false: Program
) -> tuple[list[Atom], list[Tangent]]:
    """One `cond` that also returns each branch's residuals, with zeros for the other's, and a linear one."""
    (predicate, *operands), count = operands, len(if_true.outputs)
    halves = [nested.linearized_body(x, present(tangents[1:]), reverse) for x in (if_true, if_false)]
    halves = [nested.saving_no_views(half, half.primal.inputs) for half in halves]
    nonzero = either(halves[0].nonzero, halves[1].nonzero)
    saved = [[x for x in half.primal.outputs[count:] if x not in half.primal.inputs] for half in halves]

    def forward(which: int, inputs: list[Atom]) -> list[Atom]:
        primal = halves[which].primal
        outputs, own = parts(inline(primal.pruned([*primal.outputs[:count], *saved[which]]), inputs), count)
        blanks = [zeros(x.type) for x in saved[1 - which]]
        return [*outputs, *blanks, *own] if which else [*outputs, *own, *blanks]

    outputs, *kept = parts(emit_cond(predicate, forward, operands), count, len(saved[0]))
    residuals = []
    for half, own, values in zip(halves, saved, kept, strict=True):
        known = dict(zip([*half.primal.inputs, *own], [*operands, *values], strict=True))
        residuals.append([known[var] for var in half.primal.outputs[count:]])

    def linear(which: int, *groups: list[Atom]) -> list[Atom]:
        d_outputs = place(inline(halves[which].tangent, groups[which] + groups[2]), halves[which].nonzero)
        return select(map(filler(reverse), d_outputs, outputs), nonzero)

    return outputs, place(emit_cond(predicate, linear, *residuals, list(filter(None, tangents))), nonzero)


def _transpose(
    cotangents: Sequence[Tangent], operands: Sequence[Atom], if_true: Program, if_false: Program
) -> list[Tangent]:
    predicate, *operands = operands
    if isinstance(predicate, Linear):
        raise NotLinear
    linear = tuple(isinstance(x, Linear) for x in operands)
    branches = [nested.transposed_body(x, linear, present(cotangents)) for x in (if_true, if_false)]
    nonzero = either(branches[0].flags, branches[1].flags)

    def emit(which: int, inputs: list[Atom]) -> list[Atom]:
        shares = place(inline(branches[which].program, inputs), branches[which].flags)
        return select(map(or_absent, shares, operands), nonzero)

    shares = emit_cond(predicate, emit, [*reject(operands, linear), *filter(None, cotangents)])
    return [None, *place(shares, nonzero)]


def _prune(used: Flags, if_true: Program, if_false: Program) -> Pruned:
    first, second = pruned_body(if_true, used), pruned_body(if_false, used)
    reads = either(first.flags, second.flags)
    params = {"if_true": with_inputs(first, reads), "if_false": with_inputs(second, reads)}
    return Pruned([True, *reads], used, params)


_NESTING = Nesting(
    bodies=lambda if_true, if_false: [Body("if_true", if_true), Body("if_false", if_false)],
    layout=lambda if_true, if_false: OperandLayout(1, len(if_true.inputs)),
    with_constant=lambda **_: {},
    with_carry=lambda **_: {},
    prune=_prune,
)
cond_p = nested.control_flow("cond", _infer, _run, _joint_jvp, _split_jvp, _transpose, _batch, _NESTING)
