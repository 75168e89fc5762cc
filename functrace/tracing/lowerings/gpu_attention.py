"""A GPU's fused attention kernels, and the choice among them for a GPU that is not there to ask."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from functrace import primitives as p
from functrace.ir import Atom, TensorType, zeros
from functrace.ir.strides import Strides, dense_strides, memory_order, preserved_strides
from functrace.ir.types import HALF, require
from functrace.primitives.attention_kernels import strides_for
from functrace.torch_internals import attention as kernels
from functrace.tracing.lowerings.registry import lowers
from functrace.tracing.trace import Trace
from functrace.tracing.tracer import Layout, type_of


def _result_strides(kernel: str, out: Atom, queries: Layout) -> Strides:
    if kernel == "efficient":
        return strides_for(out.shape, by_position=True)
    if out.shape == queries.shape:
        return preserved_strides(queries.shape, queries.strides)
    return dense_strides(out.shape, memory_order(queries.strides))


def _fused(
    trace: Trace,
    kernel: str,
    operands: Sequence[Atom],
    layouts: Sequence[Layout],
    rate: float,
    causal: bool,
    scale: float,
) -> list[Atom]:
    """The result and the logsumexp, then the seed and the offset if there is dropout."""
    by_position = tuple(x.strides[1] <= x.strides[2] or 1 in x.shape[1:3] for x in layouts)
    params: dict[str, Any] = {"causal": causal, "scale": scale, "kernel": kernel}
    if not all(by_position):
        params["by_position"] = by_position
    if not rate:
        return list(p.attention.many(*operands, **params))
    trace.before_draw(None, operands[0].device)
    results = p.attention_draw.many(*operands, rate=rate, **params)
    return [p.attention_drawn(*results, *operands, rate=rate, **params), *results[1:]]


def _mask_operand(trace: Trace, mask: Atom) -> Atom:
    """With four dimensions, and as it was before torch's definition expanded it, or `vmap` would copy all of it."""
    shape = (1,) * (4 - mask.ndim) + mask.shape
    for last in trace.builder.equations[-1:]:
        if last.primitive is p.broadcast_p and last.outputs[0] is mask and last.operands[0].shape:
            kept = [dim - mask.ndim + 4 for dim in last.params["dims"]]
            return p.reshape(last.operands[0], [size if dim in kept else 1 for dim, size in enumerate(shape)])
    return p.reshape(mask, shape)


def _lower_kernel(
    trace: Trace,
    kernel: str,
    tensors: Sequence[Tensor],
    mask: Tensor | None,
    rate: float,
    causal: bool,
    scale: float | None,
) -> list[Tensor]:
    """The result, the logsumexp, the seed and the offset."""
    masks = [] if mask is None else [_mask_operand(trace, trace.read(mask))]
    operands, layouts = list(map(trace.read, tensors)), [trace.alias(x).layout for x in tensors]
    q = operands[0]
    scale = 1 / math.sqrt(q.shape[-1]) if scale is None else scale
    out, *saved = _fused(trace, kernel, operands + masks, layouts, rate, causal, scale)
    if not rate:
        device, shapes = kernels.seed_device(kernel, q.device), kernels.saved_shapes(kernel)[1:]
        saved += [zeros(TensorType(shape, torch.int64, device)) for shape in shapes]
    requires_grad = any(x is not None and x.requires_grad for x in (*tensors, mask))
    return [trace.wrap(out, _result_strides(kernel, out, layouts[0]), requires_grad), *map(trace.wrap, saved)]


def _with_lengths(results: Sequence[Tensor], q: Tensor, k: Tensor) -> tuple[Any, ...]:
    """The results of the flash and cuDNN operators. Those that are None are for nested tensors and debugging."""
    return *results[:2], None, None, type_of(q).shape[2], type_of(k).shape[2], *results[2:], None


