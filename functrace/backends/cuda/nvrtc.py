"""Compiling CUDA source to cubins, which needs CuPy and NVRTC but no GPU.

CuPy's own `RawKernel(source)` is no use here: it always flushes denormal floats to zero.
"""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch

from functrace.backends import cache
from functrace.errors import BackendError

# Contraction is off, so that an expression has the same bits wherever it is computed.
_OPTIONS = ("--std=c++17", "--fmad=false", "--ftz=false", "--prec-div=true", "--prec-sqrt=true", "-w")
_MAX_COMPILERS = 8
# If two threads load NVRTC at once, it does not find its builtins.
_loading = threading.Lock()


class Compiled(NamedTuple):
    cubin: bytes
    ptx: str
    log: str  # with each function's registers and spills


def _install_command() -> str:
    major = (torch.version.cuda or "13").split(".")[0]
    return f"pip install cupy-cuda{major}x"


@functools.cache
def _imported() -> Any:
    """CuPy, or why it cannot be used."""
    try:
        import cupy
        from cupy.cuda import nvrtc

        nvrtc.getVersion()
    except Exception as error:  # a missing library surfaces as any of several classes
        return f"{type(error).__name__}: {str(error).strip()}"
    return cupy


def cupy() -> Any:
    with _loading:
        module = _imported()
    if isinstance(module, str):
        raise BackendError(f"The cuda backend needs CuPy and NVRTC ({module}). Run: {_install_command()}.")
    return module


def compile_source(source: str, architecture: int) -> Compiled:
    nvrtc = cupy().cuda.nvrtc
    program = nvrtc.createProgram(source, "functrace.cu", (), ())
    try:
        nvrtc.compileProgram(program, (f"-arch=sm_{architecture}", "--ptxas-options=-v", *_OPTIONS))
        # CuPy takes the last byte of a cubin for a string's terminator, and drops it.
        cubin = nvrtc.getCUBIN(program) + b"\0"
        return Compiled(cubin, nvrtc.getPTX(program).decode(), nvrtc.getProgramLog(program))
    except nvrtc.NVRTCError as error:
        log = nvrtc.getProgramLog(program)
        raise BackendError(f"NVRTC could not compile a kernel for sm_{architecture}:\n{log}") from error
    finally:
        nvrtc.destroyProgram(program)


def _cubin(source: str, architecture: int) -> Path:
    key = cache.key_of(repr((cupy().cuda.nvrtc.getVersion(), architecture, _OPTIONS)), source)
    if (path := cache.find(key)) is None:
        with cache.workspace() as folder:
            file = folder / "cubin"
            file.write_bytes(compile_source(source, architecture).cubin)
            cache.add(file, [key])
        path = cache.find(key)
    if path is None:
        raise BackendError(f"A compiled kernel vanished from {cache.folder()}.")
    return path


def cubins(sources: Sequence[str], architecture: int) -> list[Path]:
    """The cache's file for each source. Those that are missing are compiled side by side."""
    with ThreadPoolExecutor(min(_MAX_COMPILERS, os.cpu_count() or 1)) as pool:
        return list(pool.map(lambda source: _cubin(source, architecture), sources))
