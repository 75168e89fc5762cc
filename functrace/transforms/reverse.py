"""Reverse-mode differentiation: linearize, then transpose.

Cotangents follow torch's convention for complex numbers, so they are conjugated on both sides of the
transposition.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from functrace import primitives as p
from functrace.ir import (
    Atom,
    Equation,
    Origin,
    Program,
    build_program,
    current_builder,
    full_like,
    inline,
    replay,
)
from functrace.ir.checker import checked
from functrace.primitives.rules import Linear, Tangent, dense
from functrace.transforms.flags import merged, parts, place, present, reject, select
from functrace.transforms.linearize import Linearized, linearize
from functrace.transforms.transpose import pull_back


class Pullback(NamedTuple):
    """A program that returns only the gradients that are `nonzero`, of one per active input."""

    program: Program
    nonzero: tuple[bool, ...]


def _conjugated(values: Sequence[Tangent]) -> list[Tangent]:
    return [None if value is None else p.conj(value) for value in values]


def emit_pullback(
    linearized: Linearized, residuals: Sequence[Atom], cotangents: Sequence[Tangent]
) -> list[Tangent]:
    """The gradient of each active input, from a cotangent for each output."""
    tangent = linearized.tangent
    linear = [Linear(var.type) for var in tangent.inputs[len(residuals) :]]
    reaching = select(cotangents, linearized.nonzero)
    return _conjugated(pull_back(tangent, [*residuals, *linear], _conjugated(reaching))[len(residuals) :])


def emit_primal(
    linearized: Linearized, inputs: Sequence[Atom], known: Mapping[Atom, Atom] | None = None
) -> tuple[list[Atom], list[Atom]]:
    """The outputs and the residuals. `known` has values to take in place of some of the primal's variables."""

    def emit(equation: Equation, operands: list[Atom]) -> Sequence[Atom]:
        # The backward half of an inner gradient is part of the forward half of this one.
        current_builder().origin = Origin(equation.origin.location, equation.origin.regions)
        results = replay(equation, operands)
        return [known.get(x, y) for x, y in zip(equation.outputs, results, strict=True)] if known else results

    results = inline(linearized.primal, inputs, emit)
    return results[: len(linearized.nonzero)], results[len(linearized.nonzero) :]


def grad_program(program: Program, active: Sequence[bool], keep_value: bool) -> Program:
    """inputs -> (gradients of the first output, then the outputs; the first only if `keep_value`)."""
    linearized = linearize(program, active)

    def body(*inputs: Atom) -> list[Atom]:
        (value, *others), residuals = emit_primal(linearized, inputs)
        gradients = emit_pullback(linearized, residuals, [full_like(value, 1), *[None] * len(others)])
        return [*map(dense, gradients, select(inputs, active)), *[value] * keep_value, *others]

    return checked(build_program(program.input_types, body, f"grad_{program.name}"))


def pullback_program(linearized: Linearized, given: Sequence[bool]) -> Pullback:
    """(residuals, cotangents of the `given` outputs) -> gradients."""
    primal = linearized.primal
    leading = primal.output_types[len(given) :]
    nonzero: list[bool] = []

    def body(*inputs: Atom) -> list[Atom]:
        residuals, cotangents = parts(inputs, len(leading))
        gradients = emit_pullback(linearized, residuals, place(cotangents, given))
        nonzero.extend(present(gradients))
        return [gradient for gradient in gradients if gradient is not None]

    program = build_program(leading + select(primal.output_types, given), body, f"pullback_{primal.name}")
    return Pullback(checked(program), tuple(nonzero))


def transposed_program(program: Program, linear: Sequence[bool]) -> Program:
    """(the other inputs, a cotangent per output) -> a cotangent per linear input, with no conjugation."""
    fixed_types = reject(program.input_types, linear)

    def body(*inputs: Atom) -> list[Atom]:
        fixed, cotangents = parts(inputs, len(fixed_types))
        operands = merged(map(Linear, select(program.input_types, linear)), fixed, linear)
        return select(map(dense, pull_back(program, operands, cotangents), operands), linear)

    return checked(build_program(fixed_types + program.output_types, body, f"transposed_{program.name}"))