@lowers("_scaled_dot_product_flash_attention.default", takes_tensors=True)
def _flash(
    trace: Trace,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    rate: float = 0.0,
    causal: bool = False,
    debug: bool = False,
    scale: float | None = None,
) -> Any:
    # This kernel aligns a causal mask with the last key. torch's definition then chooses another.
    if debug or (causal and type_of(q).shape[2] != type_of(k).shape[2]):
        return NotImplemented
    return _with_lengths(_lower_kernel(trace, "flash", (q, k, v), None, rate, causal, scale), q, k)


@lowers("_scaled_dot_product_cudnn_attention", takes_tensors=True)
def _cudnn(
    trace: Trace,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    _: bool,
    rate: float = 0.0,
    causal: bool = False,
    debug: bool = False,
    scale: float | None = None,
) -> Any:
    if debug or (mask is not None and type_of(mask).ndim == 3):  # it has its own way to broadcast that
        return NotImplemented
    return _with_lengths(_lower_kernel(trace, "cudnn", (q, k, v), mask, rate, causal, scale), q, k)


@lowers("_scaled_dot_product_efficient_attention", takes_tensors=True)
def _efficient(
    trace: Trace,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    _: bool,
    rate: float = 0.0,
    causal: bool = False,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    require(
        mask is None or type_of(mask).dtype == type_of(q).dtype, "the mask needs the dtype of the queries"
    )
    return tuple(_lower_kernel(trace, "efficient", (q, k, v), mask, rate, causal, scale))


def _h100_accepts(
    kernel: str, operands: Sequence[Atom], mask: Atom | None, learned_mask: bool, causal: bool, grouped: bool
) -> bool:
    q, k, v = operands
    heads, widths = [x.shape[1] for x in operands], [x.shape[3] for x in operands]
    if kernel == "efficient":
        is_aligned = not any(width * q.dtype.itemsize % 16 for width in widths)
        return q.dtype != torch.float64 and is_aligned and len(set(heads)) == 1
    if q.dtype not in HALF or any(heads[0] % own if grouped else heads[0] != own for own in heads):
        return False
    if kernel == "flash":
        is_square = q.shape[2] == k.shape[2]
        return mask is None and k.shape == v.shape and widths[0] <= 256 and (is_square or not causal)
    takes_mask = mask is None or (mask.ndim in (2, 4) and not learned_mask)
    return takes_mask and k.shape[2] > 1 and all(width <= 128 and width % 8 == 0 for width in widths)


def as_on_h100(
    trace: Trace,
    tensors: Sequence[Tensor],
    mask: Atom | None,
    learned_mask: bool,
    rate: float,
    causal: bool,
    scale: float,
    grouped: bool,
) -> Tensor | None:
    """Attention with an additive mask on the kernel that an H100 would use, or None if it would use products."""
    operands, layouts = list(map(trace.read, tensors)), [trace.alias(x).layout for x in tensors]
    can_fuse = all(
        len(x.shape) == 4 and x.shape[0] == layouts[0].shape[0] and x.strides[3] == 1 for x in layouts
    )
    for kernel in kernels.kernels_of_h100():
        if kernel == "math":
            return None
        if can_fuse and _h100_accepts(kernel, operands, mask, learned_mask, causal, grouped):
            break
    else:
        raise RuntimeError("No available kernel. Aborting execution.")
    width = operands[2].shape[3]
    if kernel == "flash" and width % 8:
        shapes = [(*x.shape[:3], width + -width % 8) for x in operands]
        operands = [
            p.update_slice(zeros(x.type.with_shape(s)), x, 3, 0)
            for x, s in zip(operands, shapes, strict=True)
        ]
        layouts = [Layout(shape, strides_for(shape, by_position=False)) for shape in shapes]
    masks = [] if mask is None else [p.reshape(mask, (1,) * (4 - mask.ndim) + mask.shape)]
    out = _fused(trace, kernel, operands + masks, layouts, rate, causal, scale)[0]
    requires_grad = learned_mask or any(x.requires_grad for x in tensors)
    return trace.wrap(p.slice(out, 3, 0, width), _result_strides(kernel, out, layouts[0]), requires_grad)
