"""Launches a kernel through the real `Gpu` and the real CuPy, and prints what would reach CUDA's driver.

CuPy's Cython modules call each other through capsules, which are replaced here before the callers are
imported. So this needs a process of its own, and the pinned version of CuPy.
"""

import contextlib
import ctypes
import json
import os
import types
from ctypes import c_int, c_ssize_t, c_uint, c_void_p, py_object
from pathlib import Path

import torch
from cupy_backends.cuda.api import driver, runtime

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
events, callbacks = [], []
state = types.SimpleNamespace(device=0, stream=0)


def replace(module, name, result, *arguments):
    def install(function):
        capsule_name, new_capsule = ctypes.pythonapi.PyCapsule_GetName, ctypes.pythonapi.PyCapsule_New
        capsule_name.restype, capsule_name.argtypes = c_void_p, [py_object]
        new_capsule.restype, new_capsule.argtypes = py_object, [c_void_p] * 3
        callback, original = ctypes.PYFUNCTYPE(result, *arguments)(function), module.__pyx_capi__[name]
        callbacks.append((callback, original))
        module.__pyx_capi__[name] = new_capsule(callback, capsule_name(original), None)

    return install


@replace(driver, "moduleLoad", c_ssize_t, py_object)
def load(path):
    events.append(["load", state.device, Path(path).read_bytes()[1:4].decode()])
    return 1


@replace(driver, "launchKernel", py_object, c_ssize_t, *[c_uint] * 7, c_ssize_t, ctypes.POINTER(c_void_p))
def launch(function, *rest):
    *sizes, stream, addresses = rest
    arguments = [type.from_address(addresses[i]).value for i, type in enumerate(C_TYPES)]
    events.append(["launch", state.device, sizes, stream, arguments])


replace(driver, "moduleGetFunction", c_ssize_t)(lambda: 2)
replace(driver, "moduleUnload", py_object)(lambda: None)
replace(runtime, "getDevice", c_int)(lambda: state.device)
replace(runtime, "getDeviceCount", c_int)(lambda: 2)
replace(runtime, "_ensure_context", py_object)(lambda: None)


@contextlib.contextmanager
def on_device(device):
    previous, state.device = state.device, device.index
    yield
    state.device = previous


def main():
    import cupy

    cupy.cuda.runtime.setDevice = lambda index: None
    torch.cuda.device, torch.cuda.current_device = on_device, lambda: state.device
    torch.cuda.current_stream = lambda device: types.SimpleNamespace(cuda_stream=state.stream)
    torch.cuda.is_available = lambda: False
    x = torch.zeros(8)[1:]
    parameters = [Parameter("b0", 0, x.dtype, "written")]
    parameters += [Parameter(f"b{i}", i, scalar.dtype, "value") for i, scalar in enumerate(SCALARS, 1)]
    kernel = cuda_kernel("probe", CudaLibrary(90), parameters, ["*b0 = b1 + b2 + b3 + b4;"], 70000, 128)
    launcher = Launcher(Gpu(torch.device("cuda", 1)), [kernel])
    for state.stream in (0, 2**40 + 8):
        launcher(x, *SCALARS)
    print(json.dumps({"events": events, "address": x.data_ptr(), "device": state.device}), flush=True)


if __name__ == "__main__":
    main()
    os._exit(0)  # CuPy would call the callbacks while Python is shutting down
