"""Scaled dot-product attention on torch's fused CPU kernels, and the same in matmuls.

Operands are [batch, heads, positions, features], then an optional additive mask that may have size 1 in any
dimension. Keys and values may have fewer heads than queries. The kernels serve values and first gradients.
Every other derivative comes from the formulas, which start again from the queries, keys and values.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from functrace import primitives as p
from functrace.ir import Atom, Equation, Primitive, TensorType
from functrace.ir.atoms import PRIMITIVES
from functrace.ir.primitive import Rule
from functrace.ir.promotion import compute_dtype
from functrace.ir.strides import Strides, dense_strides
from functrace.ir.types import FLOAT, require
from functrace.primitives.rules import Batching, Linear, NotLinear, Tangent, dense, total
from functrace.primitives.tiling import Factor

_FORWARD: Any = getattr(torch.ops.aten, "_scaled_dot_product_flash_attention_for_cpu", None)
_BACKWARD: Any = getattr(torch.ops.aten, "_scaled_dot_product_flash_attention_for_cpu_backward", None)


def has_attention_kernel(device: torch.device) -> bool:
    return device.type == "cpu" and _FORWARD is not None and _BACKWARD is not None


# Formulas


def _wide(x: Atom) -> Atom:
    return p.convert(x, compute_dtype(x.dtype))


def repeat_heads(x: Atom, heads: int) -> Atom:
    """Keys or values with each head repeated for the group of query heads that shares it."""
    *stack, own, length, width = x.shape
    if own == heads:
        return x
    grouped = p.broadcast_along(x, (*stack, own, heads // own, length, width), (len(stack) + 1,))
    return p.reshape(grouped, (*stack, heads, length, width))


def _per_query_head(x: Atom, q: Atom) -> Atom:
    return repeat_heads(_wide(x), q.shape[1])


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


def _weights(q: Atom, k: Atom, mask: Atom | None, causal: bool, scale: float) -> tuple[Atom, Atom]:
    return attention_weights((_wide(q) @ p.transposed(_per_query_head(k, q))) * scale, mask, causal)


def _through_softmax(weights: Atom, change: Atom) -> Atom:
    """The Jacobian of softmax, which is symmetric, applied to `change`."""
    return weights * (change - _along_rows(p.sum(weights * change, (3,)), weights))


def _expand(q: Atom, k: Atom, v: Atom, mask: Atom | None = None, **params: Any) -> list[Atom]:
    weights, logsumexp = _weights(q, k, mask, **params)
    return [p.convert(weights @ _per_query_head(v, q), q.dtype), logsumexp]


def _tangent(tangents: Sequence[Tangent], operands: Sequence[Atom], causal: bool, scale: float) -> Atom:
    (dq, dk, dv, *dmask), (q, k, v, *mask) = tangents, operands
    weights, _ = _weights(q, k, mask[0] if mask else None, causal, scale)
    dscores = total(
        [
            dq and (_wide(dq) @ p.transposed(_per_query_head(k, q))) * scale,
            dk and (_wide(q) @ p.transposed(_per_query_head(dk, q))) * scale,
            *(p.broadcast_to(_wide(change), weights.shape) for change in dmask if change),
        ]
    )
    moved = dscores and _through_softmax(weights, dscores) @ _per_query_head(v, q)
    result = total([moved, dv and weights @ _per_query_head(dv, q)])
    assert result is not None
    return p.convert(result, q.dtype)


def _expand_backward(*operands: Atom, causal: bool, scale: float) -> list[Atom]:
    ct, _, _, q, k, v, *mask = operands
    weights, _ = _weights(q, k, mask[0] if mask else None, causal, scale)
    dscores = _through_softmax(weights, _wide(ct) @ p.transposed(_per_query_head(v, q))) * scale
    return [
        p.convert(dscores @ _per_query_head(k, q), q.dtype),
        _per_own_head(p.transposed(dscores) @ _wide(q), k),
        _per_own_head(p.transposed(weights) @ _wide(ct), v),
    ]


# Kernels


def _infer(q: TensorType, k: TensorType, v: TensorType, *mask: TensorType, **_: Any) -> list[TensorType]:
    fits = q.ndim == k.ndim == 4 and k == v and q[1:] == k[1:] and q.dtype in FLOAT
    fits = fits and all(q.shape[1:] + k.shape[1:]) and q.shape[::3] == k.shape[::3]
    require(fits and q.shape[1] % k.shape[1] == 0, "no attention of {} over {} and {}", q, k, v)
    for m in mask:
        fits = m.ndim == 4 and m.dtype in (q.dtype, compute_dtype(q.dtype)) and m.device == q.device
        sizes = zip(m.shape, (*q.shape[:3], k.shape[2]), strict=True)
        require(fits and all(own in (1, full) for own, full in sizes), "mask {} does not fit {}", m, q)
    return [q, TensorType(q.shape[:3], compute_dtype(q.dtype), q.device)]


def _by_position(types: Sequence[TensorType]) -> list[Strides]:
    """In memory the positions come before the heads, as they do in the projections on either side of attention."""
    return [dense_strides(x.shape, (0, 2, 1, 3)[: x.ndim]) for x in types]


def _in_rows(x: torch.Tensor) -> torch.Tensor:
    """The kernels assume, without checking, that the last two dimensions are a row-major matrix."""
    row_major = x.stride(3) == 1 and x.stride(2) >= x.shape[3]
    return x if row_major else x.clone(memory_format=torch.contiguous_format)


def _mask_argument(mask: Sequence[torch.Tensor]) -> torch.Tensor | None:
    if not mask:
        return None
    distinct = mask[0][tuple(slice(None if stride else 1) for stride in mask[0].stride())]
    return _in_rows(distinct)


def _run(*operands: torch.Tensor, causal: bool, scale: float) -> Sequence[torch.Tensor]:
    q, k, v = map(_in_rows, operands[:3])
    return _FORWARD(q, k, v, 0.0, causal, attn_mask=_mask_argument(operands[3:]), scale=scale)


def _run_backward(*operands: torch.Tensor, causal: bool, scale: float) -> Sequence[torch.Tensor]:
    ct, out, logsumexp, q, k, v, *mask = operands
    matrices = map(_in_rows, (q, k, v, out))
    return _BACKWARD(ct, *matrices, logsumexp, 0.0, causal, attn_mask=_mask_argument(mask), scale=scale)


def _jvp(
    tangents: Sequence[Tangent], operands: Sequence[Atom], reverse: bool, **params: Any
) -> tuple[Sequence[Atom], list[Tangent]]:
    results = attention.many(*operands, **params)
    if not reverse or any(tangents[3:]):  # the backward kernel has no gradient for the mask
        return results, [_tangent(tangents, operands, **params), None]
    tangent = attention_tangent(*map(dense, tangents[:3], operands), *results, *operands, **params)
    return results, [tangent, None]


def _transpose_tangent(ct: Atom, operands: Sequence[Atom], **params: Any) -> Sequence[Tangent]:
    if any(isinstance(x, Linear) for x in operands[3:]):
        raise NotLinear
    return attention_backward.many(ct, *operands[3:], **params)


def _batch_by_folding(name: str, count: int) -> Rule:
    """Fold the batch into dimension 0 of the first `count` operands, and of a mask that varies along it."""

    def batch(batching: Batching, operands: Sequence[Atom], batched: Sequence[bool], **params: Any) -> Any:
        primitive = PRIMITIVES[name]
        lifted = batching.lift_all(operands[:count], batched[:count])
        leading = lifted[0].shape[:2]
        folded = [p.reshape(x, (math.prod(leading), *x.shape[2:])) for x in lifted]
        for mask, flag in zip(operands[count:], batched[count:], strict=True):
            if flag or mask.shape[0] != 1:
                rest = mask.shape[-3:]
                mask = p.reshape(p.broadcast_to(mask, leading + rest), (math.prod(leading), *rest))
            folded.append(mask)
        results = [p.reshape(y, leading + y.shape[1:]) for y in primitive.bind(folded, params)]
        return primitive.unlisted(results)

    return batch


def _flops(matmuls: int, q_at: int) -> Rule:
    """For a kernel that does this many matmuls of the scores' size. Its keys follow the queries at `q_at`."""

    def flops(equation: Equation) -> int:
        q, k = equation.operands[q_at : q_at + 2]
        return 2 * matmuls * q.type.numel * k.shape[2]

    return flops


