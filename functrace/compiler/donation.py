"""Giving the memory of donated arguments, and of temporaries, to results."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable

from functrace.compiler.buffers import in_cpu_arena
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

    layout = functools.partial(_layout, plan)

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
    return _reusing(plan, reused_arguments(plan, donated))


def with_results_made_in_place(plan: Plan) -> Plan:
    """`plan`, where a temporary that is only mapped to a result lies in that result, and takes none of the arena.

    A gradient that is then clipped is one.
    """
    results = set(map(plan.owner, plan.program.outputs)) - plan.written_in_place
    pooled = {var for step in plan.steps for var in step.writes if in_cpu_arena(step, var)}
    pooled -= {*plan.overwrites, *plan.overwrites.values()}
    reused: dict[Var, Var] = {}
    for step, dying in zip(plan.steps, plan.last_uses, strict=True):
        if isinstance(step, Launch) and not step.reuses:
            free = [x for x in dying if x in pooled and x in step.reads]
            for result in filter(results.__contains__, step.writes):
                fitting = (x for x in free if _layout(plan, x) == _layout(plan, result))
                if source := next((x for x in fitting if can_overwrite(step, x, result)), None):
                    reused[result] = free.pop(free.index(source))
    return _reusing(plan, reused)


def _layout(plan: Plan, var: Var) -> object:
    return var.type, plan.places[var].strides


def _reusing(plan: Plan, reused: dict[Var, Var]) -> Plan:
    def reusing(step: Step) -> Step:
        pairs = tuple((var, reused[var]) for var in step.writes if var in reused)
        return step._replace(reuses=pairs) if pairs and isinstance(step, Launch) else step

    return dataclasses.replace(plan, steps=list(map(reusing, plan.steps)))
