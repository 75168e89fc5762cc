"""A tiny branch with no effects becomes a `where` in the kernel around it."""

import pytest
import torch

import functrace as ft
from tests.support.eager import assert_same


def test_the_other_branch_reaches_no_result_and_no_gradient():
    f = ft.value_and_grad(lambda x: ft.cond(x.sum() > 0, torch.sqrt, torch.sin, x).sum())
    x = torch.tensor([-2.0, 0.0])
    assert not ft.explain(f, x, backend="cpu").torch_calls
    assert_same(ft.jit(f, backend="cpu")(x), (x.sin().sum(), x.cos()))
    assert_same(ft.jit(f, backend="cpu")(x + 3), ((x + 3).sqrt().sum(), 0.5 / (x + 3).sqrt()))


def test_a_branch_that_can_fail_runs_only_when_it_is_taken():
    f = ft.jit(lambda a, b: ft.cond(a > 0, lambda: a // b, lambda: a), backend="cpu")
    assert f(torch.tensor(-1), torch.tensor(0)) == -1
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        f(torch.tensor(1), torch.tensor(0))
