"""Chains of thin products, which run a block of rows at a time."""

import pytest
import torch

import functrace as ft
from functrace.backends.cpu.steps import NativePlan
from tests.support.eager import assert_same, seeded
from tests.support.programs import normal
from tests.support.traces import counting_traces


def qkv(*shape):
    return [normal(*shape, 4, seed=seed) for seed in range(3)]


def causal(q, k, v):
    positions = torch.arange(q.shape[-2])
    scores = torch.tanh(q @ k.mT) - 0.01 * (positions[:, None] - positions)
    return torch.where(positions[:, None] >= positions, scores, -torch.inf).softmax(-1) @ v


def with_dropout(q, k, v):
    return torch.dropout((q @ k.mT).softmax(-1), 0.2, True) @ v


def network(x, first, bias, second):
    return torch.tanh(torch.tanh(x @ first + bias) @ second) @ first.T


def along_columns(q, k, v):
    return (q @ k.mT).softmax(-2) @ v


def gradient(f, grad=ft.grad):
    return grad(lambda args: f(*args).square().sum())


def loops(f, *args):
    return str(ft.explain(f, *args, backend="cpu")).count(" blocks")


def assert_gradients_match(ours, f, args):
    assert_same(seeded(ours, args), seeded(gradient(f, torch.func.grad), args), rtol=1e-9, atol=1e-9)


CASES = {
    "causal": (causal, qkv(3, 610)),
    "two chains": (lambda q, k, v: causal(q, k, v) + with_dropout(k, q, v), qkv(3, 610)),
    "short rows": (with_dropout, qkv(16, 1, 7, 100)),
    "network": (network, [normal(192 * 180, 3), normal(3, 32, seed=1), normal(32), normal(32, 32) / 8]),
}


@pytest.mark.parametrize("name", CASES)
def test_gradients(name):
    f, args = CASES[name]
    assert loops(gradient(f), args)
    assert_gradients_match(ft.jit(gradient(f), backend="cpu"), f, args)


def test_no_whole_scores_are_stored():
    report = ft.explain(gradient(causal), qkv(3, 2048), backend="cpu")
    assert report.peak_bytes / torch.get_num_threads() < 8 * 2048**2 / 2


def test_a_reduction_across_rows_ends_the_chain():
    args = qkv(3, 610)
    assert not loops(along_columns, *args)
    assert_same(ft.jit(along_columns, backend="cpu")(*args), along_columns(*args))


def test_wide_products_and_small_ones_stay_whole():
    assert not loops(causal, *qkv(3, 200))
    assert not loops(causal, *[normal(3, 610, 256)] * 3)


@pytest.mark.parametrize("threads", [1, 5])
def test_threads_that_share_a_sum(threads):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        assert_gradients_match(ft.jit(gradient(causal), backend="cpu"), *CASES["causal"])
    finally:
        torch.set_num_threads(before)


def test_a_body_that_needs_python(monkeypatch):
    monkeypatch.setattr(NativePlan, "result_bases", lambda _: None)
    assert_gradients_match(ft.jit(gradient(causal), backend="cpu"), causal, qkv(3, 611))


@pytest.mark.counts_traces
def test_lengths_stay_symbolic():
    jitted, traces = counting_traces(gradient(causal), backend="cpu")
    for length in (610, 620, 672, 500):
        assert_gradients_match(jitted, causal, qkv(3, length))
    assert len(traces) == 2
