"""What planning needs to know of a backend, and how it plans the programs nested in a plan."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from functrace.compiler.budget.footprint import Footprint, measure
from functrace.compiler.budget.scope import Scope
from functrace.compiler.plan import Call, Plan
from functrace.compiler.targets import Target
from functrace.ir import Program
from functrace.ir.strides import Strides, contiguous_strides

WHOLE = Scope()


class Planner(NamedTuple):
    target: Target | None
    # (program, operand strides, result strides, target) -> its plan, within any budgets in it
    plan: Callable[[Program, tuple[Strides, ...], tuple[Strides | None, ...], Target | None], Plan]

    @property
    def has_arena(self) -> bool:
        return self.target is not None and self.target.has_arena

    def body_plan(self, plan: Plan, call: Call, body: Program) -> Plan:
        """A body that works in place has its operands' strides. Those of others are known only when they run."""
        strides: Sequence[Strides] = [contiguous_strides(var.shape) for var in body.inputs]
        nesting = call.equation.primitive.nesting
        if nesting and nesting.in_place:
            strides = [*map(plan.strides_of, call.reads), *(contiguous_strides(x.shape) for x in call.writes)]
        results = tuple(contiguous_strides(output.shape) for output in body.outputs)
        return self.plan(body, tuple(strides), results, self.target)

    def inside(self, plan: Plan, call: Call) -> list[Footprint]:
        return [self.footprint(self.body_plan(plan, call, body)) for body in call.equation.subprograms]

    def footprint(self, plan: Plan, scope: Scope = WHOLE) -> Footprint:
        return measure(plan, scope, self.has_arena, lambda call: self.inside(plan, call))
