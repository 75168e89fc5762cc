"""What every backend provides."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import NamedTuple

import torch

from functrace.backends import progress
from functrace.backends.driver import Driver, NestedCompiler
from functrace.compiler.budget import plan_within_budgets, planner_for
from functrace.compiler.budget.planner import Planner
from functrace.compiler.donation import with_donation, with_results_made_in_place
from functrace.compiler.kernel_builder import Launch
from functrace.compiler.multi_tensor import with_multi_tensor_launches
from functrace.compiler.plan import Given, Plan
from functrace.compiler.targets import Target
from functrace.compiler.writes import Targets, plan_with_writes
from functrace.ir import Program
from functrace.ir.builder import collector_paused
from functrace.ir.strides import Strides, contiguous_strides

# The strides to give each result, or None for any. None for the whole makes them all contiguous.
ResultStrides = tuple[Strides | None, ...] | None


class Overwritten(NamedTuple):
    """The operands that a call may write to: those that are given away, and those that get new values.

    With `targets`, an executable takes a function after its operands, and calls that just before its first write.
    For each value that it has written in place, it returns the operand itself.
    """

    donated: tuple[int, ...] = ()
    targets: Targets = ()


NOTHING = Overwritten()


class Backend(abc.ABC):
    """A way to run programs. The defaults suit one that has no kernels and keeps no memory between calls."""

    # What the compiler plans for.
    target: Target | None = None

    @abc.abstractmethod
    def require(self) -> None:
        """Raise a BackendError unless this machine can run the backend."""

    @abc.abstractmethod
    def driver(self, plan: Plan, compile_nested: NestedCompiler) -> Driver:
        """What writes the function that runs `plan`."""

    def is_needed(self, program: Program) -> bool:
        """Whether "auto" should compile `program` with this backend, however small it is."""
        return False

    @property
    def planner(self) -> Planner:
        return planner_for(self.target)

    def plan(
        self, program: Program, strides: Sequence[Strides], results: ResultStrides = None, given: Given = ()
    ) -> Plan:
        if results is None:
            results = tuple(contiguous_strides(output.shape) for output in program.outputs)
        planning = progress.doing("planning", len(program.equations), "equation")
        with progress.compiling(program.name), planning, collector_paused():
            return plan_within_budgets(program, tuple(strides), results, self.target, given)

    def plan_call(
        self, program: Program, strides: Sequence[Strides], results: ResultStrides, overwritten: Overwritten
    ) -> Plan:
        """`plan`, for a program that is not nested in another."""
        results = results or tuple(contiguous_strides(output.shape) for output in program.outputs)
        with collector_paused():
            plan = plan_with_writes(program, strides, results, overwritten.targets, self.target, self.plan)
            if self.target is None:
                return plan
            plan = with_donation(plan, overwritten.donated) if overwritten.donated else plan
            if overwritten.targets and self.target.has_arena and not plan.is_budgeted:
                plan = with_results_made_in_place(plan)
            max_buffers = self.target.max_buffers
            return with_multi_tensor_launches(plan, max_buffers) if max_buffers else plan

    def kernel_source(self, launch: Launch) -> tuple[str, str]:
        """The name and the complete source of a launch's kernel."""
        raise NotImplementedError

    def unless_failed(
        self, values: Sequence[torch.Tensor], targets: Sequence[torch.Tensor]
    ) -> Sequence[torch.Tensor]:
        """What to write to `targets`: `values`, or their own where a check has failed and not yet been raised."""
        return values

    def synchronize(self) -> None:  # noqa: B027
        """Wait for kernels that check their data, and raise the error of any check that has failed."""

    def shrink_pools(self, sizes: Sequence[int]) -> None:  # noqa: B027
        """Free the pooled memory that a call which needs pools of `sizes`, outermost first, should not hold."""

    def release_memory(self) -> None:  # noqa: B027
        """Free all memory that is kept between calls."""
