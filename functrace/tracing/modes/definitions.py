"""Composite operators in plain torch code, where torch's own definition does not serve a trace.

A definition may return NotImplemented to leave a call to torch's.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from functrace import torch_internals
from functrace.ir.sizes import Size
from functrace.ir.substitution import is_symbolic
from functrace.tracing.trace import Trace, current_trace

aten = torch.ops.aten
_EXACT_RATIO = 1 << 16  # of integers, whose product with a size a float holds exactly
_INTERPOLATIONS = (
    *(f"{name}{rank}d" for name in ("upsample_nearest", "_upsample_nearest_exact") for rank in (1, 2, 3)),
    *(f"upsample_{name}" for name in ("linear1d", "bilinear2d", "trilinear3d", "bicubic2d")),
    *("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"),
)
_NONE, _MEAN = 0, 1  # torch's numbers for the reductions of a loss


def _weight_norm(direction: Tensor, length: Tensor, dim: int = 0) -> Tensor:
    """torch's calls a fused kernel, which would be opaque and whose second derivative lacks a term."""
    return direction * (length / torch.norm_except_dim(direction, 2, dim))


def _ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: int = _MEAN,
    zero_infinity: bool = False,
) -> Any:
    """For the mean, torch's copies a list of lengths through raw memory, and leaves a tensor on its own device."""
    if reduction != _MEAN:
        return NotImplemented
    losses = torch.ctc_loss(log_probs, targets, input_lengths, target_lengths, blank, _NONE, zero_infinity)
    lengths = (
        target_lengths.to(losses) if isinstance(target_lengths, Tensor) else losses.new_tensor(target_lengths)
    )
    return (losses / lengths.clamp_min(1)).mean()


def _smoothed_cross_entropy(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = _MEAN,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Any:
    """For autocast. torch's reduces its two terms apart, which keeps the gradient out of their kernel."""
    if x.shape == target.shape or weight is not None or not 0 < label_smoothing <= 1 or not x.numel():
        return NotImplemented
    axis = min(x.ndim - 1, 1)
    log_probs = x.log_softmax(axis, dtype=x.dtype)
    total = log_probs.sum(axis, keepdim=True)
    mixed = log_probs.to(total.dtype) * (1 - label_smoothing) + total * (label_smoothing / x.shape[axis])
    return aten.nll_loss_nd(mixed, target, None, reduction, ignore_index)


def _scaled(size: Any, scale: float) -> int:
    if type(size) is not Size:
        return int(size * scale)
    numerator, denominator = scale.as_integer_ratio()
    if max(numerator, denominator) <= _EXACT_RATIO:
        return size * numerator // denominator
    return size.symbols.apply(_truncated_ratio, f"int({size}*{scale})", 0, size, numerator, denominator)


def _truncated_ratio(size: int, numerator: int, denominator: int) -> int:
    return int(size * (numerator / denominator))


def _interpolate(op: Any, x: Tensor, output_size: list[int] | None, *options: Any) -> Any:
    """torch's reads the sizes as plain ints."""
    *align_corners, scales = options
    rank = x.ndim - 2
    if not is_symbolic([x.shape, output_size]) or (output_size is None) == (scales is None):
        return NotImplemented
    if len(output_size or scales or ()) != rank or not all(0 < scale < math.inf for scale in scales or ()):
        return NotImplemented
    size = output_size or list(map(_scaled, x.shape[2:], scales))
    return op.default(x, size, *align_corners, *(scales or [None] * rank))


def _pad_circular(x: Tensor, pad: list[int]) -> Any:
    """torch's copies between slices of one tensor, and to rule out their overlap would fix its sizes."""
    pairs = [(x.ndim - 1 - i // 2, *pad[i : i + 2]) for i in range(0, len(pad) - 1, 2)]
    if not is_symbolic(x.shape) or len(pad) % 2 or not 0 < x.ndim - len(pairs) <= 2 or not pairs:
        return NotImplemented
    if not all(0 <= size <= x.shape[dim] for dim, *sizes in pairs for size in sizes):
        return NotImplemented
    for dim, before, after in pairs:
        x = torch.cat([x.narrow(dim, x.shape[dim] - before, before), x, x.narrow(dim, 0, after)], dim)
    return x.contiguous()


def _is_pinned_input(trace: Trace, x: Tensor) -> bool:
    storage = trace.alias(x).storage
    if storage.source is None:
        return False
    if trace.parent is not None:
        return _is_pinned_input(trace.parent, storage.source)
    with torch_internals.untraced():
        pinned = storage.source.is_pinned()
    trace.guard_input(storage, "whether an input is pinned", lambda x: x.is_pinned() == pinned)
    return pinned


def _pin_memory(x: Tensor, device: torch.device | None = None) -> Tensor:
    """torch's asks where the tensor's memory is."""
    return x if _is_pinned_input(current_trace(), x) else aten._pin_memory(x)


DEFINITIONS: dict[Any, Callable[..., Any]] = {
    aten._weight_norm.default: _weight_norm,
    aten.cross_entropy_loss.default: _smoothed_cross_entropy,
    aten.ctc_loss.IntList: _ctc_loss,
    aten.ctc_loss.Tensor: _ctc_loss,
    aten.pin_memory.default: _pin_memory,
    aten._pad_circular.default: _pad_circular,
    **{
        op.vec: functools.partial(_interpolate, op)
        for op in [getattr(aten, name) for name in _INTERPOLATIONS]
    },
}
