"""The schedule that a backend runs: kernel launches and torch calls, in order."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from functrace import primitives as p
from functrace.compiler.duplication import with_duplicates
from functrace.compiler.fusion import fuse
from functrace.compiler.groups import Group
from functrace.compiler.kernel_builder import Launch, PlanContext, build_launch
from functrace.compiler.kinds import is_computed_by_readers, through_views
from functrace.compiler.layouts import Place, place_of_view, preferred_strides, result_strides
from functrace.compiler.operand_copies import with_operands_copied
from functrace.compiler.recompute import recompute_in_backward
from functrace.compiler.simplify import simplify
from functrace.compiler.targets import Target
from functrace.ir import CPU, Atom, Equation, Literal, Origin, Program, TensorType, Var
from functrace.ir.index_maps import is_reshape_or_permutation
from functrace.ir.strides import Strides, contiguous_strides
from functrace.ir.substitution import is_symbolic


class Call(NamedTuple):
    """An equation run by torch. A 0-dim operand may stand in `reads` for its broadcast."""

    equation: Equation
    reads: tuple[Atom, ...]

    @property
    def writes(self) -> tuple[Var, ...]:
        return self.equation.outputs


Step = Launch | Call


def equations_of(step: Step) -> tuple[Equation, ...]:
    return (step.equation,) if isinstance(step, Call) else step.equations


@dataclass
class Plan:
    program: Program
    steps: list[Step]
    # Where each value that a kernel can read lies. A torch call's result is brought to these strides.
    places: Mapping[Atom, Place]
    result_strides: Sequence[Strides | None]
    target: Target | None
    # This many last steps write to inputs, which stand for their results. They allocate nothing and cannot fail.
    writing_steps: int = 0
    recycles: bool = False  # whether results may take the memory of earlier ones that were dropped
    # For each equation that a budget has made to run again, one that stands for all of its runs.
    originals: Mapping[Equation, Equation] = field(default_factory=dict)
    is_budgeted: bool = False

    @cached_property
    def is_symbolic(self) -> bool:
        """Even a program with no symbol may be given strides that have one, or be asked for such."""
        strides = [self.places[x].strides for x in self.program.inputs if x in self.places]
        return self.program.symbols is not None or is_symbolic([strides, list(self.result_strides)])

    @cached_property
    def _producers(self) -> dict[Atom, Equation]:
        return self.program.producers()

    @property
    def nesting_calls(self) -> list[Call]:
        return [step for step in self.steps if isinstance(step, Call) and step.equation.primitive.nests]

    @cached_property
    def reused(self) -> dict[Var, Var]:
        """For each result that takes the memory of an input, that input."""
        return {var: source for step in self.steps if isinstance(step, Launch) for var, source in step.reuses}

    @cached_property
    def written_in_place(self) -> set[Atom]:
        return {var for step in self.steps[len(self.steps) - self.writing_steps :] for var in step.writes}

    def _as_tensor(self, atom: Atom) -> tuple[Strides, int]:
        source, chain = through_views(atom, self._producers)
        if not isinstance(source, Var):
            return (0,) * atom.ndim, 0
        place = self.places.get(source) or Place(source, contiguous_strides(source.shape))
        copied = 0
        for view in reversed(chain):
            (result,) = view.outputs
            closer = place_of_view(view, place) if view.primitive.aliases else None
            place = closer or Place(result, contiguous_strides(result.shape))
            copied += 0 if closer else result.type.nbytes
        return place.strides, copied

    def strides_of(self, atom: Atom) -> Strides:
        """The strides of a value or a view when torch is given it."""
        return self._as_tensor(atom)[0]

    def copied_bytes(self, atom: Atom) -> int:
        """What torch allocates to make a view that strides cannot describe."""
        return self._as_tensor(atom)[1]

    @cached_property
    def owners(self) -> dict[Atom, Atom]:
        """For each result of a call that may be a view, the value whose memory it shares."""
        owners: dict[Atom, Atom] = {}
        for step in self.steps:
            if isinstance(step, Call) and step.equation.primitive.aliases:
                owners.update(dict.fromkeys(step.writes, owners.get(step.reads[0], step.reads[0])))
        return owners

    def owner(self, atom: Atom) -> Atom:
        return self.owners.get(atom, atom)

    @cached_property
    def last_uses(self) -> list[list[Var]]:
        """For each step, the temporaries that nothing needs after it, directly or through a view."""
        last: dict[Atom, int] = {}
        for position, step in enumerate(self.steps):
            for atom in (*step.reads, *step.writes):
                last[atom] = last[self.owner(atom)] = position
                # One of the views on the way may be a copy, which then holds the memory.
                while atom in self.owners and (atom := self._producers[atom].operands[0]) in last:
                    last[atom] = position
        kept = {*self.program.inputs, *self.program.outputs, *map(self.owner, self.program.outputs)}
        result: list[list[Var]] = [[] for _ in self.steps]
        for atom, position in last.items():
            if isinstance(atom, Var) and atom not in kept:
                result[position].append(atom)
        return result


def _with_owned_results(program: Program) -> Program:
    """Results belong to the caller, so each must fill a block of memory that it shares with nothing."""
    producers = program.producers()
    equations, outputs = list(program.equations), []
    taken: set[Atom] = set()
    for output in program.outputs:
        base = output
        while (equation := producers.get(base)) and is_reshape_or_permutation(equation):
            base = equation.operands[0]
        if (
            equation is None
            or base in taken
            or equation.primitive.aliases
            or is_computed_by_readers(equation)
        ):
            copy = Var(output.type)
            equations.append(
                Equation(p.materialize, (output,), (copy,), {}, equation.origin if equation else Origin())
            )
            output = copy
        else:
            taken.add(base)
        outputs.append(output)
    return program.replace(equations=equations, outputs=outputs)


class Scheduler:
    def __init__(self, program: Program, input_strides: Sequence[Strides]) -> None:
        self.producers = program.producers()
        self.places: dict[Atom, Place] = {
            var: Place(var, strides) for var, strides in zip(program.inputs, input_strides, strict=True)
        }
        self.steps: list[Step] = []
        self._made: set[Atom] = set()

    def schedule(self, program: Program, results: Sequence[Strides | None], target: Target | None) -> None:
        """Add steps for the equations of `program`, which may be only the last of those that the plan has."""
        work = fuse(program, self.places, target)
        producers = self.producers
        stored = {through_views(output, producers)[0] for output in program.outputs}
        for item in work:
            equations = [node.equation for node in item.nodes] if isinstance(item, Group) else [item]
            sources = {
                through_views(operand, producers)[0]
                for equation in equations
                for operand in equation.operands
            }
            stored |= sources.difference(equation.outputs[0] for equation in equations if equation.outputs)
        context = PlanContext(producers, self.places, preferred_strides(program, results), stored)
        for item in work:
            if isinstance(item, Group):
                self.steps.append(build_launch(item, context))
            else:
                self.call(item)

    def call(self, equation: Equation) -> None:
        reads = self._unbroadcast(equation) if equation.primitive.elementwise else equation.operands
        self.make_views(reads)
        self.steps.append(Call(equation, reads))
        self.places.update(
            {x: Place(x, s) for x, s in zip(equation.outputs, result_strides(equation), strict=True)}
        )

    def make_views(self, atoms: Iterable[Atom]) -> None:
        """Views and iotas become tensors only where torch needs them."""
        for atom in atoms:
            source, chain = through_views(atom, self.producers)
            producer = self.producers.get(source)
            if producer and is_computed_by_readers(producer):
                chain.append(producer)
            for equation in reversed(chain):
                if equation.outputs[0] not in self._made:
                    self._made.add(equation.outputs[0])
                    self.steps.append(Call(equation, equation.operands))

    def _unbroadcast(self, equation: Equation) -> tuple[Atom, ...]:
        """The operands, with broadcast scalars as they are: neither moved nor expanded."""

        def scalar(atom: Atom) -> Atom:
            if isinstance(atom, Literal):
                return Literal(atom.value, TensorType((), atom.dtype, CPU))
            source = through_views(atom, self.producers)[0]
            return atom if source.shape else source

        scalars = tuple(map(scalar, equation.operands))
        whole = any(a is b for a, b in zip(scalars, equation.operands, strict=True))
        allowed = equation.outputs[0].device == CPU or equation.primitive.takes_cpu_scalars
        return scalars if whole and allowed else equation.operands


def _traffic(plan: Plan) -> int:
    launches = (step for step in plan.steps if isinstance(step, Launch))
    return sum(x.type.nbytes for launch in launches for x in (*launch.reads, *launch.writes))


def plan_program(
    program: Program,
    input_strides: Sequence[Strides],
    strides_of_results: Sequence[Strides | None],
    target: Target | None,
) -> Plan:
    """Plan `program` with kernels for `target`, or with none. A result with no strides may have any."""
    program = simplify(program, fuses=target is not None)
    if target is not None:
        for rewrite in target.rewrites:
            rewritten = rewrite(program, input_strides)
            program = program if rewritten is program else simplify(rewritten, fuses=True)
        program = recompute_in_backward(program)
        for rewrite in target.late_rewrites:
            program = rewrite(program, input_strides)
    program = _with_owned_results(program)
    if target is not None:
        program = with_operands_copied(program, input_strides, strides_of_results, target.device_type)
    plan = plan_simplified(program, input_strides, strides_of_results, target)
    if target is None or not target.duplicates:
        return plan
    program = with_duplicates(
        plan.program, [step.equations for step in plan.steps if isinstance(step, Launch)]
    )
    if program is plan.program:
        return plan
    # A duplicate that does not fuse with its reader is a loss.
    other = plan_simplified(program, input_strides, strides_of_results, target)
    return other if len(other.steps) <= len(plan.steps) and _traffic(other) < _traffic(plan) else plan


def plan_simplified(
    program: Program,
    input_strides: Sequence[Strides],
    strides_of_results: Sequence[Strides | None],
    target: Target | None,
) -> Plan:
    """For a program like that of a plan, whose equations are to stay as they are."""
    scheduler = Scheduler(program, input_strides)
    scheduler.schedule(program, strides_of_results, target)
    scheduler.make_views(program.outputs)
    return Plan(program, scheduler.steps, scheduler.places, strides_of_results, target)


def extended(
    plan: Plan, equations: Sequence[Equation], outputs: Sequence[Atom], results: Sequence[Strides | None]
) -> Plan:
    """`plan`, and then kernels for `equations`, which read its inputs and outputs and fuse only with each other."""
    program = plan.program.replace(equations=[*plan.program.equations, *equations], outputs=outputs)
    scheduler = Scheduler(program, [plan.places[var].strides for var in program.inputs])
    scheduler.places.update(plan.places)
    scheduler.schedule(program.replace(equations=equations), results, plan.target)
    steps = plan.steps + scheduler.steps
    return replace(plan, program=program, steps=steps, places=scheduler.places, result_strides=results)
