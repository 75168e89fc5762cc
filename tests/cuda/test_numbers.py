"""A Python number that stands for a tensor takes that tensor's device."""

import optree
import pytest
import torch

import functrace as ft
from tests.support.eager import assert_same

CALLS = {
    "first branch": lambda x: ft.cond(x[0] > 1, lambda: -1.0, lambda: x.sum()),
    "second branch": lambda x: ft.cond(x[0] > 1, lambda: x.sum(), lambda: -1.0),
    "first carry": lambda x: ft.scan(lambda total, row: (total + row, total), 0.0, x),
    "next carry": lambda x: ft.scan(lambda total, row: (2.0, total * row), x[0], x),
    "cotangent": lambda x: ft.vjp(lambda x: x.square().sum(), x)[1](2.0),
    "tangent": lambda x: ft.jvp(lambda scale: scale * x, (x[0],), (2.0,)),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("transform", [lambda f: f, ft.jit], ids=["plain", "jit"])
def test_a_number_in_place_of_a_tensor(name, transform, gpu):
    f, x = CALLS[name], torch.arange(3.0)
    assert_same(transform(f)(x.cuda()), optree.tree_map(torch.Tensor.cuda, f(x)))
