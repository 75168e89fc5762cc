"""Running a chain of thin products and row kernels a block of rows at a time, so that its values stay in cache.

Hand-written attention is such a chain, and so is a narrow network on a large batch. `chains.py` finds them, and
`loop.py` has the equation that replaces one.
"""

from __future__ import annotations

from functrace.compiler.blocks.chains import Graph, chain_from
from functrace.compiler.blocks.loop import loop_for
from functrace.compiler.budget.tiles import PIECE
from functrace.ir import Program
from functrace.ir.checker import checked


def in_blocks(program: Program, _: object) -> Program:
    """For a simplified program. Under a budget, the search for a plan chooses the pieces instead."""
    if program.name == PIECE or program.budgets:
        return program
    graph, equations = Graph(program), list(program.equations)
    position = 0
    while position < len(equations):
        if chain := chain_from(equations, position, graph):
            loop = loop_for(chain, graph.producers)
            equations[position : chain.end] = [*chain.before, *loop, *chain.after]
            graph.add(loop)
        else:
            position += 1
    if tuple(equations) == program.equations:
        return program
    return checked(program.replace(equations=equations).pruned())
