"""An order of tasks, some of them run more than once, that keeps memory under a target.

The tasks run in their given order. When memory is short, the value that is cheapest to lose is dropped, and
whoever next needs it first reruns what leads to it from the values that are left.

To judge what is cheap, the forward tasks are cut into *blocks* wherever little passes from one task to the
next. What leaves a block is a checkpoint: losing it joins two stretches that must then be rerun as one. Any
other value costs only its own part of its block. So a chain thins out to well spaced checkpoints, and does
so again inside each stretch that it reruns, as binomial checkpointing would.
"""

from __future__ import annotations

import bisect
import heapq
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

# The most runs per task, on average. With less memory than this allows, time grows very fast for little saving.
MAX_REPEATS = 10
# How strongly to prefer dropping what is needed late. The smaller exponent suits long chains in little memory.
_WAIT_EXPONENTS = (0.5, 0.15)
_RESTARTS = 8


class Task(NamedTuple):
    """Values are numbers. Those that take no memory, such as arguments, are left out."""

    reads: tuple[int, ...]
    writes: tuple[int, ...]
    scratch: int
    cost: float
    repeatable: bool
    forward: bool


class Graph:
    def __init__(self, tasks: Sequence[Task], sizes: Sequence[int]) -> None:
        self.tasks, self.sizes = tasks, sizes
        self.maker = [0] * len(sizes)
        self.uses: list[list[int]] = [[] for _ in sizes]
        for time, task in enumerate(tasks):
            for value in task.writes:
                self.maker[value] = time
            for value in task.reads:
                self.uses[value].append(time)
        self.needs = [task.scratch + self.bytes_of(task.writes) for task in tasks]
        self.floor = max(need + self.bytes_of(t.reads) for need, t in zip(self.needs, tasks, strict=True))
        self.droppable = [tasks[time].repeatable and tasks[time].forward for time in self.maker]
        self._find_checkpoints(self._blocks())

    def bytes_of(self, values: Iterable[int]) -> int:
        return sum(self.sizes[value] for value in values)

    def _blocks(self) -> list[list[int]]:
        forward = [time for time, task in enumerate(self.tasks) if task.forward]
        change, passed_on = dict.fromkeys(forward, 0), dict.fromkeys(forward, 0)
        for value, made in enumerate(self.maker):
            if made in change and (readers := [time for time in self.uses[value] if time in change]):
                passed_on[made] += self.sizes[value]
                change[made] += self.sizes[value]
                change[readers[-1]] -= self.sizes[value]
        cuts = [0, *itertools.accumulate(change.values()), 0]
        blocks: list[list[int]] = [[]]
        for position, time in enumerate(forward, 1):
            blocks[-1].append(time)
            # Cut at a rough minimum of the live bytes, but not after a task that passes on only a small value.
            before, here, after = cuts[position - 1 : position + 2]
            if here <= min(1.1 * before, 1.1 * after, 64 * passed_on[time]):
                blocks.append([])
        return blocks

    def _find_checkpoints(self, blocks: list[list[int]]) -> None:
        tasks, count = self.tasks, len(self.sizes)
        block_of = {time: number for number, block in enumerate(blocks) for time in block}
        made = [[value for time in block for value in tasks[time].writes] for block in blocks]
        late = [[time for x in values for time in self.uses[x] if time not in block_of] for values in made]
        ends = [max((time for x in values for time in self.uses[x]), default=0) for values in made]
        self.cost_until = [0, *itertools.accumulate(sum(tasks[t].cost for t in block) for block in blocks)]
        self.checkpoints: list[list[int]] = []
        self.checkpoint_of = [-1] * count
        self.own_cost = [0.0] * count
        self.first_backward_use = [0] * count  # of any value in the same block
        # After this time a value is not needed, even to recompute others.
        self.useful_until = [
            uses[-1] if uses else time for uses, time in zip(self.uses, self.maker, strict=True)
        ]
        for number, values in enumerate(made):
            leaving = []
            for value in values:
                readers = {block_of[time] for time in self.uses[value] if time in block_of}
                task = tasks[self.maker[value]]
                passing = (
                    self.own_cost[x]
                    for x in task.reads
                    if block_of.get(self.maker[x]) == number and self.uses[x][-1] in block_of
                )
                whole = self.cost_until[number + 1] - self.cost_until[number]
                self.own_cost[value] = min(whole, task.cost + sum(passing))
                self.first_backward_use[value] = min(late[number], default=0)
                self.useful_until[value] = max(
                    [self.useful_until[value], *(ends[reader] for reader in readers)]
                )
                if readers - {number}:
                    leaving.append(value)
            self.checkpoints.append(leaving)
            for value in leaving:
                self.checkpoint_of[value] = number
        # A checkpoint outlives the blocks after it that keep nothing for the backward pass.
        for number in reversed(range(len(blocks) - 1)):
            if not late[number + 1]:
                until = max((self.useful_until[x] for x in self.checkpoints[number + 1]), default=0)
                for value in self.checkpoints[number]:
                    self.useful_until[value] = max(self.useful_until[value], until)
        self.checkpoint_bytes = [self.bytes_of(values) for values in self.checkpoints]

    def cost(self, order: Iterable[int]) -> float:
        return sum(self.tasks[time].cost for time in order)

    def peak(self, order: Sequence[int]) -> int:
        """With each value freed after the last read of that very copy."""
        needed: set[int] = set()
        alive = peak = 0
        for time in reversed(order):
            task = self.tasks[time]
            alive -= self.bytes_of(needed.intersection(task.writes))
            needed.difference_update(task.writes)
            alive += self.bytes_of(x for x in task.reads if x not in needed)
            needed.update(task.reads)
            peak = max(peak, alive + self.needs[time])
        return peak


