"""The system's C compiler, and the libraries that it builds."""

from __future__ import annotations

import ctypes
import functools
import os
import shlex
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from functrace.backends import cache
from functrace.backends.cpu import host
from functrace.errors import BackendError

# Contraction is off, so that an expression has the same bits wherever it is computed.
_FLAGS = (
    "-O2",
    "-std=gnu11",
    "-shared",
    "-fPIC",
    "-pipe",
    "-w",
    "-Wno-psabi",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fno-strict-aliasing",
    "-fwrapv",
)
_TIMEOUT_SECONDS = 300
_RUNTIME = Path(__file__).with_name("runtime.c")
_ADVICE = "Install gcc or clang, or set CC."


class Unit(NamedTuple):
    """A C file, and the cache keys that its library is to be found under."""

    source: str
    keys: Sequence[str]
    flags: tuple[str, ...] = ()


def _start(command: Sequence[str]) -> subprocess.Popen[str]:
    """In a process group of its own, so that the compiler's children can be stopped with it."""
    return subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,
    )


class Toolchain:
    """A compiler that is known to work, because the runtime has been built with it."""

    def __init__(self, command: Sequence[str]) -> None:
        self._command = (*command, *_FLAGS, *host.simd().flags)
        status = os.stat(command[0])
        # The file stands for the compiler's version: a warm cache then needs no process to be started.
        self._identity = repr(
            (self._command, os.path.realpath(command[0]), status.st_size, status.st_mtime_ns)
        )
        self.runtime = self._runtime()

    def key(self, source: str) -> str:
        return cache.key_of(self._identity, source)

    def load(self, key: str) -> ctypes.CDLL | None:
        path = cache.find(key)
        try:
            return None if path is None else ctypes.CDLL(str(path))
        except OSError:
            return None

    def _runtime(self) -> ctypes.CDLL:
        source = _RUNTIME.read_text()
        keys = [self.key(source)]
        if library := self.load(keys[0]):
            return library
        try:
            # This binds to the OpenMP library that torch has loaded, so there is one pool of threads.
            return self.build([Unit(source, keys, ("-fopenmp",))])[0]
        except BackendError as error:
            if isinstance(error.__cause__, subprocess.TimeoutExpired):
                raise
            return self.build([Unit(source, keys)])[0]

    def build(self, units: Sequence[Unit]) -> list[ctypes.CDLL]:
        """Compile the units side by side, cache them, and load them."""
        processes: list[subprocess.Popen[str]] = []
        try:
            cache.trim(cache.folder())
            with tempfile.TemporaryDirectory(dir=cache.folder()) as folder:
                files = [Path(folder, f"{number}.c") for number in range(len(units))]
                for unit, file in zip(units, files, strict=True):
                    file.write_text(unit.source)
                    command = [
                        *self._command,
                        *unit.flags,
                        str(file),
                        "-o",
                        str(file.with_suffix(".so")),
                        "-lm",
                    ]
                    processes.append(_start(command))
                return [self._finish(*job) for job in zip(processes, units, files, strict=True)]
        except (OSError, subprocess.TimeoutExpired) as error:
            raise BackendError(f"Compiling with {self._command[0]} failed: {error}.") from error
        finally:
            for process in processes:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)
                    process.communicate()

    def _finish(self, process: subprocess.Popen[str], unit: Unit, file: Path) -> ctypes.CDLL:
        output, _ = process.communicate(timeout=_TIMEOUT_SECONDS)
        if process.returncode:
            raise BackendError(
                f"The C compiler {self._command[0]} failed. {_ADVICE}\n{output[:2000]}".rstrip()
            )
        built = file.with_suffix(".so")
        cache.add(built, unit.keys)
        return ctypes.CDLL(str(built))


@functools.cache
def _toolchain(configured: str | None, path: str | None) -> Toolchain | BackendError:
    for command in [shlex.split(configured)] if configured else [["cc"], ["gcc"], ["clang"]]:
        if found := shutil.which(command[0], path=path):
            try:
                return Toolchain([found, *command[1:]])
            except BackendError as error:
                return error
    return BackendError(f"No C compiler was found{f' at CC={configured}' if configured else ''}. {_ADVICE}")


def current() -> Toolchain:
    """The compiler that CC names, or else the first of cc, gcc and clang."""
    result = _toolchain(os.environ.get("CC", "").strip(), os.environ.get("PATH"))
    if isinstance(result, BackendError):
        raise BackendError(*result.args)
    return result
