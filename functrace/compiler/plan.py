"""The schedule that a backend runs: kernel launches and torch calls, in order."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, cast

from functrace import primitives as p
from functrace.compiler.duplication import with_duplicates
from functrace.compiler.fusion import fuse
from functrace.compiler.groups import Group
from functrace.compiler.kernel_builder import Launch, PlanContext, build_launch
from functrace.compiler.kinds import is_computed_by_readers, through_views, whole_source
from functrace.compiler.layouts import Place, place_of_view, preferred_strides, result_strides
from functrace.compiler.nested_parts import with_nested_parts_merged
from functrace.compiler.operand_copies import with_operands_copied
from functrace.compiler.recompute import recompute_in_backward
from functrace.compiler.simplify import simplify
from functrace.compiler.sparse_sums import with_sparse_sums
from functrace.compiler.targets import Target
from functrace.compiler.updates import updates_between, with_reads_before_updates
from functrace.ir import CPU, Atom, Equation, Literal, Origin, Program, TensorType, Var
from functrace.ir.strides import Strides, contiguous_strides, same_strides
from functrace.ir.substitution import is_symbolic


class Call(NamedTuple):
    """An equation run by torch. A 0-dim operand may stand in `reads` for its broadcast."""

    equation: Equation
    reads: tuple[Atom, ...]

    @property
    def writes(self) -> tuple[Var, ...]:
        return self.equation.outputs


Step = Launch | Call
# Pairs of an input whose memory a plan may write to, and the output that should be left there.
Given = tuple[tuple[int, int], ...]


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
    given: Given = ()
    # Whether the given inputs are the caller's own, so that a run which fails must put back what it has written.
    undoes: bool = False
    # For the loops and branches that the backend can run in their operands' memory, as `updated_operands`.
    nested_updates: Mapping[Equation, Sequence[tuple[int, int]]] = field(default_factory=dict)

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
        """The values that lie in the caller's tensors."""
        steps = [
            *filter(self.updates_operand, self.steps),
            *self.steps[len(self.steps) - self.writing_steps :],
        ]
        outputs = (self.program.outputs[position] for _, position in self.updated if self.undoes)
        return {*outputs, *(var for step in steps for var in step.writes)}

    def updates_operand(self, step: Step) -> bool:
        """Whether it writes to one of the caller's tensors, and is not among the `writing_steps`."""
        return self.undoes and any(
            x in self.homes and self.homes[x] not in self._producers for x in step.writes
        )

    def first_sure_step(self, runs_natively: Callable[[Step], bool]) -> int:
        """From this position on, steps cannot fail, and make nothing but the new values of the caller's tensors."""
        first = len(self.steps) - self.writing_steps
        while self.undoes and first and isinstance(step := self.steps[first - 1], Call):
            if step.equation.primitive.view:
                (view,) = step.writes
                is_result = view in self._returned and view not in self.written_in_place
                is_sure = not (is_result or self.copied_bytes(view))
            else:
                is_sure = self.updates_operand(step) and runs_natively(step) and not step.equation.effects
            if not is_sure:
                break
            first -= 1
        return first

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
    def _last_steps(self) -> dict[Atom, int]:
        last: dict[Atom, int] = {}
        for position, step in enumerate(self.steps):
            for atom in (*step.reads, *step.writes):
                last[atom] = last[self.owner(atom)] = position
                # One of the views on the way may be a copy, which then holds the memory.
                while atom in self.owners and (atom := self._producers[atom].operands[0]) in last:
                    last[atom] = position
        return last

    @cached_property
    def _returned(self) -> set[Atom]:
        return {*self.program.outputs, *map(self.owner, self.program.outputs)}

    @cached_property
    def last_uses(self) -> list[list[Var]]:
        """For each step, the temporaries that nothing needs after it, directly or through a view."""
        kept = {*self.program.inputs, *self._returned}
        result: list[list[Var]] = [[] for _ in self.steps]
        for atom, position in self._last_steps.items():
            if isinstance(atom, Var) and atom not in kept:
                result[position].append(atom)
        return result

    def _lies_as(self, atom: Atom, strides: Strides) -> bool:
        own, copied = self._as_tensor(atom)
        return not copied and same_strides(atom.shape, own, strides)

    @cached_property
    def overwrites(self) -> dict[Var, Var]:
        """For each result of an update that is made in place, the stored value whose memory it takes over."""
        inputs, outputs = self.program.inputs, self.program.outputs
        writable: set[Atom] = {inputs[index] for index, _ in self.given}
        successors: dict[Atom, Var] = {}
        for position, step in enumerate(self.steps):
            if isinstance(step, Call):
                pairs = (
                    [(0, 0)]
                    if step.equation.primitive.reaches
                    else self.nested_updates.get(step.equation, ())
                )
                for operand, result in ((step.reads[i], step.writes[j]) for i, j in pairs):
                    source = whole_source(operand, self._producers)
                    if (
                        source in writable
                        and source not in self._returned
                        and self._last_steps[source] == position
                        and [*map(self.owner, step.reads)].count(source) == 1
                        and self._lies_as(operand, self.places[result].strides)
                    ):
                        successors[source] = result
            if _fills_new_memory(step):
                writable.update(step.writes)
        for source, output in ((inputs[i], outputs[j]) for i, j in self.given):
            last: Atom = source
            while last in successors:
                last = successors[last]
            if last is not whole_source(output, self._producers) or not self._lies_as(
                output, self.places[source].strides
            ):
                successors.pop(source, None)
        return {result: cast(Var, source) for source, result in successors.items()}

    @cached_property
    def homes(self) -> dict[Atom, Var]:
        """For the same results, the first value that had their memory."""
        homes: dict[Atom, Var] = {}
        for result, source in self.overwrites.items():
            homes[result] = homes.get(source, source)
        return homes

    @cached_property
    def updated(self) -> Given:
        """Those of `given` whose output does end in the input's memory."""
        inputs, outputs = self.program.inputs, self.program.outputs
        return tuple(
            (i, j)
            for i, j in self.given
            if outputs[j] is inputs[i]
            or self.homes.get(whole_source(outputs[j], self._producers)) is inputs[i]
        )

    @cached_property
    def freed(self) -> list[list[Var]]:
        """As `last_uses`, but each block of memory comes once, under the name of its first value."""
        if not self.overwrites:
            return self.last_uses
        taken_over = set(self.overwrites.values())
        return [
            [self.homes.get(x, x) for x in released if x not in taken_over] for released in self.last_uses
        ]


