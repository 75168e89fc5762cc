"""Finding an axis that runs through a program's large values, and turning the work along it into loops.

An axis is propagated from a large value through every equation that has a factor for it. Where one of those
needs another's whole result, such as a total, they go into different loops. Loops are numbered back from
the end and all work is done as late as it can be, so the last is 1, and work outside at *level* n is done
just before loop n. A large value that two loops need is computed in both, and a small one is stored.
"""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator
from typing import cast

from functrace import primitives as p
from functrace.compiler.budget.costs import operations
from functrace.compiler.budget.factors import factors_of, units_of
from functrace.compiler.budget.scope import Scope
from functrace.compiler.budget.shared_sums import private_additions, product_terms, totals_of
from functrace.compiler.budget.tiles import Cut, Work, tiled_p
from functrace.compiler.kinds import is_library_call, through_views
from functrace.compiler.simplify import simplify
from functrace.compiler.sparse_sums import with_sparse_sums
from functrace.compiler.updates import in_memory_of_results
from functrace.ir import Atom, Effect, Equation, Origin, Program, Var
from functrace.ir.checker import checked
from functrace.ir.program import dependents
from functrace.ir.sizes import gcd, value_of
from functrace.primitives.tiling import Factor

# How many times over the loops together may do the work that they replace.
_MAX_DUPLICATION = 3

Axis = dict[Equation, Factor]


class _Graph:
    def __init__(self, program: Program, scope: Scope) -> None:
        self.program = program
        self.producers = program.producers()
        self.factors = {e: factors_of(e) if scope.covers(e) else [] for e in program.equations}
        self.readers: collections.defaultdict[Atom, list[Equation]] = collections.defaultdict(list)
        for equation in program.equations:
            for operand in equation.variables:
                self.readers[operand].append(equation)
        self.results = in_memory_of_results(program)

    def temporaries(self, equations: Iterable[Equation]) -> list[Var]:
        return [x for e in equations if not e.primitive.view for x in e.outputs if x not in self.results]

    def largest_temporaries(self) -> list[Var]:
        """Of those that can be split, the largest and then those with at least half of its elements."""
        values = self.temporaries(equation for equation, factors in self.factors.items() if factors)
        values.sort(key=lambda x: -value_of(x.type.numel))
        return [x for x in values if value_of(x.type.numel) >= value_of(values[0].type.numel) / 2]

    def propagated(self, seeds: Iterable[Var], dim: int) -> Axis:
        axis: Axis = {}
        units = 0
        for seed in seeds:
            pending = collections.deque([(seed, dim)] if self.producers[seed] not in axis else [])
            seen: set[Cut] = set()
            while pending:
                cut = var, _ = pending.popleft()
                for equation in (self.producers[var], *self.readers[var]):
                    atoms = (*equation.operands, *equation.outputs)
                    for factor in () if equation in axis else self.factors[equation]:
                        cuts = list(zip(atoms, factor.operands + factor.results, strict=True))
                        if cut in cuts and (common := gcd(units, units_of(equation, factor))) > 1:
                            axis[equation], units = factor, common
                            fresh = [(x, d) for x, d in cuts if d is not None and x in self.producers]
                            pending += [other for other in fresh if other not in seen]  # type: ignore[misc]
                            seen.update(fresh)
                            break
        return axis

    def downstream(self, axis: Axis, heavy: int) -> Axis:
        """Without the small work that comes first, such as counting labels, which would make a loop of its own."""
        reached = dependents(
            self.program.equations, [x for x in self.producers if value_of(x.type.numel) >= heavy]
        )
        return {e: factor for e, factor in axis.items() if not reached.isdisjoint(e.outputs)}

    def around(self, axis: Axis, heavy: int) -> Axis:
        """The equations that touch a value of `heavy` elements, and the cheap ones between those."""
        touching = {
            e
            for e in axis
            if any(value_of(x.type.numel) >= heavy and x in self.producers for x in (*e.operands, *e.outputs))
        }
        cheap = [
            e
            for e in self.program.equations
            if e in touching or (e in axis and not is_library_call(e.primitive))
        ]
        after: set[Atom] = set()
        before: set[Atom] = set()
        for equation in cheap:
            if equation in touching or not after.isdisjoint(equation.operands):
                after.update(equation.outputs)
        kept = {}
        for equation in reversed(cheap):
            if equation in touching or not before.isdisjoint(equation.outputs):
                before.update(equation.operands)
                if equation.outputs[0] in after:
                    kept[equation] = axis[equation]
        return kept


