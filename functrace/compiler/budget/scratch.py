"""The memory that one step takes for itself while it runs. torch does not say, so these are estimates."""

from __future__ import annotations

from functrace.compiler.kernel_builder import Launch
from functrace.compiler.plan import Plan, Step


def scratch_bytes(step: Step, plan: Plan) -> int:
    """Beyond the step's operands and results, and the temporaries of its nested programs."""
    if isinstance(step, Launch):
        assert plan.target is not None
        return plan.target.partial_bytes(step) if step.kernel.column_reductions or step.parts else 0
    primitive = step.equation.primitive
    if plan.target and not primitive.run_into:
        own = plan.target.routine_bytes(step.equation, [*map(plan.strides_of, step.reads)])
        if own is not None:
            return own
    if primitive.scratch:
        return primitive.scratch(step.equation, plan.strides_of)
    if primitive.elementwise or primitive.view or primitive.combiner or primitive.run_into:
        return 0
    return sum(var.type.nbytes for var in step.writes)
