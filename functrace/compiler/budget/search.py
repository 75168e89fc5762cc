"""The search for the cheapest plan within a number of bytes.

It tries a few forms of the program: as it is, with scans that keep no stacks, and split into pieces. In
each, the steps are rescheduled if they need it, and the loops then get what memory is left. Every function
here returns the best that it found, whether or not that fits, and a limit of 0 asks for the least memory.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from functrace.compiler.budget.costs import step_cost
from functrace.compiler.budget.eviction import cheapest_order, lowest_peak_order
from functrace.compiler.budget.footprint import Footprint, measure
from functrace.compiler.budget.loops import LoopSizer, with_params
from functrace.compiler.budget.planner import Planner
from functrace.compiler.budget.reschedule import Rescheduler, with_barriers_at_checkpoints
from functrace.compiler.budget.revolve import without_stacks
from functrace.compiler.budget.scope import Scope
from functrace.compiler.budget.segments import with_fewest_snapshots
from functrace.compiler.budget.splitting import split_programs
from functrace.compiler.budget.tiles import PIECE
from functrace.compiler.plan import Call, Plan, plan_program, plan_simplified
from functrace.compiler.simplify import simplify
from functrace.ir import Program
from functrace.ir.sizes import value_of
from functrace.ir.strides import Strides

# A plan that fits and costs at most this much more than one with no limit ends the search.
_GOOD_ENOUGH = 1.1
# The shares of the limit to set aside for the loops, until the steps around them fit in the rest.
_LOOP_SHARES = (0.25, 0.6, 0.05)
_CORRECTIONS = 5
# A plan that costs this many times as much as one with no limit is tried again with at most so many pieces.
_DEAR, _FEWER_PIECES = 20, (4, 32)


class Fit(NamedTuple):
    """`plan` is `unrepeated` with reruns."""

    unrepeated: Plan
    plan: Plan
    peak: int


class Search:
    def __init__(
        self, planner: Planner, strides: Sequence[Strides], results: Sequence[Strides | None], scope: Scope
    ) -> None:
        self.planner, self.scope = planner, scope
        self._layout = strides, results, planner.target

    def planned(self, program: Program) -> Plan:
        return plan_program(program, *self._layout)

    def peak(self, plan: Plan) -> int:
        return self.planner.footprint(plan, self.scope).peak

    def _outer(self, plan: Plan) -> Footprint:
        return measure(plan, self.scope, self.planner.has_arena, lambda _: ())

    def _largest(self, plan: Plan) -> int:
        """The largest temporary. No order of the steps takes less."""
        counted = self.scope.counted(plan.program)
        values = (var for released in plan.last_uses for var in released if plan.owner(var) is var)
        return max((value_of(var.type.nbytes) for var in values if counted(var)), default=0)

    def _cost(self, plan: Plan) -> float:
        total = sum(map(step_cost, plan.steps))
        for call in plan.nesting_calls:
            total += sum(
                value_of(body.runs) * self._cost(self.planner.body_plan(plan, call, body.program))
                for body in call.equation.bodies
            )
        return total

    def _most_pieces(self, plan: Plan) -> int:
        counts = [
            (value_of(body.runs) if body.program.name == PIECE else 1)
            * self._most_pieces(self.planner.body_plan(plan, call, body.program))
            for call in plan.nesting_calls
            for body in call.equation.bodies
        ]
        return max(counts, default=1)

    def fit_or_least(self, program: Program, base: Plan, limit: int, most_pieces: int | None = None) -> Fit:
        fit = self.fit(program, base, max(limit, 0), most_pieces)
        # The search for the least memory ignores the limit, so the minimum that an error names is always accepted.
        return self.fit(program, base, 0, most_pieces) if fit.peak > limit > 0 else fit

    def with_less_overhead(self, fit: Fit, program: Program, base: Plan, limit: int) -> Fit:
        """The last few bytes can take thousands of tiny pieces, so a dear plan is compared with coarser ones."""
        if fit.peak > limit or (cost := self._cost(fit.plan)) <= _DEAR * self._cost(base):
            return fit
        for most_pieces in (count for count in _FEWER_PIECES if count < self._most_pieces(fit.plan)):
            if (other := self.fit_or_least(program, base, limit, most_pieces)).peak <= limit:
                return other if self._cost(other.plan) < cost else fit
        return fit

    def fit(self, program: Program, base: Plan, limit: int, most_pieces: int | None = None) -> Fit:
        """`base` is the plan of `program` with no limit."""
        best = Fit(base, base, self.peak(base))
        if best.peak <= limit:
            return best
        good_enough, sizer = _GOOD_ENOUGH * self._cost(base), LoopSizer(self.planner, best.peak, most_pieces)
        rank: tuple[int, float] = (best.peak, 0)
        for plan in self._candidates(program, base, limit, best.peak, may_split=most_pieces != 1):
            if self._largest(plan) >= best.peak > limit:
                continue
            fit = self._with_loops_sized(plan, limit, sizer)
            own = (max(fit.peak, limit), self._cost(fit.plan))
            if own < rank:
                best, rank = fit, own
            if rank <= (limit, good_enough):
                break
        return best

    def _candidates(
        self, program: Program, base: Plan, limit: int, peak: int, may_split: bool
    ) -> Iterator[Plan]:
        """The most promising first. A little recomputation is tried before a split, which reorders sums."""
        is_near = peak < 1.5 * limit
        if is_near:
            yield base
        simplified = simplify(program)
        revolved = without_stacks(simplified, self.scope.covers, limit // 16)
        revolved = with_fewest_snapshots(revolved, self.scope.covers)
        if revolved is not simplified:
            yield self.planned(revolved)
        if may_split:
            yield from map(self.planned, split_programs(revolved, self.scope))
        if not is_near:
            yield base

    def _with_loops_sized(self, plan: Plan, limit: int, sizer: LoopSizer) -> Fit:
        if not any(self.scope.covers(call.equation) for call in plan.nesting_calls):
            return self.rescheduled(plan, limit)
        fits: list[Fit] = []
        for share in _LOOP_SHARES if limit else _LOOP_SHARES[:1]:
            outer = self.rescheduled(plan, int(limit * (1 - share)), with_bodies=False)
            room = limit - outer.peak
            if limit and (room < 0 or any(fit.unrepeated is outer.plan for fit in fits)):
                continue
            for _ in range(
                2
            ):  # again with less room, as one loop's arena stays while another's calls allocate
                calls = [call for call in outer.plan.nesting_calls if self.scope.covers(call.equation)]
                params = {
                    id(call.equation.params): sizer.fitted(outer.plan, call, max(room, 0)) for call in calls
                }
                sized = with_params(outer.plan, params)
                fits.append(Fit(with_params(outer.unrepeated, params), sized, self.peak(sized)))
                if fits[-1].peak <= limit:
                    return fits[-1]
                room -= fits[-1].peak - limit
                if room <= 0 or len(calls) == 1:
                    break
        return min(fits, key=lambda fit: fit.peak) if fits else self._over_budget(plan, sizer)

    def _over_budget(self, plan: Plan, sizer: LoopSizer) -> Fit:
        """The steps alone are too large. The loops still need bodies, or the plan could not be measured."""
        calls: list[Call] = plan.nesting_calls
        sized = with_params(plan, {id(call.equation.params): sizer.unlimited(call) for call in calls})
        return Fit(sized, sized, self.peak(sized))

    def rescheduled(self, plan: Plan, limit: int, with_bodies: bool = True, may_unfuse: bool = True) -> Fit:
        peak_of = self.peak if with_bodies else lambda plan: self._outer(plan).peak
        best = Fit(plan, plan, peak_of(plan))
        if best.peak <= limit or not plan.steps:
            return best
        apart = with_barriers_at_checkpoints(plan, self.scope) if may_unfuse else None
        for unrepeated in itertools.chain([plan_simplified(apart, *self._layout)] if apart else [], [plan]):
            rescheduler = Rescheduler(unrepeated, self.scope)
            graph, allowed = rescheduler.graph, limit
            for _ in range(_CORRECTIONS if limit else 1):
                order = cheapest_order(graph, allowed) if limit else lowest_peak_order(graph)
                if order is None:
                    break
                repeated = rescheduler.in_order(order)
                fit = Fit(unrepeated, repeated, peak_of(repeated))
                best = fit if fit.peak < best.peak else best
                if best.peak <= limit:
                    return best
                # The task graph ignores gaps in the arena and torch's allocations beside it, so aim lower.
                allowed = graph.peak(order) - max(fit.peak - limit, limit // 100)
            if best.plan is not plan:
                break
        return best