class _Stages:
    """For each equation, the loops that compute it and its level outside them. Only a view may have both."""

    def __init__(self, graph: _Graph, axis: Axis, heavy: int, earliest: dict[Equation, int]) -> None:
        self._graph, self.axis, self._heavy = graph, axis, heavy
        self.loops: dict[Equation, set[int]] = {}
        self.levels: dict[Equation, int] = {}
        self.stored: set[Atom] = set()
        self._cuts = {cut for e, f in axis.items() for cut in zip(e.outputs, f.results, strict=True)}
        self._whole: dict[Atom, int] = dict.fromkeys(graph.program.outputs, 0)
        self._pieces: collections.defaultdict[Atom, set[int]] = collections.defaultdict(set)
        ordered = printed = 0  # the levels of the next draw or output, and of the next output
        for equation in reversed(graph.program.equations):
            effects = equation.effects
            needs = [self._whole[x] for x in equation.outputs if x in self._whole]
            needs += [ordered if effects - {Effect.CHECK} else printed] if effects else []
            if equation in axis:
                self._place_in_loops(equation, needs, earliest.get(equation, 0))
            if needs and (equation not in axis or equation.primitive.view):
                level = self.levels[equation] = max(needs)
                self._need_whole(equation.variables, level)
                ordered = level if effects - {Effect.CHECK} else ordered
                printed = level if Effect.IO in effects else printed

    def _need_whole(self, values: Iterable[Atom], level: int) -> None:
        for value in values:
            self._whole[value] = max(level, self._whole.get(value, 0))

    def _place_in_loops(self, equation: Equation, needs: list[int], earliest: int) -> None:
        loops = set().union(*(self._pieces[x] for x in equation.outputs))
        is_light = all(value_of(x.type.numel) < self._heavy for x in equation.outputs)
        is_wanted = not self._whole.keys().isdisjoint(equation.outputs)
        if not equation.primitive.view and (is_wanted or is_light):
            loop = max(*loops, max(needs, default=0) + 1, earliest)
            self.stored.update(x for x in equation.outputs if x in self._whole or self._pieces[x] - {loop})
            loops = {loop}
        elif equation.effects:
            loops.add(max(*loops, 0, needs[0] + 1))
        self.loops[equation] = loops
        for cut in zip(equation.operands, self.axis[equation].operands, strict=True) if loops else ():
            if cut[1] is not None and cut in self._cuts:
                self._pieces[cut[0]] |= loops
            else:
                self._need_whole([cut[0]], max(loops))

    def earliest_loops_of_sums(self) -> dict[Equation, int]:
        """Earlier loops for sums that nothing waits for, such as a weight's gradient, where their terms already are."""
        producers, result = self._graph.producers, {}
        for equation, factor in self.axis.items():
            if factor.results == (None,):
                sources = [producers.get(through_views(x, producers)[0]) for x in equation.variables]
                made = [source for source in sources if source is not None]
                ready = min((max(self.loops.get(e) or [self.levels.get(e, 0)]) for e in made), default=0)
                heavy = [e for e in made if value_of(e.outputs[0].type.numel) >= self._heavy]
                result[equation] = max(
                    (n for e in heavy for n in self.loops.get(e, ()) if n <= ready), default=0
                )
        return result

    def is_affordable(self) -> bool:
        work = {equation: operations(equation) for equation in self.loops}
        in_loops = sum(work[equation] * len(loops) for equation, loops in self.loops.items())
        return in_loops <= _MAX_DUPLICATION * sum(work.values())

    def whole_bytes(self) -> int:
        values = {*self._graph.temporaries(self.levels), *(self.stored - self._graph.results)}
        return sum(value_of(x.type.nbytes) for x in values)


