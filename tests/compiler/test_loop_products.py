"""Products that leave a loop, and constants that are packed before it."""

import functools

import pytest
import torch
from torch import nn

import functrace as ft
from tests.support import loops
from tests.support.eager import assert_same
from tests.support.other_sizes import further_traces
from tests.support.programs import normal

weights = [normal(24, 40) / 5, normal(40, 40, seed=1) / 6, normal(40, seed=2)]
xs = normal(6, 3, 24, seed=3)


def cell_loss(t, weights, xs, wrap=lambda f: f):
    """`hidden` is used twice, once on the left of a vector, and `bias` is also used where it is not added."""
    entry, hidden, bias = weights

    def step(h, x):
        h = torch.tanh(x @ entry + h @ hidden.T + bias) + (hidden @ (h[0] * bias)).sin()
        return h, h @ entry.T

    last, ys = t.scan(wrap(step), torch.ones(xs.shape[1], 40, dtype=xs.dtype), xs, reverse=True)
    return last.sum() + ys.square().sum()


gradient = ft.grad(functools.partial(cell_loss, ft), (0, 1))
eager_gradient = torch.func.grad(functools.partial(cell_loss, loops), (0, 1))


def products(report):
    """The shape of each product's result."""
    return [call.types[0].shape for call in report.torch_calls if call.primitive == "matmul"]


@pytest.mark.emulated
def test_gradients_of_a_cell(backend):
    arguments = [x.to(torch.get_default_device()) for x in weights], xs.to(torch.get_default_device())
    assert_same(ft.jit(gradient, backend=backend)(*arguments), eager_gradient(*arguments))


def test_gradients_of_each_example():
    examples = normal(2, 6, 3, 24)
    expected = torch.func.vmap(eager_gradient, (None, 0))(weights, examples)
    assert_same(ft.jit(ft.vmap(gradient, (None, 0)), backend="cpu")(weights, examples), expected)


def test_an_lstm_keeps_one_product_in_each_loop():
    module = nn.LSTM(24, 32).double()
    loss = lambda weights: torch.func.functional_call(module, weights, (xs,))[0].sum()
    report = ft.explain(ft.grad(loss), dict(module.named_parameters()), backend="cpu")
    assert [call.primitive for call in report.torch_calls].count("panel_matmul") == 2
    assert sorted(products(report)) == [(18, 128), (128, 24), (128, 32)]


def test_a_loop_that_bounds_memory_keeps_its_product():
    def loss(table, chunks):
        return ft.scan(lambda total, h: (total + (h @ table).logsumexp(1).sum(), None), table[0, 0], chunks)[
            0
        ]

    report = ft.explain(loss, normal(24, 4000), normal(50, 8, 24), backend="cpu")
    assert report.peak_bytes < 50 * 8 * 4000 * 8 / 4


def test_remat_stacks_no_more_for_a_product():
    sequence = normal(400, 3, 24)
    loss = functools.partial(cell_loss, ft, wrap=ft.remat)
    report = ft.explain(ft.grad(loss), weights, sequence, backend="cpu")
    assert not any(400 * 3 in shape and 40 in shape for shape in products(report))
    assert report.peak_bytes < 3 * 400 * 3 * 40 * 8


def test_packed_constants_of_awkward_shapes():
    """Rows and columns that fill no tile, a long sum, and each layout, in both kinds of loop."""
    shapes = [(1, 300, 17), (7, 40, 83), (11, 131, 64)]

    def f(t, matrices, rows):
        def step(carry):
            count, rows = carry
            return count + 1, [((x @ w).tanh() @ w.T).tanh() for x, w in zip(rows, matrices, strict=True)]

        return t.while_loop(lambda carry: carry[0] < 3, step, (torch.tensor(0), rows))

    matrices = [normal(k, 2 * n).float()[:, :: 1 + m % 2][:, :n] / k for m, k, n in shapes]
    rows = [normal(m, k).float() for m, k, _ in shapes]
    assert_same(ft.jit(functools.partial(f, ft), backend="cpu")(matrices, rows), f(loops, matrices, rows))


def test_any_number_of_steps_and_rows():
    make = lambda n, m: (weights, normal(n, m, 24) / 4)
    assert further_traces(gradient, make, "cpu", eager=eager_gradient, rtol=1e-6, atol=1e-6) == 0


def test_a_matrix_is_packed_before_the_outermost_loop_that_leaves_it_alone():
    def f(t, fixed, changing, h):
        def outer(_, carry):
            changing, h = carry
            step = lambda state: (state[0] + 1, ((state[1] @ fixed).tanh() @ changing).tanh())
            return changing * 0.9, t.while_loop(lambda state: state[0] < 2, step, (torch.tensor(0), h))[1]

        return t.fori_loop(0, 5, outer, (changing, h))[1]

    arguments = normal(24, 40) / 5, normal(40, 24) / 5, normal(3, 24)
    calls = [x.primitive for x in ft.explain(functools.partial(f, ft), *arguments, backend="cpu").torch_calls]
    assert calls == ["pack_panels", "scan", "pack_panels", "while", "panel_matmul", "panel_matmul"]
    assert_same(ft.jit(functools.partial(f, ft), backend="cpu")(*arguments), f(loops, *arguments))
