"""Staging a call for `explain`, with and without `remat`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch

from functrace import backends
from functrace.ir import Program, TensorType
from functrace.reports.build import explain_program
from functrace.reports.explanation import Explanation
from functrace.runtime.operands import needs_grad_fn
from functrace.staging.in_place import targets_of
from functrace.staging.pytrees import Tree, flatten_to_types, is_numeric_array
from functrace.staging.stage import Vary, stage_types
from functrace.staging.staged import Staged
from functrace.staging.wrappers import Function, wraps
from functrace.tracing.aliasing.overlap import clusters, footprint
from functrace.tracing.trace import current_trace


def _has_remat(program: Program) -> bool:
    return any(e.origin.regions or any(map(_has_remat, e.subprograms)) for e in program.equations)


def _without_remat(f: Function) -> Function:
    @wraps(f)
    def plain(*args: Any, **kwargs: Any) -> Any:
        current_trace().ignores_regions = True
        return f(*args, **kwargs)

    return plain


def _donated(staged: Staged, operands: Sequence[torch.Tensor], offered: Iterable[int]) -> tuple[int, ...]:
    """As a call would choose them, but not by address, which a tensor that stands for a type lacks."""
    if needs_grad_fn(operands):
        return ()
    shared = {index for cluster in clusters(list(map(footprint, operands))) for index in cluster}
    alone = (index for index in staged.unneeded(offered) if index not in shared)
    return tuple(i for i in alone if operands[i].untyped_storage().nbytes() == operands[i].nbytes)


def _explainer(
    staged: Staged, operands: Sequence[torch.Tensor], backend: str, offered: Sequence[int]
) -> Callable[..., Explanation]:
    """What is left to do once a call is traced. It holds none of the call's tensors."""
    strides = backends.strides_of(operands, staged.program)
    overwritten = backends.Overwritten(_donated(staged, operands, offered), targets_of(staged, operands))
    return functools.partial(
        explain_program, staged.program, strides, staged.strides, overwritten, backend, staged.symbols
    )


def explain_call(
    f: Function,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    backend: str,
    donated_leaves: Callable[[Tree], Collection[int]] = lambda _: (),
    vary: Vary | None = None,
) -> Explanation:
    leaves, tree = flatten_to_types((args, kwargs))
    tensors = [
        i
        for i, leaf in enumerate(leaves)
        if isinstance(leaf, torch.Tensor | TensorType) or is_numeric_array(leaf)
    ]
    donated = donated_leaves(tree)
    offered = [index for index, position in enumerate(tensors) if position in donated]
    requested = backends.requested(backend, backends.KERNELS)
    target = backends.accelerator_of(requested)
    stage = functools.partial(
        stage_types, args=args, kwargs=kwargs, pass_operands=True, target=target, vary=vary
    )
    staged, operands = stage(f)
    backend = backends.choose(staged.program, requested, may_be_absent=True)
    plain = None
    if _has_remat(staged.program):
        plain = _explainer(*stage(_without_remat(f)), backend, offered)
    return _explainer(staged, operands, backend, offered)(plain)