def _loop(
    stages: _Stages, number: int, members: list[Equation], scope: Scope, all_totals: dict[Atom, Atom]
) -> Iterator[Equation]:
    total_of: dict[Atom, Atom] = {x: all_totals[x] for e in members for x in e.outputs if x in all_totals}
    made: set[Cut] = set()
    operands: dict[Cut, None] = {}
    results = [(cast(Var, x), cast(int | None, None)) for x in dict.fromkeys(total_of.values())]
    equations = []
    for e in members:
        factor = stages.axis[e]
        cuts = zip(e.operands, factor.operands, strict=True)
        operands.update({cut: None for cut in cuts if isinstance(cut[0], Var) and cut not in made})
        outputs = list(zip(e.outputs, factor.results, strict=True))
        made.update(outputs)
        results += [cut for cut in outputs if cut[0] in stages.stored and cut[0] not in total_of]
        recomputed = e.origin.recomputed or number < max(stages.loops[e])
        origin = e.origin._replace(regions=scope.split_regions(e)[1], recomputed=recomputed)
        equations.append((e.replace(origin=origin), factor))
    work = Work(equations, list(operands), results, total_of)
    largest = max(members, key=operations)
    backward = any(equation.origin.backward for equation in members)
    origin = Origin(largest.origin.location, scope.split_regions(largest)[0], backward)
    totals = tuple(x if x.type == t else Var(t) for (x, _), t in zip(results, work.result_types, strict=True))
    params = {"work": work, "pieces": (), "body": None, "tail": None}
    yield Equation(tiled_p, tuple(x for x, _ in operands), totals, params, origin)
    for (result, _), total in zip(results, totals, strict=True):
        if total is not result:
            yield Equation(p.convert_p, (total,), (result,), {"dtype": result.dtype}, origin)


def _rewritten(program: Program, stages: _Stages, scope: Scope) -> Program:
    outside, inside = collections.defaultdict(list), collections.defaultdict(list)
    additions = [e for e in private_additions(program) if e not in stages.axis]
    summed: dict[Atom, int] = {
        e.outputs[0]: max(loops)
        for e, loops in stages.loops.items()
        if loops and stages.axis[e].results == (None,)
    }
    totals = totals_of(additions, summed)
    for equation in program.equations:
        if equation in stages.levels and totals.keys().isdisjoint(equation.operands):
            outside[stages.levels[equation]].append(equation)
        for number in stages.loops.get(equation, ()):
            inside[number].append(equation)
    equations: list[Equation] = []
    for number in sorted({*outside, *inside}, reverse=True):
        equations += outside[number]
        equations += _loop(stages, number, inside[number], scope, totals) if inside[number] else ()
    return checked(program.replace(equations=equations))


def split_programs(program: Program, scope: Scope) -> Iterator[Program]:
    """`program` split as far as its best axis reaches, and then split only around its largest values.

    It must be simplified, with composite primitives not yet expanded. The loops' sizes are left to be chosen.
    """
    # As in its plan. The gradient of a lookup would otherwise pass for a large value that is worth splitting.
    if (updated := with_sparse_sums(program)) is not program:
        program = simplify(updated)
    graph = _Graph(program, scope)
    seeds, results = graph.largest_temporaries(), graph.results
    terms = product_terms(program, results)
    if not terms.isdisjoint(seeds):  # a split along what the products sum over would leave none of them
        graph.results = results | terms
        yield from _splits(graph, scope)
        graph.results = results
    yield from _splits(graph, scope)


def _splits(graph: _Graph, scope: Scope) -> Iterator[Program]:
    program, seeds = graph.program, graph.largest_temporaries()
    largest = value_of(seeds[0].type.numel) if seeds else 0
    axes = [
        graph.propagated([x for x in seeds if dim < x.ndim], dim)
        for dim in range(seeds[0].ndim if seeds else 0)
    ]
    tried = []
    for is_local, heavy in ((False, largest // 64), (True, largest // 2)):
        choices = []
        for axis in filter(None, axes):
            axis = graph.around(axis, heavy) if is_local else graph.downstream(axis, heavy)
            stages = _Stages(graph, axis, heavy, {})
            if any(len(loops) > 1 for loops in stages.loops.values()):
                stages = _Stages(graph, axis, heavy, stages.earliest_loops_of_sums())
            if axis and stages.is_affordable():
                choices.append(stages)
        best = min(choices, key=_Stages.whole_bytes, default=None)
        unsplit = sum(value_of(x.type.nbytes) for x in graph.temporaries(program.equations))
        if best and best.whole_bytes() < 0.9 * unsplit and best.loops not in tried:
            tried.append(best.loops)
            yield _rewritten(program, best, scope)
