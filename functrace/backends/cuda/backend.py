"""The cuda backend."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch

from functrace.backends.cuda.device import Gpu, properties_of, require_cuda
from functrace.backends.cuda.driver import CudaDriver, stages_of
from functrace.backends.cuda.failures import FailuresByDevice
from functrace.backends.cuda.multi_tensor import MAX_BUFFERS
from functrace.backends.driver import Driver, NestedCompiler
from functrace.backends.interface import Backend
from functrace.compiler.contractions import reorder_contractions
from functrace.compiler.early_tapes import with_early_tapes
from functrace.compiler.kernel_builder import Launch
from functrace.compiler.loop_products import with_products_outside_loops
from functrace.compiler.nested_parts import with_nested_parts_merged
from functrace.compiler.occupancy import Occupancy
from functrace.compiler.plan import Plan
from functrace.compiler.sparse_sums import with_sparse_sums
from functrace.compiler.targets import Target
from functrace.ir import Effect, Program


def _partial_bytes(launch: Launch) -> int:
    partials = stages_of(launch, properties_of(launch.device)).partials
    return sum(count * dtype.itemsize for count, dtype in partials)


class CudaBackend(Backend):
    target = Target(
        "cuda",
        Occupancy(rows=128, elements=0, row_length=1 << 15, joins_interleaved_rows=True),
        has_arena=False,
        partial_bytes=_partial_bytes,
        max_buffers=MAX_BUFFERS,
        duplicates=True,
        rewrites=(
            with_products_outside_loops,
            reorder_contractions,
            with_sparse_sums,
            with_nested_parts_merged,
            with_early_tapes,
        ),
    )

    def __init__(self, open_gpu: Callable[[torch.device], Gpu] = Gpu) -> None:
        self.gpu_for = functools.cache(open_gpu)
        self.failures = FailuresByDevice()

    def require(self) -> None:
        require_cuda()

    def driver(self, plan: Plan, compile_nested: NestedCompiler) -> Driver:
        return CudaDriver(plan, compile_nested, self.gpu_for, self.failures)

    def is_needed(self, program: Program) -> bool:
        """torch's ops can only check an index on a GPU by waiting for it."""
        return Effect.CHECK in program.effects

    def kernel_source(self, launch: Launch) -> tuple[str, str]:
        stages = stages_of(launch, properties_of(launch.device))
        return stages.kernels[0].name, stages.source

    def unless_failed(
        self, values: Sequence[torch.Tensor], targets: Sequence[torch.Tensor]
    ) -> Sequence[torch.Tensor]:
        return self.failures.unless_failed(values, targets)

    def synchronize(self) -> None:
        self.failures.wait()
