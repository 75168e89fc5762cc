"""Building programs, and copying or rewriting their equations into others."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

from functrace.ir.atoms import Atom, Var
from functrace.ir.program import Builder, Equation, Program, building, current_builder, current_origin
from functrace.ir.types import TensorType


@contextmanager
def collector_paused() -> Iterator[None]:
    """Passes allocate many objects that all survive, and Python's collector would walk them again and again."""
    was_enabled = gc.isenabled()
    try:
        if was_enabled:  # or this thread could undo another's `enable`, for good
            gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()


def build_program(
    input_types: Iterable[TensorType], body: Callable[..., Iterable[Atom]], name: str = "main"
) -> Program:
    """The program that `body(*inputs)` emits, without dead code."""
    inputs = [Var(type) for type in input_types]
    with building(Builder(current_origin())) as builder:
        outputs = tuple(body(*inputs))
    return Program(inputs, builder.equations, outputs, name).pruned()


def outside_regions() -> AbstractContextManager[object]:
    """For making a program that a cache will hand to other callers, who are in other remat regions or in none."""
    origin = current_origin()
    return building(Builder(origin._replace(regions=()))) if origin and origin.regions else nullcontext()


def replay(equation: Equation, operands: Iterable[Atom]) -> tuple[Var, ...]:
    """Emit `equation` again, at the builder's origin, on other operands of the same types."""
    builder = current_builder()
    outputs = tuple([Var(output.type) for output in equation.outputs])
    copy = Equation(equation.primitive, tuple(operands), outputs, equation.params, builder.origin)
    builder.equations.append(copy)
    return outputs


def inline(
    program: Program,
    operands: Sequence[Atom],
    emit: Callable[[Equation, list[Atom]], Sequence[Atom]] = replay,
) -> list[Atom]:
    """Emit `program` applied to `operands`. `emit` may rewrite each equation; it starts at its origin."""
    builder = current_builder()
    outer = builder.origin
    values: dict[Atom, Atom] = dict(zip(program.inputs, operands, strict=True))
    for equation in program.equations:
        builder.origin = equation.origin
        results = emit(equation, [values.get(operand, operand) for operand in equation.operands])
        values.update(zip(equation.outputs, results, strict=True))
    builder.origin = outer
    return [values.get(output, output) for output in program.outputs]


def rewrite(program: Program, emit: Callable[[Equation, list[Atom]], Sequence[Atom]]) -> Program:
    """A new program in which `emit` has replaced each equation."""
    return build_program(program.input_types, lambda *inputs: inline(program, inputs, emit), program.name)


def expansion(equation: Equation) -> Program:
    """An equation's `expand` rule as a program of its operands."""
    primitive = equation.primitive
    expand = primitive.expand
    assert expand is not None, f"{primitive} has no expansion"

    def body(*operands: Atom) -> Sequence[Atom]:
        return primitive.listed(expand(*operands, **equation.params))

    return build_program([operand.type for operand in equation.operands], body, primitive.name)
