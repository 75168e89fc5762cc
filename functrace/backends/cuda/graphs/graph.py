"""One captured call, and the copies around its replay."""

from __future__ import annotations

import functools
import itertools
import marshal
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from functrace import torch_internals
from functrace.backends.cuda.device import Gpu
from functrace.backends.cuda.graphs.capture import Pool
from functrace.backends.cuda.graphs.draws import Fixed, absolute
from functrace.backends.driver import Executable
from functrace.ir.strides import has_distinct_elements, span


def _allocator(gpu: Gpu, model: torch.Tensor) -> Callable[[], torch.Tensor]:
    """Not `torch.empty`: in deterministic mode that fills the memory, and a graph would do so on each replay."""
    return functools.partial(gpu.empty_strided, tuple(model.shape), model.stride(), model.dtype)


def _memory_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_strided((span(tuple(tensor.shape), tensor.stride()),), (1,))


class _Copier:
    """Copies between lists of tensors that are laid out as `models` are, with few launches."""

    def __init__(self, models: Sequence[torch.Tensor]) -> None:
        self._overlapping = [
            i
            for i, x in enumerate(models)
            if x.numel() and not has_distinct_elements(tuple(x.shape), x.stride())
        ]
        self._groups = list(_positions_by_dtype([x.dtype for x in models]).values())

    def __call__(self, targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
        if self._overlapping:
            targets, sources = targets.copy(), sources.copy()
            for i in self._overlapping:
                targets[i], sources[i] = _memory_of(targets[i]), _memory_of(sources[i])
        for group in self._groups:
            torch_internals.copy_each([targets[i] for i in group], [sources[i] for i in group])


def _positions_by_dtype(dtypes: Sequence[torch.dtype]) -> dict[torch.dtype, list[int]]:
    groups: dict[torch.dtype, list[int]] = {}
    for position, dtype in enumerate(dtypes):
        groups.setdefault(dtype, []).append(position)
    return groups


def bits_of(numbers: list[Any]) -> bytes:
    """Unlike the numbers, these tell -0.0 from 0.0, and are equal for NaN."""
    return marshal.dumps(numbers, 2)


class Numbers:
    """0-dim tensors on the GPU for numbers on the host."""

    def __init__(self, dtypes: Sequence[torch.dtype], gpu: Gpu) -> None:
        self._vectors = [
            (gpu.empty_strided((len(group),), (1,), dtype), group)
            for dtype, group in _positions_by_dtype(dtypes).items()
        ]
        found = {i: x for vector, group in self._vectors for i, x in zip(group, vector.unbind(), strict=True)}
        self.tensors = [found[position] for position in range(len(dtypes))]

    def upload(self, numbers: Sequence[complex]) -> None:
        """It does not wait: torch keeps the pinned memory until the copy is done."""
        for vector, group in self._vectors:
            values = torch.tensor(
                [numbers[i] for i in group], dtype=vector.dtype, device="cpu", pin_memory=True
            )
            vector.copy_(values, non_blocking=True)


class Graph:
    """It uses each tensor where that is now, except for the `moving` ones, which are copied in and out.

    It keeps none of the caller's tensors alive. So it must only be replayed for tensors that it `fits`.
    """

    def __init__(
        self,
        gpu: Gpu,
        pool: Pool,
        executable: Executable,
        tensors: Sequence[torch.Tensor],
        number_types: Sequence[torch.dtype],
        fixed: Fixed,
        hooks: Sequence[Callable[[], object]],
        moving: Collection[int],
        generators: Sequence[torch.Generator],
    ) -> None:
        self._pool, self._moving = pool, sorted(moving)
        self._stays = [position not in moving for position in range(len(tensors))]
        self._addresses = [x.data_ptr() for x in itertools.compress(tensors, self._stays)]
        self._uploaded = b""
        self.replays = 0

        def call() -> tuple[list[torch.Tensor], Numbers, list[torch.Tensor]]:
            inputs = [
                x if stays else _allocator(gpu, x)() for x, stays in zip(tensors, self._stays, strict=True)
            ]
            numbers = Numbers(number_types, gpu)
            return inputs, numbers, executable(*inputs, *numbers.tensors, *fixed.during_capture(), *hooks)

        self._graph, (inputs, self._numbers, results) = pool.capture(call, generators)
        self._buffers = [inputs[position] for position in self._moving]
        positions = {id(x): position for position, x in enumerate(inputs)}
        written = [positions[id(x)] for x in results if id(x) in positions]
        self._results = [x for x in results if id(x) not in positions and not x.is_cpu]
        self._allocators = [_allocator(gpu, x) for x in self._results]
        self._states = [x for x in results if x.is_cpu]
        # The position of each result among the tensors, the copies of `_results`, and the states.
        positions.update({id(x): i for i, x in enumerate(self._results + self._states, len(inputs))})
        self._order = [positions[id(x)] for x in results]
        self._copied_back = [position for position in written if not self._stays[position]]
        self._sources = [*self._results, *(inputs[position] for position in self._copied_back)]
        self._copy_in, self._copy_out = _Copier(self._buffers), _Copier(self._sources)

    def fits(self, addresses: Sequence[int]) -> bool:
        return list(itertools.compress(addresses, self._stays)) == self._addresses

    def replay(
        self,
        stream: int,
        tensors: Sequence[torch.Tensor],
        numbers: list[complex],
        before_writes: Callable[[], object] | None = None,
    ) -> list[torch.Tensor]:
        """The results are the caller's own. The caller holds `capture.LOCK`, and is inside `Gpu.run`."""
        pool, bits = self._pool, bits_of(numbers)
        results = [allocate() for allocate in self._allocators]
        states = self._states and absolute(self._states, pool.device)
        pool.begin_turn(stream)
        try:
            if pool.last_user is not self._numbers or bits != self._uploaded:
                pool.last_user, self._uploaded = self._numbers, b""
                self._numbers.upload(numbers)
                self._uploaded = bits
            self._copy_in(self._buffers, [tensors[i] for i in self._moving])
            if before_writes:
                before_writes()
            self._graph.replay()
            self._copy_out(results + [tensors[i] for i in self._copied_back], self._sources)
        finally:
            pool.end_turn()
        self.replays += 1
        return list(map([*tensors, *results, *states].__getitem__, self._order))