class _Simulation:
    def __init__(self, graph: Graph, target: int, wait_exponent: float) -> None:
        self.graph, self.target, self.wait_exponent = graph, target, wait_exponent
        self.order: list[int] = []
        self.now = self.used = 0
        self.resident: set[int] = set()
        self.locks = [0] * len(graph.sizes)
        self.missing = [len(values) for values in graph.checkpoints]
        self.intact = [-1] + [block for block, count in enumerate(self.missing) if not count]
        self.shortlist: list[tuple[float, int]] = []

    def add(self, value: int) -> None:
        self.resident.add(value)
        self.used += self.graph.sizes[value]
        if (block := self.graph.checkpoint_of[value]) >= 0:
            self.missing[block] -= 1
            if not self.missing[block]:
                bisect.insort(self.intact, block)

    def drop(self, value: int) -> None:
        if value in self.resident:
            self.resident.remove(value)
            self.used -= self.graph.sizes[value]
            if (block := self.graph.checkpoint_of[value]) >= 0:
                if not self.missing[block]:
                    self.intact.remove(block)
                self.missing[block] += 1

    def worth(self, value: int) -> float:
        """The work that keeping a byte of `value` spares, less for one that waits long."""
        graph = self.graph
        uses, block = graph.uses[value], graph.checkpoint_of[value]
        is_read = bool(uses) and uses[-1] >= self.now
        wait = (
            uses[bisect.bisect_left(uses, self.now)] if is_read else graph.first_backward_use[value]
        ) - self.now
        if block >= 0 and not self.missing[block]:
            at = bisect.bisect_left(self.intact, block)
            after = self.intact[at + 1] if at + 1 < len(self.intact) else block + 1
            until = graph.cost_until
            spared = until[min(after + 1, len(until) - 1)] - until[self.intact[at - 1] + 1]
            per_byte = spared / graph.checkpoint_bytes[block]
            wait = (
                min(wait, graph.first_backward_use[value] - self.now)
                if graph.first_backward_use[value]
                else wait
            )
        else:
            per_byte = graph.own_cost[value] / graph.sizes[value] * (1 if is_read else 1e-3)
        return per_byte / max(wait, 1) ** self.wait_exponent

    def evict(self) -> bool:
        """Drop the value of least worth. One ranking serves several times where there are many to rank."""
        while True:
            while self.shortlist:
                worth, value = self.shortlist.pop()
                if value in self.resident and not self.locks[value] and self.worth(value) <= 1.2 * worth:
                    self.drop(value)
                    return True
            droppable, locks = self.graph.droppable, self.locks
            ranked = [(self.worth(x), x) for x in self.resident if droppable[x] and not locks[x]]
            if not ranked:
                return False
            self.shortlist = heapq.nsmallest(1 + len(ranked) // 12, ranked)[::-1]

    def reruns(self) -> list[int] | None:
        """The earlier tasks that bring back what the present one lacks."""
        graph, found = self.graph, set()
        pending = list(graph.tasks[self.now].reads)
        while pending:
            value = pending.pop()
            if value not in self.resident and (time := graph.maker[value]) not in found:
                if not graph.tasks[time].repeatable:
                    return None
                found.add(time)
                pending += graph.tasks[time].reads
        return sorted(found)

    def run(self, times: list[int]) -> int | None:
        """Run `times`, keeping what they read until they have. Returns the one that found no room, if any."""
        graph, locks = self.graph, self.locks
        for time in times:
            for value in graph.tasks[time].reads:
                locks[value] += 1
        for time in times:
            task = graph.tasks[time]
            for value in task.writes:
                self.drop(value)
            while self.used + graph.needs[time] > self.target:
                if not self.evict():
                    self.locks = [0] * len(locks)
                    return time
            self.order.append(time)
            for value in task.writes:
                self.add(value)
            for value in task.reads:
                locks[value] -= 1
            for value in (*task.reads, *task.writes):
                if not locks[value] and graph.useful_until[value] < self.now:
                    self.drop(value)
        return None

    def advance(self) -> bool:
        """Run the present task. If what the reruns would read fills the memory, rerun from further back."""
        graph = self.graph
        for _ in range(_RESTARTS):
            reruns = self.reruns()
            if reruns is None:
                return False
            stuck = self.run([*reruns, self.now])
            if stuck is None:
                return True
            spare = [x for x in self.resident if graph.droppable[x] and x not in graph.tasks[stuck].reads]
            if not spare:
                return False
            self.drop(min(spare, key=lambda x: (self.worth(x), x)))
        return False

    def finish(self) -> list[int] | None:
        graph = self.graph
        expiring: list[list[int]] = [[] for _ in graph.tasks]
        for value, time in enumerate(graph.useful_until):
            expiring[time].append(value)
        for now, expired in enumerate(expiring):
            self.now = now
            if not self.advance() or len(self.order) > MAX_REPEATS * len(graph.tasks):
                return None
            for value in expired:
                self.drop(value)
        return self.order


def cheapest_order(graph: Graph, limit: int) -> list[int] | None:
    """The cheapest order found whose peak is within `limit`."""
    found = []
    for wait_exponent in _WAIT_EXPONENTS if limit >= graph.floor else ():
        target = limit
        for _ in range(3):
            order = _Simulation(graph, target, wait_exponent).finish()
            if order is None:
                break
            peak = graph.peak(order)
            found += [order] * (peak <= limit)
            if 0.93 * limit <= peak <= limit:
                break
            target += limit - peak  # a value that was kept in case, and never read, takes no memory
    return min(found, key=graph.cost, default=None)


def lowest_peak_order(graph: Graph) -> list[int]:
    """An order with about the lowest peak that the search can reach."""
    best = list(range(len(graph.tasks)))
    low, high = graph.floor, graph.peak(best)
    while high - low > high // 32:
        middle = min(int((low * high) ** 0.5), high - 1) if low else high // 2
        order = _Simulation(graph, middle, _WAIT_EXPONENTS[-1]).finish()
        if order is None:
            low = middle + 1
        else:
            best, high = order, graph.peak(order)
    return best
