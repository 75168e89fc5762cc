"""Reordering contractions: a sum or a norm of per-example outer products needs no outer product.

The pass follows each such value by its factors (`rules.py`). Every sum of one then has two forms, as it is written and
from the factors. The values that depend on each other take the cheaper form together, since the outer products are
saved only if no sum needs them. Unlike `simplify`, this changes how results are rounded.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch

from functrace import primitives as p
from functrace.compiler.budget.costs import operations
from functrace.compiler.contractions.concatenations import distributed
from functrace.compiler.contractions.factored import Factored
from functrace.compiler.contractions.modes import batch_of
from functrace.compiler.contractions.rules import Rules
from functrace.compiler.simplify import simplify
from functrace.ir import CPU, Atom, Builder, Equation, Program, building
from functrace.ir.checker import checked
from functrace.ir.program import live_equations
from functrace.ir.sizes import value_of
from functrace.ir.strides import Strides
from functrace.ir.types import HALF

# In operations of a large float32 product, as in budget/costs.py.
_PER_ELEMENT, _PER_BYTE, _PER_EQUATION = 3, 4, 5_000
# What an operation of a product costs in other dtypes. GPUs differ, and these lie between the extremes.
_ON_CPU = {torch.float64: 2.0}
_ON_GPU = {torch.float64: 8.0} | dict.fromkeys(HALF, 0.125)
# How much slower than a product torch is at a convolution that has a group for each example.
_GROUPED_CONVOLUTION = 3
# A plan that has made this choice serves symbolic sizes within this factor of those that it was made for.
_RANGE = 4


def _cost(equations: Iterable[Equation]) -> float:
    """Before fusion: elementwise values are taken to stay in registers, and all others to be in memory."""
    total = 0.0
    for equation in equations:
        primitive, (result,) = equation.primitive, equation.outputs
        if primitive.view:
            continue
        rates = _ON_CPU if result.device == CPU else _ON_GPU
        rate = rates.get(result.dtype, 1) if primitive.flops else _PER_ELEMENT
        rate *= _GROUPED_CONVOLUTION if primitive is p.convolution_weight else 1
        total += _PER_EQUATION + rate * operations(equation)
        if not (primitive.elementwise or primitive.combiner):  # its result is written, and read again
            total += _PER_BYTE * sum(value_of(x.type.nbytes) for x in (*equation.variables, result, result))
    return total


@dataclass(eq=False)
class _Family:
    """Factored values that are computed from each other, and their sums. The equations are in a valid order."""

    written: list[Equation] = field(default_factory=list)
    reordered: list[Equation] = field(default_factory=list)
    has_sums: bool = False

    def gains(self, needed: set[Atom]) -> bool:
        """`needed` are the values that anything outside the families reads."""
        exits = [x for equation in self.written for x in equation.outputs if x in needed]
        return self.has_sums and _cost(live_equations(self.reordered, exits)) < _cost(self.written)


class _Analysis:
    def __init__(self, program: Program) -> None:
        self._program, self._rules = program, Rules(program.producers())
        self._family_of: dict[Atom, _Family] = {}
        # The equations that can stand in the place of each one in a family.
        self._replacements: dict[Equation, Sequence[Equation]] = {}
        self.concatenations: set[Equation] = set()  # of factored values
        for equation in program.equations:
            with building(Builder(equation.origin)) as builder:
                self._visit(equation, builder.equations)

    def _visit(self, equation: Equation, emitted: list[Equation]) -> None:
        factored = self._rules.factored
        operands = [x for x in equation.operands if x in factored]
        result = self._rules.reader(equation) if operands else None
        if result is None:
            if operands and equation.primitive is p.concat_p:
                self.concatenations.add(equation)
            operands, result = [], self._rules.source(equation)
        if result is None:
            return
        (output,) = equation.outputs
        is_sum = bool(operands) and value_of(output.type.numel) < max(
            value_of(x.type.numel) for x in operands
        )
        if isinstance(result, Factored):
            if batch_of(result.modes):
                factored[output] = result
            is_sum = is_sum and not result.is_squared
            result = result.formed() if is_sum else output
        emitted.append(Equation(p.copy, (result,), (output,), {}, equation.origin) if is_sum else equation)
        self._replacements[equation] = emitted
        family = self._family_of[output] = self._joined(operands)
        family.written.append(equation)
        family.reordered += emitted
        family.has_sums |= is_sum

    def _joined(self, values: Sequence[Atom]) -> _Family:
        families = sorted({self._family_of[x]: None for x in values}, key=lambda family: -len(family.written))
        largest, *others = families or [_Family()]
        for other in others:
            largest.written += other.written
            largest.reordered += other.reordered
            largest.has_sums |= other.has_sums
            self._family_of.update((equation.outputs[0], largest) for equation in other.written)
        return largest

    def cheapest(self) -> Program | None:
        """None if nothing gains."""
        program, families = self._program, {x for x in self._family_of.values() if x.has_sums}
        if families and program.symbols:
            program.symbols.assume_scale(_RANGE)
        needed: set[Atom] = set(program.outputs)
        for equation in program.equations if families else ():
            own = self._family_of[equation.outputs[0]] if equation in self._replacements else None
            needed.update(x for x in equation.operands if self._family_of.get(x) is not own)
        chosen = {equation for family in families if family.gains(needed) for equation in family.written}
        if not chosen:
            return None
        equations = [
            new for e in program.equations for new in (self._replacements[e] if e in chosen else [e])
        ]
        return checked(program.replace(equations=equations).pruned())


def reorder_contractions(program: Program, _: Sequence[Strides]) -> Program:
    """A rewrite for any target. It comes first, while products and convolutions are as the transforms left them."""
    analysis = _Analysis(program)
    if analysis.concatenations:
        analysis = _Analysis(simplify(distributed(program, analysis.concatenations), fuses=True))
    return analysis.cheapest() or program
