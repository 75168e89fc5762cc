"""Recording a call as an opaque equation."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from functrace import primitives as p
from functrace import torch_internals
from functrace.errors import UnsupportedError
from functrace.ir import CPU, Atom, Effect
from functrace.ir.origin import located
from functrace.ir.substitution import is_symbolic, simplified
from functrace.torch_internals import Op, Signature
from functrace.tracing.aliasing.overlapping_writes import refuse_overlap
from functrace.tracing.gradient_flow import needs_gradient
from functrace.tracing.opaque.calls import Autocast, Call
from functrace.tracing.opaque.operators import Drawn, Revision, TorchOperator
from functrace.tracing.opaque.outcomes import find_outcome, symbolic_outcome
from functrace.tracing.symbolic import fix_sizes
from functrace.tracing.trace import Trace
from functrace.tracing.tracer import type_of
from functrace.transforms.opaque import opaque

# They tell where tensors lie in memory, and traced values lie nowhere.
_ABOUT_MEMORY = frozenset({"is_set_to", "is_pinned", "record_stream"})


def emit_opaque(
    op: Op,
    signature: Signature,
    trace: Trace,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    autocast: Autocast = (),
) -> Any:
    if signature.returns_alias or torch.Tag.inplace_view in op.tags or signature.name in _ABOUT_MEMORY:
        message = f"functrace cannot trace the operator {op}, which works on a tensor's memory."
        advice = "Compute it outside the transformed function, or rewrite it in other operators."
        raise UnsupportedError(located(message, advice=advice))
    if "c10d" in signature.namespace:
        advice = "Use the collectives in functrace.distributed, or call it outside the function."
        raise UnsupportedError(located(f"functrace cannot trace torch's own {op}.", advice=advice))
    call, tensors = Call.of(op, signature, args, kwargs, autocast)
    outcome = None
    if trace.symbols:
        call = simplified(call)
        outcome = symbolic_outcome(call) if is_symbolic(call) else None
        if outcome is None:
            args, kwargs = fix_sizes(trace, (tuple(args), kwargs))
            call, tensors = Call.of(op, signature, args, kwargs, autocast)
    if not call.is_custom:
        for position in call.written:
            refuse_overlap(trace, op, args, kwargs, tensors[position], same_is_fine=False)
    operands = [trace.read(tensor) for tensor in tensors]
    operator = TorchOperator(call, outcome or find_outcome(trace, call, operands), trace.formulas)
    active = tuple(tensor.requires_grad for tensor in tensors)
    if call.is_custom and (trace.heeds_no_grad or trace.has_tangents):
        needs = tuple(needs_gradient(tensor, trace) for tensor in tensors)
        if any(needs):
            _guard_registration(trace, op)
            operator = replace(operator, revision=Revision(needs, trace.formulas.revision(operator, needs)))
    if Effect.RANDOM in operator.effects:
        values: Sequence[Atom] = _draw(trace, operator, operands)
    else:
        values = opaque.many(*operands, op=operator)
    return deliver(trace, operator, tensors, values, any(active))


def _guard_registration(trace: Trace, op: Op) -> None:
    """Only the dispatcher holds the backward function, so no Python state shows that it was replaced."""
    if current := torch_internals.python_derivative_of(op):
        traced = current()
        trace.reader.require(f"the backward function of {op}", lambda: current() == traced)


def _draw(trace: Trace, operator: TorchOperator, operands: Sequence[Atom]) -> Sequence[Atom]:
    device = operator.results[0].type.device if operator.results else CPU
    trace.before_draw(next(iter(operator.generators), None), device)
    results = opaque.many(*map(p.stop_gradient, operands), op=operator)
    return opaque.many(*operands, *results, op=Drawn(operator)) if operands else results


def deliver(
    trace: Trace,
    operator: TorchOperator,
    tensors: Sequence[torch.Tensor],
    values: Sequence[Atom],
    requires_grad: bool = False,
) -> Any:
    """Carry out the call's writes to `tensors`, and return what it returns, given the results' `values`."""
    results = [tensors[position] for position in operator.call.written]
    for position, (value, (_, strides)) in enumerate(zip(values, operator.results, strict=True)):
        if position >= len(operator.call.written):
            results.append(trace.wrap(value, strides, requires_grad))
        elif value.type == type_of(results[position]):
            is_self = operator.call.signature.name.endswith("_") and position == 0
            trace.write(results[position], value, requires_grad and is_self)
        else:
            trace.replace(results[position], value, strides)
    return operator.outcome.filled(results)
