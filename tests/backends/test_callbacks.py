"""Native loops with steps that only torch can run."""

import pytest
import torch

import functrace as ft
from functrace.backends.driver import Driver
from tests.support import loops
from tests.support.eager import assert_same


@pytest.fixture(autouse=True)
def _no_loop_runs_in_python(monkeypatch):
    write_call = Driver.write_call

    def no_loops(driver, call):
        assert not call.equation.primitive.nests, f"{call.equation} is not native"
        write_call(driver, call)

    monkeypatch.setattr(Driver, "write_call", no_loops)
    monkeypatch.setenv("FUNCTRACE_BACKEND", "cpu")


seen = []


@torch.library.custom_op("functrace_tests::noted_sqrt", mutates_args=())
def noted_sqrt(x: torch.Tensor) -> torch.Tensor:
    seen.append((x, torch.is_autocast_enabled("cpu"), x.requires_grad))
    if (x < 0).any():
        raise ValueError("negative")
    return x.sqrt()


noted_sqrt.register_fake(torch.empty_like)


def mixed(xs, w, library):
    """torch gets rows, carries, constants and views of them, and gives results that are transposed or unused."""

    def step(carry, x):
        h, count = carry
        ordered, _ = torch.sort(x.T + h, 0)
        h = library.cond(count % 2 == 0, lambda: torch.i0(ordered.T.flip(0).sin()).T, lambda: h.cummax(1)[0])
        whole = count.expand(2, 2) @ torch.full((2, 2), 3)
        return ((h.T @ w).T.cos(), count + 1), (
            torch.i0(x[1:]).sort(1)[0].T,
            h.T.reshape(-1).sort()[0],
            whole,
        )

    return library.scan(step, (xs[0].T, torch.tensor(0)), xs, reverse=True)


def test_torch_reads_and_writes_a_loops_buffers_at_any_size():
    jitted = ft.jit(lambda xs, w: mixed(xs, w, ft), dynamic=True)
    for steps, rows in ((5, 18), (8, 21)):
        xs, w = torch.rand(steps, rows, 3).double(), torch.rand(3, 3).double()
        assert_same(jitted(xs, w), mixed(xs, w, loops))


def test_under_vmap_and_grad():
    def loss(x, library):
        def step(h, row):
            return (h * row).sort()[0].cumprod(0) + torch.i0(row), None

        return library.scan(step, x[0], x)[0].sum()

    x = torch.rand(3, 4, 5).double()
    found = ft.jit(ft.vmap(ft.grad(lambda x: loss(x, ft))))(x)
    assert_same(found, loops.vmap(torch.func.grad(lambda x: loss(x, loops)))(x))


def roots(x):
    def step(x):
        return noted_sqrt(x) - 0.5

    return ft.while_loop(lambda x: x.sum() < 100, step, x)


def test_an_error_has_its_line_and_its_operands_outlive_the_call():
    x = torch.full((3,), 4.0)
    with pytest.raises(ValueError, match=r"negative[\s\S]*in step"):
        ft.jit(lambda x: x.copy_(roots(x)))(x)
    ft.clear_caches()
    assert x.eq(4).all() and seen[-1][0].lt(0).all()


def test_an_operator_sees_the_modes_that_it_would_in_eager():
    jitted = ft.jit(lambda x: ft.fori_loop(0, 3, lambda _, x: noted_sqrt(x), x))
    x = torch.full((3,), 256.0, requires_grad=True)
    for mode in (torch.inference_mode(), torch.no_grad()):
        with mode, torch.autocast("cpu"):
            assert jitted(x).eq(2).all() and seen[-1][1:] == (True, False)
