"""The part of a program that a budget is about."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from functrace import primitives as p
from functrace.compiler.kinds import through_views
from functrace.ir import Atom, Equation, Program, Region


class Scope(NamedTuple):
    """The equations of `region`, or all. With `counts_all`, the others stay as they are but their memory counts."""

    region: Region | None = None
    counts_all: bool = True

    def covers(self, equation: Equation) -> bool:
        return self.region is None or self.region in equation.origin.regions

    def others(self, program: Program) -> list[Equation]:
        """The equations outside the scope that compute anything."""
        return [
            equation
            for equation in program.equations
            if not (self.covers(equation) or equation.primitive.view or equation.primitive is p.materialize)
        ]

    def counted(self, program: Program) -> Callable[[Atom], bool]:
        """Whether a value is the scope's own: neither made outside it, nor one of its results."""
        if self.counts_all:
            return lambda _: True
        producers = program.producers()
        foreign = {
            through_views(x, producers)[0] for e in self.others(program) for x in (*e.operands, *e.outputs)
        }
        return lambda atom: atom not in foreign

    def split_regions(self, equation: Equation) -> tuple[tuple[Region, ...], tuple[Region, ...]]:
        """A covered equation's regions down to the scope's own, and those inside that."""
        regions = equation.origin.regions
        depth = 0 if self.region is None else regions.index(self.region) + 1
        return regions[:depth], regions[depth:]
