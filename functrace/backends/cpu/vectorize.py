"""Choosing the axis that a kernel's vectors run along, and how each access fills them."""

from __future__ import annotations

import enum
import math
import re
from typing import NamedTuple

from functrace.backends.c.arguments import ceil_div, estimate, is_multiple, is_symbolic
from functrace.backends.c.expression import register_type
from functrace.backends.cpu import host
from functrace.backends.cpu.transposition import QUAD
from functrace.compiler.kernel import Address, Apply, Constant, Kernel, Load, Reduce, Value
from functrace.ir.sizes import value_of

_MIN_LANES = 4
_EXPENSIVE = re.compile(r"/|\b(?!k\(|select\(|l[te]\(|eq\(|ne\(|add\(|mul\(|abs\(|m..imum\(|invert\()\w+\(")
# Rough costs in cycles. A horizontal reduction is a chain of dependent steps that the rest of the row waits for.
_CALL_COST = 12
_HORIZONTAL_COST = 32
_TILE_COST = 0.75  # for each element
# The most vectors in a tile or a table, which have to stay in the first-level cache.
_MAX_TILE = 64
_MAX_TABLE = 128
# How often a table's vectors must be read to repay the gathering, which every thread does.
_MIN_TABLE_READS = 64
# Lanes this many elements apart each take a cache line, and often the same set.
_FAR = 256


class Vectors(NamedTuple):
    """A loop that does not divide into vectors ends with one that overlaps its neighbour, so none is partial."""

    axis: int | None
    lanes: int

    def trips(self, kernel: Kernel, axis: int) -> int:
        return ceil_div(kernel.sizes[axis], self.lanes) if axis == self.axis else kernel.sizes[axis]

    def estimated_trips(self, kernel: Kernel) -> list[int]:
        lanes = (self.lanes if axis == self.axis else 1 for axis in range(len(kernel.sizes)))
        return list(map(ceil_div, map(estimate, kernel.sizes), lanes))

    def may_overlap(self, kernel: Kernel) -> bool:
        return self.axis is not None and not is_multiple(kernel.sizes[self.axis], self.lanes)

    def step(self, address: Address) -> int:
        return 0 if self.axis is None else address.strides[self.axis]


class Access(enum.Enum):
    CONTIGUOUS = "a scalar, or neighbouring elements"
    TABLE = "vectors of a small operand, gathered once before the loops"
    TILE = "vectors that run across short rows, transposed once for all passes over them"
    ALTERNATE = "every other element of two vectors"
    LANES = "an element at a time"


def cost_of(value: Value) -> int:
    if isinstance(value, Apply):
        return 1 + _CALL_COST * len(_EXPENSIVE.findall(value.expression))
    return 0 if isinstance(value, Constant) else 1


def tile_length(kernel: Kernel, address: Address) -> int:
    """How many elements `address` covers in one row, or 0 if there are gaps between them or that varies."""
    if is_symbolic(*kernel.sizes[kernel.outer :], *address.strides[kernel.outer :]):
        return 0
    length = 1
    for stride, size in sorted((address.strides[axis], kernel.sizes[axis]) for axis in kernel.inner_axes):
        if stride not in (0, length):
            return 0
        length *= size if stride else 1
    return length


def access_of(kernel: Kernel, vectors: Vectors, address: Address, is_load: bool) -> Access:
    """For an address that does not depend on data."""
    if vectors.step(address) in (0, 1):
        return Access.CONTIGUOUS
    if vectors.step(address) == 2 and is_load:
        return Access.ALTERNATE
    trips = vectors.estimated_trips(kernel)
    count = math.prod(trips[axis] for axis in address.axes)
    is_small = count <= _MAX_TABLE and not is_symbolic(*(kernel.sizes[axis] for axis in address.axes))
    if is_load and is_small and count * _MIN_TABLE_READS <= math.prod(trips):
        return Access.TABLE
    is_short = QUAD <= tile_length(kernel, address) <= _MAX_TILE
    return Access.TILE if is_short and vectors.axis in kernel.outer_axes else Access.LANES


def partner_of(kernel: Kernel, buffer: int, address: Address) -> Address | None:
    """The address of a store to the elements between this one's, in the same pass."""
    stages = {x.address: kernel.stages[x.value] for x in kernel.stores if x.buffer == buffer}
    beside = (address._replace(offset=address.offset + shift) for shift in (-1, 1))
    return next((other for other in beside if stages.get(other) == stages[address]), None)


