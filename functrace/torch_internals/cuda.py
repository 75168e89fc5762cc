"""CUDA's current device and stream, its allocator, and the settings that choose its kernels."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch

_C: Any = torch._C


class CudaBindings(NamedTuple):
    """Without the Python that `torch.cuda` puts in front."""

    current_device: Callable[[], int]
    current_stream: Callable[[int], int]  # of a device, as the driver's handle
    # On the current device. The shape and the strides must be plain tuples.
    empty_strided: Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]


def cuda_bindings() -> CudaBindings:
    """Only torch's CUDA builds have them, and they need CUDA to be initialized."""
    return CudaBindings(
        _C._cuda_getDevice, _C._cuda_getCurrentRawStream, _C._dynamo.guards._empty_strided_cuda
    )


def stop_allocating_to_pool(device: int, pool: tuple[int, int]) -> None:
    """What the end of a graph's capture does, unless it fails first."""
    with contextlib.suppress(RuntimeError):
        _C._cuda_endAllocateToPool(device, pool)


def kernel_settings() -> Hashable:
    """The global settings that operators read as they run, and that change their results."""
    return (
        _C._get_fp32_precision_getter("cuda", "matmul"),
        _C._get_fp32_precision_getter("cuda", "conv"),
        _C._get_fp32_precision_getter("cuda", "rnn"),
        _C._get_cublas_allow_fp16_reduced_precision_reduction(),
        _C._get_cublas_allow_bf16_reduced_precision_reduction(),
        _C._get_cublas_allow_fp16_accumulation(),
        _C._get_cudnn_enabled(),
        _C._get_cudnn_deterministic(),
        _C._get_deterministic_algorithms(),
    )


def copy_each(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """In one launch, if they are dense and of one dtype."""
    torch._foreach_copy_(targets, sources)
