import pytest
import torch

from functrace import primitives as p
from functrace.ir import Equation, Origin, Program, TensorType, Var
from functrace.ir.checker import InvalidProgram, check_program

SINGLE, DOUBLE = TensorType((2,), torch.float32), TensorType((2,), torch.float64)
x, y, wide = Var(SINGLE), Var(SINGLE), Var(DOUBLE)


def equation(primitive, operands, output):
    return Equation(primitive, operands, (output,), {}, Origin())


@pytest.mark.parametrize(
    ("program", "problem"),
    [
        (Program([x], [], [y]), "not defined"),
        (Program([x], [equation(p.add, (x, y), y)], [y]), "not defined"),
        (Program([x], [equation(p.sin, (x,), x)], [x]), "new variable"),
        (Program([x, wide], [equation(p.add, (x, wide), y)], [y]), "one type"),
        (Program([x], [equation(p.sin, (x,), wide)], [wide]), "but gives"),
    ],
)
def test_malformed_programs_are_rejected(program, problem):
    with pytest.raises(InvalidProgram, match=problem):
        check_program(program)
