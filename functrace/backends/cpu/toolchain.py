"""The system's C compiler, and the libraries that it builds."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import shlex
import shutil
import signal
import subprocess
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from functrace.backends import cache
from functrace.backends.cpu import host
from functrace.errors import BackendError

# Contraction is off, so that an expression has the same bits wherever it is computed.
_FLAGS = (
    "-O2",
    "-falign-loops=32",  # or the speed of a short loop depends on the code before it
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


@contextlib.contextmanager
def _running(command: Sequence[str]) -> Iterator[subprocess.Popen[str]]:
    """In a process group of its own, so that the compiler's children can be stopped with it."""
    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            if process.returncode is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()


def _open(path: Path) -> ctypes.CDLL:
    """A library that is unloaded with its last user: a process can map only some ten thousand."""
    library = ctypes.CDLL(str(path))
    weakref.finalize(library, ctypes.CDLL(None).dlclose, ctypes.c_void_p(library._handle)).atexit = False
    return library


class Toolchain:
    """A compiler that is known to work, because the runtime has been built with it."""

    def __init__(self, command: Sequence[str]) -> None:
        self._command = (*command, *_FLAGS, *host.simd().flags)
        status = os.stat(command[0])
        # The executable's size and date identify its version, so a warm cache starts no process.
        self._identity = repr(
            (self._command, os.path.realpath(command[0]), status.st_size, status.st_mtime_ns)
        )
        self.runtime = self._runtime()

    def key(self, source: str) -> str:
        return cache.key_of(self._identity, source)

    def load(self, key: str, function: str) -> ctypes.CDLL | None:
        """The cached library for `key`, if there is one and it has `function`."""
        path = cache.find(key)
        try:
            library = None if path is None else _open(path)
        except OSError:
            return None
        return library if hasattr(library, function) else None

    def _runtime(self) -> ctypes.CDLL:
        source = _RUNTIME.read_text()
        keys = [self.key(source)]
        if library := self.load(keys[0], "ft_run"):
            return library
        return self.build([Unit(source, keys)])[0]

    def build(self, units: Sequence[Unit]) -> list[ctypes.CDLL]:
        """Compile the units side by side, cache them, and load them."""
        try:
            with cache.workspace() as folder, contextlib.ExitStack() as running:
                files = [folder / f"{number}.so" for number in range(len(units))]
                processes = []
                for unit, file in zip(units, files, strict=True):
                    source = file.with_suffix(".c")
                    source.write_text(unit.source)
                    command = [*self._command, str(source), "-o", str(file), "-lm"]
                    processes.append(running.enter_context(_running(command)))
                return [self._finish(*job) for job in zip(processes, units, files, strict=True)]
        except subprocess.TimeoutExpired as error:
            message = f"The C compiler {self._command[0]} was stopped after {_TIMEOUT_SECONDS} seconds."
            raise BackendError(f"{message} {_ADVICE}") from error
        except OSError as error:
            advice = "Check the compiler, and the folder that FUNCTRACE_CACHE_DIR names."
            raise BackendError(f"Compiling with {self._command[0]} failed: {error}. {advice}") from error

    def _finish(self, process: subprocess.Popen[str], unit: Unit, file: Path) -> ctypes.CDLL:
        output, _ = process.communicate(timeout=_TIMEOUT_SECONDS)
        if process.returncode:
            raise BackendError(
                f"The C compiler {self._command[0]} failed. {_ADVICE}\n{output[:2000]}".rstrip()
            )
        library = _open(file)
        with contextlib.suppress(OSError):  # a full disk costs only the next process some time
            cache.add(file, unit.keys)
        return library


@functools.cache
def _toolchain(configured: str | None, path: str | None) -> Toolchain | BackendError:
    if not hasattr(os, "killpg"):
        return BackendError("The cpu backend needs a POSIX system, such as Linux, macOS or WSL.")
    try:
        commands = [shlex.split(configured)] if configured else [["cc"], ["gcc"], ["clang"]]
    except ValueError as error:
        return BackendError(f"CC={configured} does not name a compiler: {error}. {_ADVICE}")
    for command in commands:
        if found := shutil.which(command[0], path=path):
            try:
                return Toolchain([os.path.abspath(found), *command[1:]])
            except BackendError as error:
                return error
    return BackendError(f"No C compiler was found{f' at CC={configured}' if configured else ''}. {_ADVICE}")


def current() -> Toolchain:
    """The compiler that CC names, or else the first of cc, gcc and clang."""
    result = _toolchain(os.environ.get("CC", "").strip(), os.environ.get("PATH"))
    if isinstance(result, BackendError):
        raise BackendError(*result.args)
    return result
