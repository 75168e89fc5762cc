"""Programs as nodes of torch.autograd's graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from functrace import backends
from functrace.backends import ResultStrides
from functrace.compiler.budget import has_budget
from functrace.ir import Program
from functrace.ir.program import live_equations
from functrace.ir.random_state import RandomState, generators_of
from functrace.ir.types import INEXACT
from functrace.runtime.arrays import has_no_version
from functrace.runtime.executables import derived, executable_for
from functrace.runtime.operands import needs_grad_fn, resolved
from functrace.runtime.residuals import for_two_passes, split_program
from functrace.transforms.flags import place, reject, select
from functrace.transforms.linearize import linearize
from functrace.transforms.restart import require_no_collectives, restartable
from functrace.transforms.reverse import Pullback, pullback_program


def _reaches(program: Program, active: tuple[bool, ...]) -> list[bool]:
    """Which outputs eager would give a grad_fn, found without differentiating."""
    reached: set[Any] = set(select(program.inputs, active))
    for equation in live_equations(program.equations, program.outputs):
        if not reached.isdisjoint(equation.differentiable_operands):
            reached.update(output for output in equation.outputs if output.dtype in INEXACT)
    return [output in reached for output in program.outputs]


def _generators(program: Program) -> list[torch.Generator]:
    return generators_of(program.equations)


def _from_residuals(program: Program, active: tuple[bool, ...], present: tuple[bool, ...]) -> Pullback:
    return pullback_program(derived(split_program, program, active).linearized, present)


def _from_operands(program: Program, active: tuple[bool, ...], present: tuple[bool, ...]) -> Pullback:
    again = restartable(program).again
    require_no_collectives(again)
    active += (False,) * (len(again.inputs) - len(active))
    return pullback_program(linearize(again, active), present, from_inputs=True)


class FunctraceFunction(torch.autograd.Function):
    """Saves the operands, and unless the program is a derivative, the residuals too.

    Residuals have no `grad_fn`, so a backward pass that must itself be differentiable starts from the operands.
    """

    @staticmethod
    def forward(
        ctx: Any,
        program: Program,
        backend: str,
        is_derivative: bool,
        strides: ResultStrides,
        *operands: torch.Tensor,
    ) -> Any:
        active = tuple(ctx.needs_input_grad[4:])
        ctx.program, ctx.active, ctx.split = program, active, None
        ctx.random_state = RandomState(derived(_generators, program))
        # One backend for both passes, so that a value computed in each has the same bits in each.
        ctx.backend = derived(backends.choose, program, backend)
        reached = derived(_reaches, program, active)
        program = derived(restartable, program).first
        ctx.record_count = len(program.outputs) - len(reached)
        strides = strides and strides + (None,) * ctx.record_count
        if not is_derivative:
            ctx.in_passes = program
            if derived(has_budget, program):
                layout = tuple([operand.stride() for operand in operands]), ctx.backend, strides
                ctx.in_passes = derived(for_two_passes, program, active, True, *layout)
            ctx.split = derived(split_program, ctx.in_passes, active)
        forward, strides = (
            (ctx.split.forward, ctx.split.strides(strides)) if ctx.split else (program, strides)
        )
        results = executable_for(forward, operands, ctx.backend, strides)(*operands)
        outputs, records = results[: len(reached)], results[len(reached) : len(program.outputs)]
        residuals = ctx.split.residuals(operands, results) if ctx.split else ()
        ctx.save_for_backward(*operands, *records, *residuals)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*reject(outputs, reached))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> Any:
        present = tuple(cotangent is not None for cotangent in cotangents)
        given = resolved([cotangent for cotangent in cotangents if cotangent is not None])
        saved, count = resolved(ctx.saved_tensors), len(ctx.active) + ctx.record_count
        if ctx.split and not torch.is_grad_enabled():
            present += (False,) * ctx.record_count
            pullback = derived(_from_residuals, ctx.in_passes, ctx.active, present)
            operands = [*saved[count:], *given]
            results = executable_for(pullback.program, operands, ctx.backend)(*operands)
        else:
            pullback = derived(_from_operands, ctx.program, ctx.active, present)
            with ctx.random_state.replayed():
                operands = [*saved[:count], *given]
                if needs_grad_fn(operands):
                    results = apply_with_grad_fn(pullback.program, operands, ctx.backend, True, None)
                else:
                    results = executable_for(pullback.program, operands, ctx.backend)(*operands)
        return (None,) * 4 + tuple(place(place(results, pullback.nonzero), ctx.active))


def apply_with_grad_fn(
    program: Program,
    operands: Sequence[torch.Tensor],
    backend: str,
    is_derivative: bool,
    strides: ResultStrides,
) -> list[torch.Tensor]:
    savable = [x.clone() if has_no_version(x) else x for x in operands]
    return list(FunctraceFunction.apply(program, backend, is_derivative, strides, *savable))
