"""`custom`: a program whose derivative the user wrote.

The equation stays in the program through every other transform, and the compiler sees only its expansion.
The programs of a derivative are not nested programs of the equation: their effects happen only if it is
differentiated.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch

from functrace import primitives as p
from functrace.errors import DifferentiationError, UnsupportedError
from functrace.ir import (
    Atom,
    Effect,
    Literal,
    Primitive,
    Program,
    TensorType,
    current_builder,
    full_like,
    zeros,
)
from functrace.ir.builder import build_program, inline
from functrace.ir.origin import located
from functrace.ir.primitive import Nesting
from functrace.ir.program import Body, dependents
from functrace.ir.sizes import HoldsSizes
from functrace.primitives.rules import Batching, Linear, NotLinear, Tangent, dense, total
from functrace.transforms import nested
from functrace.transforms.bodies import build_body, inline_here, types_of
from functrace.transforms.dependence import depends_on
from functrace.transforms.flags import Flags, merged, parts, place, present, reject, select
from functrace.transforms.jvp import push_forward
from functrace.transforms.linearize import linearize
from functrace.transforms.reverse import emit_primal, emit_pullback
from functrace.transforms.transpose import pull_back
from functrace.transforms.vmap import emit_batched, is_batched

Pushed = tuple[list[Atom], list[Tangent]]


class Call(NamedTuple):
    """One `custom` equation as it is being differentiated. `tangents` has one item per covered operand."""

    primal: Program
    rule: CustomRule
    operands: Sequence[Atom]
    tangents: Sequence[Tangent]
    reverse: bool
    split: bool

    def again(self) -> list[Atom]:
        return custom(self.primal, self.rule, self.operands)

    def leading_inputs(self, program: Program) -> list[Atom]:
        """What a derivative's program takes first: the operands, then the function's own results.

        Those stand for a rule's call of its own function, which keeps the rule at every higher order.
        """
        own = program.inputs[len(self.operands) :][: len(self.primal.outputs)]
        read = {*program.outputs, *(x for equation in program.equations for x in equation.operands)}
        return [*self.operands, *([zeros(x.type) for x in own] if read.isdisjoint(own) else self.again())]


class Derivative(Protocol):
    def emit(self, call: Call) -> Pushed:
        """The results, and a tangent for each differentiable one."""


@dataclass(frozen=True)
class CustomRule(HoldsSizes):
    name: str
    derivative: Derivative
    covered: Flags  # the operands that the derivative accounts for
    differentiable: Flags  # the results that it gives a tangent
    # Whether the other operands, which the function closes over, have their ordinary derivatives or none.
    sees_closure: bool = True

    def __str__(self) -> str:
        return self.name


def custom(primal: Program, rule: CustomRule, operands: Sequence[Atom]) -> list[Atom]:
    return list(custom_p.many(*operands, primal=primal, rule=rule))


@dataclass(frozen=True)
class JvpDerivative(HoldsSizes):
    """`program` maps the leading inputs and the covered tangents to the results and their tangents."""

    program: Program

    def emit(self, call: Call) -> Pushed:
        program, count = self.program, len(call.primal.outputs)
        leading = call.leading_inputs(program)
        seeds = program.inputs[len(leading) :]
        if call.split and not dependents(program.equations, seeds).isdisjoint(program.outputs[:count]):
            # A loop in the rule computes results and tangents together. Differentiating the rule splits them,
            # and changes nothing else, since the rule is linear.
            point = [*leading, *(zeros(seed.type) for seed in seeds)]
            direction = [*[None] * len(leading), *call.tangents]
            outputs, tangents = push_forward(program, point, direction, call.reverse, split=True)
            return outputs[:count], tangents[count:]
        results = inline_here(program, [*leading, *map(dense, call.tangents, seeds)])
        return results[:count], list(results[count:])


class Variant(NamedTuple):
    """`program` maps residuals and cotangents to a gradient for each tangent operand, as torch defines it.

    It is for when just the `given` results have a cotangent. If that is None it serves in every case, and
    its last residuals are a flag for each result. The gradients that are not `nonzero` are placeholders.
    """

    program: Program
    nonzero: Flags
    given: Flags | None


@dataclass(frozen=True)
class Backward(HoldsSizes):
    """Where no variant fits, the first is given zeros. All their programs have the same type."""

    name: str
    variants: tuple[Variant, ...]
    residuals: int

    @property
    def program(self) -> Program:
        return self.variants[0].program

    @property
    def nonzero(self) -> Flags:
        return tuple(map(any, zip(*(variant.nonzero for variant in self.variants), strict=True)))

    def only(self, wanted: Flags) -> Backward:
        """With just the `wanted` gradients."""
        variants = [
            Variant(program.pruned(select(program.outputs, wanted)), tuple(select(nonzero, wanted)), given)
            for program, nonzero, given in self.variants
        ]
        return replace(self, variants=tuple(variants))

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class VjpDerivative(HoldsSizes):
    """`forward` maps the leading inputs to the results and the residuals."""

    forward: Program
    backward: Backward

    def emit(self, call: Call) -> Pushed:
        results = inline_here(self.forward, call.leading_inputs(self.forward))
        outputs, residuals = parts(results, len(call.primal.outputs))
        tangents = place(select(call.tangents, self.backward.nonzero), self.backward.nonzero)
        if not any(tangents):
            return outputs, [None] * sum(call.rule.differentiable)
        backward = self.backward.only(present(tangents))
        operands = [*residuals, *filter(None, tangents)]
        if call.reverse:
            return outputs, list(custom_linear_p.many(*operands, backward=backward))
        return outputs, list(_expand_linear(*operands, backward=backward))


@dataclass(frozen=True)
class HookDerivative(HoldsSizes):
    """Of the identity on the first operand, with the others as residuals. Forward mode runs no hook."""

    backward: Backward
    stays: bool  # for the derivatives of higher order

    def emit(self, call: Call) -> Pushed:
        outputs = call.again() if self.stays else [call.operands[0]]
        if not call.reverse:
            return outputs, list(call.tangents)
        operands = [*call.operands[1:], *filter(None, call.tangents)]
        return outputs, list(custom_linear_p.many(*operands, backward=self.backward))


@dataclass(frozen=True)
class FailedDerivative:
    """Tracing the rule raised `error`, which matters only if the function is differentiated."""

    error: Exception = field(compare=False)
    description: str

    @staticmethod
    def of(error: Exception) -> FailedDerivative:
        error.__cause__ = error.__context__ = None  # frames would keep the call's tensors in the caches
        return FailedDerivative(error.with_traceback(None), f"{type(error).__name__}: {error}")

    def emit(self, call: Call) -> Pushed:
        raise copy.copy(self.error)


@dataclass(frozen=True)
class _BatchedDerivative(HoldsSizes):
    """The derivative of an equation before `vmap`, to be batched when it is needed."""

    primal: Program
    rule: CustomRule
    batching: Batching

    def emit(self, call: Call) -> Pushed:
        active, types = present(call.tangents), self.primal.input_types
        nonzero: list[bool] = []

        def body(*inputs: Atom) -> list[Atom]:
            operands, seeds = parts(inputs, len(types))
            inner = Call(self.primal, self.rule, operands, place(seeds, active), call.reverse, call.split)
            outputs, tangents = self.rule.derivative.emit(inner)
            nonzero.extend(present(tangents))
            return [*outputs, *filter(None, tangents)]

        program = build_program(types + select(select(types, self.rule.covered), active), body)
        results = emit_batched(program, [*call.operands, *filter(None, call.tangents)], self.batching)
        models = [
            *call.primal.outputs,
            *select(select(call.primal.outputs, self.rule.differentiable), nonzero),
        ]
        outputs, tangents = parts(list(map(self._like, results, models)), len(call.primal.outputs))
        return outputs, place(tangents, nonzero)

    def _like(self, result: Atom, model: Atom) -> Atom:
        if is_batched(result, model):  # the rule gives every example the value that the function does
            return p.reshape(p.slice(result, 0, 0, 1), model.shape)
        return self.batching.lift(result, result.ndim == model.ndim)


def tangents_of(
    program: Program, operands: Sequence[Atom], tangents: Sequence[Tangent], reverse: bool, split: bool = True
) -> list[Tangent]:
    """Emit the derivative of a program that a rule holds, whose own results are not wanted."""
    program = p.without_prints(program)
    if dependents(program.equations, select(program.inputs, present(tangents))).isdisjoint(program.outputs):
        return [None] * len(program.outputs)
    here = build_program(program.input_types, lambda *inputs: inline_here(program, inputs))
    return push_forward(here, operands, tangents, reverse, split)[1]


def _closure_tangents(call: Call, tangents: Sequence[Tangent]) -> Sequence[Tangent]:
    """The ordinary derivative in the values that the function closes over."""
    primal, rule = p.without_prints(call.primal), call.rule
    loose = [
        None if flag or not rule.sees_closure else dx for dx, flag in zip(tangents, rule.covered, strict=True)
    ]
    if dependents(primal.equations, select(primal.inputs, present(loose))).isdisjoint(primal.outputs):
        return [None] * len(primal.outputs)
    if primal.effects - {Effect.CHECK}:
        message = (
            f"{rule.name} draws random numbers or has other effects, and closes over a differentiated value."
        )
        advice = "Pass that value as an argument, so that the custom rule covers it."
        raise UnsupportedError(located(message, current_builder().origin.location, advice))
    return tangents_of(primal, call.operands, loose, call.reverse, call.split)


def _jvp(
    tangents: Sequence[Tangent],
    operands: Sequence[Atom],
    reverse: bool,
    primal: Program,
    rule: CustomRule,
    split: bool = False,
) -> Pushed:
    call = Call(primal, rule, operands, select(tangents, rule.covered), reverse, split)
    outputs, own = (
        rule.derivative.emit(call) if any(call.tangents) else (call.again(), [None] * len(primal.outputs))
    )
    shares = zip(place(own, rule.differentiable), _closure_tangents(call, tangents), strict=True)
    return outputs, list(map(total, shares))


def _batch(
    batching: Batching, operands: Sequence[Atom], batched: Sequence[bool], primal: Program, rule: CustomRule
) -> list[Atom]:
    body = nested.batched_body(primal, tuple(batched), batching)
    # The rule may make a tangent differ between examples where the result does not.
    wanted = [flag and any(batched) for flag in rule.differentiable]
    lifted = build_body(
        [types_of(operands)], lambda inputs: nested.apply_batched(body, inputs, batching, wanted)
    )
    return custom(lifted, replace(rule, derivative=_BatchedDerivative(primal, rule, batching)), operands)


def _loops_or_calls_back(program: Program) -> bool:
    return any(
        (e.primitive.needs_host and e.primitive.needs_host(**e.params))
        or any(body.is_step or _loops_or_calls_back(body.program) for body in e.bodies)
        for e in program.equations
    )


def _transpose(
    cotangents: Sequence[Tangent], operands: Sequence[Atom], primal: Program, rule: CustomRule
) -> Sequence[Tangent]:
    """A solver does not look linear even where its solution is. A pullback that ignores the point shows that."""
    linear, given = tuple(isinstance(x, Linear) for x in operands), present(cotangents)
    types, nonzero = primal.input_types, list[bool]()

    def transposed(shares_of: Callable[[list[Atom], list[Tangent]], Sequence[Tangent]]) -> Program:
        def body(*inputs: Atom) -> Iterable[Atom]:
            point, seeds = parts(inputs, len(types))
            shares = shares_of(point, place(seeds, given))
            nonzero[:] = present(shares)
            return filter(None, shares)

        return build_program(types + select(primal.output_types, given), body)

    def by_code(point: list[Atom], seeds: list[Tangent]) -> Sequence[Tangent]:
        here = build_program(types, lambda *inputs: inline_here(primal, inputs))
        return pull_back(here, merged(select(operands, linear), reject(point, linear), linear), seeds)

    def by_rule(point: list[Atom], seeds: list[Tangent]) -> Sequence[Tangent]:
        whole = build_program(types, lambda *inputs: custom(primal, rule, inputs))
        return place(emit_transposed_derivative(whole, linear, point, seeds), linear)

    try:
        program = transposed(by_code)
    except DifferentiationError:
        has_rule = not isinstance(rule.derivative, FailedDerivative)
        if not (has_rule and primal.effects <= {Effect.CHECK} and _loops_or_calls_back(primal)):
            raise
        program = transposed(by_rule)
        if depends_on(program, linear):
            raise
    point = [zeros(x.type) if flag else x for x, flag in zip(operands, linear, strict=True)]
    return place(inline(program, [*point, *filter(None, cotangents)]), nonzero)


def emit_transposed_derivative(
    program: Program, active: Sequence[bool], point: Sequence[Atom], cotangents: Sequence[Tangent]
) -> list[Tangent]:
    """The pullback at `point`, without the conjugations of torch's convention."""
    linearized = linearize(program, active)
    _, residuals = emit_primal(linearized, point)
    shares = emit_pullback(linearized, residuals, [x and p.conj(x) for x in cotangents])
    return [x and p.conj(x) for x in shares]


