"""`opaque`: a torch operator that has no lowering, with the rules that follow from torch's own derivative.

The tangent of one is a linear map known only by its transpose, which is torch's formula. That is asked for
once it is known which results have a cotangent: a formula given zeros for the others may divide by zero.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from functrace import primitives as p
from functrace.errors import DifferentiationError, UnsupportedError
from functrace.ir import Atom, Effect, Equation, Literal, Primitive, Program, TensorType, zeros
from functrace.ir.builder import build_program, current_builder, replay, rewrite
from functrace.ir.origin import located
from functrace.ir.program import dependents
from functrace.ir.strides import Strides, contiguous_strides, is_dense
from functrace.ir.substitution import evaluated
from functrace.ir.types import require
from functrace.primitives.rules import Batching, Linear, NotLinear, Tangent, dense
from functrace.transforms.bodies import build_body, inline_here
from functrace.transforms.flags import Flags, merged, parts, place, present, reject, select
from functrace.transforms.linearize import linearize
from functrace.transforms.reverse import emit_primal, emit_pullback
from functrace.transforms.scan import rows_of, scan


class StridedType(NamedTuple):
    """A tensor's type, and the strides that it has in eager."""

    type: TensorType
    strides: Strides


class Formula(NamedTuple):
    """`program` maps operands, results and cotangents to those of the gradients that are `nonzero`."""

    program: Program
    nonzero: tuple[bool, ...]


class Operator(Hashable, Protocol):
    """A function of tensors of fixed types. Equal operators compute the same; `str` gives the name.

    One that has `batched(size, mapped)` gives the operator for a batch, in which further operands may be mapped.
    `vmap` loops over any other.
    """

    @property
    def operands(self) -> Sequence[StridedType]: ...

    @property
    def results(self) -> Sequence[StridedType]: ...

    @property
    def effects(self) -> frozenset[Effect]: ...

    @property
    def generators(self) -> Sequence[torch.Generator]:
        """Those among its arguments. Only an operator that draws is asked."""

    def run(self, *operands: torch.Tensor) -> Sequence[torch.Tensor]:
        """The results, in memory of their own. The operands are left as they were."""

    def differentiable(self, active: tuple[bool, ...]) -> tuple[bool, ...]:
        """Which results have a derivative in the `active` operands."""

    def formula(self, active: tuple[bool, ...], present: tuple[bool, ...]) -> Formula:
        """The gradients of the `active` operands, from cotangents of the `present` results."""


def _infer(*operands: TensorType, op: Operator) -> list[TensorType]:
    wanted = [operand.type for operand in op.operands]
    require(list(operands) == wanted, "{} takes {}, not {}", op, wanted, operands)
    return [result.type for result in op.results]


def _strides(*_: TensorType, op: Operator) -> list[Strides]:
    return [
        strides if is_dense(type.shape, strides) else contiguous_strides(type.shape)
        for type, strides in op.results
    ]


def _derivative_query(op: Operator, question: Callable[..., Any], *flags: Flags) -> Any:
    try:
        return question(*flags)
    except Exception as error:
        message = f"{op} has no derivative that can be traced: {str(error).strip()}"
        advice = "Give it one with functrace.custom_vjp, or apply functrace.stop_gradient to its operands."
        raise DifferentiationError(located(message, current_builder().origin.location, advice)) from error


def _jvp(
    tangents: Sequence[Tangent], operands: Sequence[Atom], results: Sequence[Atom], op: Operator
) -> list[Tangent]:
    active = present(tangents)
    differentiable = _derivative_query(op, op.differentiable, active)
    if not any(differentiable):
        return [None] * len(results)
    outgoing = opaque_tangent.many(*operands, *results, *filter(None, tangents), op=op, active=active)
    return place(outgoing, differentiable)


def _infer_tangent(*_: TensorType, op: Operator, active: Flags) -> list[TensorType]:
    return [result.type for result in select(op.results, op.differentiable(active))]


def _transpose_tangent(
    cotangents: Sequence[Tangent], operands: Sequence[Atom], op: Operator, active: Flags
) -> list[Tangent]:
    point = operands[: len(op.operands) + len(op.results)]
    if any(isinstance(x, Linear) for x in point):
        raise NotLinear
    reaching = present(place(cotangents, op.differentiable(active)))
    program, nonzero = _derivative_query(op, op.formula, active, reaching)
    gradients = inline_here(program, [*point, *map(p.conj, filter(None, cotangents))])
    return [*[None] * len(point), *place(map(p.conj, gradients), nonzero)]


