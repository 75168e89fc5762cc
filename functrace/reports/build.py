"""From a program's plan to its `Explanation`."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

from functrace import backends
from functrace.compiler.budget.costs import operations, step_cost
from functrace.compiler.budget.planner import Planner
from functrace.compiler.kernel_builder import Launch
from functrace.compiler.kinds import through_views
from functrace.compiler.plan import Call, Plan, Step, equations_of
from functrace.ir import Atom, Equation, Program
from functrace.ir.sizes import Symbols, bound, value_of
from functrace.reports.explanation import Explanation
from functrace.reports.report import Report
from functrace.reports.steps import Block, KernelReport, Node, Phase, ValueReport
from functrace.transforms.opaque import opaque


def _report(equation: Equation, times: float = 1) -> ValueReport:
    nesting = equation.primitive.nesting
    note = nesting.note(**equation.params) if nesting and nesting.note else ""
    types = tuple(x.type for x in equation.outputs)
    return ValueReport(equation.primitive.name, types, equation.origin.location, times, note)


def _kernel_report(launch: Launch, backend: str) -> KernelReport:
    name, source = backends.kernel_source(launch, backend)
    lines = {equation.origin.location: None for equation in launch.equations}
    return KernelReport(
        name,
        launch.kernel.schedule,
        source,
        tuple(equation.primitive.name for equation in launch.equations),
        tuple(var.type for var in launch.reads),
        tuple(var.type for var in launch.writes),
        tuple(line for line in lines if line),
    )


def _phase(step: Step) -> Phase:
    origins = [equation.origin for equation in equations_of(step)]
    if all(origin.recomputed for origin in origins):
        return "recomputed"
    return "backward" if any(origin.backward for origin in origins) else "forward"


def _nodes(plan: Plan, backend: str, numbers: Iterator[int]) -> Iterator[Node]:
    planner = backends.planner_of(backend)
    made_by: dict[Atom, tuple[int, ...]] = {}
    for step in plan.steps:
        sources = tuple({number: None for atom in step.reads for number in made_by.get(atom, ())})
        if isinstance(step, Call) and step.equation.primitive.view:
            made_by.update(dict.fromkeys(step.writes, sources))
            continue
        number = next(numbers)
        made_by.update(dict.fromkeys(step.writes, (number,)))
        if isinstance(step, Launch):
            yield Node(_kernel_report(step, backend), _phase(step), (), number, sources)
            continue
        blocks = tuple(
            Block(name, value_of(runs), tuple(_nodes(planner.body_plan(plan, step, body), backend, numbers)))
            for name, body, runs, *_ in step.equation.bodies
        )
        yield Node(_report(step.equation), _phase(step), blocks, number, sources)


def _costs(plan: Plan, planner: Planner) -> Iterator[float]:
    """For each step, with the programs nested in it."""
    for step in plan.steps:
        cost = step_cost(step)
        if isinstance(step, Call):
            for body in step.equation.bodies:
                cost += value_of(body.runs) * sum(
                    _costs(planner.body_plan(plan, step, body.program), planner)
                )
        yield cost


def _plans(plan: Plan, planner: Planner, runs: int = 1, needed: int = 1) -> Iterable[tuple[Plan, int, int]]:
    """A plan and those nested in it, each with how often it runs, and would with no recomputation."""
    yield plan, runs, needed
    for call in plan.nesting_calls:
        for body in call.equation.bodies:
            if body.runs:
                usual = body.runs_without_recomputation or body.runs
                nested = planner.body_plan(plan, call, body.program)
                yield from _plans(nested, planner, runs * value_of(body.runs), needed * value_of(usual))


def _fallbacks(program: Program) -> Iterable[str]:
    for equation in program.equations:
        if equation.primitive is opaque:
            yield str(equation.params["op"])
        for body in equation.subprograms:
            yield from _fallbacks(body)


def _saved(plan: Plan) -> Iterable[ValueReport]:
    producers = plan.program.producers()
    stored = {var for step in plan.steps for var in step.writes}
    in_backward = [equation for equation in plan.program.equations if equation.origin.backward]
    sources: dict[Atom, None] = {
        through_views(x, producers)[0]: None for e in in_backward for x in e.operands
    }
    for source in sources:
        if source in stored and not producers[source].origin.backward:
            yield ValueReport(
                producers[source].primitive.name, (source.type,), producers[source].origin.location
            )


def _copies(plan: Plan) -> Iterable[Equation]:
    """Copies that share a kernel with their originals cost nothing, and are left out."""
    for step in plan.steps:
        equations = equations_of(step)
        if all(equation.origin.backward or equation.origin.recomputed for equation in equations):
            yield from (e for e in equations if e.origin.recomputed and not e.primitive.view)


def _recomputed(plan: Plan, share: float) -> Iterable[ValueReport]:
    counts = collections.Counter(plan.originals.get(copy, copy) for copy in _copies(plan))
    return (_report(equation, count * share) for equation, count in counts.items())


def _extra_operations(plan: Plan, planner: Planner) -> int:
    """All of a loop that is itself a copy is extra."""
    copies = set(_copies(plan))
    total = sum(map(operations, copies))
    for call in plan.nesting_calls:
        within = _operations if call.equation in copies else _extra_operations
        for body in call.equation.bodies:
            total += value_of(body.runs) * within(planner.body_plan(plan, call, body.program), planner)
    return total


def _operations(plan: Plan, planner: Planner) -> int:
    return sum(runs * sum(map(operations, x.program.equations)) for x, runs, _ in _plans(plan, planner))


def explain_program(
    program: Program,
    strides: Sequence[tuple[int, ...]],
    results: backends.ResultStrides,
    overwritten: backends.Overwritten,
    backend: str,
    symbols: Symbols | None,
    without_remat: Callable[[], Report] | None = None,
) -> Explanation:
    with bound(symbols.example if symbols else None, guards={}):
        plan = backends.plan_for(program, strides, backend, results, overwritten)
        planner = backends.planner_of(backend)
        plans, footprint = list(_plans(plan, planner)), planner.footprint(plan)
        return Explanation(
            backend,
            plan.program,
            tuple(symbols.described()) if symbols else (),
            tuple(dict.fromkeys(_fallbacks(plan.program))),
            tuple(value for nested, _, _ in plans for value in _saved(nested)),
            tuple(value for nested, runs, needed in plans for value in _recomputed(nested, runs / needed)),
            _operations(plan, planner),
            _extra_operations(plan, planner),
            tuple(footprint.in_use),
            footprint.peak,
            Block(program.name, 1, tuple(_nodes(plan, backend, itertools.count()))),
            tuple(_costs(plan, planner)),
            without_remat,
        )
