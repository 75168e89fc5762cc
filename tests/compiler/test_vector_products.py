"""Products of a vector and a matrix whose rows or columns are short."""

import pytest
import torch

import functrace as ft
from tests.support.eager import assert_same
from tests.support.other_sizes import further_traces
from tests.support.programs import normal


def both_ways(matrix, v, bias):
    y = torch.addmv(bias, matrix, v)
    return y, y.tanh() @ matrix, matrix.T.contiguous().T @ v, matrix[:, 1:] @ v[1:]


@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.float64, marks=pytest.mark.sweep)], ids=str
)
def test_every_width_up_to_four_vectors(dtype):
    def f(cases):
        return [both_ways(*case) for case in cases]

    shapes = [(203, 3), (3, 203), *((1043 if width == 9 else 75, width) for width in (9, 16, 25, 33))]
    cases = [[normal(*shape, dtype=dtype) / 4 for shape in ((m, k), (k,), (m,))] for m, k in shapes]
    cases[2][0][5, 8], cases[4][0][74, 20] = torch.inf, torch.nan
    assert_same(ft.jit(f, backend="cpu")(cases), f(cases))


def test_a_narrow_linear_model_needs_no_product():
    x = torch.ones(1000, 4)
    report = ft.explain(ft.grad(lambda w: (x @ w).tanh().sum()), torch.ones(4), backend="cpu")
    assert len(report.kernels) == 1 and not report.torch_calls


@pytest.mark.parametrize("width", [4, 12])
def test_any_number_of_rows(width):
    def f(x, w):
        return (x @ w).tanh() @ x

    assert further_traces(f, lambda n, m: (normal(10 * n, width), normal(width)), "cpu") == 0
