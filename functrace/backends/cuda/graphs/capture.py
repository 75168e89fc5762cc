"""Capturing with `torch.cuda.CUDAGraph`, and taking turns to replay."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from functrace import torch_internals
from functrace.ir.builder import collector_paused

Result = TypeVar("Result")
# Held for each capture and each replay with its copies. torch allows one capture at a time, and all the graphs of
# a device share their memory, cuBLAS's workspace and, in torch 2.11, the tensors that hold a generator's state.
LOCK = threading.RLock()
_pools: weakref.WeakValueDictionary[torch.device, Pool] = weakref.WeakValueDictionary()
# torch's allocators go on referring to a graph whose capture has failed.
_failed: list[torch.cuda.CUDAGraph] = []


def _end(graph: torch.cuda.CUDAGraph) -> None:
    try:
        graph.capture_end()
    except RuntimeError:
        _failed.append(graph)
        raise


class Pool:
    """The memory of a device's graphs. Any replay may overwrite all of it, so nothing lasts from one to another."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._side_stream, self._done = torch.cuda.Stream(device), torch.Event(device)
        self._stream: torch.cuda.Stream | None = None  # of the last replay
        self.last_user: object = None
        self._open(())

    def _open(self, generators: Sequence[torch.Generator]) -> None:
        """torch cannot use a pool again once all its graphs are gone, so one that does next to nothing stays."""
        self._handle = torch.cuda.graph_pool_handle()
        self._anchor, _ = self._capture(lambda: torch.zeros(1, device=self.device), generators)

    @staticmethod
    def of(device: torch.device) -> Pool:
        return _pools.get(device) or _pools.setdefault(device, Pool(device))

    def _capture(
        self, function: Callable[[], Result], generators: Sequence[torch.Generator]
    ) -> tuple[torch.cuda.CUDAGraph, Result]:
        # Starting a capture resets the generators' tensors, which a replay may be reading. And memory that the
        # allocator has cached cannot be freed during one.
        torch.cuda.synchronize(self.device)
        torch.cuda.empty_cache()
        # torch's own tensors for a generator must not be inference tensors. Collecting a graph would end the capture.
        with (
            torch.cuda.stream(self._side_stream),
            torch.inference_mode(False),
            torch.no_grad(),
            collector_paused(),
        ):
            graph = torch.cuda.CUDAGraph()
            for generator in generators:
                graph.register_generator_state(generator)
            graph.capture_begin(self._handle, capture_error_mode="thread_local")
            try:
                result = function()
            except BaseException:
                with contextlib.suppress(RuntimeError):  # the function's error says more
                    _end(graph)
                raise
            _end(graph)
        torch.cuda.synchronize(self.device)
        return graph, result

    def capture(
        self, function: Callable[[], Result], generators: Sequence[torch.Generator]
    ) -> tuple[torch.cuda.CUDAGraph, Result]:
        """A graph of `function`, and the result that each replay fills in. It executes nothing."""
        failures = len(_failed)
        try:
            return self._capture(function, generators)
        except BaseException:
            if len(_failed) > failures:
                # That has left the allocator and the generators capturing. Another capture releases the generators.
                torch_internals.stop_allocating_to_pool(self.device.index, self._handle)
                self._open(generators)
            raise

    def begin_turn(self, handle: int) -> None:
        """Make the current stream, whose handle this is, wait for the last replay."""
        if self._stream is None or self._stream.cuda_stream != handle:
            self._stream = torch.cuda.current_stream(self.device)
            self._done.wait(self._stream)

    def end_turn(self) -> None:
        self._done.record(self._stream)
