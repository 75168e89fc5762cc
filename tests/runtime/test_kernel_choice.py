"""Outside jit, kernels are compiled only for programs that come back."""

import pytest
import torch

import functrace as ft
from functrace.backends import compilation, selection
from tests.support.eager import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:jit keeps tracing")


@pytest.fixture
def chosen(monkeypatch):
    """The backend of each program that is compiled. All are large enough for kernels, and all run as torch ops."""
    names, choose = [], selection.choose
    monkeypatch.setattr(selection, "_WORTH_COMPILING", 0)
    monkeypatch.setattr(selection.BACKENDS["cpu"], "require", lambda: None)
    monkeypatch.setattr(compilation, "choose", lambda *args: names.append(choose(*args)) or "torch")
    ft.clear_caches()
    yield names
    ft.clear_caches()


def loss(x):
    return x.sin().sum()


# Each gives cos(x), and compiles this many programs.
GRADIENTS = {
    "grad": (lambda x: ft.grad(loss)(x), 1),
    "vjp": (lambda x: ft.vjp(loss, x)[1](torch.ones(()))[0], 2),
    "backward": (lambda x: torch.autograd.grad(ft.remat(loss)(x.requires_grad_()), x)[0], 2),
}


@pytest.mark.parametrize("name", GRADIENTS)
def test_shapes_that_never_return_get_no_kernels_until_one_does(name, chosen):
    gradient, programs = GRADIENTS[name]
    for size in [*range(1, 21), 1, *[30] * 10]:
        assert_same(gradient(torch.ones(size)), torch.ones(size).cos())
    assert chosen == [x for x in ["cpu"] * 8 + ["torch"] * 13 + ["cpu"] for _ in range(programs)]


def test_each_function_has_its_own_count(chosen):
    for size in range(1, 12):
        ft.grad(loss)(torch.ones(size))
    ft.grad(lambda x: x.cos().sum())(torch.ones(3))
    assert chosen[-2:] == ["torch", "cpu"]


def test_a_named_backend_and_a_budget_keep_their_kernels(chosen, monkeypatch):
    for size in range(1, 12):
        ft.grad(ft.remat(loss, budget="1MiB"))(torch.ones(size))
    monkeypatch.setenv("FUNCTRACE_BACKEND", "cpu")
    for size in range(1, 12):
        ft.grad(loss)(torch.ones(size))
    assert chosen == ["cpu"] * 22


def test_a_budget_keeps_its_kernels_when_jit_falls_back(chosen, monkeypatch):
    monkeypatch.setattr(selection, "_WORTH_COMPILING", 1 << 60)
    f = ft.jit(ft.grad(ft.remat(loss, budget="1MiB")), dynamic=False)
    with pytest.warns(RuntimeWarning, match="The plain function runs"):
        for size in range(1, 12):
            assert_same(f(torch.ones(size)), torch.ones(size).cos())
    assert chosen == ["cpu"] * 11
