"""What this processor and this build of torch offer to kernels."""

from __future__ import annotations

import ctypes
import functools
from pathlib import Path
from typing import NamedTuple

import torch


class Simd(NamedTuple):
    nbytes: int
    tags: tuple[str, ...]
    flags: tuple[str, ...]


_AVX2 = ("-mavx2", "-mfma", "-mf16c")
_LEVELS = {
    "AVX512": Simd(64, ("x86", "avx512"), (*_AVX2, "-mavx512f", "-mavx512dq", "-mavx512vl", "-mavx512bw")),
    "AVX2": Simd(32, ("x86",), _AVX2),
}


@functools.cache
def simd() -> Simd:
    """The instruction set that torch's own kernels use, so ATEN_CPU_CAPABILITY governs both."""
    return _LEVELS.get(torch.backends.cpu.get_cpu_capability(), Simd(16, (), ()))


@functools.cache
def torch_symbol(name: str) -> int | None:
    """The address of a function, such as SLEEF's or BLAS's, if torch's CPU library exports it."""
    for path in Path(torch.__file__).with_name("lib").glob("libtorch_cpu.*"):
        try:
            return ctypes.cast(ctypes.CDLL(str(path))[name], ctypes.c_void_p).value
        except (OSError, AttributeError):
            continue
    return None


@functools.cache
def blas_is_narrow() -> bool:
    """Whether torch multiplies matrices with code that is not made for the processor, as MKL does on AMD."""
    if "x86" not in simd().tags or not torch.backends.mkl.is_available():
        return False
    try:
        with open("/proc/cpuinfo") as info:
            return "AuthenticAMD" in info.read(256)
    except OSError:
        return False
