"""Whether a derivative can flow through a traced tensor.

A tracer's `requires_grad` misses what came through a loop's carry, or through a write to one of its views.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable

import torch

from functrace.ir import Atom, Equation
from functrace.ir.types import INEXACT
from functrace.tracing.aliasing.steps import Detach
from functrace.tracing.trace import Trace


class _Flow:
    """What is known of one trace. Each equation is looked at once."""

    def __init__(self) -> None:
        self._known: dict[Atom, bool] = {}
        self._seen = 0

    def assume(self, values: Iterable[Atom]) -> None:
        self._known.update({value: value.dtype in INEXACT for value in values})

    def reaches(self, trace: Trace, value: Atom) -> bool:
        equations = trace.builder.equations
        for equation in equations[self._seen :]:
            reached = any(self._value(trace, x) for x in _linked(trace, equation))
            for y in equation.outputs:
                self._known[y] = y.dtype in INEXACT and (reached or y in trace.leaves)
        self._seen = len(equations)
        return self._value(trace, value)

    def _value(self, trace: Trace, value: Atom) -> bool:
        if value not in self._known:
            self._known[value] = value.dtype in INEXACT and _is_differentiated_input(trace, value)
        return self._known[value]


_FLOWS: weakref.WeakKeyDictionary[Trace, _Flow] = weakref.WeakKeyDictionary()


def _linked(trace: Trace, equation: Equation) -> tuple[Atom, ...]:
    """Forward mode passes through `torch.no_grad()`."""
    passes = trace.has_tangents and equation.params.get("reverse_only")
    return equation.operands if passes else equation.differentiable_operands


def _is_differentiated_input(trace: Trace, value: Atom) -> bool:
    if value in trace.leaves:
        return True
    if (storage := trace.externals.get(value)) and storage.source is not None:  # type: ignore[call-overload]
        return needs_gradient(storage.source, trace.parent)
    return value in trace.unreadable  # a carry or a cotangent, of which nothing is known yet


def is_differentiated(trace: Trace, value: Atom) -> bool:
    return _FLOWS.setdefault(trace, _Flow()).reaches(trace, value)


def assume_differentiated(trace: Trace) -> None:
    """For a program that outlives its call, and may later be differentiated in any argument."""
    _FLOWS.setdefault(trace, _Flow()).assume(trace.arguments)


def needs_gradient(tensor: torch.Tensor, trace: Trace | None) -> bool:
    """What `tensor.requires_grad` would be in eager, for a tensor that `trace` can use."""
    if tensor.requires_grad or trace is None or tensor.dtype not in INEXACT:
        return tensor.requires_grad
    alias = trace.alias(tensor)
    for step in alias.steps:
        if isinstance(step, Detach) and not (step.reverse_only and trace.has_tangents):
            return False
    value = alias.value if alias.version == alias.storage.version else alias.storage.value
    return is_differentiated(trace, value)
