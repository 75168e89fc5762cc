"""Temporaries that lie in a result's memory, before that is written.

A native call allocates all its results first. The gradients of a model would otherwise wait, empty, beside all
its activations.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection
from typing import NamedTuple

from functrace.compiler.buffers import padded
from functrace.compiler.plan import Call, Plan, Step
from functrace.ir import CPU, Var

_LEAST_BYTES = 1 << 17


class Lodging(NamedTuple):
    host: Var
    offset: int


def _lifetimes(plan: Plan, temporaries: Collection[Var]) -> dict[Var, range]:
    first = {var: position for position, step in enumerate(plan.steps) for var in step.writes}
    last = {var: position for position, released in enumerate(plan.freed) for var in released}
    return {var: range(first[var], last[var] + 1) for var in temporaries if var in last}


def _busiest_step(lifetimes: dict[Var, range], count: int) -> int:
    changes = [0] * (count + 1)
    for var, steps in lifetimes.items():
        changes[steps.start] += var.type.nbytes
        changes[steps.stop] -= var.type.nbytes
    levels = list(itertools.accumulate(changes))
    return levels.index(max(levels))


def lodgings(plan: Plan, pooled: Collection[Var], is_native: Callable[[Step], bool]) -> dict[Var, Lodging]:
    """For some of the `pooled` that are alive when most is, and that the same native call is done with."""
    if plan.is_symbolic or plan.is_budgeted or plan.undoes:
        return {}
    lifetimes = _lifetimes(plan, pooled)
    busiest = _busiest_step(lifetimes, len(plan.steps))

    def is_plain(position: int) -> bool:  # a loop may hand its operands to torch
        step = plan.steps[position]
        return is_native(step) and not (isinstance(step, Call) and step.equation.primitive.nests)

    end = len(plan.steps) - plan.writing_steps
    earlier = list(itertools.takewhile(is_plain, range(busiest - 1, -1, -1)))
    later = list(itertools.takewhile(is_plain, range(busiest, end)))
    updated = {*plan.overwrites, *plan.overwrites.values(), *plan.reused}
    candidates = [
        var
        for var, steps in lifetimes.items()
        if busiest in steps and steps.start >= busiest - len(earlier) and var not in updated
        if var.type.nbytes >= _LEAST_BYTES
    ]
    candidates.sort(key=lambda var: -var.type.nbytes)
    results = {*map(plan.owner, plan.program.outputs), *plan.reused.values()}
    found: dict[Var, Lodging] = {}
    for position, host in ((i, var) for i in later for var in plan.steps[i].writes):
        if host not in results or host.device != CPU or host in plan.overwrites or host in plan.reused:
            continue
        offset = 0
        for var in candidates if host.type.nbytes >= _LEAST_BYTES else ():
            if (
                var not in found
                and lifetimes[var].stop <= position
                and offset + var.type.nbytes <= host.type.nbytes
            ):
                found[var] = Lodging(host, offset)
                offset += padded(var.type.nbytes)
    return found
