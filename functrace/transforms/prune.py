"""Dead-code elimination that reaches into loops and branches."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from functrace.ir import Equation, Program
from functrace.ir.checker import checked
from functrace.transforms.bodies import Flagged, memoized
from functrace.transforms.flags import Flags, select


class Pruned(NamedTuple):
    """Which operands and results an equation keeps, and the parameters that change."""

    operands: Sequence[bool]
    results: Sequence[bool]
    params: dict[str, Any]


def prune_deeply(program: Program) -> Program:
    """`program` without dead equations, nor the dead operands, carries and results of nested programs."""
    needed, live = set(program.outputs), []
    for equation in reversed(program.equations):
        if not needed.isdisjoint(equation.outputs) or equation.effects:
            live.append(prune_nested(equation, [output in needed for output in equation.outputs]))
            needed.update(live[-1].operands)
    return checked(program.replace(equations=reversed(live)))


def prune_nested(equation: Equation, used: Sequence[bool]) -> Equation:
    """`equation`, computing only what its `used` results and its effects need, into the same variables."""
    nesting = equation.primitive.nesting
    if nesting is None or nesting.prune is None:
        return equation
    reads, results, changes = nesting.prune(tuple(used), **equation.params)
    operands, outputs = select(equation.operands, reads), select(equation.outputs, results)
    return equation.replace(operands, outputs, equation.params | changes)


@memoized
def pruned_body(body: Program, used: Flags) -> Flagged:
    """`body` with only its `used` outputs, and which inputs it then reads."""
    pruned = prune_deeply(body.replace(outputs=select(body.outputs, used)))
    read = {*pruned.outputs, *(operand for equation in pruned.equations for operand in equation.operands)}
    return Flagged(pruned, tuple(var in read for var in body.inputs))


def with_inputs(body: Flagged, reads: Sequence[bool]) -> Program:
    """A `pruned_body` that takes only the inputs that `reads` marks."""
    program = body.program
    return program.replace(inputs=select(program.inputs, reads))
