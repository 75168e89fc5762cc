"""From tensors to the arguments of a launch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from functrace.backends.c.expression import register_type
from functrace.backends.cuda.device import Gpu
from functrace.backends.cuda.source import CudaKernel, Parameter

# CuPy does not look at a function's signature: it passes a NumPy scalar as its dtype, and an int as 64 bits.
_SCALARS: dict[str, Any] = {
    "flag": np.int32,
    "i32": np.int32,
    "i64": np.int64,
    "f32": np.float32,
    "f64": np.float64,
}


def _converter(parameter: Parameter) -> Callable[[torch.Tensor], Any]:
    if parameter.kind != "value":
        return torch.Tensor.data_ptr
    scalar = _SCALARS[register_type(parameter.dtype).element]
    return lambda tensor: scalar(tensor.item())


class Launcher:
    """Launches `kernels` in order. `unaligned` gives the ones for operands that they cannot take."""

    def __init__(
        self,
        gpu: Gpu,
        kernels: Sequence[CudaKernel],
        unaligned: Callable[[], Sequence[CudaKernel]] | None = None,
    ) -> None:
        gpu.load(kernels)
        self._gpu = gpu
        self._launches = [
            (kernel, [(each.operand, _converter(each)) for each in kernel.parameters]) for kernel in kernels
        ]
        # Later stages only touch what the driver allocates.
        self._alignments = [(p.operand, p.alignment) for p in kernels[0].parameters if p.alignment > 1]
        self._unaligned = unaligned
        self._fallback: Launcher | None = None

    def __call__(self, *operands: torch.Tensor) -> None:
        for operand, alignment in self._alignments:
            if operands[operand].data_ptr() % alignment:
                assert self._unaligned is not None
                self._fallback = self._fallback or Launcher(self._gpu, self._unaligned())
                return self._fallback(*operands)
        for kernel, parameters in self._launches:
            self._gpu.launch(kernel, tuple([convert(operands[operand]) for operand, convert in parameters]))
