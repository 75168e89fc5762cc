"""Past a limit, or out of memory, a call raises and the next one works."""

import pytest
import torch

import functrace as ft
from functrace.errors import UnsupportedError
from functrace.tracing import limits
from tests.support.eager import assert_same

X = torch.ones(3)


@pytest.fixture(autouse=True)
def _still_works_afterwards():
    yield
    assert_same(ft.grad(lambda x: (x * x).sum())(X), 2 * X)


def runs_away(x):
    while True:
        x = x + 1


def never_converges(x):
    while x.sum() > 0:
        x = ft.grad(lambda x: x.square().sum() / 2)(x)


@pytest.mark.parametrize("f", [runs_away, never_converges])
def test_a_runaway_loop_is_told_about_scan(f, monkeypatch):
    monkeypatch.setattr(limits, "MAX_EQUATIONS", 1000)
    with pytest.raises(UnsupportedError, match=rf"(?s)1,000 equations.*in {f.__name__}.*functrace\.scan"):
        ft.jit(f)(X)


@pytest.mark.parametrize("depth", [8, pytest.param(limits.MAX_DEPTH, marks=pytest.mark.sweep)])
def test_recursion_through_cond_is_refused(depth, monkeypatch):
    monkeypatch.setattr(limits, "MAX_DEPTH", depth)

    def count_down(x):
        return ft.cond(x.sum() > 0, lambda x: count_down(x - 1), lambda x: x, x)

    with pytest.raises(UnsupportedError, match=rf"(?s){limits.MAX_DEPTH} levels.*while_loop"):
        count_down(X)


HUGE = 1 << 28  # its square is more than any machine can address
TOO_LARGE = {
    "a result": lambda x: x[:1].expand(HUGE, HUGE) + 1,
    "a temporary": lambda x: (x[:1].expand(HUGE, HUGE) + 1).cumsum(0)[5, 5],
    "the rows of a scan": lambda x: ft.scan(lambda c, _: (c + 1, c), x, length=HUGE * HUGE),
    "a loop's temporary": lambda x: ft.scan(
        lambda c, _: (c + (h := c[:1].expand(HUGE, HUGE) + 1)[0, :3] + torch.cat([h, h])[1, :3], None),
        x,
        length=2,
    ),
}


@pytest.mark.parametrize("name", TOO_LARGE)
def test_out_of_memory_is_an_exception(name, backend):
    with pytest.raises((RuntimeError, MemoryError), match="allocate"):
        ft.jit(TOO_LARGE[name])(X)


def test_a_mistake_about_a_huge_tensor_is_reported_as_that():
    with pytest.raises(RuntimeError, match="broadcast"):
        ft.eval_shape(lambda x: torch.zeros(HUGE, HUGE) + x, X)
