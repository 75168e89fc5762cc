"""How a kernel walks through memory: which axis neighbouring threads should follow, and in what vectors."""

from __future__ import annotations

import collections
import math
from collections.abc import Sequence
from typing import NamedTuple

from functrace.backends.c.arguments import common_factor, estimate, is_multiple
from functrace.compiler.kernel import Address, Kernel, Load, Reduce, Store, readdressed

VECTOR_BYTES = 16
_MAX_WIDTH = 8
# A short axis is not worth a partly filled vector at its end, nor a tile.
_SHORT_AXIS = 32


class Access(NamedTuple):
    address: Address
    itemsize: int
    nbytes: int  # an estimate
    # The axes along which data chooses the element, and the strides by which it does.
    gathered: frozenset[int] = frozenset()
    scales: tuple[int, ...] = ()

    @staticmethod
    def of(kernel: Kernel, access: Load | Store) -> Access:
        itemsize = kernel.buffers[access.buffer].itemsize
        args, scales = (access.args, access.scales) if isinstance(access, Load) else ((), ())
        gathered = frozenset[int]().union(*(kernel.dependencies[arg] for arg in args))
        count = math.prod(estimate(kernel.sizes[axis]) for axis in access.address.axes | gathered)
        return Access(access.address, itemsize, count * itemsize, gathered, scales)

    def is_contiguous(self, axis: int) -> bool:
        return self.address.strides[axis] == 1 and axis not in self.gathered

    def widest(self, axis: int) -> int:
        """How many elements along `axis` one instruction can move, if the buffer is aligned."""
        if not self.is_contiguous(axis):
            return 1
        others = [stride for other, stride in enumerate(self.address.strides) if other != axis]
        return common_factor(VECTOR_BYTES // self.itemsize, self.address.offset, *others, *self.scales)


def is_whole_or_absent(load: Load, axis: int, width: int) -> bool:
    """Whether each vector along `axis` is either all within the load's bounds, or all outside."""
    for (strides, offset), size in load.bounds:
        others = [stride for other, stride in enumerate(strides) if other != axis]
        if strides[axis] and not all(is_multiple(x, width * strides[axis]) for x in (offset, size, *others)):
            return False
    return True


def accesses(kernel: Kernel) -> list[Access]:
    loads: list[Load | Store] = [value for value in kernel.body if isinstance(value, Load)]
    return [Access.of(kernel, access) for access in (*loads, *kernel.stores)]


def _axes_by_traffic(kernel: Kernel) -> list[tuple[int, int]]:
    """Each axis that is the closest in memory for some access, with the bytes of those accesses, most first."""
    traffic: collections.Counter[int] = collections.Counter()
    for access in accesses(kernel):
        steps = [
            (estimate(access.address.strides[axis]), axis) for axis in access.address.axes - access.gathered
        ]
        if steps:
            traffic[min(steps)[1]] += access.nbytes
    return traffic.most_common()


def _permuted(kernel: Kernel, order: Sequence[int], outer: int) -> Kernel:
    def moved(address: Address) -> Address:
        return Address(tuple(address.strides[axis] for axis in order), address.offset)

    body = tuple(readdressed(value, moved) for value in kernel.body)
    stores = tuple(store._replace(address=moved(store.address)) for store in kernel.stores)
    return Kernel(tuple(kernel.sizes[axis] for axis in order), outer, kernel.buffers, body, stores)


def arranged(kernel: Kernel) -> tuple[Kernel, int | None]:
    """The kernel with the axis that follows memory last among the outer or the inner ones, and that axis.

    A pointwise kernel that also transposes gets that axis as its row, and is then walked in tiles.
    """
    if not kernel.sizes:
        return kernel, None
    ranked = _axes_by_traffic(kernel) or [(len(kernel.sizes) - 1, 0)]
    (fast, most), (second, next_most) = ranked[0], ranked[min(1, len(ranked) - 1)]
    transposes = (
        second != fast
        and 8 * next_most >= most
        and min(estimate(kernel.sizes[axis]) for axis in (fast, second)) >= _SHORT_AXIS
        and not any(isinstance(value, Reduce) for value in kernel.body)
    )
    groups = [range(len(kernel.sizes))] if transposes else [kernel.outer_axes, kernel.inner_axes]
    order = [axis for group in groups for axis in sorted(group, key=lambda a: (a == fast, a == second))]
    return _permuted(kernel, order, len(order) - 1 if transposes else kernel.outer), order.index(fast)


def vector_width(kernel: Kernel, axis: int) -> int:
    """How many neighbours along `axis` a thread takes at a time: a vector of the access that moves the most."""
    candidates = [access for access in accesses(kernel) if access.is_contiguous(axis)]
    if not candidates:
        return 1
    most = max(access.nbytes for access in candidates)
    width = min(_MAX_WIDTH, max(access.widest(axis) for access in candidates if access.nbytes == most))
    size = kernel.sizes[axis]
    return width if estimate(size) >= _SHORT_AXIS else math.gcd(width, size)
