"""One GPU: everything that touches CUDA itself is here."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from functrace.backends.c.expression import register_type
from functrace.backends.cuda import nvrtc
from functrace.backends.cuda.layout import Properties
from functrace.backends.cuda.source import CudaKernel, Parameter, joined_source
from functrace.errors import BackendError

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


class Stream(NamedTuple):
    """All that CuPy reads of a stream."""

    ptr: int


def require_cuda() -> None:
    """Raise a BackendError unless kernels can be compiled and launched."""
    if torch.version.hip:
        raise BackendError("The cuda backend does not support ROCm.")
    nvrtc.cupy()
    if not torch.cuda.is_available():
        raise BackendError("The cuda backend needs a GPU, and torch finds none.")


def properties_of(device: torch.device) -> Properties:
    """The device's, or an H100's on a machine with none."""
    if not torch.cuda.is_available():
        return Properties()
    found = torch.cuda.get_device_properties(device)
    return Properties(
        found.major * 10 + found.minor, found.multi_processor_count, found.max_threads_per_multi_processor
    )


class Gpu:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.properties = properties_of(device)
        self._functions: dict[str, Any] = {}

    def load(self, kernels: Iterable[CudaKernel]) -> None:
        missing = {kernel.name: kernel for kernel in kernels if kernel.name not in self._functions}
        if missing:
            self._functions.update(zip(missing, self._raw_kernels(list(missing.values())), strict=True))

    def _raw_kernels(self, kernels: Sequence[CudaKernel]) -> list[Any]:
        cupy = nvrtc.cupy()
        paths = nvrtc.cubins([joined_source([kernel]) for kernel in kernels], self.properties.architecture)
        with torch.cuda.device(self.device):
            self._bind_context()
            return [
                cupy.RawModule(path=str(path)).get_function(kernel.name)
                for kernel, path in zip(kernels, paths, strict=True)
            ]

    def _bind_context(self) -> None:
        """CuPy calls the driver, which needs a current context. torch may not have given this thread one."""
        nvrtc.cupy().cuda.runtime.setDevice(self.device.index)

    def bind(self, kernel: CudaKernel) -> Callable[[Sequence[torch.Tensor]], None]:
        """A function that launches a loaded kernel on the operands of its step."""
        parameters = [(each.operand, _converter(each)) for each in kernel.parameters]

        def launch(operands: Sequence[torch.Tensor]) -> None:
            self.launch(kernel, tuple([convert(operands[operand]) for operand, convert in parameters]))

        return launch

    def launch(self, kernel: CudaKernel, arguments: tuple[Any, ...]) -> None:
        """On torch's current stream for the device, which a graph capture also switches."""
        if torch.cuda.current_device() != self.device.index:
            with torch.cuda.device(self.device):
                return self.launch(kernel, arguments)
        self._bind_context()
        stream = Stream(torch.cuda.current_stream(self.device).cuda_stream)
        self._functions[kernel.name]((kernel.blocks,), (kernel.threads,), arguments, stream=stream)

    def pinned_zeros(self, count: int) -> torch.Tensor:
        """Host memory that kernels can write to by the same address."""
        return torch.zeros(count, dtype=torch.int64, device="cpu", pin_memory=True)

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.device)

    def is_capturing(self) -> bool:
        with torch.cuda.device(self.device):
            return torch.cuda.is_current_stream_capturing()