def _infer(*operands: TensorType, primal: Program, rule: CustomRule) -> list[TensorType]:
    nested.require_inputs(primal, operands)
    return primal.output_types


custom_p = Primitive(
    "custom",
    _infer,
    joint_jvp=_jvp,
    split_jvp=partial(_jvp, split=True),
    transpose=_transpose,
    batch=_batch,
    expand=lambda *operands, primal, rule: inline_here(primal, operands),
    nesting=Nesting(bodies=lambda primal, rule: [Body("primal", primal)]),
    multiple=True,
)


def _conjugated(values: Sequence[Atom]) -> list[Atom]:
    return [p.conj(value) for value in values]


def _as_if_from(gradient: Atom, cotangents: Iterable[Atom]) -> Atom:
    """For a backward function that ignores its cotangents. Loops and branches drop what no cotangent reaches."""
    for cotangent in cotangents:
        summed = p.to_device(
            p.convert(p.sum(cotangent, range(cotangent.ndim)), gradient.dtype), gradient.device
        )
        always = Literal(True, gradient.type.with_dtype(torch.bool))
        gradient = p.where(always, gradient, p.broadcast_to(summed, gradient.shape))
    return gradient


def _transpose_linear(
    cotangents: Sequence[Tangent], operands: Sequence[Atom], backward: Backward
) -> list[Any]:
    residuals = operands[: backward.residuals]
    if any(isinstance(x, Linear) for x in residuals):
        raise NotLinear
    flags = present(cotangents)
    program, nonzero, given = next(
        (variant for variant in backward.variants if variant.given in (flags, None)), backward.variants[0]
    )
    if given is None:
        residuals = [*residuals[: -len(flags)], *map(full_like, residuals[-len(flags) :], flags)]
    filled = list(map(dense, cotangents, program.inputs[backward.residuals :]))
    gradients = inline_here(program, [*residuals, *_conjugated(filled)])
    reached = dependents(program.equations, select(program.inputs[backward.residuals :], flags))
    pairs = zip(gradients, program.outputs, strict=True)
    gradients = [x if own in reached else _as_if_from(x, filter(None, cotangents)) for x, own in pairs]
    return [*[None] * len(residuals), *place(_conjugated(select(gradients, nonzero)), nonzero)]


