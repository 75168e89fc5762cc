"""Threads and forked processes."""

import multiprocessing
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

import functrace as ft
from tests.support.eager import assert_same

THREADS = 8


def on_each_thread(work):
    """Threads start together and take turns often."""
    barrier, interval = threading.Barrier(THREADS), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(THREADS) as pool:
            return list(pool.map(lambda number: (barrier.wait(), work(number))[1], range(THREADS)))
    finally:
        sys.setswitchinterval(interval)


def layers(w, x, scale):
    return ((x @ w).tanh() @ w).softmax(1).square().sum() * scale


def eager_gradient(f, w, *rest):
    w = w.clone().requires_grad_()
    return torch.autograd.grad(f(w, *rest), w)[0]


@pytest.mark.not_emulated("the emulator is for one thread at a time")
def test_one_jitted_function_on_eight_threads(backend):
    f, w = ft.jit(ft.grad(layers)), torch.randn(24, 24) / 5
    batches = [torch.randn(30 + number % 2, 24) for number in range(THREADS)]
    results = on_each_thread(lambda n: [f(w, batches[n], float(step)) for step in range(20)])
    for x, gradients in zip(batches, results, strict=True):
        assert_same(gradients, [eager_gradient(layers, w, x, step) for step in range(20)])


def test_each_thread_gets_its_own_error():
    f, x = ft.jit(lambda x, i: x[i] * 2, backend="cpu"), torch.arange(4.0)

    def work(number):
        for _ in range(20):
            if number < 4:
                assert f(x, torch.tensor([number])) == 2 * number
            else:
                with pytest.raises(IndexError, match=f"index {number} "):
                    f(x, torch.tensor([number]))

    on_each_thread(work)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, cotangent):
        return cotangent * 2


FIRST_TRACES = """
import os, sys, threading, torch, functrace as ft

def f(x):
    x = x * 2 if x.sum() > 0 else x
    return x.sin().cos().tanh().exp().abs().sqrt().log1p().atan().sigmoid().mean()

def trace():
    barrier.wait()
    for _ in range(3):
        ft.grad(f)(torch.ones(4))

sys.setswitchinterval(1e-6)
threading.excepthook = lambda _: os._exit(1)
for _ in range(20):
    if not os.fork():
        barrier = threading.Barrier(8)
        threads = [threading.Thread(target=trace) for _ in range(8)]
        for step in (threading.Thread.start, threading.Thread.join):
            list(map(step, threads))
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


def test_threads_that_are_the_first_to_trace_an_operator():
    """torch creates an operator's object on first use, so each attempt needs a process that has traced nothing."""
    assert subprocess.check_output([sys.executable, "-c", FIRST_TRACES], text=True).split() == ["0"] * 20


def test_tracing_on_some_threads_and_autograd_on_others():
    x = torch.randn(3, 4)

    def work(number):
        def f(x):
            y = Doubled.apply(x) * number
            return (y.sin() if y.abs().sum() >= 0 else y).sum() + torch.special.i0(x).sum()

        with torch.autocast("cpu", enabled=number % 4 == 1):
            return [(ft.grad(f)(x) if number % 2 else eager_gradient(f, x)) for _ in range(5)]

    for number, gradients in enumerate(on_each_thread(work)):
        assert_same(gradients, [2 * number * (x * number).cos() + torch.special.i1(x)] * 5)


def test_draws_on_other_threads_are_not_mistaken_for_seeding():
    def f(x):
        return F.dropout(F.dropout(x, 0.5), 0.5)

    def work(number):
        guarded = ft.jit(lambda x: f(x) if torch.rand(()) < 0.5 else f(x.abs()), backend="torch")
        draw = guarded if number % 2 else ft.vmap(f, randomness="different")
        return torch.stack([draw(torch.ones(2, 50)) for _ in range(10)])

    assert torch.stack(on_each_thread(work)).unique().tolist() == [0, 4]


def test_a_trace_that_ends_on_another_thread_is_not_mistaken_for_seeding():
    began, may_end = threading.Event(), threading.Event()

    def waits(x):
        began.set()
        may_end.wait()
        return x

    def draws(x):
        may_end.set()
        other.result()
        return x * torch.rand(())

    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(ft.eval_shape, waits, torch.ones(()))
        began.wait()
        actual = ft.vmap(draws, randomness="different")(torch.ones(3))
    torch.manual_seed(0)
    assert_same(actual, torch.rand(3))


normalized = ft.jit(lambda x: (x - x.mean()) / x.std(), backend="cpu")
LARGE = 1 << 19


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        x = torch.linspace(0, index + 1, LARGE + index // 2)  # one size is new to the worker
        return x, normalized(x), ft.grad(lambda x: x.square().sum())(x[:5])


@pytest.mark.filterwarnings("ignore:This .* (multi-threaded|worker processes)")
def test_forked_data_loader_workers():
    Rows()[0]
    loader = torch.utils.data.DataLoader(
        Rows(), None, num_workers=2, timeout=120, multiprocessing_context="fork"
    )
    for x, y, gradient in loader:
        assert_same([y, gradient], [(x - x.mean()) / x.std(), 2 * x[:5]])


@pytest.mark.filterwarnings("ignore:This .* multi-threaded")
def test_a_forked_child_does_not_wait_for_its_parent_s_threads():
    x = torch.randn(LARGE)
    expected = normalized(x).numpy()
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(int((normalized(x).numpy() != expected).any()))
    )
    child.start()
    child.join(120)
    child.kill()
    assert child.exitcode == 0
