"""A GPU that does nothing and takes no time, under the real torch and the real CuPy. Both stubs are for good."""

import ctypes
import hashlib
import os
import shlex
import subprocess
from ctypes import c_void_p, py_object
from pathlib import Path

from functrace.backends import cache


def library(name, compiler, flags):
    source = Path(__file__).with_name(name)
    command = [*shlex.split(compiler), "-shared", "-fPIC", "-O2", "-w", str(source), *flags]
    key = cache.key_of(compiler, *flags, hashlib.sha256(source.read_bytes()).hexdigest())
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
