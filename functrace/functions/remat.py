"""Regions whose values a backward pass computes again, their budgets, and names for their policies."""

from __future__ import annotations

import math
import numbers
import re
from typing import Any

import torch

from functrace import primitives as p
from functrace.policies import Policy
from functrace.staging import pytrees
from functrace.staging.mutation import apply_edits, call_noting_edits
from functrace.staging.stage import stage_call
from functrace.staging.wrappers import Function, wraps
from functrace.tracing.trace import current_trace, state
from functrace.tracing.tracer import Tracer

_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?)b|b)?\s*", re.IGNORECASE)


def budget_in_bytes(budget: object) -> int:
    if isinstance(budget, str) and (match := _SIZE.fullmatch(budget)):
        number, prefix, binary = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        return round(float(number) * (1024 if binary else 1000) ** power)
    if isinstance(budget, numbers.Real) and not isinstance(budget, bool):
        size = float(budget)
        # A fraction is what torch's own budget is. Here it would mean less than a byte.
        if math.isfinite(size) and (size == 0 or size >= 1):
            return int(size)
    raise ValueError(f'A budget is a number of bytes, or text such as "1.5GiB" or "512 MB", not {budget!r}.')


def with_name(x: Any, name: str) -> Any:
    if not isinstance(name, str):
        raise TypeError(f"checkpoint_name takes the value and then a string, but the name is {name!r}.")
    trace = state.trace
    if trace is None:
        return x

    def named(tensor: torch.Tensor) -> torch.Tensor:
        trace.mark()
        layout = trace.alias(tensor).layout
        return trace.view(tensor, layout, value=p.name_p(trace.read(tensor), name=name))

    leaves, structure = pytrees.flatten(x)
    return structure.unflatten([named(leaf) if isinstance(leaf, Tracer) else leaf for leaf in leaves])


def in_a_region(f: Function, policy: Policy, budget: int | None) -> Function:
    def in_region(*args: Any, **kwargs: Any) -> Any:
        with current_trace().region(policy, budget):
            return f(*args, **kwargs)

    @wraps(f)
    def noting_edits(*args: Any, **kwargs: Any) -> Any:
        return call_noting_edits(in_region, args, kwargs)

    def rematerialized(*args: Any, **kwargs: Any) -> Any:
        if state.trace is not None:
            return in_region(*args, **kwargs)
        staged, operands = stage_call(noting_edits, args, kwargs, pass_operands=True, runs=True)
        return apply_edits(staged.results(operands, staged.apply(operands)), args, kwargs)

    return rematerialized
