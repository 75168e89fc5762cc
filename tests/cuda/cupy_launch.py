"""Launches a kernel through the real `Gpu` and the real CuPy, and prints what reaches a stub of CUDA's driver.

It needs a process of its own.
"""

import contextlib
import ctypes
import json
import os
from ctypes import POINTER, c_char_p, c_int, c_ssize_t, c_uint, c_void_p
from pathlib import Path

import torch

from benchmarks.stubs import stub_cupy
from functrace.backends.cuda.device import Gpu
from functrace.backends.cuda.launcher import Launcher
from functrace.backends.cuda.library import CudaLibrary
from functrace.backends.cuda.source import Parameter, cuda_kernel

SCALARS = [
    torch.tensor(1.5, dtype=torch.float16),
    torch.tensor(0.1).double(),
    torch.tensor(True),
    torch.tensor(-(2**40)),
]
C_TYPES = [c_void_p, ctypes.c_float, ctypes.c_double, c_int, ctypes.c_longlong]
driver, events, streams = stub_cupy(), [], [0, 2**40 + 8]
device = c_int.in_dll(driver, "device")


@ctypes.CFUNCTYPE(None, c_char_p)
def on_load(path):
    events.append(["load", device.value, Path(path.decode()).read_bytes()[1:4].decode()])


@ctypes.CFUNCTYPE(None, POINTER(c_uint), c_ssize_t, POINTER(c_void_p))
def on_launch(sizes, stream, addresses):
    arguments = [type.from_address(addresses[i]).value for i, type in enumerate(C_TYPES)]
    events.append(["launch", device.value, sizes[:7], stream, arguments])


@contextlib.contextmanager
def on_device(chosen):
    previous, device.value = device.value, getattr(chosen, "index", chosen)
    yield
    device.value = previous


def main():
    for name, callback in (("on_load", on_load), ("on_launch", on_launch)):
        c_void_p.in_dll(driver, name).value = ctypes.cast(callback, c_void_p).value
    torch.cuda.device, torch.cuda.is_available = on_device, lambda: False
    torch._C._cuda_getDevice = lambda: device.value
    torch._C._cuda_getCurrentRawStream = lambda index: streams.pop(0)
    x = torch.zeros(8)[1:]
    parameters = [Parameter("b0", 0, x.dtype, "written")]
    parameters += [Parameter(f"b{i}", i, scalar.dtype, "value") for i, scalar in enumerate(SCALARS, 1)]
    kernel = cuda_kernel("probe", CudaLibrary(90), parameters, ["*b0 = b1 + b2 + b3 + b4;"], 70000, 128)
    launcher = Launcher(Gpu(torch.device("cuda", 1)), [kernel])
    while streams:
        launcher(x, *SCALARS)
    print(json.dumps({"events": events, "address": x.data_ptr(), "device": device.value}), flush=True)


if __name__ == "__main__":
    main()
    os._exit(0)  # CuPy would unload its modules while Python is shutting down
