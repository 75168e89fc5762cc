"""Fitting a loop or a branch into the memory left for it: smaller pieces, fewer snapshots, a tighter body."""

from __future__ import annotations

import dataclasses
import functools
import itertools

from functrace.compiler.budget.planner import Planner
from functrace.compiler.budget.room import Params, Room
from functrace.compiler.plan import Call, Plan


def with_params(plan: Plan, params: dict[int, Params]) -> Plan:
    """`plan` with new parameters for some nesting calls, by the `id` of the old, which reruns share."""
    calls = (call.equation for call in plan.nesting_calls)
    changed = {e: e.replace(params=params[id(e.params)]) for e in calls if id(e.params) in params}
    old = plan.program
    return dataclasses.replace(
        plan,
        program=old.replace(equations=[changed.get(e, e) for e in old.equations]),
        steps=[
            s._replace(equation=changed[s.equation]) if isinstance(s, Call) and s.equation in changed else s
            for s in plan.steps
        ],
    )


class LoopSizer:
    """`whole` is about what a loop would take in one piece. It only sets the first size to try."""

    def __init__(self, planner: Planner, whole: int, most_pieces: int | None) -> None:
        self._planner, self._whole, self._most_pieces = planner, whole, most_pieces

    def _need(self, plan: Plan, call: Call, params: Params) -> int:
        inside = self._planner.inside(plan, call._replace(equation=call.equation.replace(params=params)))
        pools = itertools.zip_longest(*(body.pools for body in inside), fillvalue=0)
        return sum(map(max, pools)) + max((size for body in inside for size in body.unpooled), default=0)

    def unlimited(self, call: Call) -> Params:
        nesting, params = call.equation.primitive.nesting, call.equation.params
        return nesting.unlimited(**params) if nesting and nesting.unlimited else params

    def fitted(self, plan: Plan, call: Call, free: int) -> Params:
        nesting, params = call.equation.primitive.nesting, call.equation.params
        room = Room(free, self._whole, functools.partial(self._need, plan, call), self._most_pieces)
        if nesting and nesting.fit:
            return nesting.fit(room, **params)
        return room.with_limited_bodies(params) if room.need(params) > free else params
