"""The reference meaning of a program: its primitives' torch implementations, one at a time."""

from collections.abc import Callable, Iterable, Sequence

import torch

from functrace.ir.atoms import Atom, Literal
from functrace.ir.builder import expansion
from functrace.ir.origin import located
from functrace.ir.program import Equation, Program
from functrace.ir.substitution import evaluated
from functrace.ir.symbols import state
from functrace.ir.types import Number

_WIDEST = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}


class CheckFailure(Exception):
    """Raised by a primitive's `run` when data fails a check. Whoever runs it adds the user's line."""

    def __init__(self, error: type[Exception], message: str) -> None:
        self.error, self.message = error, message

    def at(self, equation: Equation) -> Exception:
        return self.error(located(self.message, equation.origin.location))


class CompiledProgram(Program):
    """A nested program as a backend hands it to a primitive's `run`: `evaluate` calls its compiled form."""

    def __init__(
        self, program: Program, run: Callable[..., list[torch.Tensor]], overwrites: bool = False
    ) -> None:
        """If it `overwrites`, `run` also takes pairs of an operand to write to and the result to leave there."""
        super().__init__(program.inputs, program.equations, program.outputs, program.name)
        self.run, self.overwrites = run, overwrites


def scalar_tensor(value: Number, dtype: torch.dtype) -> torch.Tensor:
    """A 0-dim CPU tensor. Numbers out of range wrap or overflow, as they do in torch's arithmetic."""
    return torch.tensor(value, dtype=_WIDEST[type(value)], device="cpu").to(dtype)


def literal_tensor(literal: Literal) -> torch.Tensor:
    return scalar_tensor(literal.value, literal.dtype).to(literal.device).expand(evaluated(literal.shape))


def run_equations(equations: Iterable[Equation], values: dict[Atom, torch.Tensor]) -> None:
    """Run `equations`, reading their operands from `values` and adding their results to it."""
    for equation in equations:
        primitive = equation.primitive
        operands = [value_of(operand, values) for operand in equation.operands]
        if primitive.run is None:
            results: Sequence[torch.Tensor] = evaluate(expansion(equation), operands)
        else:
            params = evaluated(equation.params) if state.binding else equation.params
            try:
                results = primitive.listed(primitive.run(*operands, **params))
            except CheckFailure as failure:
                raise failure.at(equation) from None
        values.update(zip(equation.outputs, results, strict=True))


def value_of(atom: Atom, values: dict[Atom, torch.Tensor]) -> torch.Tensor:
    return literal_tensor(atom) if isinstance(atom, Literal) else values[atom]


def evaluate(program: Program, operands: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The outputs of `program`. They may share memory with the operands and with each other."""
    if isinstance(program, CompiledProgram):
        return program.run(operands)
    values: dict[Atom, torch.Tensor] = dict(zip(program.inputs, operands, strict=True))
    run_equations(program.equations, values)
    return [value_of(output, values) for output in program.outputs]
