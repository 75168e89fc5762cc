"""Scaled dot-product attention: the fused kernel where eager picks it, and elsewhere blocks or matrix products.

On a GPU, torch's own definition makes the choice, pads the heads and prepares the mask, since all of that varies
with the card and the version. The kernel that it then calls is lowered in `gpu_attention.py`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from functrace import primitives as p
from functrace.ir import Atom, zeros
from functrace.ir.sizes import value_of
from functrace.ir.torch_version import TORCH_VERSION
from functrace.ir.types import FLOAT, is_absent, require
from functrace.primitives.attention_formulas import attention_weights, repeat_heads
from functrace.torch_internals import attention as kernels
from functrace.tracing.lowerings.gpu_attention import as_on_h100
from functrace.tracing.lowerings.matmul import matmul
from functrace.tracing.lowerings.operands import cast_like, widened
from functrace.tracing.lowerings.random import dropout_mask, dropout_of
from functrace.tracing.lowerings.registry import like_operands, lowers
from functrace.tracing.monitoring import note_setting
from functrace.tracing.trace import Trace
from functrace.tracing.tracer import Layout


def _additive(mask: Atom, dtype: torch.dtype) -> Atom:
    if mask.dtype == torch.bool:
        return p.where(mask, zeros(mask.type.with_dtype(dtype)), -math.inf)
    require(mask.dtype in (dtype, torch.float32), "a mask cannot have the dtype {}", mask.dtype)
    return p.convert(mask, dtype) if dtype == torch.float64 else mask


def _fits_kernel(q: Atom, k: Atom, v: Atom, mask: Atom | None, grouped: bool) -> bool:
    # The switch that `sdpa_kernel` turns holds for the CPU too, despite where it lives.
    if q.device.type != "cpu" or not kernels.has_cpu_kernel() or not torch.backends.cuda.flash_sdp_enabled():
        return False
    if q.ndim != 4 or k.ndim != 4 or k.shape != v.shape or q.shape[::3] != k.shape[::3]:
        return False
    if q.shape[1] % k.shape[1] if grouped else q.shape[1] != k.shape[1]:
        return False
    require(mask is None or mask.ndim >= 2, "a mask needs two dimensions")
    return mask is None or mask.ndim in (2, 4)


def _fits_blocks(q: Atom, k: Atom, v: Atom, rate: float, grouped: bool) -> bool:
    """Whether the operands need no broadcasting, and have at most the kernel's four dimensions."""
    if q.device.type != "cpu" or rate >= 1 or not q.ndim == k.ndim == v.ndim <= 4 or not q.shape[-1]:
        return False
    if grouped and q.ndim > 2 and q.shape[-3] % k.shape[-3]:
        return False
    leading = -2 - grouped
    return q.ndim > 1 + grouped and q.shape[:leading] == k.shape[:leading] and k.shape[:-1] == v.shape[:-1]


def _in_blocks(
    qkv: Sequence[Atom], layouts: Sequence[Layout], mask: Atom | None, rate: float, causal: bool, scale: float
) -> Atom:
    """Eager computes this in products too, and draws a dropout mask for all of the weights at once."""
    require(mask is None or not causal, "attention takes a mask or is_causal, not both")
    q, k, v = qkv
    require(mask is None or mask.ndim <= q.ndim, "the mask has more dimensions than {}", q.type)
    operands = [widened(x) for x in (q, k, v, mask) if x is not None]
    if rate > 0:
        operands.append(dropout_mask(operands[0].type.with_shape((*q.shape[:-1], k.shape[-2])), rate))
    out = p.attention(
        *(p.reshape(x, (1, 1, 1, 1, *x.shape)[-4:]) for x in operands),
        causal=causal,
        scale=scale,
        kernel="math",
        by_position=tuple(q.ndim > 2 and value_of(x.strides[-3]) < value_of(x.strides[-2]) for x in layouts),
        kept=1 / (1 - max(rate, 0)),
    )
    return p.convert(p.reshape(out, (*q.shape[:-1], v.shape[-1])), q.dtype)


def _in_products(
    q: Atom, k: Atom, v: Atom, mask: Atom | None, rate: float, causal: bool, scale: float, grouped: bool
) -> Atom:
    require(mask is None or not causal, "attention takes a mask or is_causal, not both")
    if grouped:
        k, v = (repeat_heads(x, q.shape[-3]) for x in (k, v))
    scores = matmul(widened(q), p.transposed(widened(k)))
    weights, _ = attention_weights(scores * cast_like(scale, scores), mask, causal)
    if rate > 0:
        weights = dropout_of(weights, rate)
    return p.convert(matmul(weights, widened(v)), q.dtype)


@lowers("scaled_dot_product_attention", takes_tensors=True)
def _attention(
    trace: Trace,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    note_setting("torch's choice of attention kernels", kernels.settings)
    q, k, v = map(trace.read, (query, key, value))
    if q.device.type == "cuda" and not is_absent(q.device):
        return NotImplemented
    alike = q.type[1:] == k.type[1:] == v.type[1:] and q.dtype in FLOAT
    require(alike and min(q.ndim, k.ndim, v.ndim) >= 2, "no attention of {}, {}, {}", q.type, k.type, v.type)
    require(
        TORCH_VERSION < (2, 14) or attn_mask is None or not is_causal, "attention takes a mask or is_causal"
    )
    mask = None if attn_mask is None else _additive(trace.read(attn_mask), q.dtype)
    learned_mask = attn_mask is not None and attn_mask.requires_grad
    requires_grad = learned_mask or query.requires_grad or key.requires_grad or value.requires_grad
    if 0 in q.shape[:-1] + k.shape[:-1] + v.shape:
        return trace.wrap(zeros(q.type.with_shape((*q.shape[:-1], v.shape[-1]))), None, requires_grad)
    if scale is None:
        scale = 1 / math.sqrt(q.shape[-1] or 1)
    if q.device.type == "cuda":
        tensors = [query, key, value]
        fused = as_on_h100(trace, tensors, mask, learned_mask, dropout_p, is_causal, scale, enable_gqa)
        if fused is not None:
            return fused
    layouts = [trace.alias(x).layout for x in (query, key, value)]
    in_rows = all(layout.strides[-1] == 1 for layout in layouts)
    if dropout_p == 0 and in_rows and not learned_mask and _fits_kernel(q, k, v, mask, enable_gqa):
        masks = [] if mask is None else [p.reshape(mask, (1, 1, *mask.shape)[-4:])]
        out = p.attention(q, k, v, *masks, causal=is_causal, scale=scale)
        return trace.wrap(out, like_operands(out.shape, layouts[:1]), requires_grad)
    if _fits_blocks(q, k, v, dropout_p, enable_gqa):
        out = _in_blocks((q, k, v), layouts, mask, dropout_p, is_causal, scale)
    else:
        out = _in_products(q, k, v, mask, dropout_p, is_causal, scale, enable_gqa)
    return trace.wrap(out, None, requires_grad)


@lowers("_nested_tensor_from_mask_left_aligned")
def _suits_nested_tensors(x: Atom, mask: Atom) -> bool:
    """nn.TransformerEncoder asks this about a path that it never takes while it is traced."""
    return False
