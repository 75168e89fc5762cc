"""What a backend tells the compiler about the device that its kernels run on."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from functrace.compiler.kernel_builder import Launch
from functrace.compiler.occupancy import Occupancy
from functrace.ir import Equation, Program
from functrace.ir.strides import Strides

# (a simplified program, its inputs' strides) -> one with the same inputs and results, or the same object if there is
# nothing to do. No transform follows, so new primitives need only rules for running and planning. A rewrite may meet
# its own result again, and under autograd it sees the forward and the backward half as separate programs.
Rewrite = Callable[[Program, Sequence[Strides]], Program]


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
    # (equation, its operands' strides) -> the memory that the backend's own routine takes, or None if torch runs it
    routine_bytes: Callable[[Equation, Sequence[Strides]], int | None] = lambda *_: None
    # These run in order, after simplification and before recomputation and fusion.
    rewrites: tuple[Rewrite, ...] = ()
    # These run after recomputation has chosen what is stored, and nothing simplifies their results.
    late_rewrites: tuple[Rewrite, ...] = ()
