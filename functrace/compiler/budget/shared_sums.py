"""The gradient of a weight with several uses is a sum of products, which a loop can add up in one place."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from functrace import primitives as p
from functrace.ir import Atom, Equation, Program
from functrace.ir.types import HALF


def private_additions(program: Program) -> list[Equation]:
    """Those whose operands nothing else reads. A sum in half precision rounds each term, so it is left as it is."""
    uses = program.uses()
    return [
        e
        for e in program.equations
        if e.primitive is p.add and e.outputs[0].dtype not in HALF and all(uses[x] == 1 for x in e.operands)
    ]


def product_terms(program: Program, sums: Collection[Atom]) -> set[Atom]:
    """The terms, and the partial sums, of those of `sums` that add up nothing but products."""
    terms: dict[Atom, list[Atom]] = {e.outputs[0]: [] for e in program.equations if e.primitive is p.matmul_p}
    for addition in private_additions(program):
        x, y = addition.operands
        if x in terms and y in terms:
            fewer, more = sorted((terms.pop(x), terms.pop(y)), key=len)
            more += *fewer, x, y
            terms[addition.outputs[0]] = more
    return {term for total in sums for term in terms.get(total, ())}


def totals_of(additions: list[Equation], loop_of: Mapping[Atom, int]) -> dict[Atom, Atom]:
    """For each value that is only added to others that the same loop sums up, what they all add up to."""
    loop_of, joined = dict(loop_of), []
    for addition in additions:
        x, y = addition.operands
        if x in loop_of and loop_of[x] == loop_of.get(y):
            loop_of[addition.outputs[0]] = loop_of[x]
            joined.append(addition)
    totals: dict[Atom, Atom] = {}
    for addition in reversed(joined):
        (result,) = addition.outputs
        totals.update(dict.fromkeys(addition.operands, totals.get(result, result)))
    return totals
