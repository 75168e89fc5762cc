"""Assigning a kernel's elements to blocks and threads.

A block has `slots` rows at a time, and `lanes` threads for each. The grid has `splits` blocks side by side
on the same rows, and `groups` of those. A thread makes `turns` turns over rows, and in each pass over a
row it makes `trips` trips. Each time it takes `width` neighbours along the axis that follows memory.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from functrace.backends.cuda.accesses import accesses, arranged, vector_width
from functrace.backends.cuda.passes import Passes, Rows
from functrace.compiler.kernel import Kernel, Load, Position

WARP = 32
_BLOCK, _MAX_BLOCK, _MAX_GRID = 256, 1024, 2**31 - 1
# A thread of the largest block has 64 registers. This many may hold its part of the row.
_ROW_REGISTERS = 32
# Enough elements for a thread to keep memory busy, and to repay its share of a reduction.
_ELEMENTS = 8
# One block does this many elements in about the time that it takes to launch a second stage.
_ONE_BLOCK = 1 << 14
_TILE_LANES = 8
# With this many times the blocks that fit on the device, it matters little that the last wave is not full.
_WAVES = 8


class Properties(NamedTuple):
    """What code generation needs to know of a device. The defaults are those of an H100."""

    architecture: int = 90
    processors: int = 132
    threads_per_processor: int = 2048


@dataclass(frozen=True)
class Layout:
    kernel: Kernel
    passes: Passes
    rows: Rows
    vector_axis: int | None
    width: int
    lanes: int
    slots: int
    splits: int
    groups: int

    @property
    def along(self) -> bool:
        """Whether neighbouring threads share a row. Otherwise they have neighbouring rows."""
        return self.vector_axis in self.kernel.inner_axes

    @property
    def threads(self) -> int:
        return self.lanes * self.slots

    @property
    def is_ragged(self) -> bool:
        return self.vector_axis is not None and self.kernel.sizes[self.vector_axis] % self.width != 0

    def steps(self, axes: range) -> list[int]:
        return _steps(self.kernel, axes, self.vector_axis, self.width)

    @property
    def turns(self) -> int:
        return _ceil(math.prod(self.steps(self.kernel.outer_axes)), self.slots * self.groups)

    @property
    def trips(self) -> int:
        return _ceil(math.prod(self.steps(self.kernel.inner_axes)), self.lanes * self.splits)

    @property
    def needs_wide_indices(self) -> bool:
        kernel = self.kernel
        addresses = [value.address for value in kernel.body if isinstance(value, Load | Position)]
        reaches = [
            abs(offset) + sum(abs(stride) * size for stride, size in zip(strides, kernel.sizes, strict=True))
            for strides, offset in (*addresses, *(store.address for store in kernel.stores))
        ]
        rows = self.turns * self.groups * self.slots * self.width
        columns = self.trips * self.splits * self.lanes * self.width
        return max(rows, columns, *reaches) >= 2**31


def _ceil(count: int, divisor: int) -> int:
    return -(-count // divisor)


def _power_of_two(count: int, low: int, high: int) -> int:
    """The first that holds `count`, within bounds."""
    return max(low, min(high, 1 << (count - 1).bit_length()))


def _steps(kernel: Kernel, axes: range, vector_axis: int | None, width: int) -> list[int]:
    return [_ceil(kernel.sizes[axis], width if axis == vector_axis else 1) for axis in axes]


class _Planner:
    def __init__(self, kernel: Kernel, device: Properties, may_split: bool) -> None:
        self.kernel, self.axis = kernel, axis = arranged(kernel)
        self.device = device
        self.along = axis in kernel.inner_axes
        self.width = 1 if axis is None else vector_width(kernel, axis)
        # Both are counted in vectors.
        self.count = math.prod(_steps(kernel, kernel.outer_axes, axis, self.width))
        self.length = math.prod(_steps(kernel, kernel.inner_axes, axis, self.width))
        self.held = Passes(kernel, Rows.HELD)
        self.elements = kernel.rows * kernel.row_length
        self.may_split = may_split and self.held.is_splittable and self.elements > _ONE_BLOCK

    def layout(self) -> Layout:
        lanes, slots, splits = self._along() if self.along else self._across()
        slots = max(slots, WARP // lanes)
        tiles = _ceil(self.count, slots)
        resident = self.device.processors * self.device.threads_per_processor // (lanes * slots)
        if self.may_split and splits == 1:
            splits = max(1, min(resident // tiles, self.length * self.width // (lanes * 2 * _ELEMENTS)))
        rows = self._rows(lanes * splits)
        groups = min(self._groups(tiles, resident, splits), _MAX_GRID // splits)
        groups = _ceil(tiles, _ceil(tiles, groups))  # as few as take the same number of turns
        passes = self.held if rows is Rows.HELD else Passes(self.kernel, rows)
        return Layout(self.kernel, passes, rows, self.axis, self.width, lanes, slots, splits, groups)

    def _share(self, lanes: int) -> int:
        """The elements that each of a row's `lanes` threads has."""
        return _ceil(self.length, lanes) * self.width

    def _fits(self, lanes: int) -> bool:
        return self._share(lanes) * self.held.words_per_element <= _ROW_REGISTERS

    def _rows(self, lanes: int) -> Rows:
        if self._share(lanes) > _ROW_REGISTERS or not self._fits(lanes):
            return Rows.STREAMED
        early = Passes(self.kernel, Rows.PREFETCHED).words_per_element * self._share(lanes)
        return Rows.PREFETCHED if lanes <= _BLOCK and early <= 2 * _ROW_REGISTERS else Rows.HELD

    def _along(self) -> tuple[int, int, int]:
        """A row goes to part of a warp, a warp or a block."""
        is_tiled = not self.held.reductions
        if is_tiled or (self.held.columns and self.may_split):
            lanes = _power_of_two(self.length, 1, _TILE_LANES if is_tiled else WARP)
            return lanes, _power_of_two(self.count, 1, _BLOCK // lanes), _ceil(self.length, lanes)
        itemsize = max(accesses(self.kernel), key=lambda access: access.nbytes).itemsize
        sector = _power_of_two(self.length, 1, max(1, 32 // (self.width * itemsize)))
        most = _BLOCK if self.may_split or self.count >= self.device.processors else _MAX_BLOCK
        lanes = _power_of_two(_ceil(self.length * self.width, _ELEMENTS), sector, most)
        while lanes < min(self.length, _MAX_BLOCK) and not self._fits(lanes):
            lanes *= 2
        if not self._fits(lanes):  # a streamed row's loads are unrolled, which takes registers
            lanes = min(lanes, _MAX_BLOCK // 2)
        # Rows that meet at barriers would wait for each other.
        return (
            lanes,
            _power_of_two(self.count, 1, _BLOCK // lanes if lanes <= WARP else max(1, 128 // lanes)),
            1,
        )

    def _across(self) -> tuple[int, int, int]:
        """Neighbouring threads have neighbouring rows, and the warps of a block share those rows' elements."""
        is_narrow = not self.may_split and self.count < WARP * self.device.processors
        slots = _power_of_two(self.count, 1, _TILE_LANES if is_narrow else WARP)
        most = (2 * _BLOCK if is_narrow else _BLOCK) // slots
        lanes = _power_of_two(_ceil(self.length * self.width, 2 * _ELEMENTS), 1, most)
        while lanes < min(self.length, most) and not self._fits(lanes):
            lanes *= 2
        return lanes, _power_of_two(self.count, 1, max(slots, _BLOCK // lanes)), 1

    def _groups(self, tiles: int, resident: int, splits: int) -> int:
        kernel = self.kernel
        if not any(map(kernel.accumulates, kernel.body)):
            return _ceil(tiles, 1 if kernel.inner_axes else max(1, 4 // self.width))
        if self.elements <= _ONE_BLOCK:
            return 1
        if not self.held.columns:
            return max(1, min(tiles, _WAVES * resident // splits))
        # Each group writes a whole row of partial results. So there are only as many as can run at once with
        # 64 registers for each thread, and each handles several rows.
        return max(1, min(_ceil(tiles, _ELEMENTS), resident // 2 // splits))


def choose_layout(kernel: Kernel, device: Properties, may_split: bool = True) -> Layout:
    return _Planner(kernel, device, may_split).layout()
