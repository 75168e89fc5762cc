"""Recomputing, instead of saving, the values made inside `remat` regions.

A region is a mark on equations (`Origin.regions`), not a nested program, so no other transform needs a
rule for it. A *level* is a stack of regions. The tangent work of a level reads that level's own copy of
each value made in its innermost region; everything else comes from the level outside, through a fence.
"""

from collections import defaultdict
from collections.abc import Sequence

from functrace import primitives as p
from functrace.ir import Atom, Builder, Equation, Region, Var, building, replay

Level = tuple[Region, ...]


def _is_recomputed(equation: Equation | None, level: Level) -> bool:
    if equation is None or equation.effects or equation.origin.regions[: len(level)] != level:
        return False
    policy = level[-1].policy
    return not (policy and policy(equation))


def recompute_regions(
    inputs: Sequence[Var], primal: Sequence[Equation], rest: Sequence[Equation]
) -> list[Equation]:
    """`rest`, preceded by copies of the `primal` equations whose results it may not save."""
    known = {*inputs, *(var for equation in primal for var in equation.outputs)}
    wanted: defaultdict[Atom, dict[Level, None]] = defaultdict(dict)
    for equation in rest:
        if equation.origin.regions:
            for var in known.intersection(equation.operands):
                wanted[var][equation.origin.regions] = None
    if not wanted:
        return list(rest)

    def settle(var: Var, equation: Equation | None) -> list[Level]:
        """The levels that need `var`, outermost first. One that does not recompute it asks the next."""
        levels = dict(wanted.get(var, {}))
        for level in list(levels):
            while len(level) > 1 and not _is_recomputed(equation, level):
                level = level[:-1]
                levels[level] = None
        return sorted(levels, key=len)

    levels_of: dict[Atom, list[Level]] = {}
    for equation in reversed(primal):
        for output in equation.outputs:
            levels_of[output] = settle(output, equation)
            for level in levels_of[output]:
                if _is_recomputed(equation, level):
                    for operand in equation.variables:
                        wanted[operand][level] = None

    copies: dict[tuple[Atom, Level], Atom] = {}

    def at(atom: Atom, level: Level) -> Atom:
        return copies.get((atom, level), atom)

    def fence(var: Var, level: Level) -> None:
        copies[var, level] = p.fence(at(var, level[:-1]), level=tuple(region.number for region in level))

    with building(Builder()) as builder:
        for var in inputs:
            for level in settle(var, None):
                fence(var, level)
        for equation in primal:
            builder.origin = equation.origin._replace(recomputed=True)
            for output in equation.outputs:
                for level in levels_of[output]:
                    if not _is_recomputed(equation, level):
                        fence(output, level)
                    elif (output, level) not in copies:
                        results = replay(equation, [at(operand, level) for operand in equation.operands])
                        copies.update(
                            {(old, level): new for old, new in zip(equation.outputs, results, strict=True)}
                        )

    for equation in rest:
        operands = tuple(at(operand, equation.origin.regions) for operand in equation.operands)
        builder.equations.append(
            Equation(equation.primitive, operands, equation.outputs, equation.params, equation.origin)
        )
    return builder.equations
