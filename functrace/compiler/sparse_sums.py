"""Gradients of slices and lookups, added where they belong and nowhere else.

Each is zeros with a small part filled in. A sum of one for each `x[:, t]` would take quadratic time, so each becomes
an update of the sum so far. That may change the order of a gradient's terms, and the sign of a zero.
"""

from __future__ import annotations

import collections
from collections.abc import Sequence

from functrace import primitives as p
from functrace.compiler.kinds import through_views, whole_source
from functrace.compiler.pieces import SMALL
from functrace.compiler.updates import MIN_ELEMENTS, is_small_part
from functrace.ir import Atom, Builder, Equation, Literal, Program, building, replay
from functrace.ir.index_maps import is_reshape_or_permutation
from functrace.ir.sizes import value_of
from functrace.ir.strides import Strides

# A term's cost is what it adds to a kernel over the whole sum. A lookup's gradient joins no kernel.
_SLICE, _LOOKUP = 1, 9
# Up to these costs, the terms of a large and of a small sum are better left to such a kernel.
_FUSED, _FUSED_IF_SMALL = 2, 8
# A sum that costs more is made once, and is not added term by term wherever it is read.
_MAX_COST = 32


def _is_zero(atom: Atom) -> bool:
    return isinstance(atom, Literal) and not atom.value


class _Sums:
    def __init__(self, program: Program) -> None:
        self._producers = program.producers()
        uses = collections.Counter([*program.outputs, *(x for e in program.equations for x in e.operands)])
        self.costs: dict[Atom, int] = {}  # of the values that are zero but for a few parts
        # For each addition that no other takes in: those that it does, and the terms of them all.
        sums: dict[Atom, tuple[list[Equation], list[Atom]]] = {}
        for equation in program.equations:
            result = equation.outputs[0] if equation.outputs and equation.origin.backward else None
            if (
                result is None
                or not result.dtype.is_floating_point
                or value_of(result.type.numel) < MIN_ELEMENTS
            ):
                continue
            if 0 < (cost := self._cost(equation)) <= _MAX_COST:
                self.costs[result] = cost
            if equation.primitive is p.add:
                sides = [sums.pop(x) if x in sums and uses[x] == 1 else ([], [x]) for x in equation.operands]
                (fewer, its_terms), (additions, terms) = sorted(sides, key=lambda side: len(side[1]))
                additions += [*fewer, equation]
                terms += its_terms
                sums[result] = additions, terms
        self.additions = {
            each for additions, terms in sums.values() if self._pays(terms) for each in additions
        }

    def _cost(self, equation: Equation) -> int:
        """0 unless its result is zero but for a few parts."""
        primitive, operands = equation.primitive, equation.operands
        costs = [self.costs.get(x, 0) for x in operands]
        if primitive is p.add:
            return sum(costs) * all(costs)
        if is_reshape_or_permutation(equation):
            return costs[0]
        if primitive is p.where:  # as a loop masks a cotangent that some steps lack
            return costs[1] * (
                _is_zero(operands[2]) and not through_views(operands[0], self._producers)[0].shape
            )
        if primitive in (p.scatter_add, p.add_along_p) and _is_zero(operands[0]):
            return _LOOKUP * is_small_part(operands[1], operands[0])
        if primitive is p.update_slice_p and _is_zero(operands[0]):
            return costs[1] or _SLICE * is_small_part(operands[1], operands[0])
        return 0

    def _pays(self, terms: Sequence[Atom]) -> bool:
        cost = sum(self.costs.get(x, 0) for x in terms)
        dense = [whole_source(x, self._producers) for x in terms if x not in self.costs]
        if len(dense) == 1 and dense[0] not in self._producers:  # an input, as the sum that a loop carries is
            return cost > 0
        return cost > (_FUSED if value_of(terms[0].type.numel) > SMALL else _FUSED_IF_SMALL)

    def added(self, total: Atom, term: Atom, masks: Sequence[Atom] = ()) -> Atom:
        """Emit `total + term`, where the term counts only if all of the 0-dim `masks` hold."""
        if term not in self.costs:
            return total + _masked(term, masks)
        equation = self._producers[term]
        primitive, params, (first, *rest) = equation.primitive, equation.params, equation.operands
        if primitive is p.add:
            return self.added(self.added(total, first, masks), rest[0], masks)
        if primitive is p.reshape_p:
            return p.reshape(self.added(p.reshape(total, first.shape), first, masks), term.shape)
        if primitive is p.permute_p:
            order = params["order"]
            return p.permute(self.added(p.permute(total, p.inverse_order(order)), first, masks), order)
        if primitive is p.where:
            return self.added(total, rest[0], [*masks, through_views(first, self._producers)[0]])
        if primitive is p.update_slice_p:
            old = p.slice_p(total, size=rest[0].shape[params["axis"]], **params)
            return replay(equation, [total, self.added(old, rest[0], masks)])[0]
        if primitive.reaches:
            return replay(equation, [total, _masked(rest[0], masks), *rest[1:]])[0]
        return total + _masked(term, masks)


def _masked(value: Atom, masks: Sequence[Atom]) -> Atom:
    for mask in masks:
        value = p.where(p.broadcast_to(mask, value.shape, value.device), value, 0)
    return value


def with_sparse_sums(program: Program, _: Sequence[Strides]) -> Program:
    sums = _Sums(program)
    if not sums.additions:
        return program
    with building(Builder()) as builder:
        for equation in program.equations:
            if equation not in sums.additions:
                builder.equations.append(equation)
                continue
            # What has been added up already is the total, though it may be zero in most places too.
            total, term = sorted(equation.operands, key=sums.costs.__contains__)
            (result,), builder.origin = equation.outputs, equation.origin
            new = sums.added(total, term)
            builder.equations.append(Equation(p.copy, (new,), (result,), {}, equation.origin))
            sums.costs.pop(result, None)
    return program.replace(equations=builder.equations).pruned()
