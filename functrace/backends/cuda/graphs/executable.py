"""A program that is replayed as a CUDA graph whenever its operands are where they were at the capture."""

from __future__ import annotations

import functools
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from functrace import torch_internals
from functrace.backends.cuda.backend import CudaBackend
from functrace.backends.cuda.device import Stream
from functrace.backends.cuda.failures import is_debugging
from functrace.backends.cuda.graphs.capture import LOCK, Pool
from functrace.backends.cuda.graphs.draws import Fixed
from functrace.backends.cuda.graphs.graph import Graph, Numbers, bits_of
from functrace.backends.cuda.graphs.obstacles import (
    Obstacle,
    devices_of,
    obstacle_in_device_part,
    obstacle_in_host_part,
)
from functrace.backends.cuda.graphs.parts import Parts, divided
from functrace.backends.driver import Executable
from functrace.backends.interface import NOTHING, Overwritten, ResultStrides
from functrace.ir import CPU, Effect, Program
from functrace.ir.origin import user_location
from functrace.ir.random_state import generators_of
from functrace.ir.strides import Strides, contiguous_strides

# (program, operands' strides, results' strides, what it may overwrite) -> an executable that uses no graph
Compile = Callable[[Program, Sequence[Strides], ResultStrides, Overwritten], Executable]
# A capture has paid for itself after this many replays for each call that it was put off by.
_PRICE = 64
# It is worth a warning once this many calls in a row have each had other fixed values.
_MOST_CHANGES = 4
_CHANGING = (
    "a number that it passes to a loop, a branch or an opaque operator keeps changing. Pass a CUDA tensor"
)
_data_ptr = torch.Tensor.data_ptr


def warn_uncaptured(program: Program, obstacle: Obstacle) -> None:
    file, line, _ = obstacle.location or user_location() or ("<unknown>", 0, "")
    message = f"jit runs `{program.name}` without a CUDA graph, because {obstacle.cause}."
    warnings.warn_explicit(message, RuntimeWarning, file, line)


class _Warm(threading.local):
    """Whether this thread has run a program. cuBLAS and cuDNN cannot make its handles during a capture."""

    is_set = False


class _Replayer:
    """Runs the device's part of a program, and decides when to capture it."""

    def __init__(self, program: Program, executable: Executable, backend: CudaBackend, parts: Parts) -> None:
        self._program, self._executable, self._failures = program, executable, backend.failures
        self.gpu = backend.gpu_for(*set[torch.device]().union(*map(devices_of, program.equations)))
        self._number_types = [x.dtype for x in program.inputs[len(parts.tensors) :][: len(parts.numbers)]]
        self._generators = [
            x for x in generators_of(program.equations) if isinstance(x, torch.Generator) and x.device != CPU
        ]
        self._graph: Graph | None = None
        self._captured_with: Any = None  # the settings and the fixed values
        self._moving: set[int] = set()  # the tensors whose address has kept changing
        self._last_addresses: list[int] = []
        self._last_with: Any = None
        self._warm = _Warm()
        self._misses = self._changes = 0
        self._patience = 1  # the misses before a capture. It doubles, so captures are logarithmic in calls.
        self.has_failed = self._has_warned = False

    def __call__(
        self,
        stream: Stream,
        tensors: list[torch.Tensor],
        numbers: list[Any],
        fixed: list[torch.Tensor],
        *hook: Any,
    ) -> list[torch.Tensor]:
        """`hook` is the function to call before the first write in place, if there may be one."""
        device = self.gpu.device
        if torch.cuda.is_current_stream_capturing():
            # The caller's graph takes the launches, and the numbers by value.
            pairs = zip(numbers, self._number_types, strict=True)
            filled = [torch.full((), number, dtype=dtype, device=device) for number, dtype in pairs]
            return self._executable(*tensors, *filled, *fixed, *hook)
        results, on_host = None, Fixed(fixed, device)
        with LOCK:
            if graph := self._graph_for(tensors, on_host, len(hook)):
                with on_host.during_replay():
                    results = graph.replay(stream.handle, tensors, numbers, *hook)
        if results is None:
            uploaded = Numbers(self._number_types, self.gpu)
            uploaded.upload(numbers)
            results = self._executable(*tensors, *uploaded.tensors, *fixed, *hook)
            self._warm.is_set = True
        elif Effect.CHECK in self._program.effects and is_debugging():
            self._failures.wait()
        return results

    def _graph_for(self, tensors: list[torch.Tensor], fixed: Fixed, hooks: int) -> Graph | None:
        addresses = list(map(_data_ptr, tensors))
        given = torch_internals.kernel_settings(), bits_of(fixed.values)
        last_addresses, is_steady = self._last_addresses, given == self._last_with
        self._last_addresses, self._last_with = addresses, given
        self._changes = 0 if is_steady else self._changes + 1
        if self._graph and given == self._captured_with and self._graph.fits(addresses):
            return self._graph
        if self._misses:  # a tensor that is replaced just once is soon used in place again
            pairs = enumerate(zip(addresses, last_addresses, strict=True))
            self._moving.update(position for position, (now, before) in pairs if now != before)
        elif self._graph and self._graph.replays >= _PRICE * self._patience:
            self._patience = 1
        self._misses += 1
        if fixed.values and self._changes >= _MOST_CHANGES and not self._has_warned:
            self._has_warned = True
            warn_uncaptured(self._program, Obstacle(_CHANGING))
        if self._misses <= self._patience or not is_steady or not self._warm.is_set or self.has_failed:
            return None
        self._capture(tensors, fixed, [lambda: None] * hooks)
        self._captured_with, self._misses, self._patience = given, 0, 2 * self._patience
        return self._graph

    def _capture(self, tensors: list[torch.Tensor], fixed: Fixed, hooks: list[Any]) -> None:
        try:
            pool = Pool.of(self.gpu.device)
            self._graph = None  # so that the new one can have its memory
            self._graph = Graph(
                self.gpu,
                pool,
                self._executable,
                tensors,
                self._number_types,
                fixed,
                hooks,
                self._moving,
                self._generators,
            )
        except Exception as error:
            self._graph, self.has_failed = None, True
            warn_uncaptured(self._program, Obstacle(f"the capture failed: {str(error).strip().rstrip('.')}"))


