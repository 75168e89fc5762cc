"""Staging a call of the user's function, from anywhere."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch

from functrace.ir import TensorType
from functrace.ir.sizes import bound
from functrace.staging import pytrees
from functrace.staging.attributes import with_attributes
from functrace.staging.autograd import accumulation
from functrace.staging.autograd.function import apply_function
from functrace.staging.autograd.grad import autograd_grad
from functrace.staging.autograd.hooks import register_hook, retain_grad
from functrace.staging.autograd.module_hooks import TracedBackwardHook
from functrace.staging.autograd.wrappers import taking_wrappers
from functrace.staging.staged import Staged, stage_in
from functrace.staging.wrappers import Function, name_of
from functrace.tracing.devices import StandIns
from functrace.tracing.modes.moving import MovingMode
from functrace.tracing.scope import Frontend
from functrace.tracing.sparse.matrices import is_dense
from functrace.tracing.symbolic import Varying, use_symbols
from functrace.tracing.trace import Trace, state

# (the leaves of the arguments, their tree) -> the sizes that are to be symbols, if any
Vary = Callable[[list[Any], pytrees.Tree], Varying | None]
FRONTEND = Frontend(
    apply_function,
    TracedBackwardHook,
    taking_wrappers(
        {
            torch.autograd.grad: autograd_grad,
            torch.Tensor.register_hook: register_hook,
            torch.Tensor.retain_grad: retain_grad,
            **accumulation.INTERCEPTORS,
        }
    ),
)


def stage(name: str, body: Callable[[Trace], Any], pass_operands: bool = False, runs: bool = False) -> Staged:
    """Trace `body`, which makes the trace's arguments and calls the user's function.

    With `pass_operands`, an operand that the function returns comes back as itself and not as a copy.
    `runs` promises that the program is applied once, so that it can compute the tensors that `body` stores.
    """
    return stage_in(FRONTEND.tracing(), name, body, pass_operands, runs)


def lift(trace: Trace, leaf: Any, differentiated: bool = False) -> Any:
    """What the function sees for a leaf of its arguments."""
    if is_dense(leaf):
        return trace.argument(leaf, True) if differentiated else trace.shared_argument(leaf)
    return leaf.item() if isinstance(leaf, np.generic) else leaf


def stage_call(
    function: Function,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    pass_operands: bool = False,
    runs: bool = False,
    stand_ins: StandIns | None = None,
    vary: Vary | None = None,
) -> tuple[Staged, list[torch.Tensor]]:
    """Trace `function(*args, **kwargs)`. Also returns the program's operands."""
    leaves, tree = pytrees.flatten_arguments((args, kwargs))
    if pass_operands:
        leaves, tree = with_attributes(leaves, tree)

    varying = vary(leaves, tree) if vary and state.trace is None else None
    ints = varying.ints if varying else {}

    def body(trace: Trace) -> Any:
        trace.stand_ins = stand_ins or trace.stand_ins
        if varying:
            use_symbols(trace, varying.symbols, varying.layouts)
        args, kwargs = tree.unflatten([lift(trace, ints.get(i, leaf)) for i, leaf in enumerate(leaves)])
        with MovingMode(stand_ins) if stand_ins else nullcontext():
            return function(*args, **kwargs)

    with bound(varying.symbols.example) if varying else nullcontext():
        staged = stage(name_of(function), body, pass_operands, runs)
    if varying:
        varying.symbols.is_open, staged.symbols = False, varying.symbols
    return staged, [*filter(is_dense, leaves)] + staged.captured


def stage_types(
    function: Function,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    pass_operands: bool = False,
    target: torch.device | None = None,
    vary: Vary | None = None,
) -> tuple[Staged, list[torch.Tensor]]:
    """`stage_call` for a program that will not run, so a `TensorType` will do for a tensor.

    If no real tensor among the arguments is on an accelerator, the call is traced as if it were on `target`.
    """
    leaves, tree = pytrees.flatten_to_types((args, kwargs))
    stand_ins = StandIns()
    stood_in = [stand_ins.tensor_for(x) if isinstance(x, TensorType) else x for x in leaves]
    if target and all(x.is_cpu or x.is_meta for x in leaves if isinstance(x, torch.Tensor)):
        stand_ins.move_to(target)
    if not stand_ins.target and not any(isinstance(x, TensorType) for x in leaves):
        return stage_call(function, args, kwargs, pass_operands, vary=vary)
    args, kwargs = tree.unflatten(stood_in)
    with stand_ins.devices_present():
        return stage_call(function, args, kwargs, pass_operands, stand_ins=stand_ins, vary=vary)
