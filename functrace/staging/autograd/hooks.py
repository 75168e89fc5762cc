"""`Tensor.register_hook` and `retain_grad` inside a traced function.

A hook is never traced: the backward pass calls it with real tensors. It sees the gradient from every use of its
tensor, also from those before it was registered, so it enters the program only when that is complete.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.hooks import RemovableHandle

from functrace import primitives as p
from functrace import torch_internals
from functrace.errors import DifferentiationError, UnsupportedError
from functrace.ir import Atom, Builder, Effect, Origin, Program, Var, building, replay, sizes
from functrace.ir.origin import located
from functrace.ir.strides import contiguous_strides
from functrace.ir.symbols import Binding, state
from functrace.ir.types import INEXACT, TensorType
from functrace.staging import pytrees
from functrace.staging.autograd import module_hooks
from functrace.staging.autograd.callbacks import call_hook
from functrace.staging.autograd.closures import Closure
from functrace.tracing.gradient_flow import needs_gradient
from functrace.tracing.modes.identity import is_leaf
from functrace.tracing.symbolic import fix_all_sizes
from functrace.tracing.trace import Trace, current_trace
from functrace.tracing.tracer import Layout, Tracer
from functrace.transforms.bodies import build_body
from functrace.transforms.custom_rules import Backward, CustomRule, HookDerivative, Variant, custom
from functrace.transforms.flags import place, present

_NAME = "gradient_hook"


class _Registered(NamedTuple):
    functions: collections.OrderedDict[int, Any]  # by the ids of their handles, which remove them from here
    origin: Origin


def _refuse(where: str) -> UnsupportedError:
    advice = "Register it on a clone, and go on with that."
    return UnsupportedError(located(f"functrace cannot trace a gradient hook on {where}.", advice=advice))


def register_hook(register: Any, tensor: torch.Tensor, hook: Callable[..., Any]) -> RemovableHandle:
    trace = current_trace()
    trace.mark()
    if torch_internals.is_functorch_wrapper(tensor) or not needs_gradient(tensor, trace):
        return register(tensor, hook)  # which raises
    value, origin = trace.read(tensor), trace.builder.origin
    # The hook of a tensor from outside also sees the gradient of its uses there.
    while value in trace.sources and value not in trace.leaves:
        if trace.parent is None:
            fix_all_sizes(trace)
            trace.reader.require("a hook that it registers on an input", lambda: False)
            with torch_internals.untraced():
                return register(trace.sources[value], hook)
        if trace.unreadable_draws:
            raise _refuse("a tensor from outside a batch, a loop, a branch or a rule")
        source, trace = trace.sources[value], trace.parent
        with building(trace.builder):
            value, origin = trace.read(source), trace.enclose(origin)
    if trace.is_formula or (value in trace.unreadable and value not in trace.externals):
        raise _refuse("an argument of a loop's body, a branch or a rule")
    functions = trace.hooks.registered.setdefault(
        value, _Registered(collections.OrderedDict(), origin)
    ).functions
    handle = RemovableHandle(functions)
    functions[handle.id] = hook
    return handle


def retain_grad(retain: Any, tensor: torch.Tensor) -> None:
    """Only a tensor that leaves the function can show its `.grad` later, and the real one is then asked to keep it."""
    trace = current_trace()
    if not needs_gradient(tensor, trace):
        return retain(tensor)  # which raises
    if not trace.has_single_values or any(not x.leaves.isdisjoint(x.arguments) for x in trace.lineage()):
        message = "functrace cannot trace retain_grad under a derivative, a batch, a loop or a branch."
        raise UnsupportedError(located(message, advice="Use Tensor.register_hook to observe a gradient."))
    if is_leaf(torch.Tensor.is_leaf.__get__, tensor):  # type: ignore[attr-defined]
        return None
    tensor = tensor.origin() if isinstance(tensor, Tracer) else tensor
    if isinstance(tensor, Tracer):
        tensor._alias.retains_grad = True
        return None
    fix_all_sizes(trace)
    trace.reader.require("its call of retain_grad on an input", lambda: False)
    with torch_internals.untraced():
        return retain(tensor)


def checked_gradient(old: torch.Tensor, new: Any) -> torch.Tensor:
    if new is None:
        return old
    if not isinstance(new, torch.Tensor):
        raise TypeError(f"A gradient hook must return a tensor or None, not {type(new).__name__}.")
    if TensorType.of(new) != TensorType.of(old):
        raise RuntimeError(f"A hook has changed a gradient of {TensorType.of(old)} to {TensorType.of(new)}.")
    return new


def _call_hooks(
    functions: Collection[int],
    ids: Sequence[int],
    closure: Closure,
    gradient: torch.Tensor,
    residuals: Sequence[torch.Tensor | None],
) -> torch.Tensor:
    """Those whose `ids` are still among `functions` have not been removed."""
    values = [x for x in residuals if x is not None]
    versions = list(map(torch_internals.version_of, values))
    with closure.bound(residuals) as hooks:
        for id, hook in zip(ids, hooks, strict=True):
            if id in functions:
                gradient = checked_gradient(gradient, hook(gradient))
    if versions != list(map(torch_internals.version_of, values)):
        message = "A gradient hook writes to a tensor that the traced function took or computed."
        raise UnsupportedError(f"{message}\nWrite to one that only the hook uses.")
    return gradient


class BoundHooks:
    """The hooks of one value as they are now. `residuals` are the values that they refer to."""

    def __init__(self, trace: Trace, registered: _Registered) -> None:
        functions, self.origin = registered
        closure = Closure(tuple(functions.values()), trace)
        tensors = closure.take_tensors()
        self.residuals = list(map(trace.read, tensors))
        self.refers_to_tracked = any(x.requires_grad for x in tensors)
        self.call = functools.partial(_call_hooks, functions, tuple(functions), closure)
        trace.hooks.closures.append(closure)

    def emit(self, value: Atom, residuals: Sequence[Atom | None], stays: bool = True) -> Atom:
        """`value`, with its gradient sent through the hooks. A residual is None if it cannot be had here."""
        available, given = present(residuals), [x for x in residuals if x is not None]
        call = self.call

        def run(gradient: torch.Tensor, *values: torch.Tensor) -> torch.Tensor:
            return call(gradient, place(values, available))

        program = build_body(
            [[x.type for x in given], [value.type]], lambda xs, ct: [call_hook(run, ct[0], xs)]
        )
        backward = Backward(_NAME, (Variant(program, (True,), (True,)),), len(given))
        rule = CustomRule(
            _NAME, HookDerivative(backward, stays), (True, *[False] * len(given)), (True,), False
        )
        inputs = [Var(x.type) for x in (value, *given)]
        return custom(Program(inputs, [], inputs[:1], _NAME), rule, [value, *given])[0]


def bound_hooks(trace: Trace, values: Iterable[Atom]) -> dict[Atom, BoundHooks]:
    """For a backward pass inside `trace`, and those of `values` that have hooks."""
    module_hooks.before_derivative(trace)
    return _bound(trace, values)


def _bound(trace: Trace, values: Iterable[Atom]) -> dict[Atom, BoundHooks]:
    registered = trace.hooks.registered
    return {
        x: BoundHooks(trace, registered[x]) for x in values if x in registered and registered[x].functions
    }


def _with_hooks(program: Program, hooks: dict[Atom, BoundHooks], count: int) -> Program:
    """`program` with `count` outputs, and the hooks of each value just before its first differentiable use."""
    producers = program.producers()
    positions = {equation: position for position, equation in enumerate(program.equations)}
    ready: dict[Atom, Atom] = {x: x for x in program.inputs}
    hooked: dict[Atom, Atom] = {}

    def early(wanted: Atom) -> Atom | None:
        """A residual that the program computes later is computed here too. The compiler merges the copies."""
        missing, pending = set(), [wanted]
        while pending:
            x = pending.pop()
            if x not in ready and x in producers and producers[x] not in missing:
                missing.add(producers[x])
                pending += producers[x].operands
        if any(equation.effects - {Effect.CHECK} for equation in missing):
            return None
        for equation in sorted(missing, key=positions.__getitem__):
            builder.origin = equation.origin
            copies = replay(equation, [ready.get(x, x) for x in equation.operands])
            ready.update(zip(equation.outputs, copies, strict=True))
        return ready.get(wanted, wanted)

    def use(x: Atom) -> Atom:
        if x in hooks and x not in hooked:
            residuals = list(map(early, hooks[x].residuals))
            builder.origin = hooks[x].origin
            hooked[x] = hooks[x].emit(x, residuals)
        return hooked.get(x, x)

    with building(Builder()) as builder:
        for equation in program.equations:
            if any(y.dtype in INEXACT for y in equation.outputs):
                for x in equation.differentiable_operands:
                    use(x)
            builder.equations.append(equation.replace(operands=[hooked.get(x, x) for x in equation.operands]))
            ready.update({y: y for y in equation.outputs})
        outputs = list(map(use, program.outputs[:count]))
    return Program(program.inputs, builder.equations, outputs, program.name).pruned()


def noting_copies(trace: Trace, result: Any) -> Any:
    """The function's `result`, of whose containers the caller gets copies."""
    if trace.hooks.registered or trace.hooks.closures:
        trace.hooks.copies.extend(pytrees.nodes(result))
    return result


