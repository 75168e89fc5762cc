"""The forward Laplacian of every primitive, against two JVPs along each input."""

import pytest
import torch

from functrace import primitives as p
from functrace.ir import inline
from functrace.ir.evaluate import evaluate
from functrace.transforms.jvp import jvp_program
from functrace.transforms.laplacian import laplacian_program
from tests.primitives.test_rules import CASES, directions, inexact
from tests.support.eager import assert_same
from tests.support.programs import program_of


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_every_primitive(case):
    """Each operand moves along a surface, so that it arrives with a Jacobian and a Laplacian."""
    inner, flags = program_of(case.body, case.inputs), inexact(case.inputs)
    slopes = [directions(case.inputs, seed) for seed in (10, 20, 30)]
    constants = [*case.inputs, *(x for three in zip(*slopes, strict=True) for x in three)]

    def body(t, *atoms):
        a, b = (p.reshape(x, ()) for x in p.split(t, 0, [1, 1]))
        weights, given, operands = [a, b, a * a - 3 * b * b], iter(atoms[len(flags) :]), []
        for x, flag in zip(atoms, flags, strict=False):
            for weight in weights * flag:
                x = x + p.broadcast_to(p.convert(weight, x.dtype), x.shape) * next(given)
            operands.append(x)
        return [y for y, flag in zip(inline(inner, operands), inexact(inner.outputs), strict=True) if flag]

    inputs = [torch.zeros(2, dtype=torch.float64), *constants]
    program = program_of(body, inputs)
    active, count = (True, *[False] * len(constants)), len(program.outputs)
    once = jvp_program(program, active, [True] * count)
    twice = jvp_program(once, (*active, False), [True] * count + [False] * count)
    along = [evaluate(twice, [*inputs, v, v]) for v in torch.eye(2, dtype=torch.float64)]
    expected = []
    for i in range(count):
        expected += [torch.stack([x[count + i] for x in along], -1), along[0][i] + along[1][i]]
    found = evaluate(laplacian_program(program, active, (True,) * count), inputs)
    assert_same(found, expected + along[0][2 * count :])
