"""Writing a call's new values straight into the operands that it changes.

A call that raises must have written nothing. So the writes are a plan's last steps: pointwise kernels that
allocate nothing, check nothing and do not depend on each other. Each computes a new value from the operands and
from what earlier steps have stored. If an earlier step needs that value too, it computes it for itself.

A small part of a large operand is instead written where the program does so, since later steps may read the whole.
The plan then `undoes`: its run keeps the old elements until nothing can fail.
"""

from __future__ import annotations

import dataclasses
import heapq
from collections.abc import Callable, Collection, Iterable, Sequence

from functrace import primitives as p
from functrace.compiler.budget import has_budget
from functrace.compiler.donation import can_overwrite
from functrace.compiler.kernel_builder import Launch
from functrace.compiler.kinds import is_computed_by_readers, is_fusible, is_pointwise, through_views
from functrace.compiler.nested_parts import with_nested_parts_merged
from functrace.compiler.plan import Given, Plan, extended
from functrace.compiler.simplify import simplify
from functrace.compiler.targets import Target
from functrace.compiler.updates import is_small_part, updates_between
from functrace.ir import CPU, Atom, Effect, Equation, Origin, Program, Var
from functrace.ir.index_maps import is_reshape_or_permutation
from functrace.ir.sizes import value_of
from functrace.ir.strides import Strides, has_distinct_elements

Results = tuple[Strides | None, ...]
# For each of a program's last outputs, the input that it is the new value of. None leaves the copy to the caller.
Targets = tuple[int | None, ...]
Planning = Callable[[Program, Sequence[Strides], Results, Given], Plan]

# The most equations that one write computes, which keeps it within one kernel.
_MAX_EQUATIONS = 100
# The temporaries that wait for a write take at most twice its size, and this much for numbers such as a norm.
_SLACK_BYTES = 1024
# After this many plans with a conflict, every new value is computed early and only copied at the end.
_ATTEMPTS = 2
# Updates that add up to more than this share of an operand are made in a copy.
_MAX_UNDONE = 1 / 4
# Keeping old elements takes a few torch calls, in the time of which a device copies about this many bytes.
_MIN_UNDONE_ON_CPU, _MIN_UNDONE_ON_GPU = 1 << 17, 1 << 24


def _copy_of(value: Atom, origin: Origin) -> Equation:
    return Equation(p.materialize, (value,), (Var(value.type),), {}, origin)


