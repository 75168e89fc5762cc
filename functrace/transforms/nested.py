"""What the rules of primitives with nested programs share: each transform, applied to a body."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence

import torch

from functrace.errors import UnsupportedError
from functrace.ir import (
    Atom,
    Effect,
    Equation,
    Primitive,
    Program,
    TensorType,
    current_builder,
    inline,
)
from functrace.ir.evaluate import CompiledProgram, evaluate
from functrace.ir.origin import located
from functrace.ir.primitive import Nesting, Rule
from functrace.ir.types import require
from functrace.primitives.rules import Batching, Linear, Tangent
from functrace.transforms.bodies import Flagged, build_body, inline_here, memoized
from functrace.transforms.flags import Flags, merged, parts, place, present, reject, select
from functrace.transforms.jvp import push_forward
from functrace.transforms.linearize import Linearized, join_halves, linearize
from functrace.transforms.remat import saving_nothing_under_budgets
from functrace.transforms.transpose import pull_back
from functrace.transforms.vmap import emit_batched, is_batched

# A copy of fewer elements takes no longer than any other torch call.
_OVERWRITTEN_FROM = 1 << 12


def body_results_bytes(equation: Equation) -> int:
    return max(sum(type.nbytes for type in body.output_types) for body in equation.subprograms)


def body_results_scratch(equation: Equation, _: object) -> int:
    """A body's results take memory of their own, and those of its previous run are still alive."""
    return 2 * body_results_bytes(equation)


def control_flow(
    name: str,
    infer: Rule,
    run: Rule,
    joint_jvp: Rule,
    split_jvp: Rule,
    transpose: Rule,
    batch: Rule,
    nesting: Nesting,
) -> Primitive:
    """A loop or a branch. Its derivative is another, so the rules emit the primal themselves."""
    return Primitive(
        name,
        infer,
        run,
        joint_jvp=joint_jvp,
        split_jvp=split_jvp,
        transpose=transpose,
        batch=batch,
        scratch=body_results_scratch,
        nesting=nesting,
        multiple=True,
    )


def is_branch(equation: Equation) -> bool:
    return equation.layout is not None and not any(body.is_step for body in equation.bodies)


def require_inputs(program: Program, types: Sequence[TensorType]) -> None:
    require(program.input_types == list(types), "{} cannot take operands {}", program.name, types)


def require_no_collectives(divergence: str, *bodies: Program) -> None:
    """Which examples run a body would differ between ranks, and so would whether it runs at all."""
    if any(Effect.COLLECTIVE in body.effects for body in bodies):
        message = f"Under vmap the examples {divergence}, so a collective cannot be inside it."
        advice = "Move the collective outside, and mask its operand with torch.where."
        raise UnsupportedError(located(message, current_builder().origin.location, advice))


def contiguous_copies(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Copies of a body's results, which may be its operands."""
    return [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]


def stepper(
    body: Program, consts: int, state: list[torch.Tensor]
) -> tuple[Callable[[list[torch.Tensor]], list[torch.Tensor]], list[torch.Tensor]]:
    """What runs a loop's body, and the first carries for it. Large ones are copied, so that steps can write to them."""
    large = [index for index, x in enumerate(state) if x.numel() >= _OVERWRITTEN_FROM]
    if not (large and isinstance(body, CompiledProgram) and body.overwrites):
        return functools.partial(evaluate, body), state
    state = [contiguous_copies([x])[0] if index in large else x for index, x in enumerate(state)]
    return functools.partial(body.run, given=tuple((consts + index, index) for index in large)), state


@memoized
def batched_body(body: Program, batched: Flags, batching: Batching) -> Flagged:
    types = [
        type.with_shape((batching.size, *type.shape)) if flag else type
        for type, flag in zip(body.input_types, batched, strict=True)
    ]
    program = build_body([types], lambda inputs: emit_batched(body, inputs, batching), body.name)
    return Flagged(program, tuple(map(is_batched, program.outputs, body.outputs)))


def apply_batched(
    body: Flagged, operands: Sequence[Atom], batching: Batching, wanted: Iterable[bool]
) -> list[Atom]:
    """Emit a `batched_body`, giving the `wanted` results a batch dimension if they lack one."""
    return batching.lift_wanted(inline_here(body.program, operands), body.flags, wanted)


@memoized
def jvp_body(body: Program, active: Flags, reverse: bool) -> Flagged:
    """(inputs, tangents of the `active` ones) -> (outputs, the tangents that are not zero)."""
    flags: list[bool] = []

    def emit(inputs: list[Atom], seeds: list[Atom]) -> list[Atom]:
        outputs, tangents = push_forward(body, inputs, place(seeds, active), reverse, is_body=True)
        flags.extend(present(tangents))
        return [*outputs, *filter(None, tangents)]

    return Flagged(build_body([body.input_types, select(body.input_types, active)], emit), tuple(flags))


def apply_jvp(
    body: Flagged, operands: Sequence[Atom], seeds: Sequence[Atom]
) -> tuple[list[Atom], list[Tangent]]:
    outputs, tangents = parts(inline(body.program, [*operands, *seeds]), len(body.flags))
    return outputs, place(tangents, body.flags)


@memoized
def linearized_body(body: Program, active: Flags, reverse: bool) -> Linearized:
    return linearize(saving_nothing_under_budgets(body), active, reverse, is_body=True)


def is_view(equation: Equation) -> bool:
    return equation.primitive.aliases and not equation.effects and len(equation.variables) <= 1


def saving_no_views(linearized: Linearized, free: Iterable[Atom]) -> Linearized:
    """`linearized`, saving what a view is made from where that is smaller, or is `free` to keep."""
    primal, tangent, nonzero = linearized
    free, needed = set(free), set(primal.outputs[len(nonzero) :])
    for equation in primal.equations:
        if is_view(equation) and free.issuperset(equation.variables):
            free.update(equation.outputs)
    views = []
    for equation in reversed(primal.equations):
        if is_view(equation) and (view := equation.outputs[0]) in needed:  # noqa: SIM102
            if view in free or equation.operands[0].type.nbytes <= view.type.nbytes:
                views.append(equation)
                needed.update(equation.variables)
    return join_halves(
        primal.name,
        primal.inputs,
        primal.equations,
        primal.outputs[: len(nonzero)],
        tangent.inputs[linearized.residual_count :],
        [*reversed(views), *tangent.equations],
        tangent.outputs,
        nonzero,
    )


@memoized
def transposed_body(body: Program, linear: Flags, given: Flags) -> Flagged:
    """(the other inputs, cotangents of the `given` outputs) -> the cotangents of inputs that are not zero."""
    flags: list[bool] = []

    def emit(fixed: list[Atom], cotangents: list[Atom]) -> Iterable[Atom]:
        inputs = merged(map(Linear, select(body.input_types, linear)), fixed, linear)
        shares = pull_back(body, inputs, place(cotangents, given), is_body=True)
        flags.extend(present(shares))
        return filter(None, shares)

    program = build_body([reject(body.input_types, linear), select(body.output_types, given)], emit)
    return Flagged(program, tuple(flags))
