"""The fused kernels behind optimizers and `GradScaler`, in terms of torch's own unfused code."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim.adagrad import adagrad
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from functrace import primitives as p
from functrace import torch_internals
from functrace.ir.promotion import compute_dtype
from functrace.tracing.floats import begin_training
from functrace.tracing.survivors import alive
from functrace.tracing.trace import current_trace

Tensors = Sequence[Tensor]


@contextmanager
def writes_skipped_if(skips: Tensor) -> Iterator[None]:
    """Each tensor that is written inside keeps its old value if the 0-dim `skips` is true."""
    trace = current_trace()
    flag = trace.read(skips)
    storages = (*trace.externals.values(), *(x._alias.storage for x in alive(trace)))
    before = {storage: storage.value for storage in storages}
    yield
    trace.mark()
    for storage, old in ({storage: var for var, storage in trace.externals.items()} | before).items():
        if storage.value is not old:
            mask = p.broadcast_to(p.to_device(flag, old.device), old.shape)
            storage.value, storage.version = p.where(mask, old, storage.value), storage.version + 1


@contextmanager
def _fused(
    grads: Tensors, written: Sequence[Tensors], grad_scale: Tensor | None, found_inf: Tensor | None
) -> Iterator[list[list[Tensor]]]:
    """Gives copies of the gradients and of the `written`, since a fused kernel computes half types in float32."""
    begin_training(current_trace())
    copies = [[x.to(compute_dtype(x.dtype), copy=True) for x in group] for group in (grads, *written)]
    results = list(zip(written, copies[1:], strict=True))
    if grad_scale is not None:
        copies[0] = [x / grad_scale.reshape(()) for x in copies[0]]
        results.append((grads, copies[0]))
    yield copies
    for targets, values in results:
        for target, value in zip(targets, values, strict=True):
            target.copy_(
                value if found_inf is None else torch.where(found_inf.reshape(()) == 1, target, value)
            )


def _earlier(steps: Tensors) -> list[Tensor]:
    """A fused kernel gets the counts once they have been raised, and takes its powers in float64."""
    return [step.double() - 1 for step in steps]


def _adam(
    decoupled_weight_decay: bool,
    params: Tensors,
    grads: Tensors,
    means: Tensors,
    squares: Tensors,
    maxima: Tensors,
    steps: Tensors,
    *,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
    **options: Any,
) -> None:
    # Only the capturable form keeps the count on its device.
    options |= {"capturable": params[0].is_cuda, "decoupled_weight_decay": decoupled_weight_decay}
    with _fused(grads, [params, means, squares, maxima], grad_scale, found_inf) as (gs, ps, ms, vs, tops):
        adam(ps, gs, ms, vs, tops, _earlier(steps), foreach=False, **options)


def _adagrad(
    params: Tensors,
    grads: Tensors,
    sums: Tensors,
    steps: Tensors,
    *,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
    **options: Any,
) -> None:
    with _fused(grads, [params, sums], grad_scale, found_inf) as (gs, ps, totals):
        adagrad(ps, gs, totals, _earlier(steps), foreach=False, **options)


def _sgd(
    params: Tensors,
    grads: Tensors,
    momenta: Tensors,
    *,
    is_first_step: bool,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
    **options: Any,
) -> None:
    with _fused(grads, [params, momenta], grad_scale, found_inf) as (gs, ps, ms):
        buffers: list[Any] = ms
        if is_first_step:
            buffers[:] = [None] * len(buffers)  # which `sgd` fills in
        sgd(ps, gs, buffers, foreach=False, **options)


def _unscale(grads: Tensors, found_inf: Tensor, inverse_scale: Tensor) -> None:
    for grad in grads:
        found_inf.masked_fill_(~grad.isfinite().all(), 1)
        grad.copy_(grad.to(compute_dtype(grad.dtype)) * inverse_scale.reshape(()))


_KERNELS = torch_internals.OPTIMIZER_KERNELS
# These run under the function mode, as the user's code does.
FUSED: dict[Any, Callable[..., None]] = {
    _KERNELS.adam: partial(_adam, False),
    _KERNELS.adamw: partial(_adam, True),
    _KERNELS.adagrad: _adagrad,
    _KERNELS.sgd: _sgd,
    _KERNELS.unscale: _unscale,
}
