"""An index out of range, on the emulator, which would also notice any access that it led to."""

import pytest
import torch
import torch.nn.functional as F

import functrace as ft
from functrace import cuda
from tests.support.eager import assert_same

MESSAGE = rf"Target {2**40} is out of bounds(.|\n)*test_failures.py:\d+"


@pytest.fixture(autouse=True)
def _deferred(emulated_gpu, monkeypatch):
    monkeypatch.delenv("FUNCTRACE_CUDA_DEBUG")


def good():
    return torch.tensor([0, 4, 1])


def bad():
    return torch.tensor([0, 2**40, 1])


def loss(x, y):
    return F.cross_entropy(x, y)


def test_results_turn_to_nan_and_the_next_call_raises_once(emulated_gpu):
    def f(x, y):
        value, gradient = ft.value_and_grad(loss)(x, y)
        return value, gradient.half(), (gradient @ x.t()).double(), x.sin(), x.argmax(1)

    jitted, x = ft.jit(f), torch.randn(3, 5)
    waits, expected = emulated_gpu.synchronizations, jitted(x, good())
    *dependent, independent, integers = jitted(x, bad())
    assert emulated_gpu.synchronizations == waits
    assert all(y.isnan().all() for y in dependent)
    assert_same((independent, integers), expected[3:])
    with pytest.raises(IndexError, match=MESSAGE):
        ft.jit(torch.sin)(x)
    assert_same(jitted(x, good()), expected)
    cuda.synchronize()


def test_writes_are_skipped():
    @ft.jit
    def step(x, strided, count, y):
        gradient = ft.grad(loss)(x, y)
        x -= gradient
        strided += gradient
        count += 1

    state = torch.randn(3, 5), torch.randn(3, 10)[:, ::2], torch.zeros(1, dtype=torch.int64)
    for _ in range(2):  # so that the failing call takes jit's fastest path
        step(*state, good())
    before = [x.clone() for x in state]
    step(*state, bad())
    assert_same(list(state), before)
    with pytest.raises(IndexError, match=MESSAGE):
        cuda.synchronize()
    step(*state, good())
    gradient = torch.func.grad(loss)(before[0], good())
    assert_same(state, (before[0] - gradient, before[1] + gradient, before[2] + 1))


INDEXING = {
    "read": lambda x, i: x[i],
    "embedding": lambda x, i: F.embedding(i, x),
    "write": lambda x, i: x.index_put((i,), x[:3]),
    "accumulate": lambda x, i: x.index_add(0, i, x[:3]),
    "complex read": lambda x, i: torch.complex(x, x)[i],
    "in a loop": lambda x, i: ft.scan(lambda total, j: (total + x[j], None), x[0], i[:2])[0],
}


@pytest.mark.parametrize("name", INDEXING)
def test_no_operation_gets_the_bad_index(name):
    f, x = INDEXING[name], torch.randn(5, 4)
    assert ft.jit(f)(x, bad()).isnan().all()
    with pytest.raises((IndexError, RuntimeError), match=str(2**40)):
        cuda.synchronize()


def test_debugging_raises_at_once_and_writes_nothing(monkeypatch):
    monkeypatch.setenv("FUNCTRACE_CUDA_DEBUG", "1")
    x = torch.ones(3, 5)
    with pytest.raises(IndexError, match=MESSAGE):
        ft.jit(lambda x, y: x.mul_(loss(x, y)))(x, bad())
    assert_same(x, torch.ones(3, 5))


def test_nothing_waits_or_raises_during_graph_capture(emulated_gpu, monkeypatch):
    f, x = ft.jit(loss), torch.randn(3, 5)
    f(x, bad())
    monkeypatch.setenv("FUNCTRACE_CUDA_DEBUG", "1")
    emulated_gpu.capturing, waits = True, emulated_gpu.synchronizations
    f(x, good())
    assert emulated_gpu.synchronizations == waits
    emulated_gpu.capturing = False
    with pytest.raises(IndexError, match=MESSAGE):
        f(x, good())
