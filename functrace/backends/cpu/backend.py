"""The cpu backend."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch

from functrace.backends.c.arguments import described
from functrace.backends.cpu import arena, recycling, scatter, toolchain
from functrace.backends.cpu.channels_last import with_channels_last
from functrace.backends.cpu.codegen import generate
from functrace.backends.cpu.driver import CpuDriver
from functrace.backends.cpu.panels import with_packed_weights
from functrace.backends.cpu.steps import ROUTINES
from functrace.backends.driver import Driver, NestedCompiler
from functrace.backends.interface import Backend
from functrace.compiler.addends import with_addends_in_products
from functrace.compiler.blocks import in_blocks
from functrace.compiler.contractions import reorder_contractions
from functrace.compiler.early_tapes import with_early_tapes
from functrace.compiler.grouped_heads import share_repeated_heads
from functrace.compiler.kernel_builder import Launch
from functrace.compiler.loop_products import with_products_outside_loops
from functrace.compiler.nested_parts import with_nested_parts_merged
from functrace.compiler.occupancy import Occupancy
from functrace.compiler.plan import Plan
from functrace.compiler.small_branches import with_small_branches_selected
from functrace.compiler.sparse_sums import with_sparse_sums
from functrace.compiler.targets import Rewrite, Target
from functrace.compiler.updates import MIN_ELEMENTS
from functrace.compiler.vector_products import with_vector_products_as_sums
from functrace.ir import Equation
from functrace.ir.sizes import value_of
from functrace.ir.strides import Strides

# Each thread keeps a partial sum and a wider total for every column that a kernel adds up.
_BYTES_PER_COLUMN = 12
_REWRITES: tuple[Rewrite, ...] = (
    with_small_branches_selected,
    with_sparse_sums,
    functools.partial(with_nested_parts_merged, least=MIN_ELEMENTS),
    scatter.with_strided_scatters,
    with_channels_last,
    with_packed_weights,
    with_early_tapes,
    with_vector_products_as_sums,
)


def _partial_bytes(launch: Launch) -> int:
    kernel = launch.kernel
    threads = min(torch.get_num_threads(), 1 + kernel.rows * kernel.row_length // (1 << 15))
    return threads * kernel.column_reductions * kernel.row_length * _BYTES_PER_COLUMN


def _routine_bytes(equation: Equation, strides: Sequence[Strides]) -> int | None:
    rule, threads = ROUTINES.get(equation.primitive), torch.get_num_threads()
    kernels = [routine.kernel for routine in rule(equation, strides)] if rule else []
    return max(
        (min(threads, value_of(x.max_threads)) * value_of(x.work_bytes) for x in kernels), default=None
    )


class CpuBackend(Backend):
    target = Target(
        "cpu",
        Occupancy(rows=4, elements=1 << 15, row_length=0, joins_interleaved_rows=True),
        has_arena=True,
        partial_bytes=_partial_bytes,
        routine_bytes=_routine_bytes,
        rewrites=(with_products_outside_loops, reorder_contractions, share_repeated_heads, *_REWRITES),
        late_rewrites=(in_blocks, with_addends_in_products),
    )

    def require(self) -> None:
        toolchain.current()

    def driver(self, plan: Plan, compile_nested: NestedCompiler) -> Driver:
        return CpuDriver(plan, compile_nested)

    def kernel_source(self, launch: Launch) -> tuple[str, str]:
        generated = generate(launch.kernel, launch.overwrites_a_read)
        return generated.name, generated.source + described(generated.arguments)

    def shrink_pools(self, sizes: Sequence[int]) -> None:
        arena.shrink_to(sizes)
        recycling.release()

    def release_memory(self) -> None:
        arena.release()
        recycling.release()
