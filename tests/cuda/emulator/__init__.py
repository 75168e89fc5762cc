"""The cuda backend on a virtual GPU.

`device.py` gives torch a CUDA device in the host's memory, so functions are traced, planned and launched as on a GPU.
`machine.py` runs the kernels, and `graphs.py` captures them. This shows nothing of a GPU's rounding, of races
between blocks, or of speed.
"""

import contextlib
import ctypes
import itertools
import struct
import threading
from unittest import mock

import torch

import functrace as ft
from functrace import backends
from functrace.backends.cuda.backend import CudaBackend
from functrace.backends.cuda.device import Gpu, formats_of
from functrace.backends.cuda.layout import Properties
from functrace.backends.cuda.source import joined_source
from tests.cuda.emulator import graphs
from tests.cuda.emulator.device import virtual_gpu
from tests.cuda.emulator.machine import ORDERS, Module
from tests.cuda.placement import GPU

_MODULES = {}


def extent(tensor):
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize


class EmulatedGpu(Gpu):
    """Unless `order` is set, launches take turns with the orders of warps."""

    def __init__(self, loaded, device=GPU):
        super().__init__(device)
        self._loaded = loaded
        self.order, self._orders = None, itertools.cycle(ORDERS)
        self.last_blocks = None  # if set, only this many blocks at the end of each grid run
        self._launching = threading.local()
        self.launched = []
        self.synchronizations = 0
        self.capturing = False

    def load(self, kernels):
        missing = {kernel.name: kernel for kernel in kernels if kernel.name not in _MODULES}
        if missing:
            _MODULES.update(dict.fromkeys(missing, Module(joined_source(missing.values()))))
        if self.properties.architecture == Properties().architecture:
            self._loaded.update(missing)

    def _driver_calls(self):
        return self._launch, lambda index: None

    def _handle(self, kernel):
        return kernel

    def bind(self, kernels, unaligned):
        launch = super().bind(kernels, unaligned)

        def launch_with_bounds(stream, *operands):
            self._launching.operands = operands
            launch(stream, *operands)
            self._launching.operands = ()

        return launch_with_bounds

    def _launch(self, kernel, *rest):
        """Takes what `cuLaunchKernel` does."""
        *sizes, stream, addresses, extra = rest
        assert sizes == [kernel.blocks, 1, 1, kernel.threads, 1, 1, 0] and not extra
        assert torch.cuda.current_device() == self.device.index
        widths = list(map(struct.calcsize, formats_of(kernel)))
        arguments = list(
            map(ctypes.string_at, (ctypes.c_void_p * len(widths)).from_address(addresses), widths)
        )
        operands = self._launching.operands
        memory = [(operands[x.operand], x.kind == "written") for x in kernel.parameters if x.kind != "value"]
        ranges = [(*extent(tensor), is_written) for tensor, is_written in memory]
        self.launched.append(kernel)
        graphs.launch(lambda: self._execute(kernel, arguments, ranges), stream, memory)

    def _execute(self, kernel, arguments, ranges):
        first = max(0, kernel.blocks - (self.last_blocks or kernel.blocks))
        order = self.order or next(self._orders)
        _MODULES[kernel.name].launch(
            kernel.name, kernel.blocks, kernel.threads, arguments, ranges, order, first
        )

    def synchronize(self):
        super().synchronize()
        self.synchronizations += 1

    def is_capturing(self):
        return self.capturing or super().is_capturing()


class EmulatedBackend(CudaBackend):
    def require(self):
        """It needs no CuPy."""


@contextlib.contextmanager
def emulated(loaded, **options):
    """Inside, there is a GPU, and the cuda backend runs on it. Gives the backend's first device.

    Kernels are added to the dict `loaded`.
    """
    backend = EmulatedBackend(lambda device: EmulatedGpu(loaded, device))
    with virtual_gpu(**options), graphs.installed(), mock.patch.dict(backends.BACKENDS, cuda=backend):
        ft.clear_caches()  # executables hold on to their device
        try:
            backend.failures.of(backend.gpu_for(GPU))  # that waits once, which tests should not count
            yield backend.gpu_for(GPU)
        finally:
            ft.clear_caches()
