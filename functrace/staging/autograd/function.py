"""A `torch.autograd.Function` inside a traced function: a custom VJP."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from functrace import primitives as p
from functrace.ir import Atom, Effect, Program, TensorType, Var, inline
from functrace.ir.origin import user_location
from functrace.ir.types import INEXACT
from functrace.staging import pytrees
from functrace.staging.autograd.backward import Context, Signature, stage_function_backward
from functrace.staging.staged import stage_nested
from functrace.tracing.gradient_flow import needs_gradient
from functrace.tracing.sparse.matrices import is_dense, is_sparse, refusal
from functrace.tracing.trace import Trace, current_trace
from functrace.tracing.tracer import type_of
from functrace.transforms.bodies import build_body
from functrace.transforms.custom_rules import (
    Backward,
    CustomRule,
    Derivative,
    FailedDerivative,
    VjpDerivative,
    custom,
)


def _is_inexact(value: Any) -> bool:
    return is_dense(value) and value.dtype in INEXACT


def _among(value: Any, values: Sequence[Any]) -> bool:
    return any(value is other for other in values)


def _types(values: Sequence[Any]) -> list[TensorType | None]:
    return [type_of(x) if is_dense(x) else None for x in values]


def _argument(trace: Trace, value: Any) -> Any:
    """One that requires grad stays itself: `backward` may also reach it through a module, and differentiate that."""
    if not is_dense(value):
        return value
    return trace.captured_argument(value) if value.requires_grad else trace.argument(value)


def _forward(function: Any, context: Context, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if function.setup_context is torch.autograd.Function.setup_context:
        return function.forward(context, *args, **kwargs)
    result = function.forward(*args, **kwargs)
    function.setup_context(context, tuple(args), result)
    return result


class _Application:
    """One call of `apply`. Its program returns the results, the residuals, then the values written."""

    def __init__(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self._function, self._args, self._kwargs = function, args, kwargs
        self._needs = tuple(_is_inexact(x) and needs_gradient(x, current_trace()) for x in args)
        self._differentiable: list[bool] = []  # for each result that is in the program
        self._backward: Backward | FailedDerivative
        self.dirty: dict[int, torch.Tensor] = {}  # the results that are arguments changed in place

    def body(self, trace: Trace) -> Any:
        function, context, types = self._function, Context(needs_input_grad=self._needs), _types(self._args)
        args = [_argument(trace, x) for x in self._args]
        result = _forward(function, context, args, self._kwargs)
        items = result if isinstance(result, tuple) else (result,)
        flags = [_is_inexact(x) and not _among(x, context.non_differentiable) for x in items]
        for position, (item, flag) in enumerate(zip(items, flags, strict=True)):
            leaves = pytrees.flatten(item)[0]
            self._differentiable += [
                flag for x in leaves if isinstance(x, torch.Tensor) or pytrees.is_traced_float(x)
            ]
            if flag and _among(item, context.dirty_tensors):
                self.dirty[position] = next(x for x, arg in zip(self._args, args, strict=True) if arg is item)

        signature = Signature(function.__name__, types, self._needs, _types(items), tuple(flags))
        rule = function.backward if function.vjp is torch.autograd.Function.vjp else function.vjp
        self._backward, saved = stage_function_backward(signature, rule, context, trace)
        return result, [trace.wrap(trace.read(x)) for x in saved]

    def rule(self, program: Program, result_count: int) -> CustomRule:
        count = len(self._differentiable)
        covered = [flag for x, flag in zip(self._args, self._needs, strict=True) if is_dense(x)]
        covered += [False] * (len(program.inputs) - len(covered))
        differentiable = (*self._differentiable, *[False] * (len(program.outputs) - count))
        derivative = self._derivative(program, program.outputs[count:result_count])
        return CustomRule(
            self._function.__name__, derivative, tuple(covered), differentiable, sees_closure=False
        )

    def _derivative(self, program: Program, saved: Sequence[Atom]) -> Derivative:
        """Saved inputs and results stay differentiable, and saved intermediates do not, as in autograd."""
        if isinstance(self._backward, FailedDerivative):
            return self._backward
        own = [Var(type) for type in program.output_types]
        places: dict[Atom, Atom] = dict(zip(reversed(program.outputs), reversed(own), strict=True))
        places.update({var: var for var in program.inputs})
        return VjpDerivative(
            Program([*program.inputs, *own], [], [*own, *map(places.__getitem__, saved)]), self._backward
        )


def _computed_beforehand(forward: Program, inputs: Sequence[Atom]) -> tuple[Program, list[Atom]]:
    """Emit `forward` here, and return a program that only hands its results on, with its operands.

    A draw inside a `custom` equation could not be read, and a distribution validates its own samples.
    """
    values = dict(zip(forward.outputs, inline(forward, list(map(p.stop_gradient, inputs))), strict=True))
    computed: dict[Atom, Var] = {
        x: Var(x.type) for x in values if isinstance(x, Var) and x not in forward.inputs
    }
    outputs = [computed.get(x, x) for x in forward.outputs]
    passing = Program([*forward.inputs, *computed.values()], [], outputs, forward.name)
    return passing, [*inputs, *map(values.__getitem__, computed)]


def apply_function(function: Any, *args: Any, **kwargs: Any) -> Any:
    if any(is_sparse(x) and x.requires_grad for x in args):
        raise refusal(f"as the arguments of {function.__name__} that need a gradient", "Pass its values.")
    application = _Application(function, args, kwargs)
    with torch.no_grad():
        staged = stage_nested(function.__name__, application.body, runs=True)

    def emit(inputs: list[Atom]) -> list[Atom]:
        primal = staged.program
        if Effect.RANDOM in primal.effects:
            primal, inputs = _computed_beforehand(primal, inputs)
        return custom(primal, application.rule(primal, staged.result_count), inputs)

    program = build_body([staged.program.input_types], emit, function.__name__, user_location())
    operands = [*filter(is_dense, args)] + staged.captured
    result = staged.results(operands, staged.transformed(program).apply(operands))[0]
    items = list(result) if isinstance(result, tuple) else [result]
    for position, arg in application.dirty.items():
        items[position] = arg.copy_(items[position])
    return result if not application.dirty else tuple(items) if isinstance(result, tuple) else items[0]
