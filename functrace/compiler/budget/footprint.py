"""The memory that running a plan takes, beyond its arguments and results.

On the CPU that is not just the sum of the live values. The arena is one block, as large as its layout
needs, and it stays while torch calls allocate their own results and while nested programs use theirs.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from typing import NamedTuple, cast

import torch

from functrace.compiler.budget.scope import Scope
from functrace.compiler.budget.scratch import scratch_bytes
from functrace.compiler.buffers import in_cpu_arena, lay_out_arena
from functrace.compiler.kernel_builder import Launch
from functrace.compiler.plan import Call, Plan, equations_of
from functrace.ir import Atom, Var
from functrace.ir.primitive import Nesting
from functrace.ir.sizes import value_of
from functrace.ir.strides import same_strides

_MAPPED_FROM = 32 << 20


class Footprint(NamedTuple):
    """`pools` are the arenas: the plan's own, then one for each depth of nesting. The lists are by step."""

    pools: tuple[int, ...]
    unpooled: list[int]
    in_use: list[int]  # what is alive, in a pool or not

    @property
    def peak(self) -> int:
        return sum(self.pools) + max(self.unpooled, default=0)


def _with_holes(nbytes: int) -> int:
    """glibc cuts smaller blocks from its heap, where the holes that others have left stay resident."""
    return nbytes + nbytes // 2 if nbytes < _MAPPED_FROM else nbytes


def _allocated_bytes(plan: Plan, step: Call | Launch, var: Var) -> int:
    if isinstance(step, Call) and step.equation.primitive.view:
        return max(0, value_of(plan.copied_bytes(var) - plan.copied_bytes(step.reads[0])))
    return 0 if isinstance(step, Call) and step.equation.primitive.aliases else value_of(var.type.nbytes)


def _conforming_bytes(plan: Plan) -> int:
    """A result that torch made with other strides than the caller's is copied at the end."""
    pairs = zip(plan.program.outputs, plan.result_strides, strict=True)
    copied = (x for x, wanted in pairs if wanted and not same_strides(x.shape, plan.strides_of(x), wanted))
    return max((value_of(x.type.nbytes) for x in copied), default=0)


def measure(
    plan: Plan, scope: Scope, has_arena: bool, inside: Callable[[Call], Iterable[Footprint]]
) -> Footprint:
    """For the sizes of the call at hand. `inside` gives the footprints of a call's nested programs."""
    counted = scope.counted(plan.program)
    arena = lay_out_arena(plan, lambda step, var: has_arena and in_cpu_arena(step, var) and counted(var))
    temporaries = {var for released in plan.freed for var in released}.difference(plan.reused.values())
    sizes: dict[Atom, int] = {}
    on_heap: dict[Atom, int] = {}
    nested_pools: tuple[int, ...] = ()
    unpooled, in_use = [], []
    alive = alive_unpooled = 0
    for step, released in zip(plan.steps, plan.freed, strict=True):
        is_loop = isinstance(step, Call) and step.equation.primitive.nests
        resident: Callable[[int], int] = _with_holes if has_arena and not is_loop else int
        for var in step.writes:
            if var in temporaries and counted(var):
                size = sizes[var] = _allocated_bytes(plan, step, var)
                alive += size
                if var not in arena.offsets:
                    on_heap[var] = resident(size)
                    alive_unpooled += on_heap[var]
        own = scope.counts_all or any(map(scope.covers, equations_of(step)))
        scratch = value_of(scratch_bytes(step, plan)) if own else 0
        nested = list(inside(step)) if own and is_loop and isinstance(step, Call) else []
        if (
            nested
            and isinstance(step, Call)
            and cast(Nesting, step.equation.primitive.nesting).on_each_thread
        ):
            scratch, nested = scratch + torch.get_num_threads() * max(body.peak for body in nested), []
        for body in nested:
            nested_pools = tuple(map(max, itertools.zip_longest(nested_pools, body.pools, fillvalue=0)))
        deepest = max((size for body in nested for size in body.unpooled), default=0)
        unpooled.append(alive_unpooled + resident(scratch) + deepest)
        in_use.append(alive + scratch + max((size for body in nested for size in body.in_use), default=0))
        for var in released:
            alive -= sizes.pop(var, 0)
            alive_unpooled -= on_heap.pop(var, 0)
    if unpooled and scope.counts_all:
        unpooled[-1] = max(unpooled[-1], _conforming_bytes(plan))
    pool = value_of(arena.size)
    return Footprint((pool,) * bool(pool) + nested_pools, unpooled, in_use)