def _device_executable(
    parts: Parts,
    strides: list[Strides],
    results: Sequence[Strides | None],
    overwritten: Overwritten,
    compile: Compile,
) -> Executable:
    """`strides` are those of the values. Donation would gain nothing, since results are copied out of the graph."""
    first = len(strides)
    numbered = {position: index for index, position in enumerate(parts.tensors)}
    written = parts.results[len(parts.results) - len(overwritten.targets) :]
    targets = [
        None if target is None else numbered.get(target)
        for target, position in zip(overwritten.targets, written, strict=True)
        if position >= first
    ]
    return compile(
        parts.device,
        [
            *(strides[i] for i in parts.tensors),
            *[()] * len(parts.numbers),
            *(strides[i] for i in parts.fixed),
        ],
        tuple(x for x, position in zip(results, parts.results, strict=True) if position >= first),
        Overwritten((), tuple(targets)),
    )


def graph_executable(
    program: Program,
    strides: Sequence[Strides],
    results: ResultStrides,
    overwritten: Overwritten,
    backend: CudaBackend,
    compile: Compile,
) -> Executable | Obstacle:
    parts = divided(program, [target for target in overwritten.targets if target is not None])
    if obstacle := obstacle_in_host_part(parts.host) or obstacle_in_device_part(parts.device):
        return obstacle
    if not parts.device.equations:
        return Obstacle("it computes nothing on a GPU")
    wanted = results or [contiguous_strides(x.shape) for x in program.outputs]
    count = len(program.inputs)
    laid_out: list[Any] = [*strides, *(contiguous_strides(x.shape) for x in parts.host.outputs)]
    for position, result in zip(parts.results, wanted, strict=True):
        if position < len(laid_out):
            laid_out[position] = result
    host = None
    if parts.host.equations or parts.host.outputs:
        host = compile(
            parts.host, [strides[i] for i in parts.host_operands], tuple(laid_out[count:]), NOTHING
        )
    device = _device_executable(parts, laid_out, wanted, overwritten, compile)
    replayer = _Replayer(parts.device, device, backend, parts)
    plain = functools.cache(lambda: compile(program, strides, results, overwritten))

    def execute(*operands: Any) -> list[torch.Tensor]:
        if replayer.has_failed:
            return plain()(*operands)
        backend.failures.poll()
        values = list(operands[:count])
        if host:
            values += host(*[values[i] for i in parts.host_operands])
        tensors, fixed = [values[i] for i in parts.tensors], [values[i] for i in parts.fixed]
        numbers = [values[i].item() for i in parts.numbers]
        values += replayer.gpu.run(replayer, (tensors, numbers, fixed, *operands[count:]))
        return [values[i] for i in parts.results]

    return execute
