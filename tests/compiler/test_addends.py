"""Sums that a product takes in."""

import pytest
import torch

import functrace as ft
from functrace.backends.cpu import matmul
from functrace.compiler import addends
from tests.support.eager import assert_same
from tests.support.programs import normal

CASES = {
    "bias": (lambda x, w, b: x @ w + b, 1),
    "bias before a product": (lambda x, w, b: (b + x @ w) @ w.T, 1),
    "bias before a kernel": (lambda x, w, b: torch.relu(x @ w + b), 0),
    "bias of a column": (lambda x, w, b: x @ w + x[..., :1], 0),
    "bias of a stack": (lambda x, w, b: x @ w.expand(len(x), -1, -1).clone() + b, 1),
    "three products": (lambda x, w, b: torch.relu(x @ w + x.sin() @ w + x @ w.cos()), 2),
    "product that is used again": (lambda x, w, b: ((y := x @ w) + b, y), 0),
    "product added to itself": (lambda x, w, b: (y := x @ w) + y, 0),
}


@pytest.fixture(autouse=True)
def _any_size_is_worth_it(monkeypatch):
    monkeypatch.setattr(addends, "_MIN_BYTES", 0)
    ft.clear_caches()
    yield
    ft.clear_caches()


def joined(f, *args):
    return str(ft.explain(f, *args, backend="cpu")).count("add_matmul")


@pytest.mark.parametrize("is_native", [True, False])
@pytest.mark.parametrize("name", CASES)
def test_sums_join_products_where_that_spares_a_pass(name, is_native, monkeypatch):
    monkeypatch.setattr(matmul, "_is_quicker", lambda *_: is_native)
    (f, count), w, b = CASES[name], normal(330, 37, seed=1), normal(37, seed=2)
    assert joined(f, normal(2, 19, 330), w, b) == count
    jitted = ft.jit(f, backend="cpu")
    for rows in (19, 23, 1):
        x = normal(2, rows, 330)
        assert_same(jitted(x, w, b), f(x, w, b))


def test_the_gradient_of_a_shared_weight_takes_no_buffer_for_each_use():
    def loss(w, h):
        for _ in range(12):
            h = torch.tanh(torch.nn.functional.linear(h, w))
        return h.sum()

    w, h = normal(200, 200) / 14, normal(2, 200)
    assert ft.explain(ft.grad(loss), w, h, backend="cpu").peak_bytes < 4 * w.nbytes
    assert_same(ft.jit(ft.grad(loss), backend="cpu")(w, h), torch.func.grad(loss)(w, h))
