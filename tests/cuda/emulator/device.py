"""A CUDA device for torch on any machine: `device.cpp`, and what `torch.cuda` says of it."""

import contextlib
import ctypes
import functools
import types
from pathlib import Path
from unittest import mock

import torch

from functrace import torch_internals
from tests.cuda.emulator import arithmetic, attention, cudnn, libraries, operators  # noqa: F401  (stand-ins)
from tests.cuda.emulator.machine import built

DEVICES = 2
H100 = types.SimpleNamespace(
    name="an emulated GPU",
    major=9,
    minor=0,
    multi_processor_count=132,
    max_threads_per_multi_processor=2048,
    total_memory=80 << 30,
)


@functools.cache
def _library():
    root = Path(torch.__file__).parent
    flags = f"-std=c++20 -O0 -I{root}/include -L{root}/lib -Wl,--no-as-needed -lc10 -ltorch_cpu"
    source = "".join(
        Path(__file__).with_name(name).read_text() for name in ("device.cpp", "attention.cpp", "cudnn.cpp")
    )
    return ctypes.PyDLL(built(f"{source}// {torch.__version__}", flags))


def waits():
    """How many of torch's operators would have waited for the device so far."""
    return ctypes.c_longlong.in_dll(_library(), "waits").value


def _exchange_device(index):
    previous = torch._C._accelerator_getDeviceIndex()
    if index >= 0:
        torch._C._accelerator_setDeviceIndex(index)
    return previous if index >= 0 else -1


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, **fields):
        return super().__new__(cls, **fields or {"device": torch.device("cuda", _index(device))})

    @property
    def cuda_stream(self):
        return self.stream_id


def _index(device):
    return torch.cuda._get_device_index(device, optional=True)


def _current_stream(device=None):
    found = torch._C._accelerator_getStream(_index(device))
    return Stream(stream_id=found.stream_id, device_index=found.device_index, device_type=found.device_type)


def _clone_storage(storage):
    """`deepcopy` needs this, and torch's own would ask for CUDA's allocator."""
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).clone().untyped_storage()


def _empty_strided(shape, strides, dtype):
    assert type(shape) is type(strides) is tuple
    if (
        torch.are_deterministic_algorithms_enabled()
        and torch._C._get_deterministic_fill_uninitialized_memory()
    ):
        torch.utils.deterministic.fill_uninitialized_memory = False  # the binding never fills
        try:
            return _empty_strided(shape, strides, dtype)
        finally:
            torch.utils.deterministic.fill_uninitialized_memory = True
    return torch.empty_strided(shape, strides, dtype=dtype, device="cuda")


_BINDINGS = {
    "_cuda_getDevice": torch._C._accelerator_getDeviceIndex,
    "_cuda_setDevice": torch._C._accelerator_setDeviceIndex,
    "_cuda_getCurrentRawStream": lambda index: torch._C._accelerator_getStream(index).stream_id,
    "_cuda_synchronize": lambda: None,
    "_cuda_emptyCache": lambda: None,
}
_MODULE = {
    "_initialized": True,
    "_is_in_bad_fork": lambda: False,
    "_exchange_device": _exchange_device,
    "_maybe_exchange_device": lambda index: _exchange_device(index),  # Dynamo wants two functions
    "is_available": lambda: True,
    "_is_compiled": lambda: True,
    "_cached_device_count": DEVICES,
    "get_device_properties": lambda device=None: H100,
    "is_bf16_supported": lambda including_emulation=True: True,
    "is_current_stream_capturing": lambda: False,
    "Stream": Stream,
    "current_stream": _current_stream,
    "set_stream": torch._C._accelerator_setStream,
}


@contextlib.contextmanager
def virtual_gpu(backward_threads=False):
    """Inside, `device="cuda"` works. Its tensors must not be used afterwards.

    Autograd makes its threads for devices once, so `backward_threads` needs a process that has run no backward pass.
    """
    if torch.cuda.Stream is Stream:  # it is open already
        yield
        return
    library = _library()
    with contextlib.ExitStack() as undo:
        if torch.cuda.is_available():
            torch.cuda.init()  # C++ does that once, and would take the virtual device's start for it
        else:
            undo.enter_context(torch_internals.as_if_initialized("cuda"))
        library.install()
        undo.callback(library.uninstall)
        library.install_attention(True)
        undo.callback(library.install_attention, False)
        generators = tuple(torch.Generator(f"cuda:{index}") for index in range(DEVICES))
        for index, generator in enumerate(generators):
            library.set_default_generator(index, ctypes.c_void_p(generator._cdata))
        undo.enter_context(mock.patch.multiple(torch._C, create=True, **_BINDINGS))
        undo.enter_context(mock.patch.multiple(torch.cuda, default_generators=generators, **_MODULE))
        undo.enter_context(mock.patch.object(torch.UntypedStorage, "clone", _clone_storage))
        undo.enter_context(mock.patch.object(torch._C._dynamo.guards, "_empty_strided_cuda", _empty_strided))
        undo.enter_context(operators.installed(ctypes.c_longlong.in_dll(library, "waits")))
        undo.enter_context(cudnn.installed(library))
        undo.enter_context(torch.autograd.set_multithreading_enabled(backward_threads))
        yield
