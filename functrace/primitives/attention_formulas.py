"""Attention and its derivatives in matmuls, with whole score matrices. `operands` are (q, k, v, *masks)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TypeVar

import torch

from functrace import primitives as p
from functrace.ir import Atom, Literal
from functrace.ir.promotion import compute_dtype
from functrace.ir.types import HALF
from functrace.primitives.attention_kernels import Options
from functrace.primitives.rules import Tangent, total

Mask = TypeVar("Mask", Atom, torch.Tensor)


def bias_and_keep(masks: Sequence[Mask]) -> tuple[Mask | None, Mask | None]:
    """The mask that is added to the scores, and dropout's. Either may be missing."""
    by_kind = {mask.dtype == torch.bool: mask for mask in masks}
    return by_kind.get(False), by_kind.get(True)


def _wide(x: Atom) -> Atom:
    return p.convert(x, compute_dtype(x.dtype))


def _times(a: Atom, b: Atom, q: Atom) -> Atom:
    """A product that is summed in float32 at least. As in its kernels, a GPU multiplies half types as they are."""
    if q.dtype in HALF and q.device.type == "cuda":
        return p.wide_matmul(p.convert(a, q.dtype), p.convert(b, q.dtype))
    return _wide(a) @ _wide(b)


def repeat_heads(x: Atom, heads: int) -> Atom:
    """Keys or values with each head repeated for the group of query heads that shares it."""
    *stack, own, length, width = x.shape
    if own == heads:
        return x
    grouped = p.broadcast_along(x, (*stack, own, heads // own, length, width), (len(stack) + 1,))
    return p.reshape(grouped, (*stack, heads, length, width))


def _per_query_head(x: Atom, q: Atom) -> Atom:
    # On the CPU, widening first copies less.
    return repeat_heads(x if q.device.type == "cuda" else _wide(x), q.shape[1])


def _against_rows(a: Atom, x: Atom, q: Atom) -> Atom:
    """The product of each row of `a` with each key or value."""
    return _times(a, p.transposed(_per_query_head(x, q)), q)


def _per_own_head(gradient: Atom, x: Atom) -> Atom:
    """The transpose of `_per_query_head`."""
    if gradient.shape != x.shape:
        groups = (*x.shape[:2], gradient.shape[1] // x.shape[1], *x.shape[2:])
        gradient = p.sum(p.reshape(gradient, groups), (2,))
    return p.convert(gradient, x.dtype)


def _along_rows(column: Atom, like: Atom) -> Atom:
    return p.broadcast_along(column, like.shape, (like.ndim - 1,))


def attention_weights(scores: Atom, mask: Atom | None, causal: bool) -> tuple[Atom, Atom]:
    """The softmax of the masked scores, and its logsumexp. Both are zero in a row that is wholly masked."""
    last = scores.ndim - 1
    if causal:
        scores = p.where(
            p.positions(scores.type, last) <= p.positions(scores.type, last - 1), scores, -math.inf
        )
    if mask is not None:
        scores = scores + p.broadcast_to(p.convert(mask, scores.dtype), scores.shape)
    peak = p.max(p.stop_gradient(scores), (last,))
    hidden = p.eq(peak, -math.inf)
    shift = p.where(hidden, 0, peak)
    powers = p.exp(scores - _along_rows(shift, scores))
    norm = p.where(hidden, 1, p.sum(powers, (last,)))
    return powers / _along_rows(norm, scores), p.log(norm) + shift


def _weights(q: Atom, k: Atom, masks: Sequence[Atom], options: Options) -> tuple[Atom, Atom]:
    return attention_weights(_against_rows(q, k, q) * options.scale, bias_and_keep(masks)[0], options.causal)


def _dropped(x: Atom, masks: Sequence[Atom], options: Options) -> Atom:
    keep = bias_and_keep(masks)[1]
    return x if keep is None else x * p.where(p.broadcast_to(keep, x.shape), Literal(options.kept, x.type), 0)


def _through_softmax(weights: Atom, change: Atom) -> Atom:
    """The Jacobian of softmax, which is symmetric, applied to `change`."""
    return weights * (change - _along_rows(p.sum(weights * change, (3,)), weights))


def forward(operands: Sequence[Atom], options: Options) -> list[Atom]:
    q, k, v, *masks = operands
    weights, logsumexp = _weights(q, k, masks, options)
    return [p.convert(_times(weights, _per_query_head(v, q), q), q.dtype), logsumexp]


def tangent(tangents: Sequence[Tangent], operands: Sequence[Atom], options: Options) -> Atom:
    (dq, dk, dv, *dmask), (q, k, v, *masks) = tangents, operands
    weights, _ = _weights(q, k, masks, options)
    dscores = total(
        [
            dq and _against_rows(dq, k, q) * options.scale,
            dk and _against_rows(q, dk, q) * options.scale,
            *(p.broadcast_to(_wide(change), weights.shape) for change in dmask if change),
        ]
    )
    terms = (dscores and _through_softmax(weights, dscores), v), (weights, dv)
    result = total(
        a and b and _times(_dropped(a, masks, options), _per_query_head(b, q), q) for a, b in terms
    )
    assert result is not None
    return p.convert(result, q.dtype)


def backward(ct: Atom, operands: Sequence[Atom], options: Options) -> list[Atom]:
    """The cotangents of the queries, the keys, the values and the masked scores."""
    q, k, v, *masks = operands
    weights, _ = _weights(q, k, masks, options)
    dmasked = _through_softmax(weights, _dropped(_against_rows(ct, v, q), masks, options))
    dscores = dmasked * options.scale
    return [
        p.convert(_times(dscores, _per_query_head(k, q), q), q.dtype),
        _per_own_head(_times(p.transposed(dscores), q, q), k),
        _per_own_head(_times(p.transposed(_dropped(weights, masks, options)), ct, q), v),
        p.convert(dmasked, q.dtype),
    ]
