"""The passes that a kernel makes over each row: what each one does, and what it leaves for later ones."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch

from functrace.backends.c.expression import register_type
from functrace.compiler.kernel import Apply, Check, Kernel, Load, Reduce
from functrace.ir.types import HALF


class Rows(enum.Enum):
    """How a later pass reads the row."""

    STREAMED = "reads it again"
    HELD = "finds it in registers"
    PREFETCHED = "finds it in registers, where the first pass has loaded what any pass needs"


class OnlineSum(NamedTuple):
    """`sum(exp(term - shift))`, taken in the same pass as `peak`, which is `max(term)`."""

    peak: int
    term: int
    shift: int


def closure(kernel: Kernel, roots: Iterable[int], stop: Callable[[int], bool]) -> list[int]:
    """`roots` and what they are computed from, in order, as far as the values for which `stop` holds."""
    found: set[int] = set()
    pending = list(roots)
    while pending:
        number = pending.pop()
        if number not in found and not stop(number):
            found.add(number)
            pending += kernel.body[number].args
    return sorted(found)


def words(dtype: torch.dtype) -> int:
    return register_type(dtype).bits // 32


class Passes:
    def __init__(self, kernel: Kernel, rows: Rows) -> None:
        self.kernel = kernel
        self.reductions = {n: value for n, value in enumerate(kernel.body) if isinstance(value, Reduce)}
        self.columns = [number for number, value in self.reductions.items() if value.per_column]
        # Row reductions that only feed a total, each with that total. Their terms go straight into it.
        self.folded = self._folded()
        self.row_reductions = [
            n for n, value in self.reductions.items() if kernel.reduces_row(value) and n not in self.folded
        ]
        self.online: dict[int, OnlineSum] = {}
        # As `kernel.stages`, but for the passes that online sums save.
        self.stages: list[int] = []
        for number, value in enumerate(kernel.body):
            if rows is Rows.STREAMED and (online := self._as_online_sum(number)):
                self.online[number] = online
                self.stages.append(self.stages[online.peak])
            else:
                latest = max((self.stages[arg] for arg in value.args), default=0)
                self.stages.append(latest + kernel.reduces_row(value))
        # For each stage, the values that its pass must compute. With none, there is no pass.
        self.roots = self._roots()
        # The values that stay in registers, each with the first and the last pass that uses it.
        self.kept: dict[int, tuple[int, int]] = {}
        if rows is not Rows.STREAMED:
            self._keep(prefetch=rows is Rows.PREFETCHED)

    def along_row(self, number: int) -> bool:
        return not self.kernel.dependencies[number].isdisjoint(self.kernel.inner_axes)

    @property
    def is_splittable(self) -> bool:
        """Whether several blocks can share a row, because nothing waits for its reductions."""
        used = {arg for value in self.kernel.body for arg in value.args}
        return used.isdisjoint(self.row_reductions) and not (self.row_reductions and self.columns)

    @property
    def words_per_element(self) -> int:
        """The registers that one element of the row occupies between passes, at most."""
        body = self.kernel.body
        held = (
            sum(words(body[n].dtype) for n, (first, last) in self.kept.items() if first <= stage < last)
            for stage in range(len(self.roots))
        )
        return max(held) + sum(words(body[number].dtype) for number in self.columns)

    def _folded(self) -> dict[int, int]:
        kernel = self.kernel
        uses = [arg for value in kernel.body for arg in value.args] + [s.value for s in kernel.stores]
        return {
            total.args[0]: number
            for number, total in self.reductions.items()
            if kernel.accumulates(total)
            and not total.per_column
            and (row := self.reductions.get(total.args[0]))
            and row.combiner == total.combiner
            and row.dtype not in HALF
            and uses.count(total.args[0]) == 1
        }

    def _as_online_sum(self, number: int) -> OnlineSum | None:
        body = self.kernel.body
        if number not in self.row_reductions or self.reductions[number].combiner != "add":
            return None
        power = body[body[number].args[0]]
        if not isinstance(power, Apply) or power.expression != "exp({0})" or power.dtype in HALF:
            return None
        difference = body[power.args[0]]
        if not isinstance(difference, Apply) or difference.expression != "{0} - {1}":
            return None
        term, shift = difference.args
        for peak in self.row_reductions:
            is_peak = self.reductions[peak].combiner == "maximum" and body[peak].args == (term,)
            if (
                is_peak
                and peak <= shift
                and not self.along_row(shift)
                and self.stages[shift] == self.stages[peak]
            ):
                return OnlineSum(peak, term, shift)
        return None

    def _roots(self) -> list[list[int]]:
        kernel = self.kernel
        needed = [
            value.args[0]
            for number, value in self.reductions.items()
            if (value.per_column or kernel.reduces_row(value)) and number not in self.online
        ]
        needed += [n for n, value in enumerate(kernel.body) if isinstance(value, Check) and self.along_row(n)]
        needed += [
            store.value
            for store in kernel.stores
            if store.value not in self.columns and not store.address.axes.isdisjoint(kernel.inner_axes)
        ]
        return [[n for n in needed if self.stages[n] == stage] for stage in range(max(self.stages) + 1)]

    def _keep(self, prefetch: bool) -> None:
        """What comes from the row's own data is kept. Positions and per-column weights are cheap to get again."""
        kernel = self.kernel
        dear: set[int] = set()
        for number, value in enumerate(kernel.body):
            own = not kernel.outer or not kernel.dependencies[number].isdisjoint(kernel.outer_axes)
            if self.along_row(number) and (
                (isinstance(value, Load) and own) or dear.intersection(value.args)
            ):
                dear.add(number)
        if prefetch:
            self.roots[0] += [
                n for n in sorted(dear) if isinstance(kernel.body[n], Load) and not self.stages[n]
            ]
        first: dict[int, int] = {}
        for stage, roots in enumerate(self.roots):
            fresh = closure(kernel, roots, lambda n: n in first or not self.along_row(n))
            for number in {*roots, *(arg for n in fresh for arg in kernel.body[n].args)} & first.keys():
                self.kept[number] = first[number], stage
            first.update(dict.fromkeys(dear.intersection(fresh), stage))
