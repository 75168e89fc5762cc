"""Gradients of slices and lookups, added where they belong and nowhere else.

Each is zeros with a small part filled in. A sum of one for each `x[:, t]` would take quadratic time, so each becomes
an update of the sum so far. That may change the order of a gradient's terms, and the sign of a zero.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple, cast

from functrace import primitives as p
from functrace.compiler.kinds import is_zero, through_views, whole_source
from functrace.compiler.pieces import SMALL
from functrace.compiler.simplify import simplify
from functrace.compiler.updates import MIN_ELEMENTS, is_small_part
from functrace.ir import Atom, Builder, Equation, Literal, Origin, Program, Var, building, replay, zeros
from functrace.ir.index_maps import is_reshape_or_permutation
from functrace.ir.program import OperandLayout
from functrace.ir.sizes import value_of
from functrace.ir.strides import Strides
from functrace.transforms.bodies import memoized
from functrace.transforms.nested import is_branch

# A term's cost is what it adds to a kernel over the whole sum. A lookup's gradient joins no kernel.
_SLICE, _LOOKUP = 1, 9
# Up to these costs, the terms of a large and of a small sum are better left to such a kernel.
_FUSED, _FUSED_IF_SMALL = 2, 8
# A sum that costs more is made once, and is not added term by term wherever it is read.
_MAX_COST = 32


def _is_large(atom: Atom) -> bool:
    return atom.dtype.is_floating_point and value_of(atom.type.numel) >= MIN_ELEMENTS


class _Sum(NamedTuple):
    """A tree of additions whose inner results nothing else reads."""

    additions: list[Equation]
    terms: list[Atom]


class _Sums:
    def __init__(self, program: Program) -> None:
        self._producers = program.producers()
        self.uses = program.uses()
        self.costs: dict[Atom, int] = {}  # of the values that are zero but for a few parts
        self.sums: dict[Atom, _Sum] = {}
        for equation in program.equations:
            if not (
                equation.origin.backward and len(equation.outputs) == 1 and _is_large(equation.outputs[0])
            ):
                continue
            (result,) = equation.outputs
            if 0 < (cost := self._cost(equation)) <= _MAX_COST:
                self.costs[result] = cost
            if equation.primitive is p.add:
                fewer, more = sorted(map(self._taken, equation.operands), key=lambda side: len(side.terms))
                more.additions.extend([*fewer.additions, equation])
                more.terms.extend(fewer.terms)
                self.sums[result] = more

    def _taken(self, operand: Atom) -> _Sum:
        return (
            self.sums.pop(operand)
            if operand in self.sums and self.uses[operand] == 1
            else _Sum([], [operand])
        )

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
                is_zero(operands[2]) and not through_views(operands[0], self._producers)[0].shape
            )
        if primitive in (p.scatter_add, p.add_along_p) and is_zero(operands[0]):
            return _LOOKUP * (value_of(operands[1].type.numel) <= value_of(operands[0].type.numel))
        if primitive is p.update_slice_p and is_zero(operands[0]):
            return costs[1] or _SLICE * is_small_part(operands[1], operands[0])
        return 0

    def pays(self, terms: Sequence[Atom]) -> bool:
        cost = sum(self.costs.get(x, 0) for x in terms)
        dense = [self._producers.get(whole_source(x, self._producers)) for x in terms if x not in self.costs]
        if len(dense) == 1 and (dense[0] is None or dense[0].layout):  # as the sum that a loop carries is
            return cost > 0
        return cost > (_FUSED if value_of(terms[0].type.numel) > SMALL else _FUSED_IF_SMALL)

    def dense_terms(self, value: Atom) -> list[Atom]:
        terms = self.sums[value].terms if value in self.sums else [value]
        return [x for x in terms if not (is_zero(x) or x in self.costs or self.gathers_parts(x))]

    def gathers_parts(self, value: Atom) -> bool:
        """Whether a loop or a branch makes it from zeros and a few parts, only for one reader."""
        equation = self._producers.get(value)
        layout = equation and equation.layout
        if not (equation and layout and self.uses[value] == 1):
            return False
        result = equation.outputs.index(cast(Var, value))
        if is_branch(equation):
            return not any(_sums_of(x).dense_terms(x.outputs[result]) for x in equation.subprograms)
        body, carry = equation.bodies[0].program, layout.consts + result
        if not (layout.rows and result < layout.carries and is_zero(equation.operands[carry])):
            return False
        inside, total = _sums_of(body), body.outputs[result]
        is_private = inside.uses[body.inputs[carry]] == inside.uses[total] == 1
        return is_private and inside.dense_terms(total) == [body.inputs[carry]]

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
        if primitive is p.scatter_add and rest[0] in self.costs and not rest[1].shape:  # a part of one row
            row = self.added(p.gather(total, *rest[1:]), rest[0], masks)
            return p.scatter(total, row, *rest[1:])
        if primitive.reaches:
            return replay(equation, [total, _masked(rest[0], masks), *rest[1:]])[0]
        return total + _masked(term, masks)


def _masked(value: Atom, masks: Sequence[Atom]) -> Atom:
    for mask in masks:
        value = p.where(p.broadcast_to(mask, value.shape, value.device), value, 0)
    return value


_sums_of = memoized(_Sums)


def _branch_adding(branch: Program, result: int) -> Program:
    """`branch`, which takes one more operand and adds its `result` to that."""
    total, outputs = Var(branch.outputs[result].type), list(branch.outputs)
    with building(Builder(Origin(backward=True))) as builder:
        outputs[result] = total if is_zero(outputs[result]) else total + outputs[result]
    branch = branch.replace([*branch.inputs, total], [*branch.equations, *builder.equations], outputs)
    return with_sparse_sums(simplify(branch))


def _with_sums_inside(program: Program, sums: _Sums) -> Program:
    """A loop or a branch that gathers parts for an input's sum starts from that sum, and not from zeros."""
    producers, inputs = program.producers(), set(program.inputs)
    positions = {equation: position for position, equation in enumerate(program.equations)}
    changed: dict[Equation, Equation] = {}
    for additions, terms in sums.sums.values():
        nested = sorted(filter(sums.gathers_parts, terms), key=lambda x: positions[producers[x]])
        starts = [x for x in terms if x in inputs and sums.uses[x] == 1]
        if not (nested and starts) or len({producers[x] for x in nested}) < len(nested):
            continue
        for total, term in itertools.pairwise([starts[0], *nested]):
            old = changed.get(producers[term], producers[term])
            layout, result = cast(OperandLayout, old.layout), old.outputs.index(cast(Var, term))
            operands, params = list(old.operands), dict(old.params)
            if layout.own:
                operands.append(total)
                params.update((body.name, _branch_adding(body.program, result)) for body in old.bodies)
            else:
                operands[layout.consts + result] = total
            changed[producers[term]] = old.replace(operands, params=params)
        moved = {x: Literal(-0.0, x.type) for x in [starts[0], *nested[:-1]]}
        changed.update((each, each.replace([moved.get(x, x) for x in each.operands])) for each in additions)
    return (
        simplify(program.replace(equations=[changed.get(x, x) for x in program.equations]))
        if changed
        else program
    )


def with_sparse_sums(program: Program, _: Sequence[Strides] = ()) -> Program:
    sums = _Sums(program)
    if sums.sums and (moved := _with_sums_inside(program, sums)) is not program:
        program, sums = moved, _Sums(moved)
    additions = {
        each
        for result, (additions, terms) in sums.sums.items()
        if sums.pays(terms)
        for each in additions
        if each.outputs[0] is result or each.outputs[0] not in sums.costs  # or a later one takes it apart
    }
    if not additions:
        return program
    with building(Builder()) as builder:
        for equation in program.equations:
            if equation not in additions:
                builder.equations.append(equation)
                continue
            total, term = sorted(equation.operands, key=sums.costs.__contains__)
            (result,), builder.origin = equation.outputs, equation.origin
            new = sums.added(sums.added(zeros(total.type), total) if total in sums.costs else total, term)
            builder.equations.append(Equation(p.copy, (new,), (result,), {}, equation.origin))
    return program.replace(equations=builder.equations).pruned()
