"""The error for a budget that cannot be met."""

from __future__ import annotations

from functrace.compiler.budget.planner import WHOLE, Planner
from functrace.compiler.budget.scope import Scope
from functrace.compiler.plan import Call, Plan
from functrace.errors import BudgetError
from functrace.ir import Equation, Region, Var
from functrace.ir.sizes import value_of
from functrace.ir.substitution import evaluated
from functrace.ir.wording import size_text

_LISTED = 5


def _alive_at_peak(plan: Plan, scope: Scope, planner: Planner) -> list[tuple[Var, Equation]]:
    """The temporaries of the step that uses the most, and of the loop that it may be."""
    in_use = planner.footprint(plan, scope).in_use
    if not in_use:
        return []
    at = in_use.index(max(in_use))
    later = {var for released in plan.freed[at:] for var in released}
    counted, producers = scope.counted(plan.program), plan.program.producers()
    made = (var for step in plan.steps[: at + 1] for var in step.writes if var in later and counted(var))
    alive = [(var, producers[var]) for var in made if not producers[var].primitive.view]
    if isinstance(call := plan.steps[at], Call):
        for body in call.equation.subprograms:
            alive += _alive_at_peak(planner.body_plan(plan, call, body), WHOLE, planner)
    return alive


def budget_error(region: Region, plan: Plan, peak: int, scope: Scope, planner: Planner) -> BudgetError:
    assert region.budget is not None
    held = value_of(region.held)
    minimum = peak + held
    lines = [
        f"No schedule fits a budget of {size_text(region.budget)}. "
        f"The smallest peak found is {size_text(minimum)}. The largest values alive then:"
    ]
    if held:
        lines.append(f"{size_text(held)}, held from the forward to the backward pass")
    alive = sorted(_alive_at_peak(plan, scope, planner), key=lambda item: -value_of(item[0].type.nbytes))
    for var, equation in alive[:_LISTED]:
        type = evaluated(var.type)
        lines.append(f"{size_text(type.nbytes)}, {type} from {equation.primitive.name}")
        lines += [equation.origin.location.quote()] if equation.origin.location else []
    lines.append(f"Pass budget={minimum} or more, or make these values smaller.")
    return BudgetError("\n".join(lines), minimum)
