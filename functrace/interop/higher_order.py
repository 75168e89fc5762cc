"""torch's own loops, branches and `flex_attention`, as functrace's. Each takes the arguments of torch's operator."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from functrace import torch_internals
from functrace.api.control_flow import associative_scan, cond, scan, while_loop
from functrace.api.vmap import vmap
from functrace.staging.wrappers import Function
from functrace.tracing.modes.functions import HIGHER_ORDER_OPERATORS


class _Flattened:
    """A body that returns its leaves, in torch's order. The operator's results get the structure that it had."""

    def __init__(self, body: Function, extra: Sequence[Any]) -> None:
        self._body, self._extra = body, extra

    def __call__(self, *leaves: Any) -> list[Any]:
        results, self.structure = torch_internals.tree_flatten(self._body(*leaves, *self._extra))
        return results


def _cond(pred: Any, if_true: Function, if_false: Function, operands: Sequence[Any]) -> Any:
    return cond(pred, lambda: if_true(*operands), lambda: if_false(*operands))


def _while_loop(test: Function, body: Function, first: Sequence[Any], extra: Sequence[Any]) -> Any:
    step = _Flattened(body, extra)
    last = while_loop(lambda carry: test(*carry, *extra), lambda carry: step(*carry), list(first))
    return step.structure.unflatten(
        y if isinstance(x, Tensor) else y.item() for x, y in zip(first, last, strict=True)
    )


def _scan(
    body: Function, first: Sequence[Tensor], xs: Sequence[Tensor], additional_inputs: Sequence[Any]
) -> Any:
    flattened = _Flattened(body, additional_inputs)

    def step(carry: list[Tensor], rows: list[Tensor]) -> tuple[list[Tensor], list[Any]]:
        results = flattened(*carry, *rows)
        return results[: len(carry)], results[len(carry) :]

    last, ys = scan(step, list(first), list(xs))
    return flattened.structure.unflatten(last + ys)


def _associative_scan(combine: Function, xs: Sequence[Tensor], additional_inputs: Sequence[Any]) -> Any:
    flattened = _Flattened(combine, additional_inputs)
    return associative_scan(lambda left, right: flattened(*left, *right), list(xs))


def _flex_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    score_mod: Function,
    block_mask: Sequence[Any],
    scale: float,
    kernel_options: Any,
    score_buffers: Sequence[Any] = (),
    mask_buffers: Sequence[Any] = (),
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, and each row's logsumexp and largest score, in base 2. As in eager, the mask's function decides."""
    kind = q.device.type
    if torch.is_autocast_enabled(kind):
        q, k, v = (x if x.dtype == torch.float64 else x.to(torch.get_autocast_dtype(kind)) for x in (q, k, v))

    def modified(score: Tensor, *position: Tensor) -> Tensor:
        is_kept = block_mask[-1](*position, *mask_buffers)
        return torch.where(is_kept, score_mod(score, *position, *score_buffers), -math.inf)

    everywhere: Function = modified
    for dim in reversed(range(4)):
        everywhere = vmap(everywhere, (0, *(0 if other == dim else None for other in range(4))))
    with torch.autocast(kind, enabled=False):
        wide = torch.promote_types(q.dtype, torch.float32)
        k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
        scores = q.to(wide) @ k.to(wide).mT * scale
        scores = everywhere(scores, *(torch.arange(size, device=q.device) for size in scores.shape))
        largest = scores.detach().amax(-1)
        is_hidden = largest == -math.inf
        scores = scores.masked_fill(is_hidden[..., None], 0)
        weights = scores.softmax(-1).masked_fill(is_hidden[..., None], 0)
        total = scores.logsumexp(-1).masked_fill(is_hidden, -math.inf)
        return weights.to(q.dtype) @ v, total / math.log(2), largest / math.log(2)


HIGHER_ORDER_OPERATORS.update(
    cond=_cond,
    while_loop=_while_loop,
    scan=_scan,
    associative_scan=_associative_scan,
    flex_attention=_flex_attention,
)