def bind_hooks(trace: Trace) -> dict[Atom, BoundHooks]:
    """Once the function has returned: take its hooks out of the trace, and let go of their tracers."""
    module_hooks.require_unwritten(trace)
    if trace.leaves:
        module_hooks.before_derivative(trace)
    hooks = _bound(trace, trace.hooks.registered)
    for closure in trace.hooks.closures:
        closure.freeze(trace.hooks.copies)
    kept = [registered.functions for registered in trace.hooks.registered.values()]
    for functions in kept:
        functions.update(dict.fromkeys(functions))
    if count := sum(map(len, kept)):
        trace.reader.require("a gradient hook that was removed", lambda: sum(map(len, kept)) == count)
    trace.hooks.copies.clear()
    return hooks


class ResultHooks(NamedTuple):
    """Hooks that go on a real output, so that they run before those that the caller adds, as in eager."""

    output: int
    residuals: list[int]  # further outputs, which have no history
    refers_to_tracked: bool
    call: Callable[[torch.Tensor, Sequence[torch.Tensor]], torch.Tensor]

    def register(self, outputs: Sequence[torch.Tensor]) -> None:
        if outputs[self.output].requires_grad:
            residuals = [outputs[index] for index in self.residuals]
            outputs[self.output].register_hook(functools.partial(self._run, residuals, state.binding))

    def _run(
        self, residuals: list[torch.Tensor], binding: Binding | None, gradient: torch.Tensor | None
    ) -> torch.Tensor | None:
        if gradient is None:
            return None
        with sizes.bound(binding):
            new = self.call(gradient, residuals)
        if new is not gradient and self.refers_to_tracked and torch.is_grad_enabled():
            message = "functrace cannot differentiate a gradient that a hook changed by a traced tensor."
            raise DifferentiationError(f"{message}\nRegister that hook on the result, after the call.")
        return new


