"""Which inputs the values of a program's outputs come from."""

from __future__ import annotations

from collections.abc import Sequence

from functrace.ir import Atom, Equation, Program, inline
from functrace.ir.builder import expansion, rewrite
from functrace.ir.program import dependents
from functrace.transforms.flags import select
from functrace.transforms.prune import prune_deeply


def _expanded(equation: Equation, operands: list[Atom]) -> Sequence[Atom]:
    primitive = equation.primitive
    if primitive.nests and primitive.run is None:
        return inline(expansion(equation), operands, _expanded)
    bodies = {body.name: rewrite(body.program, _expanded) for body in equation.bodies}
    return primitive.bind(operands, equation.params | bodies)


def depends_on(program: Program, inputs: Sequence[bool]) -> bool:
    """Whether any output is computed from one of the marked inputs, and not just a derivative rule given it."""
    program = prune_deeply(rewrite(program, _expanded))
    return not dependents(program.equations, select(program.inputs, inputs)).isdisjoint(program.outputs)
