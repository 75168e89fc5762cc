"""Calling a function whose derivative the user wrote."""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from functrace.errors import DifferentiationError, StructureError
from functrace.functions.bodies import Leaves
from functrace.ir import Atom, Program, TensorType, Var
from functrace.ir.origin import located, user_location
from functrace.ir.types import INEXACT
from functrace.runtime.apply import apply
from functrace.runtime.operands import needs_grad_fn
from functrace.staging import pytrees
from functrace.staging.attributes import given_attributes, static_attributes
from functrace.staging.rules import UNREADABLE, attempt, joined, require_pure, stage_backward
from functrace.staging.stage import stage
from functrace.staging.staged import Staged
from functrace.staging.tracebacks import user_facing
from functrace.staging.wrappers import Function, Wrapper, name_of
from functrace.tracing.trace import Trace, state
from functrace.tracing.tracer import type_of
from functrace.transforms.bodies import build_body
from functrace.transforms.custom_rules import (
    CustomRule,
    Derivative,
    FailedDerivative,
    JvpDerivative,
    VjpDerivative,
    custom,
)
from functrace.transforms.flags import merged, parts, reject, select


def _inexact(types: Iterable[TensorType]) -> tuple[bool, ...]:
    return tuple(type.dtype in INEXACT for type in types)


def _tangent_types(values: Leaves) -> list[TensorType | None]:
    """For each leaf, the type of its tangent if it has one."""
    return [type_of(x) if isinstance(x, torch.Tensor) and x.dtype in INEXACT else None for x in values.leaves]


def _tangent_tree(values: Leaves, tangents: Iterable[torch.Tensor]) -> Any:
    given = iter(tangents)
    return values.tree.unflatten(
        next(given) if type else 0.0 if isinstance(leaf, float) else None
        for leaf, type in zip(values.leaves, _tangent_types(values), strict=True)
    )


def _pair(result: Any, who: str, items: str) -> Sequence[Any]:
    if not (isinstance(result, tuple | list) and len(result) == 2):
        raise StructureError(located(f"{who} must return a pair {items}, not {pytrees.flatten(result)[1]}."))
    return result


@dataclass
class _Call:
    """One call of a function that has a custom rule, and its traced primal."""

    function: _CustomFunction
    flags: list[bool]  # for each argument, whether it is differentiable
    others: list[Any]
    inputs: Leaves  # a tuple of the differentiable arguments
    outputs: Leaves
    primal: Staged

    def arguments(self, differentiable: Sequence[Any]) -> list[Any]:
        return merged(differentiable, self.others, self.flags)

    def same_outputs(self, value: Any, name: str) -> list[torch.Tensor]:
        advice = "A rule returns what the function itself returns."
        return self.outputs.match(value, name, f"the result of {self.function.name}", advice)


@dataclass
class _OwnCall:
    """While a rule is traced: the call of its own function that the equation's results can answer."""

    call: _Call
    trace: Trace
    leaves: list[Any]
    tree: pytrees.Tree
    results: list[torch.Tensor]
    used: bool = False

    def answers(self, function: _CustomFunction, args: Sequence[Any]) -> bool:
        if function is not self.call.function or state.trace is not self.trace:
            return False
        if self.used and self.call.primal.program.effects:
            return False
        leaves, tree = pytrees.flatten(list(args))
        return tree == self.tree and all(x is y for x, y in zip(leaves, self.leaves, strict=True))


class _State(threading.local):
    own_call: _OwnCall | None = None


_state = _State()