def without_checks_on(program: Program, inputs: Sequence[Atom]) -> Program:
    reached = dependents(program.equations, inputs)

    def emit(equation: Equation, values: list[Atom]) -> Sequence[Atom]:
        dropped = equation.primitive is p.check_p and equation.operands[1] in reached
        return values[:1] if dropped else replay(equation, values)

    return rewrite(program, emit)


def _expand_tangent(*operands: Atom, op: Operator, active: Flags) -> list[Atom]:
    """Forward mode: the formula is linear in its cotangents, so its own pullback is the map it came from."""
    point, tangents = parts(operands, len(op.operands) + len(op.results))
    program, nonzero = _derivative_query(op, op.formula, active, op.differentiable(active))
    # Any cotangents would do but zeros: the formula of logcumsumexp takes their logarithms.
    cotangents = [Literal(1, type) for type in program.input_types[len(point) :]]
    unchecked = without_checks_on(program, program.inputs[len(point) :])
    here = build_program(program.input_types, lambda *inputs: inline_here(unchecked, inputs))
    linearized = linearize(here, [False] * len(point) + [True] * len(cotangents))
    _, residuals = emit_primal(linearized, [*point, *cotangents])
    return list(map(dense, emit_pullback(linearized, residuals, select(tangents, nonzero)), cotangents))


# (operands, results, tangents of the active operands) -> tangents of the differentiable results
opaque_tangent: Primitive = Primitive(
    "opaque_tangent", _infer_tangent, transpose=_transpose_tangent, expand=_expand_tangent, multiple=True
)


def _transpose(cotangents: Sequence[Tangent], operands: Sequence[Atom], op: Operator) -> list[Tangent]:
    """The operator is linear in some operands if its formula for them reads neither them nor the results."""
    active = tuple(isinstance(x, Linear) for x in operands)
    differentiable = _derivative_query(op, op.differentiable, active)
    if any(reject(cotangents, differentiable)):
        raise NotLinear
    program = _derivative_query(op, evaluated(op).formula, active, present(cotangents)).program
    unknown = select(
        program.inputs, [*active, *[True] * len(op.results), *[False] * sum(present(cotangents))]
    )
    if not dependents(program.equations, unknown).isdisjoint(program.outputs):
        raise NotLinear
    point = [zeros(x.type) if flag else x for x, flag in zip(operands, active, strict=True)]
    point += [zeros(result.type) for result in op.results]
    shares = _transpose_tangent(select(cotangents, differentiable), point, op, active)[len(point) :]
    return place(shares, active)


def _batch(batching: Batching, operands: Sequence[Atom], batched: Sequence[bool], op: Operator) -> Any:
    if Effect.RANDOM in op.effects and batching.randomness != "different":
        if batching.randomness == "same" and not any(batched):
            return opaque.many(*operands, op=op)
        problem = f'vmap cannot draw from {op} here while randomness="{batching.randomness}".'
        advice = 'Pass randomness="different" for a draw per example.'
        raise UnsupportedError(located(problem, current_builder().origin.location, advice))

    if hasattr(op, "batched") and batching.size:
        whole = op.batched(batching.size, tuple(batched))
        wanted = [new.type.ndim > old.type.ndim for new, old in zip(whole.operands, op.operands, strict=True)]
        return opaque.many(*batching.lift_wanted(operands, batched, wanted), op=whole)

    def step(shared: list[Atom], rows: list[Atom]) -> Sequence[Atom]:
        return opaque.many(*merged(rows, shared, batched), op=op)

    shared, stacks = reject(operands, batched), select(operands, batched)
    body = build_body([[x.type for x in shared], rows_of(stacks)], step)
    return scan(body, shared, [], stacks, batching.size, False)


opaque: Primitive = Primitive(
    "opaque",
    _infer,
    lambda *operands, op: op.run(*operands),
    _jvp,
    transpose=_transpose,
    batch=_batch,
    strides=_strides,
    effects_of=lambda op: op.effects,
    generators=lambda op: op.generators,
    needs_host=lambda op: getattr(op, "needs_host", None),
    multiple=True,
)
