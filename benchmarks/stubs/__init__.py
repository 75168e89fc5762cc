"""A GPU that does nothing and takes no time, under the real torch and the real CuPy. Neither stub can be undone."""

import ctypes
import hashlib
import os
import shlex
import subprocess
import types
import warnings
from ctypes import c_void_p, py_object
from pathlib import Path

import torch

from functrace.backends import cache


def library(name, compiler, flags):
    source = Path(__file__).with_name(name)
    command = [*shlex.split(compiler), "-shared", "-fPIC", "-O2", "-w", str(source), *flags]
    key = cache.key_of(torch.__version__, compiler, *flags, hashlib.sha256(source.read_bytes()).hexdigest())
    if cache.find(key) is None:
        with cache.workspace() as folder:
            subprocess.run([*command, "-o", folder / "library"], check=True)
            cache.add(folder / "library", [key])
    return ctypes.PyDLL(str(cache.find(key)))


def stub_cupy():
    """Gives the stub of the driver. It must come before CuPy is imported, and needs the pinned version.

    CuPy has CUDA's runtime linked in. Its Cython modules reach that through capsules, which are replaced here.
    """
    driver = library("libcuda.c", os.environ.get("CC", "cc"), ["-Wl,-soname,libcuda.so.1"])
    from cupy_backends.cuda.api import runtime

    capsule_name, new_capsule = ctypes.pythonapi.PyCapsule_GetName, ctypes.pythonapi.PyCapsule_New
    capsule_name.restype, capsule_name.argtypes = c_void_p, [py_object]
    new_capsule.restype, new_capsule.argtypes = py_object, [c_void_p] * 3
    for name in ("getDevice", "getDeviceCount", "_ensure_context"):
        signature = capsule_name(runtime.__pyx_capi__[name])
        runtime.__pyx_capi__[name] = new_capsule(ctypes.cast(driver[name], c_void_p), signature, None)
    import cupy

    cupy.cuda.runtime.setDevice = int  # any function in C that takes a number
    return driver


class _Stream(torch.Stream):
    cuda_stream = 0


def stub_torch():
    """`device="cuda"` works, as far as `device.cpp` goes. The Python of `torch.cuda` stays torch's own."""
    root = Path(torch.__file__).parent
    flags = ["-std=c++20", f"-I{root}/include", f"-L{root}/lib", "-lc10", "-ltorch_cpu", "-ltorch_python"]
    device = library("device.cpp", os.environ.get("CXX", "g++"), flags)
    with warnings.catch_warnings(action="ignore"):  # that a CUDA build's kernels are overridden
        device.install()
    device.empty_strided_binding.restype = py_object
    torch._C._dynamo.guards._empty_strided_cuda = device.empty_strided_binding()
    # torch::utils::set_requires_device_init(CUDA, false)
    device["_ZN5torch5utils24set_requires_device_initEN3c1010DeviceTypeEb"](1, False)
    # Functions in C, as the real ones are, that give device 0 and its stream 0.
    torch._C._cuda_getDevice = torch._C._cuda_getCurrentRawStream = int
    torch._C._cuda_getCurrentStream = {0: (0, 0, 1)}.get
    h100 = types.SimpleNamespace(
        major=9, minor=0, multi_processor_count=132, max_threads_per_multi_processor=2048
    )
    vars(torch.cuda).update(
        _initialized=True,
        _is_in_bad_fork=bool,
        _exchange_device=int,
        _maybe_exchange_device=int,
        is_current_stream_capturing=bool,
        is_available=lambda: True,
        is_bf16_supported=lambda including_emulation=True: True,
        get_device_properties=lambda device: h100,
        Stream=_Stream,
        default_generators=(torch.Generator(),),
    )
