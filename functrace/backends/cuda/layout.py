"""Assigning a kernel's elements to blocks and threads.

A block has `slots` rows at a time, and `lanes` threads for each. The grid has `splits` blocks side by side
on the same rows, and `groups` of those. A thread makes `turns` turns over rows, and in each pass over a
row it makes `trips` trips. Each time it takes `width` neighbours along the axis that follows memory.

`lanes`, `slots` and `width` are in the source, and so are the trips over a row that is held in registers. For
a symbolic row, those are enough for the longest in its class. The other numbers can be arguments.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from functrace.backends.c.arguments import ceil_div, estimate, is_multiple, is_small, is_symbolic
from functrace.backends.cuda.accesses import accesses, arranged, vector_width
from functrace.backends.cuda.passes import Passes, Rows
from functrace.compiler.kernel import Kernel, Load, Position
from functrace.ir.sizes import maximum, minimum, value_of

WARP = 32
_BLOCK, _MAX_BLOCK, _MAX_GRID = 256, 1024, 2**31 - 1
# A thread of the largest block has 64 registers. This many may hold its part of the row.
_ROW_REGISTERS = 32
# Enough elements for a thread to keep memory busy, and to repay its share of a reduction.
_ELEMENTS = 8
# One block does this many elements in about the time that it takes to launch a second stage.
_ONE_BLOCK = 1 << 14
# A symbolic kernel that starts within one block stays there until it is this many times too large.
_LEEWAY = 4
# The least that the length of a symbolic row, and of any second stage's, is rounded up to.
_SHORTEST_CLASS, _SHORTEST_SECOND_STAGE = 8, 128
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
    turns: int
    trips: int
    is_second_stage: bool

    @property
    def along(self) -> bool:
        """Whether neighbouring threads share a row. Otherwise they have neighbouring rows."""
        return self.vector_axis in self.kernel.inner_axes

    @property
    def threads(self) -> int:
        return self.lanes * self.slots

    @property
    def is_ragged(self) -> bool:
        return self.vector_axis is not None and not is_multiple(
            self.kernel.sizes[self.vector_axis], self.width
        )

    def steps(self, axes: range) -> list[int]:
        return _steps(self.kernel, axes, self.vector_axis, self.width)

    @property
    def needs_wide_indices(self) -> bool:
        kernel = self.kernel
        loads = [value for value in kernel.body if isinstance(value, Load)]
        addresses = [value.address for value in kernel.body if isinstance(value, Load | Position)]
        addresses += (bound.position for load in loads for bound in load.bounds)
        reaches = [
            abs(offset) + sum(abs(stride) * size for stride, size in zip(strides, kernel.sizes, strict=True))
            for strides, offset in (*addresses, *(store.address for store in kernel.stores))
        ]
        reaches += (abs(x) for load in loads for x in (*load.scales, *(bound.size for bound in load.bounds)))
        rows = self.turns * self.groups * self.slots * self.width
        columns = self.trips * self.splits * self.lanes * self.width
        return any(number >= 2**31 for number in (rows, columns, *reaches))


def _power_of_two(count: int, low: int, high: int) -> int:
    """The first that holds `count`, within bounds."""
    return max(low, min(high, 1 << (estimate(count) - 1).bit_length()))


def _steps(kernel: Kernel, axes: range, vector_axis: int | None, width: int) -> list[int]:
    return [ceil_div(kernel.sizes[axis], width if axis == vector_axis else 1) for axis in axes]


class _Planner:
    def __init__(self, kernel: Kernel, device: Properties, is_second_stage: bool) -> None:
        self.kernel, self.axis = kernel, axis = arranged(kernel)
        self.device, self.is_second_stage = device, is_second_stage
        self.along = axis in kernel.inner_axes
        self.width = 1 if axis is None else vector_width(kernel, axis)
        # Both are counted in vectors.
        self.count = math.prod(_steps(kernel, kernel.outer_axes, axis, self.width))
        self.exact_length = math.prod(_steps(kernel, kernel.inner_axes, axis, self.width))
        self.held = Passes(kernel, Rows.HELD)

    @cached_property
    def fits_one_block(self) -> bool:
        return is_small(self.kernel.rows * self.kernel.row_length, _ONE_BLOCK, _LEEWAY)

    @cached_property
    def may_split(self) -> bool:
        return not self.is_second_stage and self.held.is_splittable and not self.fits_one_block

    @cached_property
    def length(self) -> int:
        """The longest row of its class. Classes are wider if the row takes no registers."""
        if not self.is_second_stage and not is_symbolic(self.exact_length):
            return self.exact_length
        length = _SHORTEST_SECOND_STAGE if self.is_second_stage else _SHORTEST_CLASS
        while length <= _MAX_BLOCK * _ROW_REGISTERS and self.exact_length > length:
            length *= 2 if self.held.words_per_element else 4
        return length

    def layout(self) -> Layout:
        is_tiled = self.along and (not self.held.reductions or bool(self.held.columns and self.may_split))
        lanes, slots = self._tile() if is_tiled else self._along() if self.along else self._across()
        slots = max(slots, WARP // lanes)
        tiles = ceil_div(self.count, slots)
        resident = self.device.processors * self.device.threads_per_processor // (lanes * slots)
        if is_tiled:
            splits, trips = ceil_div(self.exact_length, lanes), 1
        else:
            splits = self._splits(lanes, resident // tiles)
            trips = ceil_div(self.length, lanes * (1 if is_symbolic(splits) else splits))
        rows = self._rows(lanes if is_symbolic(splits) else lanes * splits, trips * self.width)
        if rows is Rows.STREAMED:
            trips = ceil_div(self.exact_length, lanes * splits)
        passes = self.held if rows is Rows.HELD else Passes(self.kernel, rows)
        numbers = lanes, slots, splits, *self._groups_and_turns(tiles, resident, splits), trips
        return Layout(self.kernel, passes, rows, self.axis, self.width, *numbers, self.is_second_stage)

    def _splits(self, lanes: int, room: int) -> int:
        """`room` is how many blocks the device could run for each tile of rows."""
        splits = maximum(1, minimum(room, self.exact_length * self.width // (lanes * 2 * _ELEMENTS)))
        if self.is_second_stage or not self.held.is_splittable or is_small(splits, 1, _LEEWAY):
            return 1
        return splits if self.may_split else 1

    def _share(self, lanes: int) -> int:
        """The elements that each of a row's `lanes` threads has."""
        return ceil_div(self.length, lanes) * self.width

    def _fits(self, lanes: int) -> bool:
        return self._share(lanes) * self.held.words_per_element <= _ROW_REGISTERS

    def _rows(self, threads: int, share: int) -> Rows:
        if share * max(1, self.held.words_per_element) > _ROW_REGISTERS:
            return Rows.STREAMED
        early = Passes(self.kernel, Rows.PREFETCHED).words_per_element * share
        return Rows.PREFETCHED if threads <= _BLOCK and early <= 2 * _ROW_REGISTERS else Rows.HELD

    def _tile(self) -> tuple[int, int]:
        """Blocks side by side cover the row in one trip."""
        lanes = _power_of_two(self.exact_length, 1, WARP if self.held.reductions else _TILE_LANES)
        return lanes, _power_of_two(self.count, 1, _BLOCK // lanes)

    def _along(self) -> tuple[int, int]:
        """A row goes to part of a warp, a warp or a block."""
        itemsize = max(accesses(self.kernel), key=lambda access: access.nbytes).itemsize
        sector = _power_of_two(self.length, 1, max(1, 32 // (self.width * itemsize)))
        lanes = _power_of_two(ceil_div(self.length * self.width, _ELEMENTS), sector, _MAX_BLOCK)
        if lanes > _BLOCK and (self.may_split or value_of(self.count) >= self.device.processors):
            lanes = _BLOCK
        while lanes < min(self.length, _MAX_BLOCK) and not self._fits(lanes):
            lanes *= 2
        if not self._fits(lanes):  # a streamed row's loads are unrolled, which takes registers
            lanes = min(lanes, _MAX_BLOCK // 2)
        # Rows that meet at barriers would wait for each other.
        return lanes, _power_of_two(self.count, 1, _BLOCK // lanes if lanes <= WARP else max(1, 128 // lanes))

    def _across(self) -> tuple[int, int]:
        """Neighbouring threads have neighbouring rows, and the warps of a block share those rows' elements."""
        is_narrow = (
            self.length > 1 and estimate(self.count) < WARP * self.device.processors and not self.may_split
        )
        slots = _power_of_two(self.count, 1, _TILE_LANES if is_narrow else WARP)
        most = (2 * _BLOCK if is_narrow else _BLOCK) // slots
        lanes = _power_of_two(ceil_div(self.length * self.width, 2 * _ELEMENTS), 1, most)
        while lanes < min(self.length, most) and not self._fits(lanes):
            lanes *= 2
        return lanes, _power_of_two(self.count, 1, max(slots, _BLOCK // lanes))

    def _groups_and_turns(self, tiles: int, resident: int, splits: int) -> tuple[int, int]:
        kernel = self.kernel
        if not any(map(kernel.accumulates, kernel.body)):
            turns = 1 if kernel.inner_axes else max(1, 4 // self.width)
            groups = ceil_div(tiles, turns)
            if groups * splits > _MAX_GRID:
                groups = _MAX_GRID // splits
            elif is_symbolic(tiles):
                return groups, turns
        elif self.fits_one_block:
            groups = 1
        elif not self.held.columns:
            groups = maximum(1, minimum(tiles, _WAVES * resident // splits))
        else:
            # Each group writes a whole row of partial results. So there are only as many as can run at once with
            # 64 registers for each thread, and each handles several rows.
            groups = maximum(1, minimum(ceil_div(tiles, _ELEMENTS), resident // 2 // splits))
        turns = ceil_div(tiles, groups)
        # As few groups as take the same number of turns.
        return groups if is_symbolic(tiles, groups) else ceil_div(tiles, turns), turns


def choose_layout(kernel: Kernel, device: Properties, is_second_stage: bool = False) -> Layout:
    return _Planner(kernel, device, is_second_stage).layout()
