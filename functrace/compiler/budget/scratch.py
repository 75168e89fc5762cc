"""The memory that one step takes for itself while it runs. torch does not say, so these are estimates."""

from __future__ import annotations

import itertools

from functrace import primitives as p
from functrace.compiler.budget.revolve import revolve_p, snapshot_bytes
from functrace.compiler.budget.tiles import add_product_into, tiled_p
from functrace.compiler.kernel_builder import Launch
from functrace.compiler.kinds import VIEWS
from functrace.compiler.plan import Plan, Step
from functrace.ir import Atom, Equation
from functrace.ir.types import HALF

# The kernel library works on copies of these primitives' operands and results, in layouts of its own.
_REORDERING = (p.convolution, p.convolution_input, p.convolution_weight)


def _repacked_bytes(matrix: Atom, plan: Plan) -> int:
    """BLAS takes a stack of matrices as it is only if it has one stride, and their rows or columns are dense."""
    *stack, rows, columns = zip(matrix.shape, plan.strides_of(matrix), strict=True)
    stack = [dim for dim in stack if dim[0] > 1]
    even = all(outer[1] == size * stride for outer, (size, stride) in itertools.pairwise(stack))
    dense = any(
        (size == 1 or stride == 1) and (count == 1 or pitch >= size)
        for (size, stride), (count, pitch) in ((rows, columns), (columns, rows))
    )
    return 0 if even and dense else matrix.type.nbytes


def _loop_bytes(equation: Equation) -> int:
    """A body's results are memory of their own, and so are those of its run before."""
    if equation.primitive is tiled_p:
        return 0
    results = max(sum(type.nbytes for type in body.output_types) for body in equation.subprograms)
    if equation.primitive is revolve_p:
        return 3 * results + snapshot_bytes(equation) * equation.params["slots"]
    return 2 * results


def scratch_bytes(step: Step, plan: Plan) -> int:
    """Beyond the step's operands and results, and the temporaries of its nested programs."""
    if isinstance(step, Launch):
        assert plan.target is not None
        return plan.target.partial_bytes(step) if step.kernel.column_reductions else 0
    equation, primitive = step.equation, step.equation.primitive
    results = sum(var.type.nbytes for var in step.writes)
    if primitive.nests:
        return _loop_bytes(equation)
    if primitive in (p.matmul_p, p.add_matmul, add_product_into):
        widened = 2 * results if equation.operands[0].dtype in HALF else 0
        return widened + sum(_repacked_bytes(matrix, plan) for matrix in equation.operands[-2:])
    if primitive in _REORDERING:
        return results + sum(operand.type.nbytes for operand in equation.operands)
    if primitive.elementwise or primitive in VIEWS or primitive in p.COMBINERS or primitive.run_into:
        return 0
    return 0 if primitive is p.draw_p else results
