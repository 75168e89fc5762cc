"""Planning within the budgets of `remat` regions. It runs on the final program, after every transform."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import NamedTuple

from functrace.compiler.budget.planner import Planner
from functrace.compiler.budget.refusal import budget_error
from functrace.compiler.budget.room import LimitedProgram
from functrace.compiler.budget.scope import Scope
from functrace.compiler.budget.search import Fit, Search
from functrace.compiler.budget.segments import with_sweeps_in_segments
from functrace.compiler.budget.tiles import PIECE
from functrace.compiler.plan import Given, Plan, plan_program
from functrace.compiler.targets import Target
from functrace.ir import Program, Region
from functrace.ir.sizes import Symbols, cached, value_of
from functrace.ir.strides import Strides

_RANGE = 4
Results = tuple[Strides | None, ...]


def has_budget(program: Program) -> bool:
    nested = (body for e in program.equations if e.primitive.nests for body in e.subprograms)
    return bool(program.budgets) or isinstance(program, LimitedProgram) or any(map(has_budget, nested))


def planner_for(target: Target | None) -> Planner:
    return Planner(target, _cached_plan)


def plan_within_budgets(
    program: Program, strides: tuple[Strides, ...], results: Results, target: Target | None, given: Given = ()
) -> Plan:
    """`plan_program`, but it meets each budget in `program` or raises `BudgetError`. A budget ignores `given`."""
    if has_budget(program) or program.name == PIECE:
        return _cached_plan(program, strides, results, target)
    return plan_program(program, strides, results, target, given)


def _with_a_forward_half(program: Program) -> Program:
    """A pullback that starts from the arguments is all marked backward. Mark its recomputation as forward."""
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
    most_pieces: int | None = None


def _fit_goal(
    goal: _Goal, program: Program, base: Plan, search_in: Callable[[Scope], Search]
) -> tuple[Fit, Scope]:
    """If little lies outside the region, such as a second gradient's last sum, first try to fit that too."""
    region, limit, most_pieces = goal
    scope = Scope(region)
    others = scope.others(base.program)
    if others and sum(value_of(x.type.nbytes) for e in others for x in e.outputs) <= limit / 2:
        fit = search_in(scope).fit(program, base, limit, most_pieces)
        if fit.peak <= limit:
            return fit, scope
    scope = Scope(region, counts_all=not others)
    return search_in(scope).fit_or_least(program, base, limit, most_pieces), scope


def _cached_plan(
    program: Program, strides: tuple[Strides, ...], results: Results, target: Target | None
) -> Plan:
    # The limit is a key of its own, since a program's equality ignores it.
    own = _Goal(None, program.limit, program.most_pieces) if isinstance(program, LimitedProgram) else None
    return _planned(program, own, strides, results, target)


# Cached, since a body is planned to learn its size, and a pullback to check its budget, before either is compiled.
@cached(128)
def _planned(
    program: Program,
    own: _Goal | None,
    strides: tuple[Strides, ...],
    results: Results,
    target: Target | None,
) -> Plan:
    planner = planner_for(target)
    search_in = functools.partial(Search, planner, strides, results)
    goals = [] if own is None else [own]
    goals += [_Goal(region, _allowance(region)) for region in program.budgets]
    program = _with_a_forward_half(program) if program.budgets else program
    for region in program.budgets:
        program = with_sweeps_in_segments(program, Scope(region).covers, _allowance(region))
    plan = base = unlimited = plan_program(program, strides, results, target)
    scopes = []
    for goal in goals:
        fit, scope = _fit_goal(goal, program, base, search_in)
        if goal.region:
            fit = search_in(scope).with_less_overhead(fit, program, base, goal.limit)
        scopes.append(scope)
        plan = fit.plan
        if fit.unrepeated is not base:
            program, base = fit.unrepeated.program, fit.unrepeated
    # Each goal started from the previous one's program without its reruns, so the earlier goals need theirs again.
    for goal, scope in reversed(list(zip(goals, scopes, strict=True))[:-1]):
        fit = search_in(scope).rescheduled(plan, goal.limit, may_unfuse=False)
        if fit.peak > goal.limit:
            fit = search_in(scope).rescheduled(plan, 0, may_unfuse=False)
        plan = fit.plan
    peaks = [(search_in(scope).peak(plan), goal, scope) for goal, scope in zip(goals, scopes, strict=True)]
    missed = [(peak, goal.region, scope) for peak, goal, scope in peaks if goal.region and peak > goal.limit]
    if missed:
        peak, region, scope = max(missed, key=lambda item: item[0])
        raise budget_error(region, plan, peak, scope, planner)
    for call in plan.nesting_calls:  # so that a budget inside a loop is refused before anything runs
        for body in filter(has_budget, call.equation.subprograms):
            planner.body_plan(plan, call, body)
    if program.symbols and goals:
        _guard(
            plan, program.symbols, planner, [(goal.region, scope) for _, goal, scope in peaks if goal.region]
        )
        if plan is not unlimited:  # much smaller calls should not pay for its recomputation
            program.symbols.assume_scale(_RANGE)
    return dataclasses.replace(plan, is_budgeted=True)


def _allowance(region: Region) -> int:
    return (region.budget or 0) - value_of(region.held)


def _guard(plan: Plan, symbols: Symbols, planner: Planner, budgets: list[tuple[Region, Scope]]) -> None:
    """The search went by the sizes at hand. For other sizes the plan is measured, and kept only if it fits."""

    def nested(plan: Plan) -> list[Plan]:
        calls = plan.nesting_calls
        plans = [planner.body_plan(plan, call, body) for call in calls for body in call.equation.subprograms]
        return [each for own in plans for each in (own, *nested(own))]

    def fits() -> bool:
        if not all(map(operator.is_, nested(plan), bodies)):  # or it would measure what is not run
            return False
        return all(planner.footprint(plan, scope).peak <= _allowance(region) for region, scope in budgets)

    if budgets:
        bodies = nested(plan)
        symbols.assume(fits)
