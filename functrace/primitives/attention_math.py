"""What torch computes where its fused kernel declines, in torch ops, but with no weights kept for the gradients.

The forward half saves two numbers for each query: its largest score, and the reciprocal of its sum of powers.
A backend with a routine of its own restores the weights from those.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from functrace.primitives.attention_formulas import bias_and_keep
from functrace.primitives.attention_kernels import Options


def _times(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`, where `b` may have fewer heads."""
    batch, heads, rows, inner = a.shape
    return (a.reshape(batch, b.shape[1], -1, inner) @ b).view(batch, heads, rows, -1)


def _summed_over_queries(a: Tensor, b: Tensor, like: Tensor) -> Tensor:
    """`a.mT @ b`, summed over the heads that share one of `like`'s."""
    a, b = (x.reshape(*like.shape[:2], -1, x.shape[3]) for x in (a, b))
    return a.mT @ b


def _weights(q: Tensor, k: Tensor, bias: Tensor | None, options: Options) -> tuple[Tensor, Tensor]:
    """With each row's largest score, which is 0 in a row that is wholly hidden."""
    scores = _times(q * options.scale, k.mT)
    if options.causal:
        scores += scores.new_full(scores.shape[2:], -math.inf).triu_(1)
    if bias is not None:
        scores += bias
    peak, weights = scores.amax(3, keepdim=True), scores.softmax(3)
    if (hidden := peak == -math.inf).any():
        weights.masked_fill_(hidden, 0)
    return weights, peak.masked_fill_(hidden, 0)


def forward(operands: Sequence[Tensor], options: Options) -> list[Tensor]:
    q, k, v, *masks = operands
    bias, keep = bias_and_keep(masks)
    weights, peak = _weights(q, k, bias, options)
    saved = torch.cat([peak, weights.amax(3, keepdim=True)], 3)
    if keep is None:
        return [_times(weights, v), saved]
    return [_times(weights.mul_(keep), v).mul_(options.kept), saved]


def backward(ct: Tensor, out: Tensor, operands: Sequence[Tensor], options: Options) -> list[Tensor]:
    q, k, v, *masks = operands
    bias, keep = bias_and_keep(masks)
    weights, _ = _weights(q, k, bias, options)
    mean_change = (ct * out).sum(3, keepdim=True)
    ct, dropped = (ct, weights) if keep is None else (ct * options.kept, weights * keep)
    dv = _summed_over_queries(dropped, ct, v)
    dscores = _times(ct, v.mT).mul_(dropped).addcmul_(weights, mean_change, value=-1)
    dq, dk = (x.mul_(options.scale) for x in (_times(dscores, k), _summed_over_queries(dscores, q, k)))
    return [dq, dk, dv, dscores][: 3 + options.mask_gradient]
