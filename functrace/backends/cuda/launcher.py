"""Launching the kernels of one step, or their variants for operands that are not aligned."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from functrace.backends.cuda.device import Gpu, Stream
from functrace.backends.cuda.source import CudaKernel
from functrace.ir import sizes


class Launcher:
    """Launches `kernels` in order. `unaligned` gives the ones for operands that they cannot take.

    Symbolic sizes keep the values that they have when the launcher is made.
    """

    def __init__(
        self,
        gpu: Gpu,
        kernels: Sequence[CudaKernel],
        unaligned: Callable[[], Sequence[CudaKernel]] | None = None,
    ) -> None:
        gpu.load(kernels)
        self._gpu, self._unaligned = gpu, unaligned
        self._binding = sizes.state.binding
        self._fallback: Launcher | None = None
        # (stream, *operands), for a caller that is inside `gpu.run`
        self.on_stream = gpu.bind([kernel.evaluated() for kernel in kernels], self._launch_unaligned)

    def __call__(self, *operands: torch.Tensor) -> None:
        self._gpu.run(self.on_stream, operands)

    def _launch_unaligned(self, stream: Stream, *operands: torch.Tensor) -> None:
        assert self._unaligned is not None
        if self._fallback is None:
            with sizes.bound(self._binding):
                self._fallback = Launcher(self._gpu, self._unaligned())
        self._fallback.on_stream(stream, *operands)
