"""A gradient outside `vmap` leaves alone what an example's own branches and loops never read."""

import functools

import pytest
import torch

import functrace as ft
from tests.support import loops
from tests.support.eager import assert_same, eager_vjp, seeded
from tests.support.programs import normal

w = normal(3).abs()


def one_branch(t, w, x):
    return t.cond(x > 0, lambda y: 2 * y, lambda y: x * w, (x * w).sqrt())


def shared_weights(t, w, x):
    y = (x.log() * w) @ torch.outer(w, w)
    return t.cond(x > 0, lambda: y.sin() * y, lambda: w)


def its_own_predicate(t, w, x):
    y = (x * w).sqrt()
    return t.cond(y.sum() > 0, lambda: y, lambda: x + w)


def two_readers(t, w, x):
    """The second predicate needs the first result."""
    y = (x * w).sqrt()
    first = t.cond(x > 2, lambda: y, lambda: x + w)
    return first + t.cond((first.sum() > 0) & (x > 0) & (x < 2), lambda: y * y.exp(), lambda: w)


def a_chain(t, w, x):
    y = (x * w).log()
    for limit in range(3):
        y = t.cond(x > limit, lambda y=y: y.exp().sqrt(), lambda: x * w)
    return y


def in_a_switch(t, w, x):
    up, down = (x * w).sqrt(), (-x * w).log()
    return t.switch(x.sign().long() + 1, [lambda: down, lambda: w * x, lambda: up, lambda: up * down])


def in_a_scan(t, w, x):
    return t.scan(lambda c, row: (c + one_branch(t, w * row, x), None), w, w)[0]


def in_a_loop_with_no_steps(t, w, x):
    y = (x * w).sqrt()
    return t.while_loop(lambda c: c[0] < x, lambda c: (c[0] + 1, c[1] * y), (torch.zeros_like(x), w))[1]


def with_a_draw(t, w, x):
    y = (x * w * torch.rand(3, dtype=w.dtype)).sqrt()
    return t.cond(x > 0, lambda: y, lambda: w)


PROGRAMS = [one_branch, shared_weights, its_own_predicate, two_readers, a_chain, in_a_switch, in_a_scan]
PROGRAMS += [in_a_loop_with_no_steps, with_a_draw]


def check(program, mapped, xs):
    def looped(w, xs):
        return sum(seeded(program, loops, w, x).sin().sum() for x in xs.flatten())

    (value,), _, expected = eager_vjp(looped, (w, xs), [w.new_ones(())])
    assert all(x.isfinite().all() for x in expected)
    loss = lambda w, xs: mapped(functools.partial(program, ft, w))(xs).sin().sum()
    assert_same(seeded(ft.value_and_grad(loss, (0, 1)), w, xs), (value, tuple(expected)))
    assert_same(seeded(ft.jvp, loss, (w, xs), (w, xs))[1], (expected[0] * w).sum() + (expected[1] * xs).sum())


@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.parametrize("values", [[4.0, 0.0, -1.0, 1.5], [0.0, -2.0]])
def test_a_value_that_an_example_does_not_read_gives_it_no_nan(program, values):
    check(program, functools.partial(ft.vmap, randomness="same"), torch.tensor(values).double())


def test_nested_maps_and_chunks(backend):
    xs = torch.tensor([[4.0, 0.0, -1.0], [0.0, -2.0, -3.0]]).double()
    check(two_readers, lambda f: ft.vmap(ft.vmap(f, chunk_size=2)), xs)


def test_it_costs_nothing_without_a_derivative():
    mapped = ft.vmap(functools.partial(shared_weights, ft, w))
    calls = [x.primitive for x in ft.explain(mapped, w, backend="torch").torch_calls]
    assert calls.count("log") == 1 and calls.count("cond") == 1


def test_values_that_examples_share_stay_shared():
    def f(x):
        y = w.sqrt()
        return ft.cond(x > 0, lambda: y, lambda: w), ft.cond(w[0] > 0, lambda: y, lambda: w)

    assert_same(ft.vmap(f, out_dims=(0, None))(normal(4))[1], w.sqrt())
