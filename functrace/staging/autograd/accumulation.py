"""`.backward()` and `.grad` inside a traced function. `staging/gradients.py` carries them to the caller's tensors."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch

from functrace import primitives as p
from functrace import torch_internals
from functrace.errors import DifferentiationError, StructureError, UnsupportedError
from functrace.ir import Atom, building
from functrace.ir.origin import located
from functrace.ir.strides import contiguous_strides, is_dense
from functrace.staging.autograd.grad import cotangent_for, emit_gradients, feeding
from functrace.staging.autograd.hooks import checked_gradient
from functrace.staging.autograd.module_hooks import has_hooked_calls
from functrace.tracing import monitoring
from functrace.tracing.floats import begin_training
from functrace.tracing.gradient_flow import is_differentiated, needs_gradient
from functrace.tracing.modes.functions import Interceptor, users_code
from functrace.tracing.survivors import alive
from functrace.tracing.trace import Trace, current_trace
from functrace.tracing.tracer import Layout, Tracer, type_of
from functrace.tracing.training import GradSlot
from functrace.tracing.wrappers.gradients import grad_of, leaf_of

_USE_JIT = "Only jit and remat reach that. Here, use functrace.grad, or backward(inputs=...) with new leaves."


def _refusal(what: str, advice: str = _USE_JIT) -> UnsupportedError:
    return UnsupportedError(located(f"functrace cannot trace {what}.", advice=advice))


def _operand_slot(trace: Trace, operand: torch.Tensor) -> GradSlot:
    if not trace.training.reaches_operands:
        raise _refusal("the .grad of a tensor from outside this transform or body")
    begin_training(trace)
    slot = trace.training.slots.setdefault(id(leaf_of(operand)), GradSlot(operand))
    if slot.operand is not operand:
        raise _refusal("the .grad of a subclass that is both passed and captured", "Reach it in one way.")
    return slot


def _slot(trace: Trace, tensor: torch.Tensor) -> GradSlot | None:
    """None for a tensor that is neither an operand nor a leaf, and retains no gradient."""
    alias = trace.alias(tensor)
    is_whole = not isinstance(tensor, Tracer) or tensor._is_argument or not alias.steps
    if alias.storage.source is not None and is_whole:
        return _operand_slot(trace, alias.storage.source)
    is_kept = alias.leaf or alias.retains_grad
    return trace.training.slots.setdefault(alias, GradSlot(None)) if is_kept else None


def _value(trace: Trace, slot: GradSlot) -> torch.Tensor | None:
    if slot.operand is not None and not (slot.is_read or slot.is_assigned):
        gradient, slot.is_read = grad_of(slot.operand), True
        if gradient is not None:
            with building(trace.builder):
                slot.value = trace.separate_input(gradient)
                slot.initial = trace.input_of(trace.alias(slot.value).storage)
    return slot.value


def _get_grad(_: Any, tensor: torch.Tensor) -> torch.Tensor | None:
    # `module.to(...)` looks for gradients to convert, but may not change a parameter that has one.
    if torch_internals.is_converting_module():
        return None
    trace = current_trace()
    trace.mark()
    owner = tensor._alias.storage.trace if isinstance(tensor, Tracer) else None
    while trace.parent is not None and trace is not owner:
        trace = trace.parent
    slot = _slot(trace, tensor)
    return None if slot is None else _value(trace, slot)


def _set_grad(_: Any, tensor: torch.Tensor, value: torch.Tensor | None = None) -> None:
    trace = current_trace()
    trace.mark()
    if value is not None and not isinstance(value, torch.Tensor):
        raise TypeError(
            located(f"assigned grad expected to be a Tensor or None, not {type(value).__name__}.")
        )
    if value is not None and type_of(value) != type_of(tensor):
        raise RuntimeError(
            located(f"attempting to assign a gradient of {type_of(value)} to {type_of(tensor)}.")
        )
    if (slot := _slot(trace, tensor)) is not None:
        slot.is_assigned |= not (slot.is_read and value is slot.value)
        slot.value = value
    elif value is not None:
        raise _refusal("a .grad for a tensor that is no leaf", "Call requires_grad_() on a detached one.")


def _leaves(trace: Trace, reached: set[Atom]) -> Iterator[tuple[Atom, torch.Tensor]]:
    """The tensors that keep a gradient from a backward pass through `reached`, each with its first value."""
    for var in (*trace.unreadable, *trace.externals):
        if var in reached and is_differentiated(trace, var):
            if not trace.training.reaches_operands or var not in trace.externals:
                raise _refusal("a backward() that goes on outside this transform or body")
            storage = trace.externals[var]
            if storage.source is not None and trace.new_flags.get(storage, True):
                yield var, storage.source
    for tracer in alive(trace):
        alias = tracer._alias
        value = alias.leaf or (alias.current() if alias.retains_grad else None)
        if value is not None and value in reached and tracer.requires_grad:
            if not alias.leaf and value in trace.hooks.registered:
                raise _refusal("both retain_grad and a hook on one tensor", "Store the gradient in the hook.")
            yield value, tracer


def _first_value(trace: Trace, tensor: torch.Tensor) -> Iterator[tuple[Atom, torch.Tensor]]:
    """As `_leaves`, for one of the `inputs` of `backward`."""
    if not tensor.requires_grad:
        raise DifferentiationError(located("One of the differentiated Tensors does not require grad."))
    alias, slot = trace.alias(tensor), _slot(trace, tensor)
    if slot is None:
        raise _refusal("backward(inputs=...) for a tensor that is no leaf", "Use torch.autograd.grad.")
    if alias.leaf:
        yield alias.leaf, tensor
    else:
        yield from ((var, x.source) for var, x in trace.externals.items() if x.source is slot.operand)  # type: ignore[misc]


def _outside_hooks(slot: GradSlot) -> list[list[Any]]:
    """Those for the gradient, and those for when it has been accumulated. They are traced, as forward hooks are."""
    if slot.operand is None:
        return [[], []]
    leaf = leaf_of(slot.operand)
    if not leaf.is_leaf:
        advice = "Compute that tensor inside the function, or detach it."
        raise _refusal("a backward() into the history of a tensor from outside the function", advice)
    if getattr(leaf, "grad_dtype", leaf.dtype) != leaf.dtype:
        raise _refusal("a backward() into a tensor with a grad_dtype of its own", "Call backward() outside.")
    slot.hooks = torch_internals.leaf_hooks(leaf)
    if leaf is not slot.operand and any(slot.hooks):
        raise _refusal(
            f"a backward() into a {type(leaf).__name__} that has hooks", "Call backward() outside."
        )
    for table in filter(lambda x: x is not None, slot.hooks):
        monitoring.note_object(table, "the hooks of a parameter")
    return [list(table.values()) if table else [] for table in slot.hooks]


def _accumulate(trace: Trace, leaf: torch.Tensor, layout: Layout, gradient: torch.Tensor) -> None:
    slot = _slot(trace, leaf) if isinstance(leaf, Tracer) else _operand_slot(trace, leaf)
    assert slot is not None
    before, after = _outside_hooks(slot)
    for hook in before:
        with users_code():
            changed = hook(gradient)
        gradient = checked_gradient(gradient, changed)
    old = _value(trace, slot)
    if old is not None and not torch.is_grad_enabled():
        old += gradient
    else:
        shape, strides, _ = layout
        value = trace.read(gradient if old is None else old + gradient)
        strides = strides if is_dense(shape, strides) else contiguous_strides(shape)
        slot.value, slot.is_assigned = trace.wrap(value, strides, gradient.requires_grad), True
    for hook in after:
        with users_code():
            hook(leaf)


def _free(trace: Trace, reached: set[Atom]) -> None:
    """A tensor that was written under no_grad, as a parameter is by a step, is still a leaf."""
    for equation in trace.builder.equations:
        is_leaf = equation.primitive is p.reroute_p
        for value in () if is_leaf else reached.intersection(equation.outputs):
            if value not in trace.leaves and is_differentiated(trace, value):
                trace.training.freed.add(value)


def _in_eager_order(trace: Trace, reached: set[Atom], leaves: Collection[Atom]) -> list[Atom]:
    """The order of their hooks. Autograd is done with a leaf once it is back at the first call that used it.

    Those of one call come in the order of its arguments, but `linear` has a further node for its weight.
    """
    keys: dict[Atom, tuple[int, bool]] = {}
    calls = itertools.groupby(trace.builder.equations, lambda equation: id(equation.origin))
    for number, (_, equations) in enumerate(calls):
        for equation in (e for e in equations if not reached.isdisjoint(e.outputs)):
            for x in filter(leaves.__contains__, equation.differentiable_operands):
                keys.setdefault(x, (-number, equation.primitive is p.permute_p))
    return [*(x for x in leaves if x not in keys), *sorted(keys, key=keys.__getitem__)]


def _as_list(tensors: Any) -> list[Any]:
    if isinstance(tensors, dict):
        return list(tensors.values())
    return [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)


def _backward(
    _: Any,
    tensors: Any,
    grad_tensors: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Any = None,
) -> None:
    trace, outputs = current_trace(), _as_list(tensors)
    trace.mark()
    trace.has_derivatives = True
    if trace.training.sparse_use:
        advice = "Leave that option out, or call backward() outside the function."
        raise _refusal(f"the sparse gradient of {trace.training.sparse_use}", advice)
    if not all(needs_gradient(y, trace) for y in outputs):
        raise DifferentiationError(located("This tensor does not require grad and does not have a grad_fn."))
    given: Sequence[Any] = [None] * len(outputs) if grad_tensors is None else _as_list(grad_tensors)
    if len(given) != len(outputs):
        raise StructureError(located(f"There are {len(given)} gradients for {len(outputs)} tensors."))
    ys = list(map(trace.read, outputs))
    cotangents = [cotangent_for(trace, i, *pair) for i, pair in enumerate(zip(ys, given, strict=True))]
    reached = feeding(trace, ys, ())
    if inputs is None:
        leaves = dict(_leaves(trace, reached))
    else:
        leaves = dict(pair for x in _as_list(inputs) for pair in _first_value(trace, x))
    if not (create_graph if retain_graph is None else retain_graph):
        _free(trace, reached)
    order = _in_eager_order(trace, reached, leaves)
    caller, has_hooks = trace.training.caller, trace.hooks.registered or has_hooked_calls(trace)
    with caller.watching_hooks() if caller and has_hooks else contextlib.nullcontext():
        gradients = emit_gradients(trace, list(leaves), ys, cotangents)
    gradient_of = dict(zip(leaves, gradients, strict=True))
    totals: dict[int, tuple[Atom, Atom]] = {}  # a tensor that is both passed and captured has two inputs
    for var in order:
        if (gradient := gradient_of[var]) is not None:
            key = id(leaves[var])
            totals[key] = var, totals[key][1] + gradient if key in totals else gradient
    for var, total in totals.values():
        layout = (trace.externals.get(var) or trace.alias(leaves[var])).layout  # type: ignore[call-overload]
        with torch.set_grad_enabled(create_graph):
            tensor = trace.wrap(total if create_graph else p.stop_gradient(total), None, create_graph)
            _accumulate(trace, leaves[var], layout, tensor)


def _tensor_backward(function: Any, tensor: torch.Tensor, gradient: Any = None, **options: Any) -> None:
    _backward(function, tensor, gradient, **options)


_GRAD: Any = torch.Tensor.grad
INTERCEPTORS: dict[Any, Interceptor] = {
    torch.Tensor.backward: _tensor_backward,
    torch.autograd.backward: _backward,
    _GRAD.__get__: _get_grad,
    _GRAD.__set__: _set_grad,
    _GRAD.__delete__: _set_grad,
}
