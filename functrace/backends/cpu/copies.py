"""Strided copies, which runtime.c runs."""

from __future__ import annotations

import math
from collections.abc import Sequence

from functrace.backends.cpu.codegen import CpuKernel
from functrace.backends.cpu.native import Pointer
from functrace.compiler.kernel import Address, Kernel, Load
from functrace.ir import Shape
from functrace.ir.sizes import maximum, minimum, value_of

_BYTES_PER_THREAD = 1 << 17
# Blocks that share the rows of a result take turns, with about this many bytes in each round.
_BYTES_PER_ROUND = 1 << 14
# From this length on, memcpy writes whole cache lines without reading them first, which a kernel cannot.
_LONG_RUN = 1 << 13


class Copy:
    """One block, in bytes: contiguous runs, and the size and the two strides of each dimension around them."""

    def __init__(self, shape: Shape, itemsize: int, source: Address, target: Address) -> None:
        self.offsets = source.offset * itemsize, target.offset * itemsize
        self.run, self.dimensions = itemsize, [(1, 0, 0)]
        for size, *steps in zip(shape, source.strides, target.strides, strict=True):
            a, b = (step * itemsize for step in steps)
            if size > 1:
                is_joined = self.dimensions[-1][1:] == (a * size, b * size) or self.dimensions[-1][0] == 1
                self.dimensions.append((size * self.dimensions.pop()[0] if is_joined else size, a, b))
        if len(self.dimensions) > 1 and self.dimensions[-1][1:] == (itemsize, itemsize):
            self.run *= self.dimensions.pop()[0]
        self.runs = math.prod(size for size, _, _ in self.dimensions)

    def settings(self) -> list[int]:
        return [
            self.runs,
            self.run,
            len(self.dimensions),
            *(field for each in self.dimensions for field in each),
        ]


def copy_launch(blocks: Sequence[tuple[Pointer, Pointer, Copy]]) -> tuple[CpuKernel, list[Pointer | int]]:
    """`ft_copy_blocks` and its buffers. Each block has a source and a target, and no two targets overlap."""
    nbytes = sum(copy.runs * copy.run for _, _, copy in blocks)
    rounds = 1 + nbytes // _BYTES_PER_ROUND
    threads = maximum(1, minimum(rounds, nbytes // _BYTES_PER_THREAD))
    buffers: list[Pointer | int] = [len(blocks), rounds]
    for source, target, copy in blocks:
        buffers += map(Pointer.plus, (source, target), copy.offsets)
        buffers += copy.settings()
    return CpuKernel("ft_copy_blocks", {}, "", {}, rounds, threads, 0, False), buffers


def as_long_runs(kernel: Kernel) -> Copy | None:
    """The same work, if all that the kernel does is to move long runs of elements."""
    load, *others = kernel.body
    if others or len(kernel.stores) != 1 or not isinstance(load, Load) or load.bounds:
        return None
    source, target = load.address, kernel.stores[0].address
    is_contiguous = source.strides[-1:] == target.strides[-1:] == (1,)
    if not is_contiguous or value_of(kernel.sizes[-1]) * load.dtype.itemsize < _LONG_RUN:
        return None
    return Copy(kernel.sizes, load.dtype.itemsize, source, target)