def load_access(kernel: Kernel, vectors: Vectors, load: Load) -> Access:
    if not load.args and not load.bounds:
        return access_of(kernel, vectors, load.address, is_load=True)
    varies = any(vectors.axis in kernel.dependencies[arg] for arg in load.args)
    is_contiguous = vectors.step(load.address) == (vectors.axis in load.axes)
    return Access.CONTIGUOUS if is_contiguous and not varies else Access.LANES


def _lanes(kernel: Kernel, axis: int) -> int:
    """As many as fit a register in the widest type that varies along `axis`.

    An integer that a whole row shares, such as its label, may take two registers instead.
    """
    inner = kernel.inner_axes
    varying = (
        register_type(value.dtype).nbytes
        for value, axes in zip(kernel.body, kernel.dependencies, strict=True)
        if isinstance(value, Reduce)  # its partial results are vectors, whatever its terms vary along
        or (axis in axes and (value.dtype.is_floating_point or not inner or not axes.isdisjoint(inner)))
    )
    return max(host.simd().nbytes // max(varying, default=4), _MIN_LANES)


def _cost(kernel: Kernel, vectors: Vectors) -> float:
    axis, lanes = vectors
    trips = vectors.estimated_trips(kernel)

    def runs(axes: frozenset[int]) -> int:
        if axes.isdisjoint(kernel.inner_axes):
            return math.prod(trips[: kernel.outer]) if axes else 1
        return math.prod(trips)

    def access_cost(address: Address, axes: frozenset[int], access: Access) -> float:
        if access is Access.TILE:
            columns = math.prod(trips[: kernel.outer]) * tile_length(kernel, address)
            return runs(axes) + columns * lanes * _TILE_COST
        return runs(axes) * {Access.LANES: lanes, Access.ALTERNATE: 2}.get(access, 1)

    def store_access(buffer: int, address: Address) -> Access:
        if vectors.step(address) == 2 and partner_of(kernel, buffer, address):
            return Access.ALTERNATE
        return access_of(kernel, vectors, address, is_load=False)

    total = sum(2 * access_cost(at, at.axes, store_access(buffer, at)) for buffer, at, _ in kernel.stores)
    for value, axes in zip(kernel.body, kernel.dependencies, strict=True):
        if isinstance(value, Load):
            total += access_cost(value.address, axes, load_access(kernel, vectors, value))
            if axis is not None and any(vectors.step(bound.position) for bound in value.bounds):
                total += runs(axes) // trips[axis] * lanes  # the vector at the edge is read by lanes
        elif kernel.reduces_row(value):
            total += math.prod(trips) + runs(axes) * _HORIZONTAL_COST * (axis in kernel.inner_axes)
        elif kernel.accumulates(value):
            total += runs(axes | kernel.dependencies[value.args[0]]) * cost_of(value)
        else:
            total += runs(axes) * cost_of(value)
    return total


def _only_leaps(kernel: Kernel, axis: int) -> bool:
    """Whether no access stays within a cache line along `axis`, which the costs in cycles do not show."""
    addresses = [x.address for x in kernel.body if isinstance(x, Load)] + [x.address for x in kernel.stores]
    steps = [estimate(address.strides[axis]) for address in addresses if axis in address.axes]
    return min(steps, default=0) >= _FAR


def choose_vectors(kernel: Kernel) -> Vectors:
    """A symbolic axis is taken to be long. It is looked at, which leaves a guard, only once it is chosen."""
    sizes = list(map(estimate, kernel.sizes))
    while True:
        axes = [axis for axis in reversed(range(len(sizes))) if sizes[axis] >= _MIN_LANES]
        axes = [axis for axis in axes if not _only_leaps(kernel, axis)] or axes
        candidates = [Vectors(a, min(_lanes(kernel, a), 1 << (sizes[a].bit_length() - 1))) for a in axes]
        best = min([*candidates, Vectors(None, 1)], key=lambda vectors: _cost(kernel, vectors))
        if best.axis is None or kernel.sizes[best.axis] >= best.lanes:
            return best
        sizes[best.axis] = value_of(kernel.sizes[best.axis])
