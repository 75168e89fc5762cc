"""Loading kernels, and calling lists of them through runtime.c."""

from __future__ import annotations

import ctypes
import functools
import os
import struct
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from functrace.backends.cpu import host
from functrace.backends.cpu.callbacks import Callback, dispatcher
from functrace.backends.cpu.codegen import CpuKernel, joined_source
from functrace.backends.cpu.toolchain import Toolchain, Unit
from functrace.backends.driver import reported_error
from functrace.errors import BackendError
from functrace.ir import Equation
from functrace.ir.substitution import evaluator, is_symbolic

# Starting the compiler takes about as long as compiling this much source does.
_SOURCE_PER_PROCESS = 3000
# As in runtime.c. A positive failure is the number of a check.
_POOL_FAILED = -3
_PYTHON_FUNCTIONS = (
    *("PyEval_SaveThread", "PyEval_RestoreThread", "PyErr_CheckSignals"),
    *("PyBytes_FromStringAndSize", "PyObject_CallFunction", "Py_DecRef"),
)


def address_of(library: ctypes.CDLL, name: str) -> int:
    return ctypes.cast(library[name], ctypes.c_void_p).value or 0


def load_kernels(toolchain: Toolchain, kernels: Iterable[CpuKernel]) -> dict[str, ctypes.CDLL]:
    """The library of each kernel, by name. Those not in the cache are compiled together, in a file per core."""
    distinct = {kernel.name: kernel for kernel in kernels}
    keys = {name: toolchain.key(kernel.source) for name, kernel in distinct.items()}
    libraries = {name: library for name, key in keys.items() if (library := toolchain.load(key, name))}
    missing = sorted(
        (k for name, k in distinct.items() if name not in libraries), key=lambda k: -len(k.functions)
    )
    if missing:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        count = min(
            cores, len(missing), 1 + sum(len(kernel.functions) for kernel in missing) // _SOURCE_PER_PROCESS
        )
        files: list[list[CpuKernel]] = [[] for _ in range(count)]
        for kernel in missing:
            min(files, key=lambda file: sum(len(other.functions) for other in file)).append(kernel)
        units = [Unit(joined_source(file), [keys[kernel.name] for kernel in file]) for file in files]
        for file, library in zip(files, toolchain.build(units), strict=True):
            libraries.update({kernel.name: library for kernel in file})
    for name, kernel in distinct.items():
        for pointer, address in kernel.imports.items():
            ctypes.c_void_p.in_dll(libraries[name], pointer).value = address
    return libraries


class Pointer(NamedTuple):
    """An argument of a step: a byte offset from the address that a call puts in `slot`, or from one that moves."""

    slot: int | Cursor
    offset: int = 0

    def plus(self, nbytes: int) -> Pointer:
        return Pointer(self.slot, self.offset + nbytes)


class Cursor(NamedTuple):
    """An address that is `even` or `odd` on each trip of a loop, plus `step` bytes for each trip so far."""

    # The loop's list of the arguments that use its cursors, each with its position.
    moves: list[tuple[int, Pointer]]
    even: Pointer
    odd: Pointer
    step: int = 0


class _Failure(ctypes.Structure):
    _fields_ = (("check", ctypes.c_int64), ("whole", ctypes.c_int64), ("real", ctypes.c_double))


