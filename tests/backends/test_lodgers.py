"""Temporaries in the memory of results."""

import pytest
import torch

import functrace as ft
from functrace import backends
from functrace.backends.cpu import arena
from tests.support.eager import assert_same

ROWS, WIDTH, DEPTH = 256, 256, 4
LAYER_BYTES = ROWS * WIDTH * 4


def loss(weights, x):
    for weight in weights:
        x = (x @ weight).sin()
    return x.sum()


def arena_bytes(run):
    backends.release_memory()
    run()
    return max((x.size for x in arena.idle), default=0)


@pytest.fixture
def operands(monkeypatch):
    monkeypatch.setenv("FUNCTRACE_BACKEND", "cpu")
    return [torch.randn(WIDTH, WIDTH) / 16 for _ in range(DEPTH)], torch.randn(ROWS, WIDTH)


def test_activations_lie_in_the_gradients_of_earlier_layers(operands, monkeypatch):
    gradient = ft.jit(ft.grad(loss))
    torch.testing.assert_close(gradient(*operands), torch.func.grad(loss)(*operands), rtol=1e-4, atol=1e-3)
    lodged, results = arena_bytes(lambda: gradient(*operands)), gradient(*operands)
    ft.clear_caches()
    monkeypatch.setattr("functrace.backends.cpu.driver.lodgings", lambda *_: {})
    assert lodged <= arena_bytes(lambda: gradient(*operands)) - LAYER_BYTES
    assert_same(results, gradient(*operands))
    ft.clear_caches()


def test_a_clipped_gradient_is_stored_once(operands):
    weights, x = [w.requires_grad_() for w in operands[0]], operands[1][:2]
    optimizer = torch.optim.SGD(weights, lr=0.0)

    def step():
        optimizer.zero_grad()
        loss(weights, x).backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        return [w.grad for w in weights]

    jitted = ft.jit(step)
    torch.testing.assert_close([jitted() for _ in range(3)][-1], step())
    assert arena_bytes(jitted) < weights[0].nbytes