def _tiling(count: int) -> Rule:
    """Examples and heads. A mask, which follows the first `count` operands, may be shared along either."""

    def tiling(equation: Equation) -> list[Factor]:
        masks, results = equation.operands[count:], len(equation.outputs)
        return [
            Factor((*[dim] * count, *[dim if m.shape[dim] > 1 else None for m in masks]), (dim,) * results)
            for dim in range(2)
        ]

    return tiling


# (q, k, v, mask?) -> (out, logsumexp). The second is only for the backward kernel, and has no derivative.
attention: Primitive = Primitive(
    "attention",
    _infer,
    _run,
    joint_jvp=_jvp,
    batch=_batch_by_folding("attention", 3),
    expand=_expand,
    strides=lambda *types, **_: _by_position(_infer(*types)),
    flops=_flops(matmuls=2, q_at=0),
    tiling=_tiling(3),
    multiple=True,
    is_dot=True,
)
# (dq, dk, dv, out, logsumexp, q, k, v, mask?) -> the tangent of out. It exists to be transposed.
attention_tangent: Primitive = Primitive(
    "attention_tangent",
    lambda *types, **_: _infer(*types[5:])[0],
    transpose=_transpose_tangent,
    batch=_batch_by_folding("attention_tangent", 8),
    expand=lambda *operands, **params: _tangent(operands[:3], operands[5:], **params),
)
# (the cotangent of out, out, logsumexp, q, k, v, mask?) -> the cotangents of q, k and v
attention_backward: Primitive = Primitive(
    "attention_backward",
    lambda *types, **_: types[3:6],
    _run_backward,
    batch=_batch_by_folding("attention_backward", 6),
    expand=_expand_backward,
    strides=lambda *types, **_: _by_position(types[3:6]),
    flops=_flops(matmuls=5, q_at=3),
    tiling=_tiling(6),
    multiple=True,
)
