"""Dead-code elimination that reaches into loops and branches."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from functrace.ir import Equation, Program
from functrace.ir.checker import checked
from functrace.transforms.cond import cond_p
from functrace.transforms.flags import Flags, either, parts, select, settle
from functrace.transforms.nested import Flagged, memoized
from functrace.transforms.scan import scan_p
from functrace.transforms.while_loop import while_p

# Which operands and results an equation keeps, and its changed parameters.
Pruned = tuple[Sequence[bool], Sequence[bool], dict[str, Any]]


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
    rule = _RULES.get(equation.primitive)
    if rule is None:
        return equation
    reads, results, changes = rule(tuple(used), **equation.params)
    operands, outputs = select(equation.operands, reads), select(equation.outputs, results)
    return equation.replace(operands, outputs, equation.params | changes)


@memoized
def _needed(body: Program, used: Flags) -> Flagged:
    """`body` with only its `used` outputs, and which inputs it then reads."""
    pruned = prune_deeply(body.replace(outputs=select(body.outputs, used)))
    read = {*pruned.outputs, *(operand for equation in pruned.equations for operand in equation.operands)}
    return Flagged(pruned, tuple(var in read for var in body.inputs))


def _taking(body: Flagged, reads: Sequence[bool]) -> Program:
    program = body.program
    return program.replace(inputs=select(program.inputs, reads))


def _prune_scan(used: Flags, body: Program, consts: int, carries: int, **__: Any) -> Pruned:
    used = settle(used, 0, lambda used: _needed(body, used).flags[consts : consts + carries])
    step = _needed(body, used)
    fixed, _, rows = parts(step.flags, consts, carries)
    reads = [*fixed, *used[:carries], *rows]
    return reads, used, {"body": _taking(step, reads), "consts": sum(fixed), "carries": sum(used[:carries])}


def _prune_cond(used: Flags, if_true: Program, if_false: Program) -> Pruned:
    first, second = _needed(if_true, used), _needed(if_false, used)
    reads = either(first.flags, second.flags)
    return [True, *reads], used, {"if_true": _taking(first, reads), "if_false": _taking(second, reads)}


def _prune_while(used: Flags, test: Program, body: Program, names: tuple[str, ...]) -> Pruned:
    consts, check = len(body.inputs) - len(names), _needed(test, (True,))
    used = settle(either(used, check.flags[consts:]), 0, lambda used: _needed(body, used).flags[consts:])
    step = _needed(body, used)
    reads = [*either(check.flags, step.flags)[:consts], *used]
    return (
        reads,
        used,
        {"test": _taking(check, reads), "body": _taking(step, reads), "names": tuple(select(names, used))},
    )


_RULES: dict[Any, Any] = {scan_p: _prune_scan, cond_p: _prune_cond, while_p: _prune_while}
