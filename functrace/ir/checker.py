"""The well-formedness check for programs."""

import os

from functrace.ir.atoms import Atom, Var
from functrace.ir.program import Program
from functrace.ir.types import TypeRuleError

# Tests set this, so that the pass that breaks a program is the one that fails.
CHECK_PASSES = os.environ.get("FUNCTRACE_CHECK_IR") == "1"


class InvalidProgram(AssertionError):
    """A bug in functrace: some pass made a program that is not well formed."""


def check_program(program: Program) -> None:
    """Each variable is defined once and before its uses, and has the type that its primitive infers."""
    defined: set[Atom] = set()

    def define(variables: tuple[Var, ...], where: object) -> None:
        for var in variables:
            if not isinstance(var, Var) or var in defined:
                raise InvalidProgram(f"{where} does not define a new variable: {var}")
            defined.add(var)

    def use(atoms: tuple[Atom, ...], where: object) -> None:
        for atom in atoms:
            if not isinstance(atom, Atom) or (isinstance(atom, Var) and atom not in defined):
                raise InvalidProgram(f"{where} reads {atom}, which is not defined")

    define(program.inputs, "the signature")
    for equation in program.equations:
        primitive = equation.primitive
        use(equation.operands, equation)
        try:
            inferred = primitive.infer(*[atom.type for atom in equation.operands], **equation.params)
        except TypeRuleError as error:
            raise InvalidProgram(f"{equation}: {error}") from error
        if list(primitive.listed(inferred)) != [var.type for var in equation.outputs]:
            raise InvalidProgram(f"{equation} has outputs {equation.outputs}, but gives {inferred}")
        if list(equation.subprograms) != [body.program for body in equation.bodies]:
            raise InvalidProgram(f"{equation} holds other programs than its primitive's bodies")
        for nested in equation.subprograms:
            check_program(nested)
        define(equation.outputs, equation)
    use(program.outputs, "the return")


def checked(program: Program) -> Program:
    """`program`, checked if passes are being checked. Every pass returns through this."""
    if CHECK_PASSES:
        check_program(program)
    return program
