"""Branches so small that computing both, in the kernel around them, is quicker than choosing one."""

from __future__ import annotations

from collections.abc import Sequence

from functrace import primitives as p
from functrace.ir import CPU, Atom, Equation, Program, inline, replay
from functrace.ir.builder import rewrite
from functrace.ir.strides import Strides
from functrace.ir.substitution import is_symbolic
from functrace.transforms.nested import is_branch

# Over all equations and results of both branches.
_MAX_ELEMENTS = 256


def _is_small(equation: Equation) -> bool:
    if not is_branch(equation) or equation.effects:
        return False
    inside = [e for branch in equation.subprograms for e in branch.equations]
    if not all(e.primitive.c or e.primitive.view for e in inside) or any(e.origin.regions for e in inside):
        return False
    values = [*equation.outputs, *(x for e in inside if not e.primitive.view for x in e.outputs)]
    elements = sum(x.type.numel for x in values)
    is_on_cpu = all(x.device == CPU for x in (*equation.operands, *values))
    return is_on_cpu and not is_symbolic(elements) and elements <= _MAX_ELEMENTS


def _emit(equation: Equation, operands: list[Atom]) -> Sequence[Atom]:
    if not _is_small(equation):
        return replay(equation, operands)
    predicate, *rest = operands
    taken, others = (inline(body.program, rest) for body in equation.bodies)
    return [p.where(p.broadcast_to(predicate, x.shape), x, y) for x, y in zip(taken, others, strict=True)]


def with_small_branches_selected(program: Program, _: Sequence[Strides]) -> Program:
    """No derivative is taken after this, so nothing from the other branch reaches a result."""
    return rewrite(program, _emit) if any(map(_is_small, program.equations)) else program
