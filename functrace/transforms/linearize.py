"""Splitting a JVP into the primal computation and a linear map of the tangents."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from functrace.ir import Atom, Builder, Equation, Program, Var, building
from functrace.ir.checker import checked
from functrace.ir.program import dependents, live_equations
from functrace.primitives.rules import Tangent
from functrace.transforms.jvp import push_forward
from functrace.transforms.remat import recompute_regions


class Linearized(NamedTuple):
    """A program and its derivative at a point.

    primal    inputs -> outputs, then residuals
    tangent   residuals, then the tangents of the active inputs -> the tangents that are `nonzero`.
              It also holds the non-linear work that only it needs, such as the cosine for a sine.
    nonzero   for each output, whether it has a tangent
    """

    primal: Program
    tangent: Program
    nonzero: tuple[bool, ...]

    @property
    def residual_count(self) -> int:
        return len(self.primal.outputs) - len(self.nonzero)


def linearize(
    program: Program,
    active: Sequence[bool],
    reverse: bool = True,
    distinct: Collection[Atom] = (),
    is_body: bool = False,
) -> Linearized:
    inputs = [Var(type) for type in program.input_types]
    seeds = [Var(var.type) if flag else None for var, flag in zip(inputs, active, strict=True)]
    with building(Builder()) as builder:
        outputs, tangents = push_forward(
            program, inputs, seeds, reverse, split=True, distinct=distinct, is_body=is_body
        )
    return split_tangents(program.name, inputs, seeds, builder.equations, outputs, tangents)


def split_tangents(
    name: str,
    inputs: Sequence[Var],
    seeds: Sequence[Var | None],
    equations: Sequence[Equation],
    outputs: Sequence[Atom],
    tangents: Sequence[Tangent],
) -> Linearized:
    linear_inputs = [seed for seed in seeds if seed is not None]
    linear = dependents(equations, linear_inputs)
    primal = live_equations([e for e in equations if linear.isdisjoint(e.operands)], outputs)
    in_primal = set(primal)
    # A rule may return a constant for a tangent. In a linear map, that can only be zero.
    nonzero = tuple(tangent in linear for tangent in tangents)
    results = [tangent for tangent in tangents if tangent is not None and tangent in linear]
    rest = live_equations([e for e in equations if e not in in_primal], results)
    primal, rest = recompute_regions(inputs, primal, rest)
    return join_halves(name, inputs, primal, outputs, linear_inputs, rest, results, nonzero)


def join_halves(
    name: str,
    inputs: Sequence[Var],
    primal: Sequence[Equation],
    outputs: Sequence[Atom],
    linear_inputs: Sequence[Var],
    rest: Sequence[Equation],
    results: Sequence[Atom],
    nonzero: tuple[bool, ...],
) -> Linearized:
    """Close two lists of equations into programs. What `rest` reads from `primal` becomes the residuals."""
    own = {*linear_inputs, *(var for equation in rest for var in equation.outputs)}
    residuals = list({var: None for equation in rest for var in equation.variables if var not in own})
    return Linearized(
        checked(Program(inputs, primal, [*outputs, *residuals], name)),
        checked(Program([*residuals, *linear_inputs], rest, results, f"linear_{name}")),
        nonzero,
    )
