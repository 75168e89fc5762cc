"""Compiling CUDA source with the host's C++ compiler, and launching it as CUDA's driver would."""

import ctypes
import functools
import os
import re
import shlex
import struct
import subprocess
import tempfile
from pathlib import Path

from functrace.backends import cache

ORDERS = ("forward", "reversed", "shuffled")
_FOLDER = Path(__file__).parent
_FLAGS = "-std=c++17 -ffp-contract=off -fno-strict-aliasing -fno-exceptions"
# Every load and store calls a hook in runtime.cpp, and no sanitizer library is linked.
_INSTRUMENTED = """-O0 -nostdlib -fsanitize=kernel-address,bounds,signed-integer-overflow --param asan-stack=0
--param asan-globals=0 --param asan-instrumentation-with-call-threshold=0"""
_PTX = re.compile(r'asm \("([\w.]+) [^"]*" : "=\w"\((\w+)\) : (.*?)\);')


class Fault(AssertionError):
    """What would be undefined on a GPU, or would kill its context."""


def built(source, flags):
    """The path of a shared library."""
    command = [*shlex.split(os.environ.get("CXX", "g++")), "-shared", "-fPIC", "-pipe", "-w", *flags.split()]
    key = cache.key_of(*command, source)
    if cache.find(key) is None:
        with tempfile.TemporaryDirectory(dir=cache.folder()) as folder:
            file = Path(folder, "library")
            done = subprocess.run(
                [*command, "-x", "c++", "-", "-o", file], input=source, text=True, capture_output=True
            )
            assert done.returncode == 0, done.stderr
            cache.add(file, [key])
    return str(cache.find(key))


def _library(source, flags, mode=ctypes.DEFAULT_MODE):
    return ctypes.CDLL(built(source, f"{_FLAGS} {flags}"), mode)


@functools.cache
def runtime():
    library = _library((_FOLDER / "runtime.cpp").read_text(), "-O2", ctypes.RTLD_GLOBAL)
    library.launch.restype = ctypes.c_char_p
    library.launch.argtypes = [*[ctypes.c_void_p] * 3, *[ctypes.c_longlong] * 2, *[ctypes.c_int] * 3]
    return library


def _as_call(ptx):
    operands = re.sub(r'"\w"', "", ptx[3])
    return f"{ptx[2]} = {ptx[1].replace('.', '_')}({operands});"


def _packed(argument):
    return argument.ljust(8, b"\0") + struct.pack("q", len(argument))


class Module:
    def __init__(self, source):
        runtime()
        names = re.findall(r"__launch_bounds__\(\d+\) (\w+)", source)
        entries = "".join(f"ENTRY({name})\n" for name in names)
        header = (_FOLDER / "cuda.h").read_text()
        self._library = _library(header + _PTX.sub(_as_call, source) + entries, _INSTRUMENTED)
        bodies = source.split("__global__")[1:]
        self._cooperates = {
            name: bool(re.search("_reduce<|__syncthreads|__shfl", body))
            for name, body in zip(names, bodies, strict=True)
        }

    def launch(self, name, blocks, threads, arguments, ranges, order="forward", first_block=0):
        """`arguments` are bytes. `ranges` are the (start, end, writable) of all that the kernel may touch."""
        assert 0 < blocks < 2**31 and 0 < threads <= 1024 and threads % 32 == 0
        bounds = (ctypes.c_size_t * 2).in_dll(self._library, "statics")
        for variable, value in zip(("statics_start", "statics_end"), bounds, strict=True):
            ctypes.c_size_t.in_dll(runtime(), variable).value = value
        message = runtime().launch(
            ctypes.cast(self._library[f"run_{name}"], ctypes.c_void_p),
            b"".join(map(_packed, arguments)) + bytes(16),
            b"".join(struct.pack("3Q", *each) for each in (*ranges, (0, 0, 0))),
            first_block,
            blocks,
            threads,
            ORDERS.index(order),
            self._cooperates[name],
        )
        if message:
            raise Fault(f"{name}: {message.decode()}")


def bytes_read():
    """From global memory, by all launches so far."""
    return ctypes.c_ulonglong.in_dll(runtime(), "bytes_read").value
