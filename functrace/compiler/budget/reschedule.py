"""Fitting a plan into less memory by running some of its steps more than once."""

from __future__ import annotations

from collections.abc import Sequence

from functrace import primitives as p
from functrace.compiler.budget.costs import step_cost
from functrace.compiler.budget.eviction import Graph, Task
from functrace.compiler.budget.scope import Scope
from functrace.compiler.budget.scratch import scratch_bytes
from functrace.compiler.kernel_builder import Launch
from functrace.compiler.kinds import is_computed_by_readers, through_views
from functrace.compiler.layouts import Place
from functrace.compiler.plan import Call, Plan, Scheduler, Step, equations_of
from functrace.ir import Atom, Builder, Effect, Equation, Program, Var, building, replay
from functrace.ir.checker import checked
from functrace.ir.sizes import value_of


def _is_repeatable(equation: Equation) -> bool:
    return equation.primitive.redraw is not None or equation.effects <= {Effect.CHECK}


class Rescheduler:
    """A plan's steps as tasks, and the plan that runs them in any order that `eviction` finds."""

    def __init__(self, plan: Plan, scope: Scope) -> None:
        self.plan = plan
        self._producers = plan.program.producers()
        self._steps = [
            s for s in plan.steps if not (isinstance(s, Call) and is_computed_by_readers(s.equation))
        ]
        self._results = {self._source(output) for output in plan.program.outputs}
        # A value that is updated into a result takes no memory of its own.
        free = self._results | {plan.homes[x] for x in self._results if x in plan.homes}
        free |= {x for x, home in plan.homes.items() if home in free}
        counted = scope.counted(plan.program)
        numbers: dict[Atom, int] = {}
        sizes: list[int] = []
        tasks = []
        for step in self._steps:
            for var in step.writes:
                # A result that shares its operand's memory keeps all of that alive.
                size = max(value_of(var.type.nbytes), value_of(plan.owner(var).type.nbytes))
                if size and var not in free and counted(var):
                    numbers[var] = len(sizes)
                    sizes.append(size)
            equations = equations_of(step)
            covered = any(map(scope.covers, equations))
            scratch = value_of(scratch_bytes(step, plan) + sum(map(plan.copied_bytes, step.reads)))
            sources = dict.fromkeys(map(self._source, step.reads))
            tasks.append(
                Task(
                    tuple(numbers[x] for x in sources if x in numbers),
                    tuple(numbers[x] for x in step.writes if x in numbers),
                    scratch * covered,
                    step_cost(step),
                    covered and all(map(_is_repeatable, equations)),
                    not all(equation.origin.backward for equation in equations),
                )
            )
        self.graph = Graph(tasks, sizes)

    def _source(self, atom: Atom) -> Atom:
        return through_views(atom, self._producers)[0]

    def in_order(self, order: Sequence[int]) -> Plan:
        """Each run gets variables of its own, so that the plan is again in SSA form, with a program to match."""
        old = self.plan
        writer = _Writer(old, self._producers, self._results)
        first_runs: dict[int, int] = {}
        repeated = {time for run, time in enumerate(order) if first_runs.setdefault(time, run) != run}
        with building(writer.builder):
            for run, time in enumerate(order):
                writer.run(self._steps[time], time in repeated, is_rerun=first_runs[time] != run)
            outputs = [writer.read(output) for output in old.program.outputs]
        program = checked(old.program.replace(equations=writer.builder.equations, outputs=outputs))
        scheduler = Scheduler(program, [old.places[var].strides for var in program.inputs])
        scheduler.places.update(writer.places)
        for work in writer.work:
            if isinstance(work, Launch):
                scheduler.steps.append(work)
            else:
                scheduler.call(work)
        scheduler.make_views(outputs)
        return Plan(
            program,
            scheduler.steps,
            scheduler.places,
            old.result_strides,
            old.target,
            originals=writer.originals,
        )


