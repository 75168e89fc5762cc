"""CUDA's current device and stream, and its allocator, without the Python that `torch.cuda` puts in front."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

_C: Any = torch._C


class CudaBindings(NamedTuple):
    current_device: Callable[[], int]
    current_stream: Callable[[int], int]  # of a device, as the driver's handle
    # On the current device. The shape and the strides must be plain tuples.
    empty_strided: Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]


def cuda_bindings() -> CudaBindings:
    """Only torch's CUDA builds have them, and they need CUDA to be initialized."""
    return CudaBindings(
        _C._cuda_getDevice, _C._cuda_getCurrentRawStream, _C._dynamo.guards._empty_strided_cuda
    )
