"""Forward-mode differentiation."""

from collections.abc import Collection, Sequence

from functrace import primitives as p
from functrace.errors import UnsupportedError
from functrace.ir import Atom, Equation, Program, build_program, current_builder, replay
from functrace.ir.builder import expansion
from functrace.ir.checker import checked
from functrace.ir.origin import located
from functrace.ir.types import INEXACT
from functrace.primitives.rules import Tangent, dense
from functrace.transforms.flags import parts, place, select
from functrace.transforms.gates import emit_gated


def push_forward(
    program: Program,
    primals: Sequence[Atom],
    tangents: Sequence[Tangent],
    reverse: bool = False,
    split: bool = False,
    distinct: Collection[Atom] = (),
    is_body: bool = False,
) -> tuple[list[Atom], list[Tangent]]:
    """Emit `program` and its directional derivative.

    `split` says that the two are going to be separated, and `reverse` that the derivative is then transposed.
    The `distinct` values get tangents of their own, even where a rule passes an operand's on.
    A body's derivatives get their gates along with those of its loop or branch.
    """
    if not is_body and any(equation.layout for equation in program.equations):

        def emit(seeds: Sequence[Tangent]) -> list[Tangent]:
            outputs, d_outputs = push_forward(program, primals, seeds, reverse, split, distinct, is_body=True)
            return [*outputs, *d_outputs]

        outputs, d_outputs = parts(emit_gated(emit, tangents, joint=not split), len(program.outputs))
        return list(filter(None, outputs)), d_outputs
    builder = current_builder()
    outer = builder.origin
    value_of: dict[Atom, Atom] = dict(zip(program.inputs, primals, strict=True))
    tangent_of: dict[Atom, Tangent] = dict(zip(program.inputs, tangents, strict=True))
    for equation in program.equations:
        builder.origin = equation.origin
        operands = [value_of.get(operand, operand) for operand in equation.operands]
        incoming = [tangent_of.get(operand) for operand in equation.operands]
        results, outgoing = _differentiate(equation, operands, incoming, reverse, split or reverse)
        if distinct:
            pairs = zip(equation.outputs, outgoing, strict=True)
            outgoing = [p.copy(tangent) if tangent and x in distinct else tangent for x, tangent in pairs]
        value_of.update(zip(equation.outputs, results, strict=True))
        tangent_of.update(zip(equation.outputs, outgoing, strict=True))
    builder.origin = outer
    return [value_of.get(x, x) for x in program.outputs], [tangent_of.get(x) for x in program.outputs]


def _differentiate(
    equation: Equation, operands: list[Atom], tangents: list[Tangent], reverse: bool, split: bool
) -> tuple[Sequence[Atom], Sequence[Tangent]]:
    primitive, params = equation.primitive, equation.params
    if not any(tangents) or not any(output.dtype in INEXACT for output in equation.outputs):
        return replay(equation, operands), [None] * len(equation.outputs)
    if split and primitive.split_jvp:
        return primitive.split_jvp(tangents, operands, reverse, **params)
    if primitive.joint_jvp:
        return primitive.joint_jvp(tangents, operands, reverse, **params)
    if primitive.jvp:
        results = replay(equation, operands)
        result = primitive.unlisted(results)
        return results, primitive.listed(primitive.jvp(tangents, operands, result, **params))
    if primitive.expand:
        return push_forward(expansion(equation), operands, tangents, reverse, split)
    raise UnsupportedError(located(f"{primitive.name} has no derivative.", equation.origin.location))


def jvp_program(program: Program, active: Sequence[bool], wanted: Sequence[bool]) -> Program:
    """(inputs, tangents of the active ones) -> (tangents of the `wanted` outputs, then all outputs)."""
    types = program.input_types

    def body(*inputs: Atom) -> list[Atom]:
        primals, seeds = parts(inputs, len(types))
        outputs, tangents = push_forward(program, primals, place(seeds, active))
        return select(map(dense, tangents, outputs), wanted) + outputs

    return checked(build_program(types + select(types, active), body, f"jvp_{program.name}"))
