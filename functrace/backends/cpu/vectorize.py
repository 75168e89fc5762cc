"""Choosing the axis that a kernel's vectors run along."""

from __future__ import annotations

import math
import re
from typing import NamedTuple

from functrace.backends.c.expression import register_type
from functrace.backends.cpu import host
from functrace.compiler.kernel import Address, Apply, Constant, Kernel, Load, Value

_MIN_LANES = 4
_EXPENSIVE = re.compile(r"/|\b(?!k\(|select\(|l[te]\(|eq\(|ne\(|add\(|mul\(|abs\(|m..imum\(|invert\()\w+\(")
# Rough costs in cycles.
_CALL_COST = 12
_HORIZONTAL_COST = 16


class Vectors(NamedTuple):
    """A loop that does not divide into vectors ends with one that overlaps its neighbour, so none is partial."""

    axis: int | None
    lanes: int


def cost_of(value: Value) -> int:
    if isinstance(value, Apply):
        return 1 + _CALL_COST * len(_EXPENSIVE.findall(value.expression))
    return 0 if isinstance(value, Constant) else 1


def _lanes(kernel: Kernel, axis: int) -> int:
    """As many as fit a register in the widest type that varies along `axis`, and fit the axis."""
    varying = (value for value, axes in zip(kernel.body, kernel.dependencies, strict=True) if axis in axes)
    widest = max((register_type(value.dtype).nbytes for value in varying), default=4)
    return min(max(host.simd().nbytes // widest, _MIN_LANES), 1 << (kernel.sizes[axis].bit_length() - 1))


def _cost(kernel: Kernel, vectors: Vectors) -> float:
    axis, lanes = vectors
    trips = [-(-size // lanes) if each == axis else size for each, size in enumerate(kernel.sizes)]

    def runs(axes: frozenset[int]) -> int:
        return math.prod(
            trips if not axes.isdisjoint(kernel.inner_axes) else trips[: kernel.outer] if axes else ()
        )

    def access(address: Address, scattered: bool = False) -> float:
        return lanes if axis is not None and (scattered or address.strides[axis] not in (0, 1)) else 1

    total = sum(runs(store.address.axes) * 2 * access(store.address) for store in kernel.stores)
    for value, axes in zip(kernel.body, kernel.dependencies, strict=True):
        if isinstance(value, Load):
            total += runs(axes) * access(
                value.address, any(axis in kernel.dependencies[arg] for arg in value.args)
            )
        elif kernel.reduces_row(value):
            total += math.prod(trips) + runs(axes) * _HORIZONTAL_COST * (axis in kernel.inner_axes)
        else:
            total += runs(
                axes | kernel.dependencies[value.args[0]] if kernel.accumulates(value) else axes
            ) * cost_of(value)
    return total


def choose_vectors(kernel: Kernel) -> Vectors:
    axes = [axis for axis in reversed(range(len(kernel.sizes))) if kernel.sizes[axis] >= _MIN_LANES]
    candidates = [*(Vectors(axis, _lanes(kernel, axis)) for axis in axes), Vectors(None, 1)]
    return min(candidates, key=lambda vectors: _cost(kernel, vectors))
