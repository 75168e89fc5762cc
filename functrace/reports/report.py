"""The facts about one call, from which its text and its page are made."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

from functrace.ir import Program
from functrace.reports.steps import Block, KernelReport, ValueReport


@dataclass(frozen=True)
class Report:
    """How a call runs.

    steps          the kernels and torch calls, in order, each loop or branch followed by its bodies' steps;
                   views are left out
    sizes          the symbols for sizes that vary, and what each line assumes of them; figures are for this call
    fallbacks      the operators that functrace has no rules of its own for
    saved          what the forward half of a gradient stores for its backward half
    recomputed     what that backward half computes again
    operations     the arithmetic of the whole call, of which `extra_operations` is recomputation
    memory         the bytes of temporaries in use at each step, a whole loop being one step
    peak_bytes     the most that temporaries take, beyond the arguments and the results, with gaps in pools
    without_remat  the report on the same call with every `remat` left out, or None if it has none
    """

    backend: str
    program: Program
    sizes: tuple[str, ...]
    fallbacks: tuple[str, ...]
    saved: tuple[ValueReport, ...]
    recomputed: tuple[ValueReport, ...]
    operations: int
    extra_operations: int
    memory: tuple[int, ...]
    peak_bytes: int
    _flow: Block
    _costs: tuple[float, ...]  # the planner's estimate of the time of each step in `memory`
    _explain_without_remat: Callable[[], Report] | None = field(compare=False)

    @cached_property
    def steps(self) -> tuple[KernelReport | ValueReport, ...]:
        return tuple(node.step for node in self._flow.walk())

    @property
    def kernels(self) -> list[KernelReport]:
        return [step for step in self.steps if isinstance(step, KernelReport)]

    @property
    def torch_calls(self) -> list[ValueReport]:
        return [step for step in self.steps if isinstance(step, ValueReport)]

    @cached_property
    def without_remat(self) -> Report | None:
        return self._explain_without_remat() if self._explain_without_remat else None
