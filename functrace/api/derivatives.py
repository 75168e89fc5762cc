"""The differentiating transforms."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from functrace import backends
from functrace.api import pytrees
from functrace.api.differentiated import Argnums, Differentiated, TangentTree, differentiate, positions_of
from functrace.api.execution import call, call_staged, derived
from functrace.api.residuals import Kept, Split, for_two_passes, split_program
from functrace.api.staging import Function
from functrace.api.tracebacks import user_facing
from functrace.api.wrappers import stands_for
from functrace.compiler.budget import has_budget
from functrace.errors import DifferentiationError, StructureError
from functrace.ir import Program, TensorType, zeros
from functrace.ir.origin import located
from functrace.ir.types import FLOAT
from functrace.tracing.trace import state
from functrace.tracing.tracer import Tracer, type_of
from functrace.transforms.flags import merged, reject, select
from functrace.transforms.jvp import jvp_program
from functrace.transforms.reverse import grad_program, pullback_program, transposed_program


def _require_scalar(output: Any) -> None:
    if isinstance(output, torch.Tensor) and output.ndim == 0 and output.dtype in FLOAT:
        return
    found = type_of(output) if isinstance(output, torch.Tensor) else type(output).__name__
    made = output._alias.storage.location if isinstance(output, Tracer) else None
    advice = (
        "To return more than the loss, pass has_aux=True."
        if isinstance(output, tuple | list)
        else "Reduce it with .sum() or .mean(), or use vjp or jacrev."
    )
    message = f"grad needs a function that returns a real floating-point scalar, but it returned {found}."
    raise DifferentiationError(
        located(message, advice=f"It was made here:\n{made.quote()}\n{advice}" if made else advice)
    )


def _gradient(function: Function, argnums: Argnums, has_aux: bool, keep_value: bool) -> Function:
    @stands_for(_gradient, function, argnums=argnums, has_aux=has_aux, keep_value=keep_value)
    def gradient(*args: Any, **kwargs: Any) -> Any:
        traced = differentiate(
            function, args, kwargs, positions_of(argnums, len(args)), has_aux, _require_scalar
        )
        program = derived(grad_program, traced.program, traced.active, keep_value)
        strides = traced.gradient_strides + (traced.staged.strides or ())[not keep_value :]
        outputs = call_staged(traced.staged, traced.operands, program, is_derivative=True, strides=strides)
        count = sum(traced.active)
        grads = traced.inputs.build(outputs[:count])
        grads = grads[0] if isinstance(argnums, int) else grads
        value, aux = traced.staged.results(traced.operands, [None] * (not keep_value) + outputs[count:])
        if keep_value:
            return ((value, aux) if has_aux else value), grads
        return (grads, aux) if has_aux else grads

    return gradient


def grad(f: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """The gradient of a function that returns a real scalar.

    The result is shaped like the argument at `argnums`, or is a tuple of such if `argnums` is a tuple. A
    leaf that is not a float gets None. With `has_aux`, `f` returns `(loss, aux)` and the result is
    `(gradients, aux)`.
    """
    return _gradient(f, argnums, has_aux, keep_value=False)


def value_and_grad(f: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """Like `grad`, but the result is `(loss, gradients)`, or `((loss, aux), gradients)` with `has_aux`."""
    return _gradient(f, argnums, has_aux, keep_value=True)


@user_facing
def jvp(
    f: Function, primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False
) -> tuple[Any, ...]:
    """`(output, tangent)`: `f(*primals)` and its derivative along `tangents`, which mirror `primals`.

    With `has_aux`, `f` returns `(output, aux)` and the result is `(output, tangent, aux)`.
    """
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        message = "jvp takes the primals and the tangents as tuples, one item per argument."
        raise StructureError(located(message))
    traced = differentiate(f, primals, {}, range(len(primals)), has_aux)
    program, count = derived(jvp_program, traced.program, traced.active, traced.wanted), sum(traced.wanted)
    operands = traced.operands + traced.inputs.leaves(tuple(tangents), "tangents", "the primals")
    results = call_staged(traced.staged, operands, program, is_derivative=True)
    value, aux = traced.staged.results(operands, results[count:])
    return (value, traced.output.build(results[:count]), *[aux] * has_aux)


def _in_two_passes(traced: Differentiated, reverse: bool) -> Differentiated:
    """Under a trace the passes end up in one program, whose plan sees to the budgets."""
    if state.trace is not None or not derived(has_budget, traced.program):
        return traced
    backend = derived(backends.choose, traced.program, backends.requested("auto"))
    layout = tuple([operand.stride() for operand in traced.operands]), backend, traced.staged.strides
    program = derived(for_two_passes, traced.program, traced.active, reverse, *layout)
    return traced._replace(staged=dataclasses.replace(traced.staged, program=program))


def _forward_pass(traced: Differentiated, reverse: bool) -> tuple[Any, Any, Kept, str]:
    """The output, the aux, the residuals, and the backend that the other pass must use too."""
    staged = traced.staged
    split: Split = derived(split_program, traced.program, traced.active, reverse)
    backend = derived(backends.choose, traced.program, backends.requested("auto"))
    operands = staged.before_writes(traced.operands)
    results = call(split.forward, operands, backend, True, split.strides(staged.strides))
    kept = Kept(split.residuals(operands, results))
    outputs = results[: len(traced.program.outputs)]
    staged.commit(traced.operands, outputs)
    value, aux = staged.results(traced.operands, outputs)
    return value, aux, kept, backend


def _with_zeros(program: Program, nonzero: Sequence[bool], types: Sequence[TensorType]) -> Program:
    """`program`, which returns only the `nonzero` ones among results of `types`, returning all of them."""
    return program.replace(outputs=merged(program.outputs, map(zeros, reject(types, nonzero)), nonzero))


def _cotangent_map(
    program: Program, kept: Kept, output: TangentTree, inputs: TangentTree, backend: str
) -> Function:
    @user_facing
    def pullback(cotangent: Any) -> tuple[Any, ...]:
        given = output.leaves(cotangent, "cotangent", "the function's output")
        return inputs.build(call(program, kept.get() + given, backend, is_derivative=True))

    return pullback


def _pullback(program: Program, active: tuple[bool, ...], present: tuple[bool, ...]) -> Program:
    pullback = pullback_program(derived(split_program, program, active, True).linearized, present)
    return _with_zeros(*pullback, select(program.input_types, active))


@user_facing
def vjp(f: Function, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`(output, pullback)`, where `pullback(cotangent)` gives a tuple with one gradient per primal.

    The cotangent mirrors the output. The pullback can be called any number of times. With `has_aux`, `f`
    returns `(output, aux)` and the result is `(output, pullback, aux)`.
    """
    traced = differentiate(f, primals, {}, range(len(primals)), has_aux)
    traced = _in_two_passes(traced, reverse=True)
    value, aux, kept, backend = _forward_pass(traced, reverse=True)
    program = derived(_pullback, traced.program, traced.active, traced.wanted)
    return (value, _cotangent_map(program, kept, traced.output, traced.inputs, backend), *[aux] * has_aux)


