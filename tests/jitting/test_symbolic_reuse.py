"""What is made for one call with symbolic sizes must be right for the next, and should serve it."""

import concurrent.futures

import pytest
import torch

import functrace as ft
from functrace.backends.driver import Driver
from tests.support.eager import assert_same
from tests.support.traces import counting_traces

pytestmark = pytest.mark.counts_traces
LENGTHS = (20, 21, 26, 23, 29)


@pytest.fixture
def builds(monkeypatch):
    made, build = [], Driver.build
    monkeypatch.setattr(Driver, "build", lambda self: made.append(None) or build(self))
    return made


@pytest.mark.parametrize("rows", [1, 3])
def test_strides_may_vary_where_no_shape_does(backend, builds, rows):
    def f(last):
        return last.clone(), last.softmax(-1)

    jitted = ft.jit(f, backend=backend)
    for length in LENGTHS:
        last = torch.randn(rows, length, 24)[:, -1]
        assert_same(jitted(last), f(last), rtol=1e-5, atol=1e-6)
        assert jitted(last)[0].stride() == last.clone().stride()
    assert len(builds) == 2


def test_a_native_loop_has_the_strides_of_each_call():
    def f(x):
        return ft.scan(lambda total, row: (total + row, total), torch.zeros(4), x[:, :4].T)[0]

    jitted = ft.jit(f, backend="cpu")
    for length in LENGTHS:
        x = torch.randn(4, length)
        assert_same(jitted(x), x[:, :4].sum(1), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("rows", [1, 3])
def test_a_cotangent_cut_from_a_wider_one_needs_no_new_plan(builds, rows):
    jitted = ft.jit(lambda x: x.sin(), backend="torch")
    for length in LENGTHS:
        x, cotangent = torch.randn(rows, length, requires_grad=True), torch.randn(rows, 3 * length - 7)
        torch.cat([jitted(x), torch.zeros(rows, 2 * length - 7)], 1).backward(cotangent)
        assert_same(x.grad, x.detach().cos() * cotangent[:, :length])
    assert len(builds) == 4


def test_a_result_has_ints_for_keys():
    jitted = ft.jit(lambda x: {x.size(0): x, x.shape: x})
    for length in LENGTHS:
        result = jitted(x := torch.randn(length))
        assert result[length] is result[x.shape] is x
        assert type(next(iter(result))) is int


def test_an_int_too_large_for_a_float_is_divided_as_python_does():
    def f(x, seed):
        return x * ((seed * 6364136223846793005 + 1) % 2**64 / 2**64), x + seed * seed / 3

    jitted, x = ft.jit(f), torch.ones(3, dtype=torch.float64)
    for seed in (2, 3, 5, 2**40, -(2**50)):
        assert_same(jitted(x, seed), f(x, seed))


def test_a_search_for_nans_has_the_strides_of_each_call():
    jitted = ft.jit(lambda x: x.T * 2)
    with ft.debug.nans():
        for length in LENGTHS:
            result = jitted(x := torch.randn(3, length))
            assert_same(result, x.T * 2)
            assert result.stride() == (1, length)


def test_threads_keep_their_own_sizes(backend):
    def f(x, y):
        return (x[:, None] * y).mean(0) * x.size(0) + x.sum()

    def check(seed):
        generator = torch.Generator().manual_seed(seed)
        for step in range(20):
            lengths = LENGTHS[(seed + step) % 5], LENGTHS[seed * step % 5]
            x, y = (
                torch.randn(n, generator=generator, dtype=torch.float64).requires_grad_() for n in lengths
            )
            ours, eager = (torch.autograd.grad(g(x, y).sum(), (x, y)) for g in (jitted, f))
            assert_same(ours, eager, rtol=1e-9, atol=1e-9)

    jitted = ft.jit(f, backend=backend)
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        list(pool.map(check, range(3)))


def test_a_hook_computes_with_a_size_that_it_has_closed_over():
    def f(x):
        y, n, shape = x.sin(), x.size(0), x.shape
        y.register_hook(
            lambda c: (c * n + torch.arange(n)).view(shape)[:n].clamp(max=n) + torch.full(shape, n)
        )
        return y.cumsum(0)

    jitted = ft.jit(f, dynamic=True)
    for length in LENGTHS[:2]:
        x = torch.randn(length, requires_grad=True)
        assert_same(*(torch.autograd.grad(g(x).sum(), x) for g in (jitted, f)), rtol=1e-5, atol=1e-5)


def test_a_print_has_the_sizes_of_each_call(capsys):
    number, traces = counting_traces(lambda x: ft.debug.print("{:3d}", x.size(0) + 1), dynamic=True)
    shape = ft.jit(lambda x: ft.debug.print("{} {:{}}", x.shape, "", x.size(0)), dynamic=True)
    for length in (2, 3):
        number(torch.ones(length))
        shape(torch.ones(length))
        assert capsys.readouterr().out == f"  {length + 1}\ntorch.Size([{length}]) {' ' * length}\n"
    assert len(traces) == 1


def test_blocks_of_columns_may_grow_into_each_other():
    def f(left, right):
        left.add_(1)
        return right * 2

    jitted, traces = counting_traces(f)
    for width, count in ((2, 1), (3, 2), (4, 2), (6, 3), (5, 4), (4, 4)):
        ours, eager = torch.zeros(3, 12), torch.zeros(3, 12)
        assert_same(
            jitted(ours[:, :width], ours[:, 4 : 4 + width]), f(eager[:, :width], eager[:, 4 : 4 + width])
        )
        assert_same(ours, eager)
        assert len(traces) == count
