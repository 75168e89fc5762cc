"""The fused attention kernels, behind one signature, and the settings by which torch chooses among them.

A kernel is "cpu", or "flash", "efficient" or "cudnn" for a GPU. With dropout it also returns a seed and an offset,
from which its backward kernel makes the same mask. Those are int64 here, whatever torch calls them.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from functrace.torch_internals.dispatch import untraced

_C: Any = torch._C
_aten: Any = torch.ops.aten
_CPU_FORWARD: Any = getattr(_aten, "_scaled_dot_product_flash_attention_for_cpu", None)
_CPU_BACKWARD: Any = getattr(_aten, "_scaled_dot_product_flash_attention_for_cpu_backward", None)
# By the values of `SDPBackend`. The second order is what torch makes of the first when it meets an H100.
_KERNELS = {0: "math", 1: "flash", 2: "efficient", 3: "cudnn"}
_INITIAL_ORDER, _H100_ORDER = [1, 2, 0, 3], [3, 1, 2, 0]


def has_cpu_kernel() -> bool:
    return _CPU_FORWARD is not None and _CPU_BACKWARD is not None


def settings() -> tuple[Any, ...]:
    """All that the choice of a kernel depends on, besides the operands and the device."""
    return (
        _C._get_math_sdp_enabled(),
        _C._get_flash_sdp_enabled(),
        _C._get_mem_efficient_sdp_enabled(),
        _C._get_cudnn_sdp_enabled(),
        _C._get_math_sdp_allow_fp16_bf16_reduction(),
        _C._get_deterministic_algorithms() and not _C._get_deterministic_algorithms_warn_only(),
        *_C._get_sdp_priority_order(),
    )


def kernels_of_h100() -> list[str]:
    """Those that the settings allow, and "math", in the order in which torch would try them."""
    math, flash, efficient, cudnn, _, deterministic, *priorities = settings()
    enabled = math, flash, efficient, cudnn and not deterministic
    order = [number for number in dict.fromkeys(priorities) if number in _KERNELS]
    return [_KERNELS[n] for n in (_H100_ORDER if order == _INITIAL_ORDER else order) if enabled[n]]


def forward(
    kernel: str, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, rate: float, causal: bool, scale: float
) -> list[Tensor]:
    """The result and the logsumexp, then the seed and the offset if there is dropout."""
    if kernel == "cpu":
        return list(_CPU_FORWARD(q, k, v, rate, causal, attn_mask=mask, scale=scale))
    results: Any
    if kernel == "flash":
        results = torch._scaled_dot_product_flash_attention(q, k, v, rate, causal, scale=scale)
    elif kernel == "cudnn":
        results = torch._scaled_dot_product_cudnn_attention(q, k, v, mask, True, rate, causal, scale=scale)
    else:
        results = torch._scaled_dot_product_efficient_attention(
            q, k, v, mask, True, rate, causal, scale=scale
        )
    seeds = results[2:] if kernel == "efficient" else results[6:8]
    return [*results[:2], *(x.view(torch.int64) for x in seeds if rate)]


@functools.cache
def saved_shapes(kernel: str) -> list[tuple[int, ...]]:
    """Of the logsumexp of one query, which may be padded to a block of them, and of the seed and the offset.

    They vary with torch's version, so its meta kernels are asked.
    """
    if kernel == "cpu":
        return [(1, 1, 1)]
    with untraced():
        q = torch.empty((1, 1, 1, 8), dtype=torch.float16, device="meta")
        return [tuple(x.shape) for x in forward(kernel, q, q, q, None, 0.5, False, 1.0)[1:]]


def seed_device(kernel: str, device: torch.device) -> torch.device:
    """While a graph is captured, the efficient kernel's seeds are on the GPU as well."""
    return torch.device("cpu") if kernel == "efficient" and not torch.version.hip else device


def _seeds(kernel: str, saved: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """As the forward kernel gave them. With no dropout they are never read."""
    dtype = (
        torch.uint64 if kernel == "flash" and device.type == "cuda" and not torch.version.hip else torch.int64
    )
    if saved:
        return [x.contiguous().view(dtype) for x in saved]
    device = seed_device(kernel, device)
    return [torch.empty(shape, dtype=dtype, device=device) for shape in saved_shapes(kernel)[1:]]


def backward(
    kernel: str,
    cotangent: Tensor,
    saved: Sequence[Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    rate: float,
    causal: bool,
    scale: float,
    mask_gradient: bool,
) -> Sequence[Tensor]:
    """The gradients of `q`, `k`, `v` and perhaps the mask. `saved` is what `forward` gave."""
    head, results = (cotangent, q, k, v), saved[:2]
    if kernel == "cpu":
        return _CPU_BACKWARD(*head, *results, rate, causal, attn_mask=mask, scale=scale)
    seeds = _seeds(kernel, saved[2:], q.device)
    lengths = None, None, q.shape[2], k.shape[2]  # the first two are for nested tensors
    if kernel == "flash":
        return _aten._scaled_dot_product_flash_attention_backward.default(
            *head, *results, *lengths, rate, causal, *seeds, scale=scale
        )
    if kernel == "cudnn":
        return _aten._scaled_dot_product_cudnn_attention_backward.default(
            *head, *results, *seeds, mask, *lengths, rate, causal, scale=scale
        )
    gradients = _aten._scaled_dot_product_efficient_attention_backward.default(
        *head, mask, *results, *seeds, rate, [True, True, True, mask_gradient], causal, scale=scale
    )
    return gradients[: 3 + mask_gradient]
