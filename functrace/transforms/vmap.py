"""Batching. A batched value carries the batch in dimension 0."""

from collections.abc import Sequence

from functrace.errors import UnsupportedError
from functrace.ir import Atom, Effect, Equation, Program, inline, replay
from functrace.ir.builder import expansion
from functrace.ir.origin import located
from functrace.primitives.rules import Batching


def is_batched(value: Atom, original: Atom) -> bool:
    return value.ndim > original.ndim


def emit_batched(program: Program, operands: Sequence[Atom], batching: Batching) -> list[Atom]:
    """Emit `program` over a batch. Operands and results are batched if they have one dimension more."""

    def emit(equation: Equation, values: list[Atom]) -> Sequence[Atom]:
        primitive = equation.primitive
        batched = list(map(is_batched, values, equation.operands))
        if not any(batched) and Effect.RANDOM not in equation.effects:
            return replay(equation, values)
        if primitive.batch:
            return primitive.listed(primitive.batch(batching, values, batched, **equation.params))
        if primitive.expand:
            return emit_batched(expansion(equation), values, batching)
        raise UnsupportedError(located(f"vmap cannot batch {primitive.name}.", equation.origin.location))

    return inline(program, operands, emit)
