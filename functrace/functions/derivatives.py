"""One call of each differentiating transform."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from functrace.compiler.budget import has_budget
from functrace.errors import DifferentiationError, StructureError
from functrace.functions.differentiated import (
    Argnums,
    Differentiated,
    TangentTree,
    differentiate,
    positions_of,
)
from functrace.ir import Program, TensorType, zeros
from functrace.ir.origin import located
from functrace.ir.types import FLOAT
from functrace.runtime.apply import apply
from functrace.runtime.autograd.nodes import History
from functrace.runtime.executables import derived
from functrace.runtime.kernel_choice import backend_for
from functrace.runtime.residuals import SavedTensors, Split, for_two_passes, split_program
from functrace.staging.tracebacks import user_facing
from functrace.staging.wrappers import Function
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


def _in_two_passes(traced: Differentiated, reverse: bool) -> Differentiated:
    """Under a trace the passes end up in one program, whose plan sees to the budgets."""
    if state.trace is not None or not derived(has_budget, traced.program):
        return traced
    backend = backend_for(traced.program)
    layout = tuple([operand.stride() for operand in traced.operands]), backend, traced.staged.strides
    program = derived(for_two_passes, traced.program, traced.active, reverse, *layout)
    return traced._replace(staged=dataclasses.replace(traced.staged, program=program))


def _forward_pass(traced: Differentiated, reverse: bool) -> tuple[Any, Any, SavedTensors, str]:
    """The output, the aux, the residuals, and the backend that the other pass must use too."""
    staged = traced.staged
    split: Split = derived(split_program, traced.program, traced.active, reverse)
    backend = backend_for(traced.program) if state.trace is None else "auto"
    operands = staged.before_writes(traced.operands)
    history = History(private=tuple(range(split.output_count, len(split.forward.outputs))))
    results = apply(split.forward, operands, backend, True, split.strides(staged.strides), history=history)
    kept = SavedTensors(split.residuals(operands, results))
    outputs = results[: len(traced.program.outputs)]
    staged.commit(traced.operands, outputs)
    value, aux = staged.results(traced.operands, outputs)
    return value, aux, kept, backend


def _with_zeros(program: Program, nonzero: Sequence[bool], types: Sequence[TensorType]) -> Program:
    """`program`, which returns only the `nonzero` ones among results of `types`, returning all of them."""
    return program.replace(outputs=merged(program.outputs, map(zeros, reject(types, nonzero)), nonzero))


def _cotangent_map(
    program: Program, kept: SavedTensors, output: TangentTree, inputs: TangentTree, backend: str
) -> Function:
    @user_facing
    def pullback(cotangent: Any) -> tuple[Any, ...]:
        given = output.leaves(cotangent, "cotangent", "the function's output")
        return inputs.build(apply(program, kept.get() + given, backend, is_derivative=True))

    return pullback


def _pullback(program: Program, active: tuple[bool, ...], present: tuple[bool, ...]) -> Program:
    pullback = pullback_program(derived(split_program, program, active, True).linearized, present)
    return _with_zeros(*pullback, select(program.input_types, active))


def _only(program: Program, wanted: Sequence[bool]) -> Program:
    return program.pruned(select(program.outputs, wanted))


def _pushforward(program: Program, active: tuple[bool, ...], wanted: tuple[bool, ...]) -> Program:
    linearized = derived(split_program, program, active, False).linearized
    return _only(_with_zeros(linearized.tangent, linearized.nonzero, program.output_types), wanted)


def _transpose(program: Program, active: tuple[bool, ...], wanted: tuple[bool, ...]) -> Program:
    return transposed_program(_only(program, wanted), active)


def call_grad(
    function: Function,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    argnums: Argnums,
    has_aux: bool,
    keep_value: bool,
) -> Any:
    traced = differentiate(function, args, kwargs, positions_of(argnums, len(args)), has_aux, _require_scalar)
    program = derived(grad_program, traced.program, traced.active, keep_value)
    strides = traced.gradient_strides + (traced.staged.strides or ())[not keep_value :]
    outputs = traced.staged.transformed(program, strides, is_derivative=True).apply(traced.operands)
    count = sum(traced.active)
    grads = traced.inputs.build(outputs[:count])
    grads = grads[0] if isinstance(argnums, int) else grads
    value, aux = traced.staged.results(traced.operands, [None] * (not keep_value) + outputs[count:])
    if keep_value:
        return ((value, aux) if has_aux else value), grads
    return (grads, aux) if has_aux else grads


def call_jvp(f: Function, primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool) -> tuple[Any, ...]:
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        message = "jvp takes the primals and the tangents as tuples, one item per argument."
        raise StructureError(located(message))
    traced = differentiate(f, primals, {}, range(len(primals)), has_aux, reverse=False)
    program, count = derived(jvp_program, traced.program, traced.active, traced.wanted), sum(traced.wanted)
    operands = traced.operands + traced.inputs.leaves(tuple(tangents), "tangents", "the primals")
    results = traced.staged.transformed(program, is_derivative=True).apply(operands)
    value, aux = traced.staged.results(operands, results[count:])
    return (value, traced.output.build(results[:count]), *[aux] * has_aux)


def call_vjp(f: Function, primals: Sequence[Any], has_aux: bool) -> tuple[Any, ...]:
    traced = differentiate(f, primals, {}, range(len(primals)), has_aux)
    traced = _in_two_passes(traced, reverse=True)
    value, aux, kept, backend = _forward_pass(traced, reverse=True)
    program = derived(_pullback, traced.program, traced.active, traced.wanted)
    return (value, _cotangent_map(program, kept, traced.output, traced.inputs, backend), *[aux] * has_aux)


def call_linearize(f: Function, primals: Sequence[Any], has_aux: bool) -> tuple[Any, ...]:
    traced = differentiate(f, primals, {}, range(len(primals)), has_aux, reverse=False)
    traced = _in_two_passes(traced, reverse=False)
    value, aux, kept, backend = _forward_pass(traced, reverse=False)
    program = derived(_pushforward, traced.program, traced.active, traced.wanted)
    inputs, output = traced.inputs, traced.output

    @user_facing
    def pushforward(*tangents: Any) -> Any:
        given = inputs.leaves(tangents, "tangents", "the primals")
        return output.build(apply(program, kept.get() + given, backend, is_derivative=True))

    return (value, pushforward, *[aux] * has_aux)


def call_linear_transpose(f: Function, primals: Sequence[Any]) -> Function:
    traced = differentiate(f, primals, {}, range(len(primals)), has_aux=False, runs=False)
    if traced.staged.writes:
        message = "linear_transpose needs a function that does not write to its inputs."
        raise DifferentiationError(located(message))
    program = derived(_transpose, traced.program, traced.active, traced.wanted)
    kept = SavedTensors(reject(traced.operands, traced.active))
    return _cotangent_map(program, kept, traced.output, traced.inputs, "auto")
