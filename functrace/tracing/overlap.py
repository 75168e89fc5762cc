"""Inputs that share memory: a write through one must show in the others."""

from __future__ import annotations

from collections.abc import Hashable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

from functrace import primitives as p
from functrace.errors import UnsupportedError
from functrace.ir import Atom, Shape
from functrace.ir.origin import located
from functrace.ir.strides import Strides
from functrace.tracing import torch_internals
from functrace.tracing.tracer import Storage, Tracer

if TYPE_CHECKING:
    from functrace.tracing.trace import Trace


class Footprint(NamedTuple):
    """The memory of a tensor. Only tensors of one `space` can overlap; `start` is in bytes."""

    space: Hashable
    start: int
    shape: Shape
    strides: Strides
    dtype: torch.dtype

    @property
    def end(self) -> int:
        if 0 in self.shape:
            return self.start
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return self.start + (last + 1) * self.dtype.itemsize

    def meets(self, other: Footprint) -> bool:
        return self.space == other.space and max(self.start, other.start) < min(self.end, other.end)

    def addresses(self) -> np.ndarray:
        grid = np.full((), self.start, np.int64)
        for size, stride in zip(self.shape, self.strides, strict=True):
            grid = grid[..., None] + np.arange(size) * (stride * self.dtype.itemsize)
        return grid.ravel()


def _storage_start(tensor: torch.Tensor) -> tuple[Hashable, int]:
    if isinstance(tensor, Tracer):
        storage = tensor._alias.storage
        return (storage, 0) if storage.source is None else _storage_start(storage.source)
    memory = tensor.untyped_storage()
    # Memory shared with NumPy or DLPack can lie under several storages, so only its address identifies it.
    return (
        (torch_internals.storage_identity(tensor), 0)
        if memory.resizable()
        else (tensor.device, memory.data_ptr())
    )


def footprint(tensor: torch.Tensor) -> Footprint:
    space, base = _storage_start(tensor)
    start = base + int(tensor.storage_offset()) * tensor.dtype.itemsize
    return Footprint(space, start, tuple(tensor.shape), tensor.stride(), tensor.dtype)


class Overlaps:
    """Keeps a trace's external storages consistent. It does no work until one of them is written."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._unsorted: list[Storage] = []
        self._spaces: dict[Hashable, dict[Storage, Footprint]] = {}

    def add(self, storage: Storage) -> None:
        self._unsorted.append(storage)
        if self._spaces:
            for other in self._neighbours(storage):
                if other.written:
                    self._copy(other, storage)

    def spread_write(self, storage: Storage) -> None:
        for other in self._neighbours(storage):
            self._copy(storage, other)

    def _neighbours(self, storage: Storage) -> list[Storage]:
        for pending in self._unsorted:
            place = _footprint_of(pending)
            self._spaces.setdefault(place.space, {})[pending] = place
        self._unsorted.clear()
        own = _footprint_of(storage)
        return [
            other
            for other, place in self._spaces[own.space].items()
            if other is not storage and own.meets(place)
        ]

    def _copy(self, source: Storage, target: Storage) -> None:
        written, seen = _footprint_of(source), _footprint_of(target)
        if written.dtype != seen.dtype or (written.shape, seen.shape) != (
            source.value.shape,
            target.value.shape,
        ):
            raise UnsupportedError(
                located(
                    "This writes to a tensor that shares memory with another input of a different dtype, "
                    "or one that is batched or resized.",
                    advice="Clone one of the two before the call.",
                )
            )
        target.value = (
            source.value if written == seen else self._merged(source.value, written, target.value, seen)
        )
        target.version += 1

    def _merged(self, new: Atom, written: Footprint, old: Atom, seen: Footprint) -> Atom:
        fresh, wanted = written.addresses(), seen.addresses()
        order = np.argsort(fresh)
        found = order[np.searchsorted(fresh, wanted, sorter=order).clip(max=len(fresh) - 1)]
        shared = fresh[found] == wanted
        if not shared.any():
            return old
        with torch_internals.untraced():
            tables = [torch.from_numpy(table.reshape(seen.shape)).to(old.device) for table in (shared, found)]
        mask, index = map(self._trace.constant, tables)
        return p.where(mask, p.gather(p.reshape(new, (new.type.numel,)), index), old)


def _footprint_of(storage: Storage) -> Footprint:
    assert storage.source is not None
    with torch_internals.without_torch_function():
        return footprint(storage.source)
