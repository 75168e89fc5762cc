"""Inputs that share memory: a write through one must show in the others."""

from __future__ import annotations

import collections
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from functrace import primitives as p
from functrace import torch_internals
from functrace.errors import UnsupportedError
from functrace.ir import Atom, Shape
from functrace.ir.origin import located
from functrace.ir.strides import Strides, span
from functrace.ir.substitution import is_symbolic, substituted
from functrace.tracing.aliasing.neighbours import Band, Neighbours
from functrace.tracing.aliasing.steps import Lookup
from functrace.tracing.tracer import Storage, Tracer

_ANYWHERE = Band(0, 0, 1 << 64)


class Footprint(NamedTuple):
    """The memory of a tensor. Only tensors of one `space` can overlap; `start` is in bytes.

    One that a run-time index selected `has_dynamic_offset`, and may start anywhere in its space.
    """

    space: Hashable
    start: int
    shape: Shape
    strides: Strides
    dtype: torch.dtype
    has_dynamic_offset: bool = False

    @property
    def end(self) -> int:
        if 0 in self.shape:
            return self.start
        return self.start + span(self.shape, self.strides) * self.dtype.itemsize

    @property
    def band(self) -> Band:
        if self.has_dynamic_offset or is_symbolic(self[1:4]):
            return _ANYWHERE
        if 0 in self.shape:
            return Band(0, self.start, 0)
        return Band.around(self.start, self.shape, self.strides, self.dtype.itemsize)

    def meets(self, other: Footprint) -> bool:
        if self.space != other.space:
            return False
        return (
            self.has_dynamic_offset
            or other.has_dynamic_offset
            or max(self.start, other.start) < min(self.end, other.end)
        )

    def addresses(self) -> np.ndarray:
        grid = np.full((), self.start, np.int64)
        for size, stride in zip(self.shape, self.strides, strict=True):
            grid = grid[..., None] + np.arange(size) * (stride * self.dtype.itemsize)
        return grid.ravel()


def storage_start(tensor: torch.Tensor) -> tuple[Hashable, int]:
    if isinstance(tensor, Tracer):
        storage = tensor._alias.storage
        return (storage, 0) if storage.source is None else storage_start(storage.source)
    memory = tensor.untyped_storage()
    if memory.resizable():
        return torch_internals.storage_identity(tensor), 0
    # Memory shared with NumPy or DLPack can lie under several storages, so only its address identifies it.
    return tensor.device, memory.data_ptr()


def has_dynamic_offset(tensor: torch.Tensor | None) -> bool:
    """Whether a run-time index selected `tensor`, so that its offset in memory is not known."""
    if not isinstance(tensor, Tracer):
        return False
    return any(type(step) is Lookup for step in tensor._alias.steps) or has_dynamic_offset(
        tensor._alias.storage.source
    )


def footprint(tensor: torch.Tensor) -> Footprint:
    space, base = storage_start(tensor)
    start: Any = base + tensor.storage_offset() * tensor.dtype.itemsize
    return Footprint(
        space, start, tuple(tensor.shape), tensor.stride(), tensor.dtype, has_dynamic_offset(tensor)
    )


def clusters(places: Sequence[Footprint]) -> Iterator[list[int]]:
    """The positions of each two or more footprints of real tensors that overlapping ranges join."""
    spaces: dict[Hashable, list[int]] = {}
    for position, place in enumerate(places):
        if 0 not in place.shape:
            spaces.setdefault(place.space, []).append(position)
    for members in (members for members in spaces.values() if len(members) > 1):
        groups: list[list[int]] = []
        end = -1
        for position in sorted(members, key=lambda x: places[x].start):
            if places[position].start >= end:
                groups.append([])
            groups[-1].append(position)
            end = max(end, places[position].end)
        yield from (group for group in groups if len(group) > 1)