class Steps:
    """A list of native steps, in the format that runtime.c describes."""

    def __init__(self, toolchain: Toolchain, libraries: Mapping[str, ctypes.CDLL]) -> None:
        self.toolchain, self.libraries = toolchain, libraries
        self._runtime = toolchain.runtime
        self._code: list[int | Steps] = []
        self._links: list[int] = []
        # Objects that must stay alive, because the steps hold their addresses.
        self.referents: list[object] = []
        self.checks: list[Equation] = []
        self.callbacks: list[Callback] = []

    def nested(self) -> Steps:
        """A list with slots of its own, whose checks are numbered among these."""
        steps = Steps(self.toolchain, self.libraries)
        steps.checks, steps.referents = self.checks, self.referents
        return steps

    def _write(self, arguments: Iterable[Pointer | int | Steps]) -> None:
        for argument in arguments:
            if isinstance(argument, Pointer):
                if isinstance(argument.slot, Cursor):
                    argument.slot.moves.append((len(self._code), argument))
                elif argument.slot:
                    self._links += (len(self._code), argument.slot)
            self._code.append(argument.offset if isinstance(argument, Pointer) else argument)

    def add(self, function: str, arguments: Sequence[Pointer | int | Steps]) -> None:
        """Nested steps are passed as the address of their code."""
        self._write([address_of(self._runtime, function), 2 + len(arguments), *arguments])

    def add_control(
        self,
        function: str,
        arguments: Sequence[Pointer | int],
        bodies: Sequence[Callable[[], None]],
        moves: Sequence[tuple[int, Pointer]],
    ) -> None:
        """A `Control` of runtime.c. Each of `bodies` adds its steps to this list, which fills in `moves`."""
        code, start, positions = self._code, len(self._code), []
        self.add(function, [0, 0, 0, *arguments])
        for add_body in bodies:
            positions.append(len(code) - start)
            add_body()
            code.append(0)
        code[start + 2 : start + 5] = positions[0], positions[-1], len(code) - start
        for position, (cursor, offset) in moves:
            assert isinstance(cursor, Cursor)
            self._write([position - start, cursor.even.plus(offset), cursor.odd.plus(offset), cursor.step])
        code[start + 1] = len(code) - start

    def launch(
        self, kernel: CpuKernel, buffers: Sequence[Pointer | int | Steps], checks: Sequence[Equation] = ()
    ) -> None:
        library = self.libraries.get(kernel.name, self.toolchain.runtime)
        combine = address_of(library, f"{kernel.name}_combine") if kernel.combines else 0
        sizes = (kernel.trips, kernel.max_threads, kernel.work_bytes)
        self.add(
            "ft_launch",
            [address_of(library, kernel.name), combine, *sizes, len(self.checks), *buffers, *kernel.settings],
        )
        self.checks += checks

    def call_back(self, callback: Callback, addresses: Sequence[Pointer]) -> None:
        self.add("ft_call_back", [len(self.callbacks), *addresses])
        self.callbacks.append(callback)

    @property
    def is_symbolic(self) -> bool:
        nested = (x for x in self._code if type(x) is Steps)
        return is_symbolic([self._code, self.callbacks]) or any(x.is_symbolic for x in nested)

    @functools.cached_property
    def _template(self) -> tuple[Callable[[], list[Any]], list[tuple[int, Steps]]]:
        """Once all steps are added: what gives the code for the call at hand, and where the nested steps are."""
        code = [len(self._code) + 1, len(self._links) // 2, *self._code, 0, *self._links]
        return evaluator(code), [(i, x) for i, x in enumerate(code) if type(x) is Steps]

    def _encoded(self, nested: list[Any]) -> bytes:
        """With the sizes of the call at hand. It holds the addresses of the buffers that it adds to `nested`."""
        current, inner = self._template
        numbers = current().copy()
        for position, steps in inner:
            nested.append(ctypes.create_string_buffer(steps._encoded(nested)))
            numbers[position] = ctypes.addressof(nested[-1])
        return struct.pack(f"{len(numbers)}q", *numbers)

    def callable(self, slot_count: int) -> Any:
        """A function of the addresses for slots 1 and up, which runs the steps.

        If there are callbacks, it takes tensors in place of the addresses.
        """
        nested: list[Any] = []
        code, pack = self._encoded(nested), struct.Struct(f"{slot_count + 1}Q").pack
        run, last_failure = _entry_points(self._runtime)
        threads, callbacks = torch.get_num_threads, evaluator(self.callbacks)()

        def call(*addresses: int) -> None:
            if run(code, pack(0, *addresses), threads()):
                raise _error(last_failure().contents, self.checks)

        def call_with_callbacks(*tensors: torch.Tensor) -> None:
            constants = [x for x in self.referents if isinstance(x, torch.Tensor)]
            dispatch = dispatcher(callbacks, [*tensors, *constants])
            if run(code, pack(id(dispatch), *[x.data_ptr() for x in tensors]), threads()):
                raise _error(last_failure().contents, self.checks)

        function = call_with_callbacks if callbacks else call
        vars(function)["referents"] = nested
        return function


@functools.cache
def _parallel_for() -> int | None:
    address = host.torch_symbol("torch_parallel_for")
    if address is None:
        message = (
            "functrace cannot find torch_parallel_for in this build of torch, so kernels run on one thread."
        )
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return address


@functools.cache
def _entry_points(runtime: ctypes.CDLL) -> tuple[Any, Any]:
    """`ft_run` releases Python's lock itself, so that a long loop can take it back to look for Ctrl-C."""
    table = (ctypes.c_void_p * len(_PYTHON_FUNCTIONS)).in_dll(runtime, "ft_python")
    table[:] = [address_of(ctypes.pythonapi, name) for name in _PYTHON_FUNCTIONS]
    ctypes.c_void_p.in_dll(runtime, "ft_parallel_for").value = _parallel_for()
    with_lock = ctypes.PyDLL("", handle=runtime._handle)
    with_lock.ft_last_failure.restype = ctypes.POINTER(_Failure)
    return with_lock.ft_run, with_lock.ft_last_failure


def _error(failure: _Failure, checks: Sequence[Equation]) -> Exception:
    if failure.check == _POOL_FAILED:
        return BackendError("torch could not run a kernel on its threads.")
    if failure.check < 0:
        return MemoryError("functrace could not allocate a kernel's working memory")
    return reported_error(checks[failure.check - 1], failure.whole, failure.real)