def _fills_new_memory(step: Step) -> bool:
    """Whether its results are sure to share memory with nothing, and to have no element twice."""
    if isinstance(step, Launch):
        return not step.reuses
    primitive = step.equation.primitive
    if primitive.nesting and primitive.nesting.in_place:
        return True
    return not primitive.aliases and bool(primitive.run_into or primitive.elementwise or step.equation.layout)


def _with_owned_results(program: Program, given: Given) -> Program:
    """Results belong to the caller, so each must fill a block of memory that it shares with nothing."""
    producers = program.producers()
    equations, outputs = list(program.equations), list(program.outputs)
    wanted_in = {position: program.inputs[index] for index, position in given}
    taken: set[Atom] = set()
    for position, output in sorted(enumerate(outputs), key=lambda item: item[0] not in wanted_in):
        base = whole_source(output, producers)
        equation = producers.get(base)
        if output is not wanted_in.get(position) and (
            equation is None
            or base in taken
            or equation.primitive.aliases
            or is_computed_by_readers(equation)
        ):
            copy = Var(output.type)
            equations.append(
                Equation(p.materialize, (output,), (copy,), {}, equation.origin if equation else Origin())
            )
            outputs[position] = copy
        else:
            taken.add(base)
    return program.replace(equations=equations, outputs=outputs)


class Scheduler:
    def __init__(self, program: Program, input_strides: Sequence[Strides], given: Given = ()) -> None:
        self.producers = program.producers()
        chains = (updates_between(program.inputs[i], program.outputs[j], self.producers) for i, j in given)
        self._given_updates = {update for chain in chains for update in chain or ()}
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
        strides = result_strides(equation)
        if equation in self._given_updates and equation.primitive.reaches:
            strides = [self._strides_of_view(equation.operands[0]) or strides[0]]
        self.places.update({x: Place(x, s) for x, s in zip(equation.outputs, strides, strict=True)})

    def _strides_of_view(self, atom: Atom) -> Strides | None:
        source, chain = through_views(atom, self.producers)
        place = self.places.get(source)
        for view in reversed(chain):
            place = place and place_of_view(view, place)
        return place.strides if place else None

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
    given: Given = (),
) -> Plan:
    """Plan `program` with kernels for `target`, or with none. A result with no strides may have any."""
    program = simplify(program, fuses=target is not None)
    for rewrite in target.rewrites if target else (with_sparse_sums, with_nested_parts_merged):
        rewritten = rewrite(program, input_strides)
        program = program if rewritten is program else simplify(rewritten, fuses=target is not None)
    if target is not None:
        program = recompute_in_backward(program)
        for rewrite in target.late_rewrites:
            program = rewrite(program, input_strides)
    program = with_reads_before_updates(_with_owned_results(program, given))
    if target is not None:
        program = with_operands_copied(program, input_strides, strides_of_results, target.device_type)
    plan = plan_simplified(program, input_strides, strides_of_results, target, given)
    if target is None or not target.duplicates:
        return plan
    program = with_duplicates(
        plan.program, [step.equations for step in plan.steps if isinstance(step, Launch)]
    )
    if program is plan.program:
        return plan
    # A duplicate that does not fuse with its reader is a loss.
    other = plan_simplified(program, input_strides, strides_of_results, target, given)
    return other if len(other.steps) <= len(plan.steps) and _traffic(other) < _traffic(plan) else plan


def plan_simplified(
    program: Program,
    input_strides: Sequence[Strides],
    strides_of_results: Sequence[Strides | None],
    target: Target | None,
    given: Given = (),
) -> Plan:
    """For a program like that of a plan, whose equations are to stay as they are."""
    scheduler = Scheduler(program, input_strides, given)
    scheduler.schedule(program, strides_of_results, target)
    scheduler.make_views(program.outputs)
    return Plan(program, scheduler.steps, scheduler.places, strides_of_results, target, given=given)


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
