"""Updates: equations whose result is an operand with a part of it changed.

A plan makes one in its operand's memory if nothing needs the old value afterwards. Then it costs what it writes.
"""

from __future__ import annotations

import collections
from collections.abc import Mapping

from functrace import primitives as p
from functrace.compiler.axes import MAX_UNROLLED
from functrace.compiler.kinds import is_partial_update, through_views, whole_source
from functrace.ir import Atom, Equation, Program, Var
from functrace.ir.sizes import value_of
from functrace.transforms.bodies import memoized

# Parts of a value are copied to spare a copy of the whole while they add up to no more than this share of it.
_MAX_COPIED = 1 / 2
# A copy of fewer elements takes no longer than any other step.
MIN_ELEMENTS = 256


def is_small_part(part: Atom, whole: Atom) -> bool:
    """A larger one joins the kernels that pass over the whole."""
    return MAX_UNROLLED * value_of(part.type.numel) < value_of(whole.type.numel)


def updated_operands(equation: Equation) -> list[tuple[int, int]]:
    """Each operand that is worth changing in place, with the result that it would become."""
    layout = equation.layout
    if layout is None and not is_partial_update(equation):
        return []
    large = [index for index, x in enumerate(equation.outputs) if value_of(x.type.numel) >= MIN_ELEMENTS]
    if layout is None:
        return [(0, 0)] * len(large)
    if any(body.is_step for body in equation.bodies):
        return [(layout.own + layout.consts + index, index) for index in large if index < layout.carries]
    results = {}
    for index in large:
        starts = {_starts(body.program)[index] for body in equation.bodies}
        if len(starts) == 1 and (start := starts.pop()) is not None:
            results[layout.own + start] = index
    return list(results.items())


@memoized
def _starts(branch: Program) -> list[int | None]:
    """For each output, the input that it seems to be, but for updates. The branch's plan will tell."""
    starts: dict[Atom, int | None] = {x: index for index, x in enumerate(branch.inputs)}
    for equation in branch.equations:
        passes_on = equation.primitive.aliases or equation.primitive.reaches
        for operand, result in [(0, 0)] if passes_on else updated_operands(equation):
            starts[equation.outputs[result]] = starts.get(equation.operands[operand])
    found = ((output, starts.get(output)) for output in branch.outputs)
    return [
        index if index is not None and branch.inputs[index].type == x.type else None for x, index in found
    ]


def updates_between(first: Atom, last: Atom, producers: Mapping[Atom, Equation]) -> list[Equation] | None:
    """The updates that turn `first` into `last`, from the last to the first. None if anything else has a part in it."""
    updates = []
    while (last := whole_source(last, producers)) is not first:
        update = producers.get(last)
        if update is None:
            return None
        operands = [update.operands[i] for i, j in updated_operands(update) if update.outputs[j] is last]
        if not operands:
            return None
        updates.append(update)
        last = operands[0]
    return updates


def in_memory_of_results(program: Program) -> set[Atom]:
    """The values that are returned, and those that updates turn into one while nothing else reads them."""
    producers, uses = program.producers(), program.uses()
    found: set[Atom] = set()
    for output in program.outputs:
        found.add(value := through_views(output, producers)[0])
        while (update := producers.get(value)) and is_partial_update(update):
            value, views = through_views(update.operands[0], producers)
            is_whole = value is whole_source(update.operands[0], producers)
            if not is_whole or any(uses[x] > 1 for x in (value, *(view.outputs[0] for view in views))):
                break
            found.add(value)
    return found


def _smallest_view(atom: Atom, producers: Mapping[Atom, Equation]) -> Atom:
    views = [view.outputs[0] for view in through_views(atom, producers)[1]]
    return min(views, key=lambda view: value_of(view.type.numel), default=atom)


def with_reads_before_updates(program: Program) -> Program:
    """Small views of an old value that are read during or after its update become copies from before it."""
    producers = program.producers()
    updated_by: dict[Atom, Equation] = {}
    late: collections.defaultdict[Atom, dict[Atom, None]] = collections.defaultdict(dict)
    for equation in program.equations:
        own = {whole_source(equation.operands[i], producers): i for i, _ in updated_operands(equation)}
        first = [index for source, index in own.items() if source not in updated_by]
        updated_by.update({source: equation for source, index in own.items() if index in first})
        for index, operand in enumerate(
            equation.operands if updated_by and not equation.primitive.view else ()
        ):
            source = through_views(operand, producers)[0]
            if source in updated_by and index not in first and isinstance(source, Var):
                late[source][_smallest_view(operand, producers)] = None
    returned = {whole_source(output, producers) for output in program.outputs}
    copied_before: collections.defaultdict[Equation, list[Atom]] = collections.defaultdict(list)
    for source, views in late.items():
        size = sum(value_of(view.type.numel) for view in views)
        if source not in returned and size <= _MAX_COPIED * value_of(source.type.numel):
            copied_before[updated_by[source]] += views
    if not copied_before:
        return program
    equations: list[Equation] = []
    copies: dict[Atom, Atom] = {}

    def view_here(atom: Atom, end: Mapping[Atom, Atom]) -> Atom:
        """`atom`, or a new view like it of the nearest value on its way that has one in `end`."""
        view = producers.get(atom)
        if atom in end or view is None or not view.primitive.view:
            return end.get(atom, atom)
        operand = view_here(view.operands[0], end)
        if operand is view.operands[0] and end is copies:
            return atom
        equations.append(view.replace([operand], [Var(atom.type)]))
        return equations[-1].outputs[0]

    for equation in program.equations:
        for view in copied_before.get(equation, ()):
            copy = Var(view.type)
            equations.append(Equation(p.materialize, (view_here(view, {}),), (copy,), {}, equation.origin))
            copies[view] = copy
        operands = tuple([x if equation.primitive.view else view_here(x, copies) for x in equation.operands])
        equations.append(equation if operands == equation.operands else equation.replace(operands))
    return program.replace(equations=equations).pruned()
