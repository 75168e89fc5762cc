"""Blocking a pointwise kernel whose operands lie in memory in different orders, as in a transposition."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from functrace.backends.c.arguments import ceil_div, estimate, is_symbolic
from functrace.backends.cpu.transposition import QUAD
from functrace.backends.cpu.vectorize import Access, Vectors, access_of
from functrace.compiler.kernel import Address, Kernel, Load, readdressed

# A block's rows are often in one set of the cache, which holds no more of them.
_LENGTH = 16


class Blocks(NamedTuple):
    """Each trip along `axis` advances by a row of `length`. The last may overlap its neighbour, and start at `last`."""

    axis: int
    length: int
    last: int


def blocked(kernel: Kernel, vectors: Vectors) -> tuple[Kernel, Blocks | None]:
    """Makes short rows of the axis along which the accesses by lanes are contiguous. Those then become tiles."""
    if kernel.schedule != "pointwise" or kernel.inner_axes:
        return kernel, None
    loads = (x.address for x in kernel.body if isinstance(x, Load) and not x.args and not x.bounds)
    accesses = [(address, True) for address in loads] + [(x.address, False) for x in kernel.stores]
    axes = [
        axis
        for address, is_load in accesses
        if access_of(kernel, vectors, address, is_load) is Access.LANES
        for axis, stride in enumerate(address.strides)
        if stride == 1 and estimate(kernel.sizes[axis]) >= QUAD
    ]
    if not axes:
        return kernel, None
    axis = max(axes, key=axes.count)
    size = kernel.sizes[axis]
    length = size if not is_symbolic(size) and size < 2 * _LENGTH else _LENGTH
    if size < length:
        return kernel, None

    def along_rows(address: Address) -> Address:
        return address._replace(strides=(*address.strides, address.strides[axis]))

    kernel = dataclasses.replace(
        kernel,
        sizes=(*kernel.sizes[:axis], ceil_div(size, length), *kernel.sizes[axis + 1 :], length),
        body=tuple(readdressed(value, along_rows) for value in kernel.body),
        stores=tuple(store._replace(address=along_rows(store.address)) for store in kernel.stores),
    )
    return kernel, Blocks(axis, length, size - length)
