"""torch's higher-order operators become functrace's own loops, branches and attention."""

import subprocess
import sys

import pytest
import torch
from torch._higher_order_ops import scan
from torch._higher_order_ops.associative_scan import associative_scan, associative_scan_op
from torch.nn.attention import flex_attention as flex

import functrace as ft
from functrace.errors import UnsupportedError
from tests.support.eager import assert_same
from tests.support.programs import normal

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")
X = normal(3, 4)


def branch(x, w):
    return torch.cond(x.sum() > 0, lambda x: x.sin() * w, lambda x: x.exp(), (x,)).sum()


@pytest.mark.counts_traces
def test_cond_takes_one_trace_and_has_gradients(backend):
    traces, w = [], normal(4, seed=1)
    expected = torch.stack([branch(x, w) for x in X])  # first, since what torch imports for it changes state
    jitted = ft.jit(ft.value_and_grad(lambda x, w: traces.append(None) or branch(x, w), (0, 1)))
    for x, f in (X.abs(), lambda x, w: (x.sin() * w).sum()), (-X.abs(), lambda x, w: x.exp().sum()):
        assert_same(jitted(x, w), torch.func.grad_and_value(f, (0, 1))(x, w)[::-1])
    assert len(traces) == 1
    assert_same(ft.vmap(branch, (0, None))(X, w), expected)


def test_cond_in_a_process_that_has_not_loaded_dynamo():
    script = """
import torch, functrace as ft
f = ft.jit(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), backend="torch")
assert f(torch.zeros(1)) == 1 and f(torch.ones(1)) == torch.ones(1).sin()
calls = []
torch.compile(lambda x: x + 1, backend=lambda graph, _: calls.append(graph) or graph)(torch.ones(1))
assert calls
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_while_loop(backend):
    def f(x):
        return torch.while_loop(
            lambda i, x: x.abs().sum() < 99, lambda i, x: (i + 1, x * 2), (torch.tensor(0), x)
        )

    assert_same(ft.jit(f)(X), f(X))


def test_scan_with_pytrees_and_a_dimension(backend):
    def f(x):
        step = lambda c, x: ({"z": (c["z"] + x).tanh(), "a": c["a"] * 2}, c["z"] * c["a"])
        return scan(step, {"z": x[:, 0].clone(), "a": x[:, 1].clone()}, x, dim=1, reverse=True)

    assert_same(ft.jit(f)(X), f(X))


def test_associative_scan():
    """On a CPU, torch's function is plain code under `torch.vmap`. On a GPU it calls the operator."""
    compose = lambda x, y: (x[0] * y[0], x[1] * y[0] + y[1])

    def f(x):
        operator = associative_scan_op(lambda *xs: compose(xs[:2], xs[2:]), [x, x.sin()], ())
        return operator, associative_scan(compose, (x, x.sin()), 1, reverse=True, combine_mode="generic")

    assert_same(ft.jit(f)(X), f(X))


def test_flex_attention(backend):
    slopes = normal(4, seed=3).float()
    mask = flex.create_block_mask(lambda b, h, i, j: i > j, None, None, 6, 6, device="cpu")

    def f(q, k, v):
        score_mod = lambda score, b, h, i, j: score.tanh() + slopes[h] * (j - i)
        return flex.flex_attention(q, k, v, score_mod, mask, enable_gqa=True)

    args = [normal(2, heads, 6, 8, seed=seed).float() for seed, heads in enumerate((4, 2, 2))]
    assert_same(ft.jit(f)(*args), f(*args))


@pytest.mark.parametrize("shared_keys", [False, True])
def test_flex_attentions_gradients(shared_keys, backend, monkeypatch):
    """Its first row is wholly masked. The reference is torch's own backward, which it keeps from users of a CPU."""
    mask = flex.create_block_mask(lambda b, h, i, j: i > j, 2, None, 6, 5, device="cpu")

    def loss(q, k, v, slopes):
        score_mod = lambda score, b, h, i, j: score.tanh() + slopes[h] * (j - i)
        wanted = flex.AuxRequest(lse=True, max_scores=True)
        out, aux = flex.flex_attention(q, k, v, score_mod, mask, enable_gqa=True, return_aux=wanted)
        return out.sin().sum() + aux.lse[..., 1:].square().sum() + aux.max_scores[..., 1:].sum()

    batch = 1 if shared_keys else 2
    shapes = (2, 4, 6, 8), (batch, 2, 5, 8), (batch, 2, 5, 4), (4,)
    args = [normal(*shape, seed=seed).requires_grad_() for seed, shape in enumerate(shapes)]
    for f in loss, ft.jit(loss), ft.grad(loss):
        with pytest.raises(NotImplementedError, match="backward on CPU"):
            f(*args)
    monkeypatch.setattr(flex, "_validate_device", lambda *_: None)
    monkeypatch.setattr(flex, "_apply_kernel_options", lambda *_, **__: {"BACKEND": "AUTO"})  # for max_scores
    expected = torch.autograd.grad(loss(*args), args)
    assert_same(torch.autograd.grad(ft.jit(loss)(*args), args), expected)
    assert_same(ft.jit(ft.grad(loss, (0, 1, 2, 3)))(*(x.detach() for x in args)), expected)


def test_any_other_is_refused_by_name():
    with pytest.raises(UnsupportedError, match="higher-order operator map_impl"):
        ft.jit(lambda x: torch._higher_order_ops.map(torch.sin, x))(X)
