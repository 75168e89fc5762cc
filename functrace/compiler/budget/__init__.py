"""Planning within the budgets of `remat` regions. It runs on the final program, after every transform."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

from functrace.compiler.budget.loops import Limited
from functrace.compiler.budget.part import Part
from functrace.compiler.budget.planner import Planner
from functrace.compiler.budget.refusal import refusal
from functrace.compiler.budget.search import Fit, Search
from functrace.compiler.budget.tiles import PIECE
from functrace.compiler.plan import Plan, plan_program
from functrace.compiler.targets import Target
from functrace.ir import Program, Region
from functrace.ir.strides import Strides

Results = tuple[Strides | None, ...]


def has_budget(program: Program) -> bool:
    nested = (body for e in program.equations if e.primitive.nests for body in e.subprograms)
    return bool(program.budgets) or isinstance(program, Limited) or any(map(has_budget, nested))


def planner_for(target: Target | None) -> Planner:
    return Planner(target, _remembered)


def plan_within_budgets(
    program: Program, strides: tuple[Strides, ...], results: Results, target: Target | None
) -> Plan:
    """`plan_program`, but it meets each budget in `program` or raises `BudgetError`."""
    plan = _remembered if has_budget(program) or program.name == PIECE else plan_program
    return plan(program, strides, results, target)


def _with_a_forward_half(program: Program) -> Program:
    """In a pullback that starts from the arguments, all is backward. There, the copies are the forward half."""
    if not all(e.origin.backward for e in program.equations if e.origin.regions):
        return program
    equations = (
        e.replace(origin=e.origin._replace(backward=False)) if e.origin.recomputed else e
        for e in program.equations
    )
    return program.replace(equations=equations)


class _Goal(NamedTuple):
    """A region's budget, or with no region, the limit of a nested program, which may be missed."""

    region: Region | None
    limit: int


def _attempt(
    goal: _Goal, program: Program, base: Plan, search_in: Callable[[Part], Search]
) -> tuple[Fit, Part]:
    """Where little lies outside the region, such as the last sum of a second gradient, that is fitted as well."""
    region, limit = goal
    part = Part(region)
    others = part.others(base.program)
    if others and sum(x.type.nbytes for e in others for x in e.outputs) <= limit / 2:
        fit = search_in(part).fit(program, base, limit)
        if fit.peak <= limit:
            return fit, part
    part = Part(region, counts_all=not others)
    fit = search_in(part).fit(program, base, max(limit, 0))
    if fit.peak > limit > 0:
        # This one does not depend on the limit, so the minimum that an error gives is then accepted.
        fit = search_in(part).fit(program, base, 0)
    return fit, part


def _remembered(
    program: Program, strides: tuple[Strides, ...], results: Results, target: Target | None
) -> Plan:
    limit = program.limit if isinstance(program, Limited) else None  # which a program's equality ignores
    return _planned(program, limit, strides, results, target)


# Bodies are planned to learn their size, and pullbacks to refuse them early, before the backend asks for them.
@functools.lru_cache(maxsize=128)
def _planned(
    program: Program,
    limit: int | None,
    strides: tuple[Strides, ...],
    results: Results,
    target: Target | None,
) -> Plan:
    planner = planner_for(target)
    search_in = functools.partial(Search, planner, strides, results)
    goals = [] if limit is None else [_Goal(None, limit)]
    goals += [_Goal(region, (region.budget or 0) - region.held) for region in program.budgets]
    program = _with_a_forward_half(program) if program.budgets else program
    plan = base = plan_program(program, strides, results, target)
    parts = []
    for goal in goals:
        fit, part = _attempt(goal, program, base, search_in)
        parts.append(part)
        plan = fit.plan
        if fit.unrepeated is not base:
            program, base = fit.unrepeated.program, fit.unrepeated
    # Each attempt went on from the last one's program, without its reruns, which fusing again would disturb.
    for goal, part in reversed(list(zip(goals, parts, strict=True))[:-1]):
        fit = search_in(part).rescheduled(plan, goal.limit, may_unfuse=False)
        if fit.peak > goal.limit:
            fit = search_in(part).rescheduled(plan, 0, may_unfuse=False)
        plan = fit.plan
    peaks = [(search_in(part).peak(plan), goal, part) for goal, part in zip(goals, parts, strict=True)]
    missed = [(peak, goal.region, part) for peak, goal, part in peaks if goal.region and peak > goal.limit]
    if missed:
        peak, region, part = max(missed, key=lambda item: item[0])
        raise refusal(region, plan, peak, part, planner)
    for call in plan.nesting_calls:  # so that a budget inside a loop is refused before anything runs
        for body in filter(has_budget, call.equation.subprograms):
            planner.body_plan(plan, call, body)
    return dataclasses.replace(plan, is_budgeted=True)