def take_result_hooks(
    trace: Trace,
    hooks: dict[Atom, BoundHooks],
    outputs: list[Atom],
    last: Sequence[Atom],
    output: Callable[[Atom, Layout], int],
) -> list[ResultHooks]:
    """Take out of `hooks` those on one of `outputs`, which `output` adds to, or of the `last`, which follow them."""
    counts, results = collections.Counter([*outputs, *last]), list(outputs)
    taken = {x: hooks.pop(x) for x in list(hooks) if counts[x] == 1 and x not in trace.leaves}
    residuals = {
        x: [output(p.stop_gradient(y), Layout(y.shape, contiguous_strides(y.shape))) for y in bound.residuals]
        for x, bound in taken.items()
    }
    return [
        ResultHooks(index, residuals[x], taken[x].refers_to_tracked, taken[x].call)
        for index, x in (*enumerate(results), *enumerate(last, len(outputs)))
        if x in taken
    ]


def close_with_hooks(
    trace: Trace, hooks: dict[Atom, BoundHooks], outputs: list[Atom], name: str, also: Sequence[Atom] = ()
) -> Program:
    program = trace.close(outputs + [x for bound in hooks.values() for x in bound.residuals], name, also)
    return _with_hooks(program, hooks, len(outputs)) if hooks else program
