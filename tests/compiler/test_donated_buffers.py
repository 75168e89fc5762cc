"""Which donated inputs a plan overwrites. A wrong choice is a race, so these look at the plan and run nothing."""

import pytest
import torch

from functrace import backends
from functrace import primitives as p
from functrace.compiler.donation import reused_arguments
from tests.support.programs import program_of

LARGE, NUMBER = torch.ones(400, 250), torch.ones(())


def overwritten(body, *inputs):
    """For each launch, the positions of the inputs that it both reads and overwrites, when all are donated."""
    plan = backends.plan_for(program_of(body, inputs), [x.stride() for x in inputs], "cpu", None)
    reused = reused_arguments(plan, range(len(inputs)))
    return [
        sorted(plan.program.inputs.index(reused[y]) for y in step.writes if reused.get(y) in step.reads)
        for step in plan.steps
    ]


def test_a_broadcast_operand_is_not_overwritten_by_the_kernel_that_shares_it():
    def step(x, t):
        t = t + 1
        return x - x / p.broadcast_to(t, x.shape), t

    assert overwritten(step, LARGE, NUMBER) == [[0]]


def test_a_number_is_overwritten_by_a_kernel_of_its_own():
    assert overwritten(lambda t: t + 1, NUMBER) == [[0]]


@pytest.mark.parametrize("view", [p.transposed, lambda x: p.flip(x, [0])])
def test_an_operand_that_is_read_in_another_order_is_not_overwritten(view):
    assert overwritten(lambda x: x + view(x), torch.ones(300, 300)) == [[]]
