"""One GPU: everything that touches CUDA itself is here."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch

from functrace import torch_internals
from functrace.backends.c.expression import register_type
from functrace.backends.cuda import nvrtc
from functrace.backends.cuda.layout import Properties
from functrace.backends.cuda.source import CudaKernel, Parameter, joined_source
from functrace.errors import BackendError

Result = TypeVar("Result")
# The formats of `struct` for the numbers that are passed by value.
_SCALARS = {"flag": "i", "i32": "i", "i64": "q", "f32": "f", "f64": "d"}
_SLOT_BYTES = 8
_SLOTS = 1024  # a kernel has 4 KiB of parameters, and each takes at least 4 bytes


def formats_of(kernel: CudaKernel) -> list[str]:
    """For each parameter, and then each argument."""
    dtypes = [each.dtype if each.kind == "value" else None for each in kernel.parameters]
    dtypes += (each.dtype for each in kernel.arguments)
    return [_SCALARS[register_type(dtype).element] if dtype else "Q" for dtype in dtypes]


def _packer(kernel: CudaKernel) -> Callable[..., None]:
    """Writes each parameter to the start of its slot, and then the arguments, which are packed already."""
    formats = [
        f"{x}{_SLOT_BYTES - struct.calcsize(x)}x" for x in formats_of(kernel)[: len(kernel.parameters)]
    ]
    assert len(formats) + len(kernel.arguments) <= _SLOTS
    return struct.Struct(f"={''.join(formats)}{len(kernel.arguments) * _SLOT_BYTES}s").pack_into


def _argument_packer(kernel: CudaKernel) -> Callable[..., bytes]:
    formats = (
        f"{x}{_SLOT_BYTES - struct.calcsize(x)}x" for x in formats_of(kernel)[len(kernel.parameters) :]
    )
    return struct.Struct("=" + "".join(formats)).pack


class Stream:
    """The stream of a call that is under way, and the memory from which the driver copies a launch's arguments."""

    __slots__ = ("_addresses", "arguments", "handle", "slots")

    def __init__(self) -> None:
        self.handle = 0
        self.slots = ctypes.create_string_buffer(_SLOTS * _SLOT_BYTES)
        first = ctypes.addressof(self.slots)
        self._addresses = (ctypes.c_void_p * _SLOTS)(*range(first, first + len(self.slots), _SLOT_BYTES))
        self.arguments = ctypes.addressof(self._addresses)


def _argument(parameter: Parameter) -> str:
    return f"a{parameter.operand}" + f".{parameter.part}" * (parameter.kind == "value")


def _launch_source(kernels: Sequence[CudaKernel]) -> str:
    """Straight-line code, since loops over the parameters would cost more than the driver's call."""
    parameters = {each.operand: each for kernel in kernels for each in kernel.parameters}
    lines = [
        f"a{i} = operands[{i}].{'item' if each.kind == 'value' else 'data_ptr'}()"
        for i, each in parameters.items()
    ]
    # Later stages only touch what the driver allocates.
    if tests := [
        f"a{each.operand} % {each.alignment}" for each in kernels[0].parameters if each.alignment > 1
    ]:
        lines.append(f"if {' or '.join(tests)}: return unaligned(stream, *operands)")
    for n, kernel in enumerate(kernels):
        lines.append(
            f"pack{n}(stream.slots, 0, {', '.join(map(_argument, kernel.parameters))}, arguments{n})"
        )
        sizes = f"blocks{n}, 1, 1, {kernel.threads}, 1, 1, 0"
        lines.append(f"launch_kernel(function{n}, {sizes}, stream.handle, stream.arguments, 0)")
    return "\n    ".join(["def launch(stream, *operands):", *lines])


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
        self.device, self._index = device, device.index
        self.properties = properties_of(device)
        self._functions: dict[str, Any] = {}
        # For each sequence of functions and operands, the code that launches them, and their packers.
        self._templates: dict[tuple[Any, ...], tuple[Any, list[Any]]] = {}
        self._idle: list[Stream] = []  # each call takes one, since the driver lets other threads run
        self._current_device, self._current_stream, self.empty_strided = torch_internals.cuda_bindings()
        self._launch_kernel, self._set_device = self._driver_calls()

    def _driver_calls(self) -> tuple[Callable[..., None], Callable[[int], None]]:
        """`cuLaunchKernel` and `cudaSetDevice`. A `RawKernel` would make an object of each argument first."""
        cuda = nvrtc.cupy().cuda
        return cuda.driver.launchKernel, cuda.runtime.setDevice

    def load(self, kernels: Iterable[CudaKernel]) -> None:
        missing = {kernel.name: kernel for kernel in kernels if kernel.name not in self._functions}
        if missing:
            self._functions.update(zip(missing, self._loaded_functions(list(missing.values())), strict=True))

    def _loaded_functions(self, kernels: Sequence[CudaKernel]) -> list[Any]:
        cupy = nvrtc.cupy()
        paths = nvrtc.cubins([joined_source([kernel]) for kernel in kernels], self.properties.architecture)
        with torch.cuda.device(self.device):
            self._set_device(self._index)
            return [
                cupy.RawModule(path=str(path)).get_function(kernel.name).kernel
                for kernel, path in zip(kernels, paths, strict=True)
            ]

    def _handle(self, kernel: CudaKernel) -> Any:
        return self._functions[kernel.name].ptr

    def bind(self, kernels: Sequence[CudaKernel], unaligned: Callable[..., None]) -> Callable[..., None]:
        """A function of a stream and a step's operands, which launches the loaded `kernels` or calls `unaligned`."""
        namespace: dict[str, Any] = {"launch_kernel": self._launch_kernel, "unaligned": unaligned}
        key = tuple([(kernel.name, kernel.parameters) for kernel in kernels])
        if (template := self._templates.get(key)) is None:
            code = compile(_launch_source(kernels), "<functrace launch>", "exec")
            template = self._templates[key] = code, [(_packer(x), _argument_packer(x)) for x in kernels]
        code, packers = template
        for n, (kernel, (pack, pack_arguments)) in enumerate(zip(kernels, packers, strict=True)):
            namespace[f"function{n}"], namespace[f"pack{n}"] = self._handle(kernel), pack
            namespace[f"blocks{n}"] = kernel.blocks
            namespace[f"arguments{n}"] = pack_arguments(*[each.value for each in kernel.arguments])
        exec(code, namespace)
        return namespace.pop("launch")

    def run(self, function: Callable[..., Result], operands: Sequence[Any]) -> Result:
        """`function(stream, *operands)` on this device and torch's current stream, which a graph capture switches."""
        index = self._index
        if self._current_device() != index:
            with torch.cuda.device(index):
                return self.run(function, operands)
        self._set_device(
            index
        )  # the driver needs a current context, and torch may not have given this thread one
        try:
            stream = self._idle.pop()
        except IndexError:
            stream = Stream()
        stream.handle = self._current_stream(index)
        result = function(stream, *operands)
        self._idle.append(stream)
        return result

    def pinned_zeros(self, count: int) -> torch.Tensor:
        """Host memory that kernels can write to by the same address."""
        return torch.zeros(count, dtype=torch.int64, device="cpu", pin_memory=True)

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.device)

    def is_capturing(self) -> bool:
        with torch.cuda.device(self.device):
            return torch.cuda.is_current_stream_capturing()