class _CustomFunction(Wrapper):
    def __init__(self, f: Function, nondiff_argnums: int | Iterable[int] = ()) -> None:
        self._nondiff = {nondiff_argnums} if isinstance(nondiff_argnums, int) else set(nondiff_argnums)
        super().__init__(f, functools.partial(type(self), nondiff_argnums=self._nondiff))
        self.name = name_of(f)
        self.forward: Function | None = None
        self._function = f

    def _rules(self) -> dict[str, Any]:
        return {name: rule for name, rule in vars(self).items() if name in ("forward", "backward")}

    @user_facing
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        args = self._positional(args, kwargs)
        own = _state.own_call
        if own is not None and own.answers(self, args):
            own.used = True
            return own.call.outputs.build(result.clone() for result in own.results)
        flags = [not {position, position - len(args)} & self._nondiff for position in range(len(args))]
        inputs = Leaves(*pytrees.flatten_arguments(tuple(select(args, flags))))
        others = pytrees.detached(reject(args, flags))
        traced = _Call(self, flags, others, inputs, Leaves.of(None), None)  # type: ignore[arg-type]
        if state.trace is None and not needs_grad_fn(inputs.tensors):
            return self._function(*traced.arguments(inputs.build(inputs.tensors)))

        attributes: list[dict[str, Any]] = []

        def body(trace: Trace) -> list[torch.Tensor]:
            arguments = traced.arguments(inputs.build(map(trace.argument, inputs.tensors)))
            outputs = Leaves.of(self._function(*arguments))
            attributes.extend(map(static_attributes, outputs.tensors))
            traced.outputs = outputs.untracked()
            return traced.outputs.tensors

        traced.primal = stage(self.name, body)
        require_pure(traced.primal, self.name)
        return traced.outputs.build(given_attributes(self._apply(traced), attributes))

    def _positional(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """Rules take every argument by position, defaults included."""
        with contextlib.suppress(ValueError):  # a builtin has no signature
            bound = inspect.signature(self._function).bind(*args, **kwargs)
            keywords = bound.kwargs
            bound.apply_defaults()
            args, kwargs = bound.args, {key: value for key, value in keywords.items() if key in bound.kwargs}
        if kwargs:
            message = f"{self.name} has a custom rule, which cannot take keyword-only {[*kwargs]}."
            raise TypeError(located(message))
        return args

    def _apply(self, traced: _Call) -> list[torch.Tensor]:
        primal = traced.primal
        found = attempt(self.name, lambda: self._trace_rule(traced))
        derivative, captured = (found, []) if isinstance(found, FailedDerivative) else found
        operands = [*traced.inputs.tensors, *primal.captured, *captured]
        inputs = [*primal.program.inputs, *(Var(type_of(x)) for x in captured)]
        program = Program(inputs, primal.program.equations, primal.program.outputs, self.name)
        covered = (*_inexact(traced.inputs.types), *[False] * (len(primal.captured) + len(captured)))
        rule = CustomRule(self.name, derivative, covered, _inexact(program.output_types))

        def emit(atoms: list[Atom]) -> list[Atom]:
            return custom(program, rule, atoms)

        wrapped = build_body([program.input_types], emit, self.name, user_location())
        return apply(wrapped, operands, is_derivative=primal.has_derivatives)

    def _stage_rule(self, traced: _Call, rule: Function) -> tuple[Program, list[torch.Tensor]]:
        """Trace `rule(trace, differentiable arguments)`. Also returns the tensors that it captures.

        The program takes the equation's operands, its results, and any placeholders that `rule` makes.
        """
        if self.forward is None:
            message = f"{self.name} is a {type(self).__name__} with no rule defined."
            raise DifferentiationError(located(message))

        def body(trace: Trace) -> Any:
            trace.unreadable_draws = UNREADABLE
            primals = traced.inputs.build(map(trace.argument, traced.inputs.tensors))
            results: list[torch.Tensor] = [
                trace.placeholder(type, UNREADABLE) for type in traced.outputs.types
            ]
            outer = _state.own_call
            _state.own_call = _OwnCall(traced, trace, *pytrees.flatten(traced.arguments(primals)), results)
            try:
                return rule(trace, primals)
            finally:
                _state.own_call = outer

        staged = stage(self.name, body)
        require_pure(staged, f"The rule of {self.name}")
        program, count = staged.program, len(traced.inputs.tensors)
        arguments, stand_ins, captured = parts(
            program.inputs, count, len(program.inputs) - count - len(staged.captured)
        )
        unused = map(Var, traced.primal.program.input_types[count:])
        inputs = [*arguments, *unused, *captured, *stand_ins]
        return Program(inputs, program.equations, program.outputs), staged.captured

    def _trace_rule(self, traced: _Call) -> tuple[Derivative, list[torch.Tensor]]:
        raise NotImplementedError


class WithJvpRule(_CustomFunction):
    """`forward` is the rule."""

    def _trace_rule(self, traced: _Call) -> tuple[Derivative, list[torch.Tensor]]:
        def rule(trace: Trace, primals: tuple[Any, ...]) -> list[torch.Tensor]:
            assert self.forward is not None
            seeds = [
                trace.placeholder(type, UNREADABLE) for type in filter(None, _tangent_types(traced.inputs))
            ]
            result = self.forward(*traced.others, primals, _tangent_tree(traced.inputs, seeds))
            output, tangent = _pair(result, f"The jvp rule of {self.name}", "(output, tangent)")
            types = _tangent_types(traced.outputs)
            advice = "Give each floating-point leaf of the output a tangent of the same type."
            tangents = pytrees.match_leaves(
                traced.outputs.tree, types, tangent, "tangent", f"the result of {self.name}", advice
            )
            return traced.same_outputs(output, "output") + select(tangents, map(bool, types))

        program, captured = self._stage_rule(traced, rule)
        return JvpDerivative(program), captured


class WithVjpRule(_CustomFunction):
    backward: Function

    def _trace_rule(self, traced: _Call) -> tuple[Derivative, list[torch.Tensor]]:
        found: list[Any] = []

        def rule(trace: Trace, primals: tuple[Any, ...]) -> list[torch.Tensor]:
            assert self.forward is not None
            result = self.forward(*traced.arguments(primals))
            output, residuals = _pair(result, f"The forward function of {self.name}", "(output, residuals)")
            outputs = traced.same_outputs(output, "output")

            def backward(*cotangents: torch.Tensor) -> list[torch.Tensor | None]:
                cotangent = _tangent_tree(traced.outputs, cotangents)
                return self._gradients(traced.inputs, self.backward(*traced.others, residuals, cotangent))

            results, operands = (
                list(filter(None, _tangent_types(x))) for x in (traced.outputs, traced.inputs)
            )
            *found[:], saved = joined(self.name, [stage_backward(self.name, results, operands, backward)])
            return [*outputs, *(trace.wrap(trace.read(x)) for x in saved)]

        program, captured = self._stage_rule(traced, rule)
        return VjpDerivative(program, *found), captured

    def _gradients(self, inputs: Leaves, given: Any) -> list[torch.Tensor | None]:
        """A gradient, or None, for each leaf of `inputs` that has one."""
        wanted, trees = _tangent_types(inputs), inputs.tree.children()
        if isinstance(given, tuple | list) and len(given) == len(trees):
            pairs = zip(given, trees, strict=True)
            given = tuple(tree.unflatten([None] * tree.num_leaves) if x is None else x for x, tree in pairs)
        of = f"the arguments of {self.name}"
        advice = "Return a tuple with a gradient, or None, for each differentiable argument."
        found = pytrees.match_leaves(inputs.tree, [None] * len(wanted), given, "gradients", of, advice)
        types = [None if leaf is None else type for leaf, type in zip(found, wanted, strict=True)]
        return select(
            pytrees.match_leaves(inputs.tree, types, given, "gradients", of, advice), map(bool, wanted)
        )
