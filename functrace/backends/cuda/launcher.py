"""Launching the kernels of one step, or their variants for operands that are not aligned."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from functrace.backends.cuda.device import Gpu
from functrace.backends.cuda.source import CudaKernel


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
        self._launches = [gpu.bind(kernel) for kernel in kernels]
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
        for launch in self._launches:
            launch(operands)
