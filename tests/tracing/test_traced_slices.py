"""A slice whose bounds are tensors that differ by a number is a view, and reads neither bound."""

import pytest
import torch

import functrace as ft
from tests.support.eager import assert_same, fresh
from tests.support.programs import normal

table = normal(4, 10)


def windows(x, i):
    x = x.clone()
    view = x[:, i : i + 3]
    view.mul_(2)
    x[1, i - 1 : i + 1] += x[0, 2 * i : 2 * (i + 2) : 2]
    return x, view, x.narrow(-1, i, 2).sin()


@pytest.mark.emulated
def test_in_a_loop_with_gradients(backend):
    def step(i, carry):
        x, view, narrow = windows(carry[0], i)
        return x.tanh(), carry[1] + view.sum() * narrow.sum()

    def looped(x):
        return step(3, step(2, step(1, (x, 0))))[1]

    x = normal(4, 10)
    total = lambda x: ft.fori_loop(1, 4, step, (x, x.new_zeros(())))[1]
    assert_same(ft.value_and_grad(total)(x), torch.func.grad_and_value(looped)(x)[::-1])


def test_under_vmap_and_from_the_end(backend):
    f, starts = lambda i: table[:, i : i + 3], torch.tensor([0, 7, -10, -4], dtype=torch.int32)
    assert_same(ft.vmap(f)(starts), torch.stack([*map(f, starts)]))
    nested = ft.vmap(lambda i: ft.fori_loop(0, 2, lambda _, total: total + f(i), torch.zeros_like(f(i))))
    assert_same(nested(starts), 2 * torch.stack([*map(f, starts)]))


@pytest.mark.parametrize("start", [8, -3, -11, 12])
def test_one_that_eager_would_cut_short_raises_where_lengths_cannot_differ(start, backend):
    with pytest.raises(IndexError, match=rf"the one from {start} does not fit[\s\S]*test_traced_slices"):
        ft.vmap(lambda i: table[:, i : i + 3])(torch.tensor([1, start]))


def test_bounds_that_all_examples_share_may_cut_it_short():
    start = torch.tensor(8)
    assert_same(ft.vmap(lambda row: row[start : start + 3])(table), table[:, 8:])


@pytest.mark.counts_traces
def test_one_trace_serves_every_position_that_fits(backend):
    traces = []

    def f(cache, i):
        traces.append(None)
        cache[:, i : i + 2] += 1
        return cache[:, i : i + 2]

    jitted = ft.jit(f)
    for start, count in (0, 1), (8, 1), (-5, 2), (-9, 2), (9, 3), (3, 3):
        ours, theirs = fresh((table, table))
        result = jitted(ours, torch.tensor(start)).neg_()
        assert len(traces) == count
        assert_same((result, ours), (f(theirs, start).neg_(), theirs))
        traces.pop()


def test_with_a_symbolic_length():
    def f(cache, rows, i):
        cache[i : i + rows.shape[0]] = rows
        return cache.sum(0)

    jitted = ft.jit(f, dynamic=True)
    for size, count, start in (10, 3, 2), (12, 4, 8), (9, 2, 0):
        ours = normal(size, 5), normal(count, 5, seed=1), torch.tensor(start)
        theirs = fresh(ours)
        assert_same((jitted(*ours), ours), (f(*theirs), theirs))


def test_of_an_empty_tensor():
    assert ft.vmap(lambda i: table[:0, i : i + 3])(torch.arange(2)).shape == (2, 0, 3)
