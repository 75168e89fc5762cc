"""Rough costs, to choose among schedules. The unit is one operation of a large matmul."""

from __future__ import annotations

from functrace.compiler.plan import Call, Step, equations_of
from functrace.ir import Equation
from functrace.ir.sizes import value_of

_PER_ELEMENT, _PER_BYTE, _PER_STEP = 3, 4, 400_000


def _flops(equation: Equation) -> int:
    return value_of(equation.primitive.flops(equation)) if equation.primitive.flops else 0


def operations(equation: Equation) -> int:
    """The arithmetic in an equation, without that of its nested programs."""
    primitive = equation.primitive
    if primitive.view or primitive.nests:
        return 0
    if primitive.elements:
        return value_of(primitive.elements(equation))
    return _flops(equation) or max((value_of(y.type.numel) for y in equation.outputs), default=0)


def step_cost(step: Step) -> float:
    if isinstance(step, Call) and step.equation.primitive.view:
        return 0
    arithmetic = sum(_flops(e) or _PER_ELEMENT * operations(e) for e in equations_of(step))
    return (
        _PER_STEP + arithmetic + _PER_BYTE * sum(value_of(x.type.nbytes) for x in (*step.reads, *step.writes))
    )
