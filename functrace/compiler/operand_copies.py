"""Copies for the primitives that work in one layout: of operands that have another, and of results that need one."""

from __future__ import annotations

from collections.abc import Sequence

from functrace import primitives as p
from functrace.compiler.kinds import is_computed_by_readers, is_fusible, through_views
from functrace.compiler.layouts import Place, place_of_view, preferred_strides, result_strides
from functrace.ir import Atom, Equation, Program, Var
from functrace.ir.strides import Strides, same_strides


def with_operands_copied(
    program: Program, input_strides: Sequence[Strides], results: Sequence[Strides | None], device_type: str
) -> Program:
    """A kernel writes a value with the strides that its readers prefer, so most operands need no copy."""
    if not any(equation.primitive.takes_strides for equation in program.equations):
        return program
    producers, preferred = program.producers(), preferred_strides(program, results)
    given: dict[Atom, Strides] = dict(zip(program.inputs, input_strides, strict=True))

    def stored_as(source: Atom) -> list[Strides | None]:
        """Each layout that the value may get. None is one that is not known yet."""
        made = producers.get(source)
        if made is None or is_computed_by_readers(made):
            return [given.get(source)]
        as_call = result_strides(made)[made.outputs.index(source)]
        if not is_fusible(made, device_type):
            return [as_call]
        # Pieces that join no kernel are copied by a call.
        return [preferred.get(source), *[as_call] * bool(made.primitive.copies)]

    def suits(equation: Equation, index: int) -> bool:
        source, chain = through_views(equation.operands[index], producers)
        for strides in stored_as(source):
            place = Place(source, strides) if strides is not None and isinstance(source, Var) else None
            for view in reversed(chain):
                place = place_of_view(view, place) if place and view.primitive.aliases else None
            if place is None or not equation.primitive.takes_strides(equation, index, place.strides):  # type: ignore[misc]
                return False
        return True

    equations: list[Equation] = []
    copies: dict[tuple[Atom, Strides], Var] = {}
    for equation in program.equations:
        primitive, operands = equation.primitive, list(equation.operands)
        wanted = (
            primitive.operand_strides(equation)
            if primitive.takes_strides and primitive.operand_strides
            else {}
        )
        for index, operand in enumerate(operands):
            if operand in wanted and not suits(equation, index):
                key = operand, wanted[operand]
                if key not in copies:
                    copies[key] = Var(operand.type)
                    equations.append(Equation(p.materialize, (operand,), (copies[key],), {}, equation.origin))
                operands[index] = copies[key]
        equations.append(equation.replace(operands=operands) if wanted else equation)
    outputs = list(program.outputs)
    for position, (output, strides) in enumerate(zip(outputs, results, strict=True)):
        made = producers.get(output)
        if made is None or strides is None or not made.primitive.takes_strides:
            continue
        if not same_strides(output.shape, strides, result_strides(made)[made.outputs.index(output)]):
            outputs[position] = copy = Var(output.type)
            equations.append(Equation(p.materialize, (output,), (copy,), {}, made.origin))
    return program.replace(equations=equations, outputs=outputs)
