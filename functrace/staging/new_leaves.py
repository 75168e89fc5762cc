"""Results whose history starts at a leaf of autograd that the function made, and did not hand out."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from functrace import primitives as p
from functrace import torch_internals
from functrace.ir import Atom, Builder, Equation, building
from functrace.ir.types import INEXACT
from functrace.tracing.trace import Trace


def give_leaves_a_source(trace: Trace, results: Sequence[Atom]) -> None:
    """Have each leaf that `results` depend on take its derivative from an operand that requires grad."""
    equations, needed = trace.builder.equations, set(results)
    leaves = {leaf for made in trace.made_leaves.values() for leaf in made}
    rewritten: list[Equation] = []
    for equation in reversed(equations):
        reached = [x for x in equation.outputs if x in needed and x.dtype in INEXACT]
        # A leaf that has been stored already has its derivative from the real tensor.
        if reached and reached[0] in leaves and not equation.primitive.detached_operands:
            (leaf,) = reached
            with torch_internals.untraced():
                source = torch.zeros((), dtype=leaf.dtype, device=leaf.device, requires_grad=True)
            with building(Builder(equation.origin)) as builder:
                p.reroute(equation.operands[0], p.broadcast_to(trace.constant(source), leaf.shape), True)
            *before, last = builder.equations
            rewritten += [last.replace(outputs=reached), *reversed(before)]
            continue
        rewritten.append(equation)
        if reached:
            needed.update(equation.differentiable_operands)
    equations[:] = reversed(rewritten)