def _only(program: Program, wanted: Sequence[bool]) -> Program:
    return program.pruned(select(program.outputs, wanted))


def _pushforward(program: Program, active: tuple[bool, ...], wanted: tuple[bool, ...]) -> Program:
    linearized = derived(split_program, program, active, False).linearized
    return _only(_with_zeros(linearized.tangent, linearized.nonzero, program.output_types), wanted)


@user_facing
def linearize(f: Function, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`(output, pushforward)`, where `pushforward(*tangents)` is the JVP at `primals`, without `f` running.

    With `has_aux`, `f` returns `(output, aux)` and the result is `(output, pushforward, aux)`.
    """
    traced = differentiate(f, primals, {}, range(len(primals)), has_aux)
    traced = _in_two_passes(traced, reverse=False)
    value, aux, kept, backend = _forward_pass(traced, reverse=False)
    program = derived(_pushforward, traced.program, traced.active, traced.wanted)
    inputs, output = traced.inputs, traced.output

    @user_facing
    def pushforward(*tangents: Any) -> Any:
        given = inputs.leaves(tangents, "tangents", "the primals")
        return output.build(call(program, kept.get() + given, backend, is_derivative=True))

    return (value, pushforward, *[aux] * has_aux)


def _transpose(program: Program, active: tuple[bool, ...], wanted: tuple[bool, ...]) -> Program:
    return transposed_program(_only(program, wanted), active)


@user_facing
def linear_transpose(f: Function, *primals: Any) -> Function:
    """The transpose of a linear function: it maps a cotangent to a tuple with one item per primal.

    Only the types of `primals` matter. Unlike `vjp`, it does not conjugate complex values.
    """
    traced = differentiate(f, primals, {}, range(len(primals)), has_aux=False)
    if traced.staged.writes:
        message = "linear_transpose needs a function that does not write to its inputs."
        raise DifferentiationError(located(message))
    program = derived(_transpose, traced.program, traced.active, traced.wanted)
    kept = Kept(reject(traced.operands, traced.active))
    return _cotangent_map(program, kept, traced.output, traced.inputs, "auto")


def stop_gradient(tree: Any) -> Any:
    """`tree` with every tensor in it treated as a constant, in forward and in reverse mode."""
    leaves, structure = pytrees.flatten(tree)
    return structure.unflatten([leaf.detach() if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves])