class _Writer:
    def __init__(self, plan: Plan, producers: dict[Atom, Equation], results: set[Atom]) -> None:
        self._plan, self._producers, self._results = plan, producers, results
        self._latest: dict[Atom, Atom] = {}
        self._states: dict[Equation, Atom] = {}
        self.builder = Builder()
        self.work: list[Launch | Equation] = []
        self.places: dict[Atom, Place] = {}
        self.originals: dict[Equation, Equation] = {}

    def read(self, atom: Atom) -> Atom:
        """The latest copy of `atom`. Each reader has its own views, so one that copies lives only briefly."""
        source, chain = through_views(atom, self._producers)
        producer = self._producers.get(source)
        if producer and is_computed_by_readers(producer):
            chain.append(producer)
        value = self._latest.get(source, source)
        for view in reversed(chain):
            self.builder.origin = view.origin
            (value,) = replay(view, [value] * len(view.operands))
        return value

    def _emit(self, equation: Equation, is_rerun: bool) -> Equation:
        operands = [self.read(operand) for operand in equation.operands]
        origin = equation.origin
        self.builder.origin = origin._replace(backward=True, recomputed=True) if is_rerun else origin
        if is_rerun and (redraw := equation.primitive.redraw):
            redraw.primitive.bind([self._states[equation], *operands], equation.params)
        else:
            replay(equation, operands)
        copy = self.builder.equations[-1]
        if is_rerun or equation in self._plan.originals:
            self.originals[copy] = self._plan.originals.get(equation, equation)
        self._latest.update(zip(equation.outputs, copy.outputs, strict=True))
        return copy

    def run(self, step: Step, is_repeated: bool, is_rerun: bool) -> None:
        results: dict[Atom, Atom] = {
            var: self._latest[var] for var in step.writes if is_rerun and var in self._results
        }
        if isinstance(step, Launch):
            reads = tuple(self._latest.get(var, var) for var in step.reads)
            equations = tuple([self._emit(equation, is_rerun) for equation in step.equations])
            writes = tuple(self._latest[var] for var in step.writes)
            self.work.append(step._replace(reads=reads, writes=writes, equations=equations))  # type: ignore[arg-type]
            for old, new in zip(step.writes, writes, strict=True):
                assert isinstance(new, Var)
                self.places[new] = Place(new, self._plan.places[old].strides)
        else:
            equation = step.equation
            if is_repeated and not is_rerun and (redraw := equation.primitive.redraw):
                self.builder.origin = equation.origin
                self._states[equation] = p.generator_state(generator=redraw.generator(equation))
                self.work.append(self.builder.equations[-1])
            self.work.append(self._emit(equation, is_rerun))
        self._latest.update(results)


def with_barriers_at_checkpoints(plan: Plan, scope: Scope) -> Program | None:
    """The plan's program, with a barrier wherever a kernel both passes a value on and computes another from it.

    If a residual sum is fused with the norm after it, rerunning the norm needs both terms and not just the sum.
    """
    producers = plan.program.producers()
    forward = [s for s in plan.steps if not all(equation.origin.backward for equation in equations_of(s))]
    passed_on = {through_views(x, producers)[0] for step in forward for x in step.reads}
    separated: dict[Equation, set[Atom]] = {}
    for step in forward:
        if isinstance(step, Launch) and all(map(scope.covers, step.equations)):
            largest = max((value_of(var.type.numel) for var in step.writes), default=0)
            large = {var for var in step.writes if value_of(var.type.numel) == largest}
            if len(large) > 1:
                separated.update(dict.fromkeys(step.equations, passed_on & large))
    changed = False
    with building(Builder()) as builder:
        for e in plan.program.equations:
            builder.origin = e.origin
            apart = separated.get(e, ())
            operands = tuple(
                p.optimization_barrier(x, level=())
                if apart and through_views(x, producers)[0] in apart
                else x
                for x in e.operands
            )
            changed |= operands != e.operands
            builder.equations.append(e.replace(operands=operands))
    program = plan.program
    return program.replace(equations=builder.equations) if changed else None