class _Split:
    """A program as an early part with these `outputs`, and the `equations` that make the `new_values` after it.

    The values in `early` are read from a copy that the early part stores, even if they are inputs.
    """

    def __init__(
        self, program: Program, written: Collection[int], early: set[Atom], device_type: str
    ) -> None:
        self._producers, self._early, self._device_type = program.producers(), early, device_type
        self._positions = {equation: position for position, equation in enumerate(program.equations)}
        self._equations = program.equations
        results = [x for position, x in enumerate(program.outputs) if position not in written]
        self._returned = {self._source(x) for x in results}
        calls = (
            e for e in program.equations if not (is_computed_by_readers(e) or is_fusible(e, device_type))
        )
        self._stored = self._returned | {self._source(x) for call in calls for x in call.operands} | early
        values = [program.outputs[position] for position in written]
        late = set[Equation]().union(*map(self._work_for, values))
        # What the late equations read of the early part.
        self.leaves: dict[Atom, None] = {}
        self.equations: list[Equation] = []
        self._repeats: dict[Atom, Atom] = {}
        self._views: dict[tuple[Equation, Atom | None], Atom] = {}
        for equation in sorted(late, key=self._positions.__getitem__):
            self._repeats[equation.outputs[0]] = self._repeat(equation, map(self._late, equation.operands))
        self.new_values = []
        for value in values:
            origin = self._producers[value].origin if value in self._producers else Origin()
            self.equations.append(_copy_of(self._late(value), origin))
            self.new_values.append(self.equations[-1].outputs[0])
        returned = set(results)
        self.outputs = [*results, *(x for x in self.leaves if x not in returned)]
        self.originals = {repeat: value for value, repeat in self._repeats.items()}

    def _source(self, atom: Atom) -> Atom:
        return through_views(atom, self._producers)[0]

    def _is_whole(self, atom: Atom) -> bool:
        """Whether it has each element of its source once, so that one loop can compute both."""
        return all(map(is_reshape_or_permutation, through_views(atom, self._producers)[1]))

    def _can_wait(self, value: Atom) -> bool:
        equation = self._producers.get(value)
        return (
            equation is not None
            and value not in self._stored
            and not is_computed_by_readers(equation)
            and is_pointwise(equation)
            and is_fusible(equation, self._device_type)
            and all(x.shape == value.shape for x in equation.operands)
            and all(region.budget is None for region in equation.origin.regions)
        )

    def _held_bytes(self, value: Atom) -> int:
        equation = self._producers.get(value)
        is_temporary = equation and not is_computed_by_readers(equation) and value not in self._returned
        return value.type.nbytes if is_temporary else 0

    def _work_for(self, value: Atom) -> list[Equation]:
        """As many of the last equations for `value` as leave few temporaries waiting."""
        limit = 2 * value.type.numel * max(4, value.dtype.itemsize) + _SLACK_BYTES
        taken: list[Equation] = []
        candidates: list[int] = []  # negated positions, so that a value is taken after all its readers
        seen: set[Atom] = set()
        operands: Sequence[Atom] = [value]
        held, count = 0, None
        while value not in self._early:
            for operand in operands:
                if (source := self._source(operand)) not in seen:
                    seen.add(source)
                    held += self._held_bytes(source)
                    if self._is_whole(operand) and self._can_wait(source):
                        heapq.heappush(candidates, -self._positions[self._producers[source]])
            count = len(taken) if held <= limit else count
            if not candidates or len(taken) == _MAX_EQUATIONS:
                break
            taken.append(self._equations[-heapq.heappop(candidates)])
            held -= self._held_bytes(taken[-1].outputs[0])
            operands = taken[-1].operands
        if count is None:  # such as a small slice of a large temporary
            self._early.add(value)
        return taken[: count or 0]

    def _repeat(self, equation: Equation, operands: Iterable[Atom]) -> Atom:
        self.equations.append(equation.replace(operands, [Var(equation.outputs[0].type)]))
        return self.equations[-1].outputs[0]

    def _late(self, atom: Atom) -> Atom:
        """What stands for `atom` in the late equations."""
        source, views = (atom, []) if atom in self._early else through_views(atom, self._producers)
        producer = self._producers.get(source)
        result: Atom | None = source
        if source in self._repeats and self._is_whole(atom):
            result = self._repeats[source]
        elif source not in self._early and producer and is_computed_by_readers(producer):
            result, views = None, [*views, producer]  # an iota
        elif producer or source in self._early:
            self.leaves[source] = None
        for view in reversed(views):
            if (view, result) not in self._views:
                self._views[view, result] = self._repeat(view, [] if result is None else [result])
            result = self._views[view, result]
        assert result is not None
        return result


def _renamed(equations: Sequence[Equation], names: dict[Atom, Atom]) -> list[Equation]:
    return [equation.replace([names.get(x, x) for x in equation.operands]) for equation in equations]


def _conflicts(launches: Sequence[Launch], targets: dict[Var, Var]) -> set[Atom]:
    """The temporaries among `launches`, and the targets that are read other than by the loop that writes them."""
    found: set[Atom] = {var for launch in launches for var in launch.writes if var not in targets}
    written = set(targets.values())
    for launch in launches:
        own = {targets[var]: var for var in launch.writes if var in targets}
        reads = written.intersection(launch.reads)
        found.update(x for x in reads if x not in own or not can_overwrite(launch, x, own[x]))
    return found


def _parts_of_old_values(program: Program, given: Given) -> set[Atom]:
    """The slices of operands that are updated in place, which will have changed by the time of the last writes."""
    producers, changed = program.producers(), {program.inputs[index] for index, _ in given}
    found: set[Atom] = set()
    for equation in program.equations if given else ():
        source = through_views(equation.operands[0], producers)[0] if equation.operands else None
        if source in changed and equation.primitive.reaches:
            changed.update(equation.outputs)
        elif source in changed and equation.primitive.view and is_small_part(equation.outputs[0], source):
            found.update(equation.outputs)
    return found


def _is_worth_undoing(operand: Var, strides: Strides) -> bool:
    least = _MIN_UNDONE_ON_CPU if operand.device == CPU else _MIN_UNDONE_ON_GPU
    return value_of(operand.type.nbytes) >= least and has_distinct_elements(operand.shape, strides)


