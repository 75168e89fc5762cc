"""Fitting a loop or a branch into the memory left for it: smaller pieces, fewer snapshots, a tighter body."""

from __future__ import annotations

import dataclasses
import itertools
from typing import Any

from functrace.compiler.budget.planner import Planner
from functrace.compiler.budget.revolve import fewest_slots, revolve_p, snapshot_bytes
from functrace.compiler.budget.tiles import Work, tiled_p
from functrace.compiler.plan import Call, Plan
from functrace.ir import Program

Params = dict[str, Any]

_MAX_PIECES = 1024
_TRIES = 5
# Once a piece is this many times smaller than the whole, recomputing inside it is not worth the search.
_NEGLIGIBLE = 256
# A body of fewer equations is planned so fast that a better size is worth another try.
_SHORT_BODY = 400


class Limited(Program):
    """A nested program that is planned within `limit` bytes, or as near as the search comes."""

    def __init__(self, program: Program, limit: int) -> None:
        super().__init__(program.inputs, program.equations, program.outputs, program.name)
        self.limit = limit


def _limited(params: Params, limit: int) -> Params:
    return {name: Limited(x, limit) if isinstance(x, Program) else x for name, x in params.items()}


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


def _evened(total: int, units: int) -> int:
    """At most `units`. A size that divides `total` is preferred, since a tail is another program to compile."""
    pieces = -(-total // units)
    dividing = (count for count in range(pieces, min(2 * pieces, total + 1)) if total % count == 0)
    return -(-total // next(dividing, pieces))


def _pieces_of(work: Work, units: int) -> Params:
    left = work.units % units
    return {"work": work, "units": units, "body": work.body(units), "tail": work.body(left) if left else None}


class Sizer:
    """`whole` is about what a loop would take in one piece. It only sets the first size to try."""

    def __init__(self, planner: Planner, whole: int) -> None:
        self._planner, self._whole = planner, whole

    def _need(self, plan: Plan, call: Call, params: Params) -> int:
        inside = self._planner.inside(plan, call._replace(equation=call.equation.replace(params=params)))
        pools = itertools.zip_longest(*(body.pools for body in inside), fillvalue=0)
        return sum(map(max, pools)) + max((size for body in inside for size in body.unpooled), default=0)

    def unlimited(self, call: Call) -> Params:
        params = call.equation.params
        is_unsized = call.equation.primitive is tiled_p and params["body"] is None
        return _pieces_of(params["work"], params["units"]) if is_unsized else params

    def fitted(self, plan: Plan, call: Call, room: int) -> Params:
        """`room` is beyond what the call takes as it stands without its bodies, such as the fewest snapshots."""
        equation, params = call.equation, call.equation.params
        if equation.primitive is tiled_p:
            return self._tiled(plan, call, room)
        need = self._need(plan, call, params)
        if need > room:
            return _limited(params, room)
        if equation.primitive is revolve_p:
            # A few slots fewer cost almost nothing, and the carries that come and go leave holes in the heap.
            slots = params["slots"] + (room - need) * 4 // 5 // max(snapshot_bytes(equation), 1)
            return params | {"slots": max(fewest_slots(params["length"]), min(slots, params["length"] - 2))}
        return params

    def _tiled(self, plan: Plan, call: Call, room: int) -> Params:
        work = call.equation.params["work"]
        total = work.units
        least = _evened(total, -(-total // _MAX_PIECES))
        fitting, too_large = None, total + 1
        guess = total * room / self._whole
        params: Params = {}
        need = 0
        for _ in range(_TRIES):
            units = _evened(total, max(least, min(int(guess), too_large - 1)))
            if units >= too_large or (fitting and units <= fitting["units"]):
                break
            params = _pieces_of(work, units)
            need = self._need(plan, call, params)
            guess = 0.95 * units * room / max(need, 1)
            if need > room:
                too_large = units
            else:
                fitting = params
            if fitting and len(work.equations) > _SHORT_BODY:
                break
        return fitting or (params if need < self._whole / _NEGLIGIBLE else _limited(params, room))
