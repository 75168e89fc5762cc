"""Staging a call for `explain`, with and without `remat`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from functrace import backends
from functrace.ir import Program
from functrace.reports.build import explain_program
from functrace.reports.explanation import Explanation
from functrace.staging.stage import stage_types
from functrace.staging.staged import Staged
from functrace.staging.wrappers import Function, wraps
from functrace.tracing.trace import current_trace


def _has_remat(program: Program) -> bool:
    return any(e.origin.regions or any(map(_has_remat, e.subprograms)) for e in program.equations)


def _without_remat(f: Function) -> Function:
    @wraps(f)
    def plain(*args: Any, **kwargs: Any) -> Any:
        current_trace().ignores_regions = True
        return f(*args, **kwargs)

    return plain


def _explainer(staged: Staged, operands: Sequence[torch.Tensor], backend: str) -> Callable[..., Explanation]:
    """What is left to do once a call is traced. It holds none of the call's tensors."""
    strides = [operand.stride() for operand in operands]
    overwritten = backends.Overwritten(targets=staged.targets(operands))
    return functools.partial(explain_program, staged.program, strides, staged.strides, overwritten, backend)


def explain_call(f: Function, args: Sequence[Any], kwargs: dict[str, Any], backend: str) -> Explanation:
    requested = backends.requested(backend, backends.KERNELS)
    stage = functools.partial(
        stage_types, args=args, kwargs=kwargs, pass_operands=True, target=backends.accelerator_of(requested)
    )
    staged, operands = stage(f)
    backend = backends.choose(staged.program, requested, may_be_absent=True)
    plain = None
    if _has_remat(staged.program):
        plain = _explainer(*stage(_without_remat(f)), backend)
    return _explainer(staged, operands, backend)(plain)
