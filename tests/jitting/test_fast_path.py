"""A repeated call skips the look-up. It must notice all that the look-up would."""

import numpy as np
import pytest
import torch

import functrace as ft
from functrace.jitting import function
from tests.support.eager import assert_same


@pytest.fixture(autouse=True)
def _no_kernels(monkeypatch):
    monkeypatch.setenv("FUNCTRACE_BACKEND", "torch")


@pytest.mark.counts_traces
@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("autocast", [False, True])
def test_a_repeated_call_builds_no_key(autocast, requires_grad, monkeypatch):
    f, x = lambda x: (x @ x).tanh(), torch.randn(3, 3, requires_grad=requires_grad)
    jitted = ft.jit(f)
    with torch.autocast("cpu", enabled=autocast):
        jitted(x)
        monkeypatch.setattr(function, "with_attributes", None)
        actual, expected = jitted(x), f(x)
    assert_same(actual, expected)
    assert actual.requires_grad == requires_grad


@pytest.mark.parametrize("device", torch._C._autocast_supported_devices())
def test_the_autocast_state_of_every_device_is_part_of_the_key(device):
    def f(x):
        return x.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else x + 0

    jitted, before = ft.jit(f), torch.get_autocast_dtype(device)
    try:
        for dtype in (torch.float32, torch.float16, torch.bfloat16, torch.float32):
            torch.set_autocast_enabled(device, dtype != torch.float32)
            torch.set_autocast_dtype(device, dtype)
            assert [jitted(torch.ones(2)).dtype for _ in range(2)] == [dtype] * 2
    finally:
        torch.set_autocast_enabled(device, False)
        torch.set_autocast_dtype(device, before)


def test_the_backend_can_change_between_calls(monkeypatch):
    f = ft.jit(torch.sin)
    for _ in range(2):
        f(torch.ones(2))
    monkeypatch.setenv("FUNCTRACE_BACKEND", "nonsense")
    with pytest.raises(ValueError, match="nonsense"):
        f(torch.ones(2))


def test_an_array_is_still_copied_for_the_backward_pass():
    f, w, array = (
        ft.jit(lambda w, x: (w * x).sum()),
        torch.ones(2, requires_grad=True),
        np.ones(2, np.float32),
    )
    for _ in range(2):
        f(w, torch.ones(2))
    total = f(w, array)
    array += 1
    total.backward()
    assert_same(w.grad, torch.ones(2))


def test_a_large_operand_that_is_no_leaf_may_still_be_written_after_the_call():
    f, x = lambda x: (x * 2).sin().sum(), torch.ones(1 << 15, requires_grad=True)
    jitted, copy = ft.jit(f), x.clone()
    for _ in range(2):
        jitted(x)
    total = jitted(copy)
    copy += 1
    assert_same(torch.autograd.grad(total, x), torch.autograd.grad(f(x), x))


def test_a_backward_pass_notices_another_layout_of_the_cotangent_or_of_what_was_saved(monkeypatch):
    monkeypatch.setenv("FUNCTRACE_BACKEND", "cpu")
    f, x, w = lambda x: x.sin(), torch.randn(3, 3, requires_grad=True), torch.randn(3, 3)
    jitted = ft.jit(f)
    for cotangent in (w, w, w.t(), w[0].expand(3, 3), w, torch._neg_view(w), w):
        assert_same(*(torch.autograd.grad(g(x), x, cotangent) for g in (jitted, f)))
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.t().contiguous(), torch.t):
        assert_same(*(torch.autograd.grad(g(x), x, w) for g in (jitted, f)))
