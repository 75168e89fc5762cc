"""What a backend tells the compiler about the device that its kernels run on."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from functrace.compiler.kernel_builder import Launch
from functrace.compiler.occupancy import Occupancy


class Target(NamedTuple):
    """Where a target is None, the plan has no kernels, and torch runs every equation."""

    device_type: str
    occupancy: Occupancy
    # Whether temporaries share one block of memory that is kept between calls.
    has_arena: bool
    # The memory for the partial results of a kernel that reduces columns.
    partial_bytes: Callable[[Launch], int]
    # How many tensors and numbers a launch that runs several kernels can take. With none, each runs alone.
    max_buffers: int = 0
    # Whether several kernels may compute one elementwise value, to spare storing it.
    duplicates: bool = False
