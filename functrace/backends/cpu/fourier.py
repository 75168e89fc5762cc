"""Small Fourier transforms, for which torch takes longer to make a plan than to run it. fourier.c has the code."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from functrace.backends.c.arguments import ceil_div, is_small, is_symbolic
from functrace.backends.cpu.routines import Header, Routine, from_template, lanes_of
from functrace.ir import Equation, Shape
from functrace.ir.promotion import REAL_PART
from functrace.ir.sizes import maximum, minimum
from functrace.ir.strides import Strides

_COMPLEX, _FROM_REAL, _TO_REAL = range(3)
_MAX_RADIX = 128  # as in fourier_stages.c
# What torch spends on a plan, in the units of `_Axis.cost`: at least, and for each point of a long row.
_PLAN_COST, _PLAN_COST_PER_POINT, _MAX_POINTS = 12_000, 5, 1 << 14
_COST_PER_THREAD = 1 << 15
_Array = np.ndarray[Any, Any]


def _shuffles(dtype: torch.dtype) -> dict[str, str]:
    lanes = range(lanes_of(dtype))
    patterns = {
        "SWAP": [lane ^ 1 for lane in lanes],
        "REALS": [lane & ~1 for lane in lanes],
        "IMAGS": [lane | 1 for lane in lanes],
        "REVERSE": [lane ^ (len(lanes) - 2) for lane in lanes],
        "SIGNS": [1 if lane % 2 else -1 for lane in lanes],
    }
    return {name: ", ".join(map(str, pattern)) for name, pattern in patterns.items()}


_HEADER = Header("fourier_stages.c", _shuffles)


def _radices(length: int) -> list[int]:
    """Fours come first, since vectors are not filled until a few factors have been taken out."""
    radices = []
    for radix in (4, 2, *range(3, _MAX_RADIX, 2)):
        while length % radix == 0:
            radices.append(radix)
            length //= radix
    return radices + [length] * (length > 1)


class _Axis(NamedTuple):
    """Complex transforms of `length` points, of which `width` lie side by side."""

    length: int
    width: int

    def stages(self) -> list[tuple[int, int]]:
        """The radix and the stride of each."""
        radices = _radices(self.length)
        return [(radix, self.width * math.prod(radices[:done])) for done, radix in enumerate(radices)]

    def cost(self, lanes: int) -> int:
        """Roughly in cycles."""
        total = 20
        for radix, stride in self.stages():
            count = self.length * self.width // radix
            vectors = ceil_div(count, lanes) if stride < lanes else count // stride * ceil_div(stride, lanes)
            total += 20 + radix * (vectors * (3 if radix <= 5 else radix) + count * (stride < lanes))
        return total


class _Tables:
    """The C structs and the twiddle factors of one transform. It owns the memory that their addresses point to."""

    def __init__(
        self, axes: tuple[_Axis, ...], points: int, sign: int, scale: float, dtype: torch.dtype
    ) -> None:
        self._sign, self._lanes = sign, lanes_of(dtype) // 2
        self._dtype = np.complex64 if dtype == torch.float32 else np.complex128
        self._arrays: list[_Array] = []
        structs = [(x.length * x.width, len(x.stages()), self._stages(x)) for x in axes]
        untangling = sign * 1j * self._roots(np.arange(points // 2), points)
        self.addresses = self._integers(structs), self._numbers(np.array([scale])), self._numbers(untangling)

    def _roots(self, powers: _Array, order: int) -> _Array:
        """Whole quarter turns are taken out first, so that they are exact and the angles are small."""
        quarters = (8 * powers + order) // (2 * order)
        rest = np.exp(0.5j * np.pi * (4 * powers - quarters * order) / order)
        roots = rest * np.array([1, 1j, -1, -1j])[quarters % 4]
        return roots if self._sign > 0 else roots.conj()

    def _stages(self, axis: _Axis) -> int:
        structs = []
        for radix, stride in axis.stages():
            count = axis.length * axis.width // radix
            runs = count // stride
            twiddles = self._roots(np.outer(np.arange(runs), np.arange(1, radix)), runs * radix)
            laid_out = twiddles.repeat(stride, 0).T if stride < self._lanes else twiddles
            roots = self._roots(np.arange(radix), radix)
            structs.append((radix, count, stride, self._numbers(roots), self._numbers(laid_out)))
        return self._integers(structs)

    def _numbers(self, values: _Array) -> int:
        """With room for a vector after the last."""
        return self._kept(np.append(values, np.zeros(self._lanes)).astype(self._dtype))

    def _integers(self, structs: Sequence[Sequence[int]]) -> int:
        return self._kept(np.array(structs, dtype=np.int64))

    def _kept(self, array: _Array) -> int:
        self._arrays.append(array)
        return array.ctypes.data


@functools.lru_cache(maxsize=64)
def _tables(
    axes: tuple[_Axis, ...], points: int, sign: int, scale: float, dtype: torch.dtype, _: int
) -> _Tables:
    """The last argument is the width of a vector, which the layout depends on."""
    return _Tables(axes, points, sign, scale, dtype)


def _axes(signal: Shape, bins: int, kind: int) -> tuple[_Axis, ...]:
    *others, points = signal
    along_rows = _Axis(points // 2 if kind != _COMPLEX and points % 2 == 0 else points, 1)
    across = [_Axis(size, bins * math.prod(others[dim + 1 :])) for dim, size in enumerate(others)]
    return along_rows, *reversed(across)


def routines(equation: Equation, strides: Sequence[Strides]) -> list[Routine]:
    (x,), (y,), rank = equation.operands, equation.outputs, equation.params["rank"]
    kind = _TO_REAL if not y.dtype.is_complex else _COMPLEX if x.dtype.is_complex else _FROM_REAL
    signal, bins = (y.shape[-rank:], x.shape[-1]) if kind == _TO_REAL else (x.shape[-rank:], y.shape[-1])
    if is_symbolic(*signal, bins):
        return []
    dtype = REAL_PART.get(x.dtype, x.dtype)
    axes, lanes, rows = _axes(signal, bins, kind), lanes_of(dtype), math.prod(signal[:-1])
    largest = max((radix for axis in axes for radix in _radices(axis.length) if radix % 2), default=0)
    trips = math.prod(x.shape[:-rank])
    runs = [rows, *(rows * bins // (axis.length * axis.width) for axis in axes[1:])]
    cost = trips * sum(count * axis.cost(lanes // 2) for count, axis in zip(runs, axes, strict=True))
    limit = _PLAN_COST + _PLAN_COST_PER_POINT * min(signal[-1], _MAX_POINTS)
    if largest > _MAX_RADIX or not is_small(cost, limit, leeway=2):
        return []
    sign = -1 if equation.params.get("forward", kind == _FROM_REAL) else 1
    tables = _tables(axes, signal[-1], sign, math.prod(signal) ** -equation.params["scaling"], dtype, lanes)
    # Each buffer ends with a vector of slack, which also lies before the next.
    spare = (2 * max(rows * bins, signal[-1]) // lanes + 2) * lanes
    kernel = from_template("fourier.c", dtype, (_HEADER,), ODD=int(largest > 0))._replace(
        trips=trips,
        max_threads=maximum(1, minimum(trips, cost // _COST_PER_THREAD)),
        work_bytes=ceil_div((4 * spare + lanes) * dtype.itemsize, 64) * 64,
    )
    dimensions = [pair for pair in zip(x.shape[:-1], strides[0], strict=False) if pair[0] != 1]
    sizes = (kind, rank, rows, signal[-1], bins, strides[0][-1], spare, len(dimensions))
    settings = (*tables.addresses, *sizes, *(number for pair in dimensions for number in pair))
    return [Routine(kernel, settings, tables=tables)]
