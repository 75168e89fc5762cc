"""Giving the memory of donated arguments to results."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

from functrace.compiler.kernel import Load
from functrace.compiler.kernel_builder import Launch
from functrace.compiler.plan import Plan, Step
from functrace.ir import Atom, Var


def can_overwrite(launch: Launch, source: Var, result: Var) -> bool:
    """Whether each element of `source` is loaded only by the iteration that stores that element of `result`."""
    kernel, buffers = launch.kernel, launch.reads + launch.writes
    targets = {store.address for store in kernel.stores if buffers[store.buffer] is result}
    # Along an axis that the address ignores, other iterations, and so other threads, load the same element.
    is_private = all(len(target.axes) == len(kernel.sizes) for target in targets)
    loads = (value for value in kernel.body if isinstance(value, Load) and buffers[value.buffer] is source)
    in_step = all(load.address in targets and not load.args for load in loads)
    return kernel.schedule == "pointwise" and not launch.checks and is_private and in_step


def reused_arguments(plan: Plan, donated: Iterable[int]) -> dict[Var, Var]:
    """For results that kernels write, a donated input of the same layout that nothing needs any longer."""
    last_use: dict[Atom, int] = {}
    for position, step in enumerate(plan.steps):
        last_use.update(dict.fromkeys(map(plan.owner, step.reads), position))
    dying: dict[int, list[Var]] = {}
    for source in (plan.program.inputs[index] for index in donated):
        dying.setdefault(last_use.get(source, -1), []).append(source)
    results = set(map(plan.owner, plan.program.outputs))
    dead: dict[object, list[Var]] = {}
    reused: dict[Var, Var] = {}

    def layout(var: Var) -> object:
        return var.type, plan.places[var].strides

    for position, step in enumerate(plan.steps):
        for source in dying.pop(position - 1, ()):
            dead.setdefault(layout(source), []).append(source)
        if not isinstance(step, Launch):
            continue
        for result in filter(results.__contains__, step.writes):
            here = dying.get(position, [])
            fitting = [x for x in here if layout(x) == layout(result) and can_overwrite(step, x, result)]
            if fitting:
                reused[result] = fitting[0]
                here.remove(fitting[0])
            elif dead.get(layout(result)):
                reused[result] = dead[layout(result)].pop()
    return reused


def with_donation(plan: Plan, donated: Iterable[int]) -> Plan:
    """`plan`, with results in the memory of the inputs at the positions `donated`."""
    reused = reused_arguments(plan, donated)

    def reusing(step: Step) -> Step:
        pairs = tuple((var, reused[var]) for var in step.writes if var in reused)
        return step._replace(reuses=pairs) if pairs and isinstance(step, Launch) else step

    return dataclasses.replace(plan, steps=list(map(reusing, plan.steps)))