def _expand_linear(*operands: Atom, backward: Backward) -> list[Atom]:
    """Forward mode, from a backward function that is linear in its cotangents: transpose it back."""
    residuals, tangents = parts(operands, backward.residuals)
    program = backward.program
    linear = [Linear(x.type) for x in program.inputs[len(residuals) :]]
    here = build_program(program.input_types, lambda *inputs: inline_here(program, inputs))
    try:
        shares = pull_back(here, [*residuals, *linear], _conjugated(tangents))[len(residuals) :]
    except DifferentiationError as error:
        cause, *details = str(error).splitlines()  # its advice is for reverse mode, and is left out
        lines = [
            f"Forward mode needs the backward function of {backward.name} to be linear in its cotangents, "
            f"in a way that shows in its code. {cause}",
            *(line for line in details if line.startswith("  ")),
            "Stay in reverse mode, with jacrev(jacrev(f)) for a Hessian. Or give the function a custom_jvp, "
            "or if it solves an equation use functrace.custom_root or functrace.custom_linear_solve.",
        ]
        raise DifferentiationError("\n".join(lines)) from None
    return _conjugated(list(map(dense, shares, linear)))


def _batch_linear(
    batching: Batching, operands: Sequence[Atom], batched: Sequence[bool], backward: Backward
) -> Sequence[Atom]:
    """The backward function runs on each example's cotangent, also for an operand that all of them share."""
    count = backward.residuals
    flags = (*batched[:count], *[True] * (len(backward.program.inputs) - count))

    def lifted(variant: Variant) -> Variant:
        body = nested.batched_body(variant.program, flags, batching)
        everything = [True] * len(body.flags)
        program = build_body(
            [body.program.input_types], lambda x: nested.apply_batched(body, x, batching, everything)
        )
        return variant._replace(program=program)

    tangents = batching.lift_all(operands[count:], batched[count:])
    backward = replace(backward, variants=tuple(map(lifted, backward.variants)))
    return custom_linear_p.many(*operands[:count], *tangents, backward=backward)


# (residuals, tangents) -> tangents: a linear map that is known only by its transpose.
custom_linear_p: Primitive = Primitive(
    "custom_linear",
    lambda *operands, backward: backward.program.input_types[backward.residuals :],
    transpose=_transpose_linear,
    batch=_batch_linear,
    expand=_expand_linear,
    multiple=True,
)