def contacts(places: dict[int, Footprint], written: Iterable[int]) -> set[tuple[int, int]]:
    """Each of the `written` with each of the others that a trace would spread its writes to."""
    spaces: dict[Hashable, Neighbours[int]] = collections.defaultdict(Neighbours)
    for index, place in places.items():
        spaces[place.space].add(index, place.band)
    return {
        (index, other)
        for index in written
        for other in spaces[places[index].space].near(places[index].band)
        if places[index].meets(places[other])
    }


def find_addresses(held: np.ndarray, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each of `wanted`: whether it is among `held`, and if so at which position."""
    order = np.argsort(held)
    found = order[np.searchsorted(held, wanted, sorter=order).clip(max=len(held) - 1)]
    return held[found] == wanted, found


class _Space:
    """The external storages in one block of memory."""

    def __init__(self) -> None:
        self.places: dict[Storage, Footprint] = {}
        self.neighbours = Neighbours[Storage]()


class Overlaps:
    """Keeps a trace's external storages consistent. It does no work until one of them is written."""

    def __init__(self, constant: Callable[[torch.Tensor], Atom]) -> None:
        self._constant = constant  # makes a tensor an input of the trace
        self._unsorted: list[Storage] = []
        self._spaces: dict[Hashable, _Space] = collections.defaultdict(_Space)

    def add(self, storage: Storage) -> None:
        self._unsorted.append(storage)
        if self._spaces:
            for other in self._neighbours(storage):
                if other.written:
                    self._copy(other, storage)

    def spread_write(self, storage: Storage) -> None:
        for other in self._neighbours(storage):
            self._copy(storage, other)

    def is_alone(self, storage: Storage) -> bool:
        """Whether no other input lies in the same block of memory, into which it could grow."""
        self._sort()
        return len(self._spaces[_footprint_of(storage).space].places) == 1

    def _sort(self) -> None:
        for pending in self._unsorted:
            place = _footprint_of(pending)
            space = self._spaces[place.space]
            space.places[pending] = place
            space.neighbours.add(pending, place.band)
        self._unsorted.clear()

    def _neighbours(self, storage: Storage) -> list[Storage]:
        self._sort()
        own = _footprint_of(storage)
        space = self._spaces[own.space]
        near = space.neighbours.near(own.band) if len(space.places) > 1 else ()
        return [other for other in near if other is not storage and own.meets(space.places[other])]

    def _copy(self, source: Storage, target: Storage) -> None:
        written, seen = _footprint_of(source), _footprint_of(target)
        substituted((source.layout, target.layout), int)  # what the two share is worked out for these sizes
        if source.source is target.source and source.value.type == target.value.type:
            written = seen = written._replace(has_dynamic_offset=False)
        reshaped = (written.shape, seen.shape) != (source.value.shape, target.value.shape)
        if written.dtype != seen.dtype or reshaped or written.has_dynamic_offset or seen.has_dynamic_offset:
            raise UnsupportedError(
                located(
                    "This writes to a tensor that shares memory with another input of a different dtype, "
                    "or one that is batched, resized or selected by a tensor.",
                    advice="Clone one of the two before the call.",
                )
            )
        value = source.value if written == seen else self._merged(source.value, written, target.value, seen)
        # Autograd does not link a tensor to a detached alias of it, so the target keeps its own derivative.
        is_unseen = _requires_grad(target) != _requires_grad(source)
        target.value = p.reroute(value, target.value, reverse_only=True) if is_unseen else value
        target.version += 1

    def _merged(self, new: Atom, written: Footprint, old: Atom, seen: Footprint) -> Atom:
        shared, found = find_addresses(written.addresses(), seen.addresses())
        if not shared.any():
            return old
        with torch_internals.untraced():
            tables = [torch.from_numpy(table.reshape(seen.shape)).to(old.device) for table in (shared, found)]
        mask, index = map(self._constant, tables)
        return p.where(mask, p.gather(p.reshape(new, (new.type.numel,)), index), old)


def _footprint_of(storage: Storage) -> Footprint:
    assert storage.source is not None
    with torch_internals.without_torch_function():
        return footprint(storage.source)


def _requires_grad(storage: Storage) -> bool:
    with torch_internals.without_torch_function():
        return storage.source is not None and storage.source.requires_grad
