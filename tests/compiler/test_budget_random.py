"""Random graphs under random budgets. The IR checker runs on every program that the search makes."""

import random

import pytest
import torch
import torch.nn.functional as F

import functrace as ft
from functrace.compiler.budget import costs
from functrace.ir.checker import check_program
from tests.support.budgets import minimum_budget, unlimited_peak
from tests.support.eager import assert_same, seeded

ROWS, WIDTH = 132, 48


def swap_halves(x):
    left, right = x.chunk(2, 1)
    return torch.cat([right * left.cos(), left], 1)


def recur(x, w):
    return ft.scan(lambda h, row: (torch.tanh(h @ w + row), h), x[:11], x.view(12, 11, WIDTH))[1].flatten(
        0, 1
    )


BY_ROWS = [
    lambda x, y, w: torch.tanh(x @ w),
    lambda x, y, w: F.gelu(F.linear(x, w, w[0])) + y,
    lambda x, y, w: x * y.sigmoid(),
    lambda x, y, w: F.layer_norm(x + y, (WIDTH,), w[1]),
    lambda x, y, w: x.softmax(1) * y,
    lambda x, y, w: swap_halves(x),
    lambda x, y, w: x - x.max(1, keepdim=True).values,
    lambda x, y, w: x.sort(1).values.cumsum(1) / WIDTH,
    lambda x, y, w: (x.view(4, -1, WIDTH) @ w).flip(2).reshape(ROWS, WIDTH).sin(),
    lambda x, y, w: (x.repeat(1, 6) @ w.repeat(6, 6)).tanh().view(ROWS, 6, WIDTH).mean(1),
]
OTHERS = [
    lambda x, y, w: F.dropout(x, 0.3),
    lambda x, y, w: x + torch.randn_like(x) * y.tanh(),
    lambda x, y, w: (x - y.mean(0)) * torch.rsqrt(x.var(0) + 1),
    lambda x, y, w: (x @ y.t() / WIDTH).softmax(1) @ y,
    lambda x, y, w: x.t().reshape(ROWS, WIDTH).sin(),
    lambda x, y, w: x[torch.arange(ROWS) * 5 % ROWS] / (1 + y.square().mean()),
    lambda x, y, w: recur(x, w),
]


def random_function(rng, length):
    operations = BY_ROWS * rng.choice([1, 4]) + OTHERS * rng.choice([0, 1, 1])
    nodes = [
        (
            rng.choice(operations),
            rng.choice([-1, -1, -1, rng.randint(0, n)]),
            rng.randint(0, n),
            rng.randrange(3),
        )
        for n in range(length)
    ]
    ends = [-1, rng.randint(1, length)]

    def f(params):
        values = [params["x"]]
        for operation, first, second, weight in nodes:
            values.append(operation(values[first], values[second], params["w"][weight]) + values[-1] / 2)
        return (
            sum(values[end].square().mean() for end in ends).sqrt() if length % 2 else values[-1].sin().sum()
        )

    return f


def check_random_graph(seed, length, budgets):
    rng = random.Random(seed)
    f = random_function(rng, rng.randint(length // 2, length))
    weights = [torch.randn(WIDTH, WIDTH, dtype=torch.float64) / WIDTH**0.5 for _ in range(3)]
    params = {"x": torch.randn(ROWS, WIDTH, dtype=torch.float64), "w": weights}
    expected = seeded(ft.jit(ft.value_and_grad(f), backend="torch"), params), torch.get_rng_state()
    low, high = minimum_budget(ft.value_and_grad, f, params), unlimited_peak(ft.value_and_grad, f, params)
    assert low <= high
    for budget in [rng.randint(low, high) for _ in range(budgets - 1)] + [
        rng.choice([low, (3 * low + high) // 4])
    ]:
        limited = ft.value_and_grad(ft.remat(f, budget=budget))
        report = ft.explain(limited, params)
        check_program(report.program)
        assert report.peak_bytes <= budget
        assert_same((seeded(ft.jit(limited), params), torch.get_rng_state()), expected)


@pytest.fixture(autouse=True)
def _free_steps(monkeypatch):
    """At these sizes, the overhead of its steps would otherwise rule out every split."""
    monkeypatch.setattr(costs, "_PER_STEP", 0)


@pytest.mark.parametrize("seed", range(14))
def test_on_torch_ops(seed, monkeypatch):
    monkeypatch.setenv("FUNCTRACE_BACKEND", "torch")
    check_random_graph(seed, length=9, budgets=2)


@pytest.mark.parametrize("seed", range(100, 103))
def test_on_kernels(seed, monkeypatch):
    monkeypatch.setenv("FUNCTRACE_BACKEND", "cpu")
    check_random_graph(seed, length=8, budgets=1)
