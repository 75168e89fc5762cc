import torch

from functrace import primitives as p
from functrace.compiler.simplify import simplify
from functrace.ir import Literal, full_like
from tests.support.programs import program_of

X = torch.ones(2, 3)


def simplified(body, *inputs):
    return simplify(program_of(body, inputs or [X]))


def names(program):
    return [equation.primitive.name for equation in program.equations]


def test_common_subexpressions_are_merged():
    assert names(simplified(lambda x: p.sin(x) * p.sin(p.copy(x)))) == ["sin", "mul"]


def test_constants_are_folded_in_their_dtype():
    (result,) = simplified(lambda x: p.convert(full_like(x, 0.1) * 3.0, torch.float16)).outputs
    assert isinstance(result, Literal) and result.value == (torch.tensor(0.1) * 3).half().item()


def test_identities_that_hold_for_every_value_are_used():
    assert names(simplified(lambda x: p.neg(-(x * 1.0)) / 1.0 - 0.0 + -0.0)) == []


def test_identities_that_fail_for_some_value_are_not():
    assert names(simplified(lambda x: [x + 0.0, x * 0.0, x - x, x / x])) == ["add", "mul", "sub", "div"]
    assert (
        names(simplified(lambda x: p.convert(p.convert(x, torch.float16), torch.float32))) == ["convert"] * 2
    )


def test_work_on_broadcasts_is_done_once():
    program = simplified(lambda row: p.exp(p.broadcast_in_dim(row, (100, 3), [1])) * 2.0, torch.ones(3))
    assert [(e.primitive.name, e.outputs[0].shape) for e in program.equations] == [
        ("exp", (3,)),
        ("mul", (3,)),
        ("broadcast", (100, 3)),
    ]


def test_effects_are_neither_dropped_nor_merged():
    def body(x):
        for _ in range(2):
            p.check(x, x > 0, ValueError, "not positive")
            p.draw(torch.Tensor.normal_, x.type)
        return x

    assert names(simplified(body)) == ["lt", "check", "draw", "check", "draw"]


def test_a_fence_keeps_a_recomputation_apart():
    assert (
        names(simplified(lambda x: p.sin(x) * p.sin(p.optimization_barrier(x, level=(0,))))).count("sin") == 2
    )
