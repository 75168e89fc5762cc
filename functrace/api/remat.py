"""`remat`: the same values in less memory."""

import math
import numbers
import re
from typing import Any

import torch

from functrace import primitives as p
from functrace.api import pytrees
from functrace.api.edits import apply_edits, call_noting_edits
from functrace.api.execution import call_staged
from functrace.api.staging import Function, stage_call, wraps
from functrace.api.wrappers import stands_for
from functrace.policies import Policy, everything_saveable, nothing_saveable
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


def remat(f: Function, *, policy: Policy | None = None, budget: float | str | None = None) -> Function:
    """`f`, but a backward pass computes its intermediate values again instead of keeping them.

    `policy` picks values that may be kept after all (see `functrace.policies`). `budget`, in bytes or as
    text such as "512MiB", bounds the temporaries of `f` and its derivatives, and leaves the choice to
    functrace: it keeps what fits, and raises `errors.BudgetError` if it finds no schedule that does.

    It applies under functrace's transforms and under `.backward()`, and it nests.
    """
    if policy is not None and not callable(policy):
        raise TypeError(f"A policy is a function, such as those in functrace.policies, not {policy!r}.")
    limit = None if budget is None else budget_in_bytes(budget)
    chosen = policy or (nothing_saveable if limit is None else everything_saveable)

    def in_region(*args: Any, **kwargs: Any) -> Any:
        with current_trace().region(chosen, limit):
            return f(*args, **kwargs)

    @wraps(f)
    def noting_edits(*args: Any, **kwargs: Any) -> Any:
        return call_noting_edits(in_region, args, kwargs)

    @stands_for(remat, f, policy=policy, budget=budget)
    def rematerialized(*args: Any, **kwargs: Any) -> Any:
        if state.trace is not None:
            return in_region(*args, **kwargs)
        staged, operands = stage_call(noting_edits, args, kwargs, pass_operands=True)
        return apply_edits(staged.results(operands, call_staged(staged, operands)), args, kwargs)

    return rematerialized


def checkpoint_name(x: Any, name: str) -> Any:
    """`x`, a tensor or a pytree, under a name that `policies.save_only_these_names` can refer to."""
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
