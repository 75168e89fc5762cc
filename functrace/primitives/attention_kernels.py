"""Calling torch's fused attention kernels: the layouts that they need and give, and the memory that they take.

The kernels check few of their needs, and on a GPU a misaligned load ends the process's use of it. A planned
layout may differ from the one that eager had, so an operand that does not fit is copied.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from functrace.ir import Atom, Shape, TensorType
from functrace.ir.promotion import compute_dtype
from functrace.ir.strides import Strides, dense_strides, memory_order, same_strides
from functrace.torch_internals import attention as kernels

_ALIGNMENT = 16  # bytes
_MASK_ALIGNMENT = 8  # elements


class Options(NamedTuple):
    """The parameters of the attention primitives."""

    causal: bool
    scale: float
    kernel: str = "cpu"  # one of torch's, or "math" for attention_math.py
    rate: float = 0.0  # of dropout
    # For q, k and v, whether positions come before heads in memory, as they do in a projection's result.
    by_position: tuple[bool, bool, bool] = (True, True, True)
    mask_gradient: bool = False
    kept: float = 1.0  # the factor for the weights that a dropout mask among the operands keeps

    @property
    def saved(self) -> int:
        """How many results the forward kernel has."""
        return 4 if self.rate else 2


def result_types(q: TensorType, v: TensorType, options: Options) -> list[TensorType]:
    shapes = [(1, 1, 1, 2)] if options.kernel == "math" else kernels.saved_shapes(options.kernel)
    (_, _, block, *last), *seeds = shapes
    rows = (*q.shape[:2], (q.shape[2] + block - 1) // block * block, *last)
    types = [q.with_shape((*q.shape[:3], v.shape[3])), TensorType(rows, compute_dtype(q.dtype), q.device)]
    device = kernels.seed_device(options.kernel, q.device)
    return types + [TensorType(shape, torch.int64, device) for shape in seeds if options.rate]


def strides_for(shape: Shape, by_position: bool) -> Strides:
    return dense_strides(shape, (0, 2, 1, 3)[: len(shape)] if by_position else range(len(shape)))


def results_by_position(options: Options) -> tuple[bool, ...]:
    """For the gradients of q, k and v. The forward kernel's result lies as the first does."""
    return options.by_position if options.kernel in ("flash", "cudnn", "math") else (True, True, True)


def _fits(shape: Sequence[int], strides: Sequence[int], itemsize: int, kernel: str) -> bool:
    if kernel == "cpu":
        return strides[3] == 1 and strides[2] >= shape[3]
    is_aligned = (strides[0] | strides[1] | strides[2]) * itemsize % _ALIGNMENT == 0
    return strides[3] == 1 and is_aligned and 0 not in strides


def _mask_fits(strides: Sequence[int], kernel: str) -> bool:
    return strides[3] == 1 and (kernel != "efficient" or not any(x % _MASK_ALIGNMENT for x in strides[:3]))


def _is_aligned(x: Tensor) -> bool:
    return x.is_cpu or x.data_ptr() % _ALIGNMENT == 0


def _copy(x: Tensor, strides: Strides) -> Tensor:
    return x.new_empty_strided(x.shape, strides).copy_(x)


def _laid_out(x: Tensor, strides: Strides) -> Tensor:
    if not (same_strides(x.shape, x.stride(), strides) and _is_aligned(x)):
        return _copy(x, strides)
    return x if x.stride() == strides else x.as_strided(x.shape, strides)


def _prepared_mask(mask: Tensor, scores: Shape, kernel: str) -> Tensor:
    if 0 in (strides := mask.stride()):
        mask = mask[tuple(slice(None if stride else 1) for stride in strides)]
    if kernel == "cpu":
        fits = _fits(mask.shape, mask.stride(), mask.itemsize, kernel)
        return mask if fits else mask.clone(memory_format=torch.contiguous_format)
    keys = scores[3]
    if not (mask.shape[3] == keys and _mask_fits(mask.stride(), kernel) and _is_aligned(mask)):
        padding = -keys % _MASK_ALIGNMENT if kernel == "efficient" else 0
        mask = mask.new_empty((*mask.shape[:3], keys + padding))[..., :keys].copy_(mask)
    return mask.expand(scores) if kernel == "efficient" else mask


def _prepared(operands: Sequence[Tensor], options: Options) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    kernel = options.kernel
    q, k, v = (
        x
        if _fits(x.shape, x.stride(), x.itemsize, kernel) and _is_aligned(x)
        else _copy(x, strides_for(tuple(x.shape), by_position))
        for x, by_position in zip(operands, options.by_position, strict=False)
    )
    mask = _prepared_mask(operands[3], (*q.shape[:3], k.shape[2]), kernel) if len(operands) > 3 else None
    return q, k, v, mask


def forward(operands: Sequence[Tensor], options: Options) -> Sequence[Tensor]:
    causal, scale, kernel, rate, *_ = options
    return kernels.forward(kernel, *_prepared(operands, options), rate, causal, scale)


def backward(
    ct: Tensor, saved: Sequence[Tensor], operands: Sequence[Tensor], options: Options
) -> Sequence[Tensor]:
    causal, scale, kernel, rate, _, mask_gradient, _ = options
    q, k, v, mask = _prepared(operands, options)
    out, logsumexp, *seeds = saved
    if kernel == "cpu":
        out = out if _fits(out.shape, out.stride(), out.itemsize, kernel) else out.contiguous()
    else:
        # cuDNN keeps its graphs by the strides of q, and takes those of the result and its cotangent to follow.
        strides = dense_strides(out.shape, memory_order(q.stride()) if kernel == "cudnn" else (0, 2, 1, 3))
        ct, out = _laid_out(ct, strides), _laid_out(out, strides)
        logsumexp = _laid_out(logsumexp, strides_for(logsumexp.shape, False))
        seeds = [x if _is_aligned(x) else x.clone() for x in seeds]  # a row of a loop's stack may not be
    saved = out, logsumexp, *seeds
    return kernels.backward(kernel, ct, saved, q, k, v, mask, rate, causal, scale, mask_gradient)


def copied_bytes(operands: Sequence[Atom], strides_of: Callable[[Atom], Strides], kernel: str) -> int:
    """What `_prepared` allocates."""
    total = sum(
        x.type.nbytes for x in operands[:3] if not _fits(x.shape, strides_of(x), x.dtype.itemsize, kernel)
    )
    masks = [mask for mask in operands[3:] if not _mask_fits(strides_of(mask), kernel)]
    return total + sum(mask.type.nbytes for mask in masks)


def backward_workspace(q: TensorType, k: TensorType, v: TensorType) -> int:
    """A GPU's kernels sum q's gradient in float32, by blocks, and give k and v one for each query head."""
    batch, heads, queries, features = q.shape
    rows = batch * heads * (queries + -queries % 128)
    per_head = sum(x.nbytes * heads // x.shape[1] for x in (k, v) if x.shape[1] != heads)
    return 4 * rows * (features + -features % 32 + 1) + per_head
