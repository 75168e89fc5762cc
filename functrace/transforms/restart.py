"""Running a program a second time, as a backward pass that starts from the operands does, without communicating."""

from typing import NamedTuple

from functrace import primitives as p
from functrace.errors import UnsupportedError
from functrace.ir import Atom, Effect, Equation, Program, Var, zeros
from functrace.ir.origin import located


class Restart(NamedTuple):
    """`first` also returns what its collectives and callbacks gave, and `again` takes that after the operands.

    `again` is only for its derivative: its results are zeros where they came straight from a collective.
    """

    first: Program
    again: Program


def is_recorded(equation: Equation) -> bool:
    """A collective, or a call of the user's Python code."""
    return equation.primitive is p.collective_p or (
        equation.effects == {Effect.IO} and not equation.primitive.nests
    )


def restartable(program: Program) -> Restart:
    if Effect.IO not in program.effects or not any(map(is_recorded, program.equations)):
        return Restart(program, program)
    kept = [equation for equation in program.equations if not is_recorded(equation)]
    read = {x for equation in kept if equation.primitive is not p.collected_p for x in equation.operands}
    for equation in reversed(kept):
        if equation.primitive is p.collected_p:
            count = len(equation.outputs)
            read.update(x for x, y in zip(equation.operands, equation.outputs, strict=False) if y in read)
            read.update(equation.operands[count:])
    received = [x for e in program.equations if is_recorded(e) for x in e.outputs]
    records: list[Var] = [x for x in received if x in read]
    blanks: dict[Atom, Atom] = {x: zeros(x.type) for x in received if x not in read}

    def blanked(atoms: tuple[Atom, ...]) -> tuple[Atom, ...]:
        return tuple([blanks.get(atom, atom) for atom in atoms])

    equations = [e.replace(operands=blanked(e.operands)) for e in kept]
    return Restart(
        program.replace(outputs=[*program.outputs, *records]),
        Program([*program.inputs, *records], equations, blanked(program.outputs), program.name),
    )


def require_no_collectives(again: Program) -> None:
    """What a loop, a branch or a custom rule received is not recorded."""
    for equation in again.equations if Effect.COLLECTIVE in again.effects else ():
        if Effect.COLLECTIVE in equation.effects:
            message = (
                "torch.autograd would have to run this again to differentiate a derivative, "
                f"and so repeat the collectives inside {equation.primitive.name}."
            )
            advice = "Take the outer derivative with functrace.grad or functrace.vjp too."
            raise UnsupportedError(located(message, equation.origin.location, advice))
