"""Rough costs, to choose among schedules. The unit is one operation of a large matrix product."""

from __future__ import annotations

import math

from functrace import primitives as p
from functrace.compiler.budget.revolve import advances, revolve_p
from functrace.compiler.budget.tiles import add_product_into, tiled_p
from functrace.compiler.kinds import VIEWS
from functrace.compiler.plan import Call, Step, equations_of
from functrace.ir import Equation, Program

_PER_ELEMENT, _PER_BYTE, _PER_STEP = 3, 4, 400_000


def _product_operations(equation: Equation) -> int:
    primitive, operands = equation.primitive, equation.operands
    if primitive in (p.matmul_p, p.add_matmul, add_product_into):
        return 2 * operands[-2].type.numel * operands[-1].shape[-1]
    if primitive in (p.attention, p.attention_backward):
        q, k = operands[:2] if primitive is p.attention else operands[3:5]
        return (4 if primitive is p.attention else 10) * q.type.numel * k.shape[2]
    if primitive in (p.convolution, p.convolution_input, p.convolution_weight):
        (first, second), (result,) = operands, equation.outputs
        roles = {p.convolution: (second, result), p.convolution_input: (first, second)}
        w, y = roles.get(primitive, (result, second))
        return 2 * y.type.numel * math.prod(w.shape[1:])
    return 0


def operations(equation: Equation) -> int:
    """The arithmetic in an equation, without that of its nested programs."""
    if equation.primitive in VIEWS or equation.primitive.nests:
        return 0
    atoms = (*equation.outputs, *equation.operands[: "axes" in equation.params])
    return _product_operations(equation) or max((atom.type.numel for atom in atoms), default=0)


def bodies(equation: Equation) -> list[tuple[Program, int]]:
    """Each nested program, and how often it runs: once, where only the data can tell."""
    params = equation.params
    if equation.primitive is revolve_p:
        length = params["length"]
        return [(params["advance"], advances(length, params["slots"])), (params["step"], length)]
    if equation.primitive is tiled_p:
        runs = {"body": params["work"].units // params["units"], "tail": 1}
        return [(params[name], count) for name, count in runs.items() if params[name] is not None]
    return [(body, params.get("length", 1)) for body in equation.subprograms]


def step_cost(step: Step) -> float:
    if isinstance(step, Call) and step.equation.primitive in VIEWS:
        return 0
    arithmetic = sum(_product_operations(e) or _PER_ELEMENT * operations(e) for e in equations_of(step))
    return _PER_STEP + arithmetic + _PER_BYTE * sum(x.type.nbytes for x in (*step.reads, *step.writes))
