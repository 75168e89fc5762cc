"""Recomputing, instead of saving, the values made inside `remat` regions.

A region is a mark on equations (`Origin.regions`), not a nested program, so no other transform needs a
rule for it. A *level* is a stack of regions. The tangent work of a level reads that level's own copy of
each value made in its innermost region; everything else comes from the level outside, through an optimization
barrier. A region that may save everything, as one with a budget does, is left to the compiler.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence

from functrace import primitives as p
from functrace.ir import Atom, Builder, Effect, Equation, Program, Region, Var, building, replay
from functrace.ir.index_maps import is_reshape_or_permutation
from functrace.ir.origin import Value, everything_saveable, nothing_saveable
from functrace.ir.random_state import state_type

Level = tuple[Region, ...]


def _level_of(equation: Equation) -> Level:
    return tuple([region for region in equation.origin.regions if region.policy is not everything_saveable])


def _names(primal: Sequence[Equation]) -> dict[Atom, frozenset[str]]:
    """A name also goes to the source of a named copy, reshape or permutation, since derivatives read that."""
    names: dict[Atom, frozenset[str]] = {}
    for equation in reversed(primal):
        if equation.primitive in (p.name_p, p.copy) or is_reshape_or_permutation(equation):
            given = names.pop(equation.outputs[0], frozenset())
            if equation.primitive is p.name_p:
                given |= {equation.params["name"]}
            names[equation.operands[0]] = names.get(equation.operands[0], frozenset()) | given
    return names


def _is_repeatable(equation: Equation) -> bool:
    if redraw := equation.primitive.redraw:  # worth it only if the draw is larger than the state to save
        return equation.outputs[0].type.nbytes > state_type(redraw.generator(equation)).nbytes
    if not equation.primitive.rematerializable:
        return False
    return not equation.effects or (equation.primitive.nests and equation.effects == {Effect.CHECK})


def recompute_regions(
    inputs: Sequence[Var], primal: Sequence[Equation], rest: Sequence[Equation]
) -> tuple[list[Equation], list[Equation]]:
    """`primal`, and `rest` preceded by copies of the `primal` equations whose results it may not save."""
    known = {*inputs, *(var for equation in primal for var in equation.outputs)}
    wanted: defaultdict[Atom, dict[Level, None]] = defaultdict(dict)
    for equation in rest:
        if equation.origin.regions and (level := _level_of(equation)):
            for var in known.intersection(equation.operands):
                wanted[var][level] = None
    if not wanted:
        return list(primal), list(rest)
    names = _names(primal)

    @functools.cache
    def is_recomputed(equation: Equation | None, level: Level) -> bool:
        if equation is None or _level_of(equation)[: len(level)] != level or not _is_repeatable(equation):
            return False
        primitive, line = equation.primitive.name, equation.origin.location
        values = (Value(primitive, x.type, names.get(x, frozenset()), line) for x in equation.outputs)
        return not any(map(level[-1].policy, values))

    def levels_needing(var: Var, equation: Equation | None) -> list[Level]:
        """The levels that need `var`, outermost first. One that does not recompute it asks the next."""
        levels = dict(wanted.get(var, {}))
        for level in list(levels):
            while len(level) > 1 and not is_recomputed(equation, level):
                level = level[:-1]
                levels[level] = None
        return sorted(levels, key=len)

    levels_of: dict[Atom, list[Level]] = {}
    for equation in reversed(primal):
        for output in equation.outputs:
            levels_of[output] = levels_needing(output, equation)
            for level in levels_of[output]:
                if is_recomputed(equation, level):
                    for operand in equation.variables:
                        wanted[operand][level] = None

    copies: dict[tuple[Atom, Level], Atom] = {}
    forward = Builder()
    states: dict[Equation, Atom] = {}

    def at(atom: Atom, level: Level) -> Atom:
        return copies.get((atom, level), atom)

    def behind_barrier(atom: Atom, level: Level) -> Atom:
        return p.optimization_barrier(atom, level=tuple(region.number for region in level))

    def repeat(equation: Equation, level: Level) -> Sequence[Atom]:
        operands = [at(operand, level) for operand in equation.operands]
        redraw = equation.primitive.redraw
        if redraw is None:
            return replay(equation, operands)
        if equation not in states:
            forward.origin = equation.origin
            with building(forward):
                states[equation] = p.generator_state(generator=redraw.generator(equation))
        return redraw.primitive.bind([behind_barrier(states[equation], level), *operands], equation.params)

    with building(Builder()) as builder:
        for var in inputs:
            for level in levels_needing(var, None):
                copies[var, level] = behind_barrier(at(var, level[:-1]), level)
        for equation in primal:
            builder.origin = equation.origin._replace(recomputed=True)
            for output in equation.outputs:
                for level in levels_of[output]:
                    if not is_recomputed(equation, level):
                        copies[output, level] = behind_barrier(at(output, level[:-1]), level)
                    elif (output, level) not in copies:
                        for old, new in zip(equation.outputs, repeat(equation, level), strict=True):
                            copies[old, level] = new
            forward.equations.append(equation)

    for equation in rest:
        level = _level_of(equation)
        operands = tuple(at(operand, level) for operand in equation.operands)
        builder.equations.append(equation.replace(operands=operands))
    return forward.equations, builder.equations


def with_budgets_changed(program: Program, change: Callable[[Region], Region]) -> Program:
    """`program`, with `change` applied to each region that has a budget."""
    if not program.budgets:
        return program
    changed = {region: change(region) for region in program.budgets}

    def marked(e: Equation) -> Equation:
        regions = tuple([changed.get(region, region) for region in e.origin.regions])
        return e.replace(origin=e.origin._replace(regions=regions))

    return program.replace(equations=map(marked, program.equations))


def saving_nothing_under_budgets(program: Program) -> Program:
    """For halves that run apart, where what passes between them is out of the compiler's reach."""
    return with_budgets_changed(program, lambda region: region._replace(policy=nothing_saveable))
