"""`remat`: the same values in less memory."""

import functools
from typing import Any

import torch

from functrace.functions.remat import budget_in_bytes, in_a_region, with_name
from functrace.jitting.module import jit_module
from functrace.policies import Policy, everything_saveable, nothing_saveable
from functrace.staging.wrappers import Function, stands_for


def remat(f: Function, *, policy: Policy | None = None, budget: float | str | None = None) -> Function:
    """`f`, but a backward pass computes its intermediate values again instead of keeping them.

    `policy` picks values that may be kept after all (see `functrace.policies`). `budget`, in bytes or as
    text such as "512MiB", bounds the temporaries of `f` and its derivatives, and leaves the choice to
    functrace: it keeps what fits, and raises `errors.BudgetError` if it finds no schedule that does.

    It applies under functrace's transforms and under `.backward()`, and it nests. Of an `nn.Module` it gives a
    module that shares its state, as `jit` does.
    """
    if policy is not None and not callable(policy):
        raise TypeError(f"A policy is a function, such as those in functrace.policies, not {policy!r}.")
    limit = None if budget is None else budget_in_bytes(budget)
    chosen = policy or (nothing_saveable if limit is None else everything_saveable)

    if isinstance(f, torch.nn.Module):
        return jit_module(f, functools.partial(remat, policy=policy, budget=budget))
    return stands_for(remat, f, policy=policy, budget=budget)(in_a_region(f, chosen, limit))


def checkpoint_name(x: Any, name: str) -> Any:
    """`x`, a tensor or a pytree, under a name that `policies.save_only_these_names` can refer to."""
    return with_name(x, name)