def _writable(
    program: Program, strides: Sequence[Strides], targets: Targets, target: Target
) -> dict[int, int]:
    """The outputs that kernels can write in place, each with its input."""
    numbered = dict(enumerate(targets, len(program.outputs) - len(targets)))
    chosen = {
        position: index
        for position, index in numbered.items()
        if index is not None
        and is_fusible(_copy_of(program.inputs[index], Origin()), target.device_type)
        and has_distinct_elements(program.inputs[index].shape, strides[index])
    }
    # The caller's copies come later still. On a GPU, skipping one after a failed check allocates, and so may fail.
    others = (program.outputs[position] for position in numbered if position not in chosen)
    may_fail = Effect.CHECK in program.effects and any(x.device != CPU and x.type.numel for x in others)
    return {} if may_fail else chosen


def _partly_written(program: Program, strides: Sequence[Strides], numbered: dict[int, int]) -> list[int]:
    """The outputs that differ from their inputs in little."""
    program = with_nested_parts_merged(program, strides, least=0)
    producers, found = program.producers(), []
    for position, index in numbered.items():
        updates = updates_between(program.inputs[index], program.outputs[position], producers) or []
        size = sum(value_of(update.operands[1].type.numel) for update in updates if update.primitive.reaches)
        is_small = size <= _MAX_UNDONE * value_of(program.inputs[index].type.numel)
        if updates and is_small and all(update.primitive.reaches for update in updates):
            found.append(position)
    return found


def plan_with_writes(
    program: Program,
    strides: Sequence[Strides],
    results: Results,
    targets: Targets,
    target: Target | None,
    plan_of: Planning,
) -> Plan:
    """`plan_of(program, strides, results, ())`, but each output that can be is written to its target."""
    whole = _writable(program, strides, targets, target) if target else {}
    numbered = enumerate(targets, len(program.outputs) - len(targets))
    large = {
        position: index
        for position, index in numbered
        if index is not None and (position in whole or not target)
        if _is_worth_undoing(program.inputs[index], strides[index])
    }
    if whole or large:
        # The search for a plan within a budget needs composite primitives whole.
        program = simplify(program, fuses=target is not None and not has_budget(program))
    partial = [] if has_budget(program) or not large else _partly_written(program, strides, large)
    while True:
        given = tuple((large[position], position) for position in partial)
        wanted = tuple(strides[large[i]] if i in partial else x for i, x in enumerate(results))
        written = {position: index for position, index in whole.items() if position not in partial}
        if target and written:
            plan = _with_last_writes(program, strides, wanted, written, given, target, plan_of)
        else:
            plan = plan_of(program, strides, wanted, given)
        if plan.updated == given:
            return dataclasses.replace(plan, undoes=True) if given else plan
        partial = [position for _, position in plan.updated]


def _with_last_writes(
    program: Program,
    strides: Sequence[Strides],
    results: Results,
    written: dict[int, int],
    given: Given,
    target: Target,
    plan_of: Planning,
) -> Plan:
    early = _parts_of_old_values(program, given)
    given_early = tuple((index, position - sum(x < position for x in written)) for index, position in given)
    for attempt in range(_ATTEMPTS + 1):
        if attempt == _ATTEMPTS:
            early.update(program.outputs[position] for position in written)
        split = _Split(program, written, early, target.device_type)
        outputs = split.outputs
        wanted = [x for position, x in enumerate(results) if position not in written]
        wanted += [None] * (len(outputs) - len(wanted))
        first = plan_of(program.replace(outputs=outputs).pruned(), strides, tuple(wanted), given_early)
        names: dict[Atom, Atom] = dict(zip(program.inputs, first.program.inputs, strict=True))
        names.update(
            pair for pair in zip(outputs, first.program.outputs, strict=True) if pair[0] in split.leaves
        )
        new = dict(zip(written, split.new_values, strict=True))
        kept = iter(first.program.outputs)
        plan = extended(
            first,
            _renamed(split.equations, names),
            [new.get(position) or next(kept) for position in range(len(results))],
            [strides[written[position]] if position in new else x for position, x in enumerate(results)],
        )
        last = [step for step in plan.steps[len(first.steps) :] if isinstance(step, Launch)]
        inputs = {new[position]: first.program.inputs[index] for position, index in written.items()}
        conflicts = _conflicts(last, inputs)
        if not conflicts:
            break
        originals = split.originals | dict(zip(first.program.inputs, program.inputs, strict=True))
        early.update(originals[x] for x in conflicts if x in originals)
    assert not conflicts, "copies of temporaries cannot conflict"
    is_guarded = Effect.CHECK in program.effects
    last = [
        launch._replace(reuses=tuple((var, inputs[var]) for var in launch.writes), is_guarded=is_guarded)
        for launch in last
    ]
    return dataclasses.replace(plan, steps=[*first.steps, *last], writing_steps=len(last), given=given)
