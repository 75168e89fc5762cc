"""Finding which of many tensors in one block of memory may overlap, without comparing every pair."""

from __future__ import annotations

import bisect
from collections.abc import Iterator
from typing import Generic, NamedTuple, TypeVar

from functrace.ir import Shape
from functrace.ir.strides import Strides, span

T = TypeVar("T")


class Band(NamedTuple):
    """The bytes whose address, modulo `period` unless that is 0, is from `low` up to `low + width`.

    A period keeps apart the columns of a matrix, whose ranges of addresses all overlap.
    """

    period: int
    low: int
    width: int

    @staticmethod
    def around(start: int, shape: Shape, strides: Strides, itemsize: int) -> Band:
        """For a tensor that is not empty."""
        whole = Band(0, start, span(shape, strides) * itemsize)
        outer = max((stride for size, stride in zip(shape, strides, strict=True) if size > 1), default=0)
        if not outer:
            return whole
        inner = tuple(1 if stride == outer else size for size, stride in zip(shape, strides, strict=True))
        period, width = outer * itemsize, span(inner, strides) * itemsize
        has_gaps = width < period and start % period + width <= period
        return Band(period, start % period, width) if has_gaps else whole


class Neighbours(Generic[T]):
    """Items, each with a band."""

    def __init__(self) -> None:
        self._items: list[T] = []
        # For a period and a power of two that bounds the widths: (low, high, position among the items), sorted.
        self._lanes: dict[tuple[int, int], list[tuple[int, int, int]]] = {}

    def add(self, item: T, band: Band) -> None:
        lane = self._lanes.setdefault((band.period, 1 << band.width.bit_length()), [])
        bisect.insort(lane, (band.low, band.low + band.width, len(self._items)))
        self._items.append(item)

    def near(self, band: Band) -> list[T]:
        """Every item that shares a byte with `band`, and some that may not, in the order of their adding."""
        return [self._items[position] for position in sorted(self._positions_near(band))]

    def _positions_near(self, band: Band) -> Iterator[int]:
        for (period, widest), lane in self._lanes.items():
            if period == band.period:
                bounds = band.low - widest, band.low + band.width
                first, last = (bisect.bisect_left(lane, (bound,)) for bound in bounds)
                yield from (position for _, high, position in lane[first:last] if high > band.low)
            else:
                yield from (position for _, _, position in lane)
