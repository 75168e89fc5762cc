import copy

import optree
import pytest
import torch

import functrace as ft
from benchmarks import workloads
from tests.support.eager import assert_same


def addresses(tree):
    return {leaf.data_ptr() for leaf in optree.tree_leaves(tree)}


def adam_step(loss):
    def step(state, rate, *data):
        params, mean, square = state
        grads = ft.grad(loss)(params, *data)
        mean = optree.tree_map(lambda m, g: 0.9 * m + 0.1 * g, mean, grads)
        square = optree.tree_map(lambda s, g: 0.99 * s + 0.01 * g * g, square, grads)
        return (
            optree.tree_map(lambda p, m, s: p - rate * m / (s.sqrt() + 1e-3), params, mean, square),
            mean,
            square,
        )

    return step


def test_a_training_step_fuses_its_update_and_reuses_its_state():
    loss, params, data = workloads.tiny_mlp(batch=200, width=37)
    state = params, *(optree.tree_map(torch.zeros_like, params) for _ in range(2))
    step, expected = adam_step(loss), copy.deepcopy(state)
    updates = [
        k for k in ft.explain(step, state, 0.1, *data, backend="cpu").kernels if "sqrt" in k.primitives
    ]
    assert len(updates) <= len(optree.tree_leaves(params)) and all(len(k.writes) >= 3 for k in updates)
    donating, keeping = ft.jit(step, backend="cpu", donate_argnums=0), ft.jit(step, backend="cpu")
    for _ in range(3):
        large = addresses([x for x in optree.tree_leaves(state) if x.numel() > 1])
        state, expected = donating(state, 0.1, *data), keeping(expected, 0.1, *data)
        assert_same(state, expected, rtol=0, atol=0)
        assert large <= addresses(state)


@pytest.mark.parametrize(
    "f",
    [
        lambda x, y: (y * 2, x + y),
        lambda x, y: (x + x.t(), x.flip(0) * y),
        lambda x, y: (x.softmax(1), y - y.mean(0)),
        lambda x, y: (x * 2, x @ y, y),
    ],
)
@pytest.mark.parametrize("size", [3, 21, 515])
def test_donation_changes_no_result(f, size, backend):
    x, y = torch.randint(-3, 4, (size, size)).float(), torch.randint(-3, 4, (size, size)).float()
    assert_same(ft.jit(f, donate_argnums=(0, 1))(x.clone(), y.clone()), f(x, y))


def test_memory_that_something_else_can_see_is_not_given_away():
    f = ft.jit(lambda x, y: x * 2 + y, backend="cpu", donate_argnums=0)
    whole, twice, tracked = torch.ones(2, 50), torch.ones(50), torch.ones(50, requires_grad=True)
    for x, y in ((whole[0], torch.ones(50)), (twice, twice), (tracked, twice)):
        assert_same(f(x, y).detach(), torch.full((50,), 3.0))
        assert (x == 1).all()
