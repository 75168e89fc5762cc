"""Transforms and control flow inside a trace with symbolic sizes."""

import pytest
import torch

import functrace as ft
from functrace.backends.cpu.steps import NativePlan
from tests.support.other_sizes import further_traces, randn

pytestmark = pytest.mark.counts_traces


def matrix(n, m):
    return (randn(n, m),)


def loss(x):
    return (x @ x.T).tanh().mean() + x.softmax(-1).square().sum()


def row_loss(row):
    return row.cumsum(0).sin().mean()


def cell(state, row):
    state = (state * row).tanh() + row.mean()
    return state, state.sum()


def unrolled(x, reverse=False):
    state, ys = x[0], []
    for row in x.flip(0) if reverse else x:
        state, y = cell(state, row)
        ys.append(y)
    return state, torch.stack(ys[::-1] if reverse else ys)


def repeated(x, count):
    for i in range(count):
        x = x.sin() + i
    return x


def halved(x):
    while x.abs().max() > 0.3:
        x = x / 2
    return x


@ft.custom_vjp
def scaled_back(x):
    return x.sin()


scaled_back.defvjp(lambda x: (x.sin(), (x, x.shape)), lambda saved, g: (g * saved[0] / saved[1][0],))


@ft.custom_jvp
def mixing(x):
    return x.sin()


mixing.defjvp(lambda xs, dxs: (mixing(*xs), dxs[0].cumsum(0) / xs[0].shape[1]))


class Flat(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.shape = x.shape
        ctx.save_for_backward(x)
        return x.flatten().sin()

    @staticmethod
    def backward(ctx, g):
        return g.view(ctx.shape) * ctx.saved_tensors[0] / ctx.shape[0]


class Reading(Flat):
    @staticmethod
    def backward(ctx, g):
        return g.view(ctx.shape) * g.abs().max().item() / ctx.shape[0]


def hooked(x):
    shape, y = x.shape, x.sin()
    y.register_hook(lambda g: g.flip(0).view(shape[::-1]).T * len(g) / shape.numel())
    z = (y * x).flatten()
    z.register_hook(lambda g, rows=shape[0]: g.view(rows, -1).flip(0).flatten() * y.detach().flatten())
    return z


def inner_gradient(x):
    leaf = x.detach().requires_grad_()
    return torch.autograd.grad(loss(hooked(leaf)[None]), leaf)


func = torch.func
# name: (with functrace's transforms, in eager)
CASES = {
    "grad": (ft.grad(loss), func.grad(loss)),
    "vjp": (lambda x: ft.vjp(row_loss, x)[1](x.sum()), lambda x: func.vjp(row_loss, x)[1](x.sum())),
    "jvp": (lambda x: ft.jvp(loss, (x,), (x.cos(),)), lambda x: func.jvp(loss, (x,), (x.cos(),))),
    "vmap of grad": (ft.vmap(ft.grad(row_loss)), func.vmap(func.grad(row_loss))),
    "jacrev": (ft.jacrev(lambda x: x.softmax(0).sum(1)), func.jacrev(lambda x: x.softmax(0).sum(1))),
    "hessian": (lambda x: ft.hessian(row_loss)(x[0]), lambda x: func.hessian(row_loss)(x[0])),
    "remat": (ft.remat(loss), loss),
    "cond": (
        lambda x: ft.cond(x.sum() > 0, lambda y: y.mean(0), lambda y: y[0] * y.shape[0], x),
        lambda x: x.mean(0) if x.sum() > 0 else x[0] * x.shape[0],
    ),
    "while_loop": (
        lambda x: ft.while_loop(lambda y: y.abs().max() > 0.3, lambda y: y / 2, x.detach()),
        lambda x: halved(x.detach()),
    ),
    "fori_loop": (
        lambda x: ft.fori_loop(0, x.shape[0], lambda i, y: y.sin() + i, x),
        lambda x: repeated(x, x.shape[0]),
    ),
    "scan": (lambda x: ft.scan(cell, x[0], x), unrolled),
    "reversed scan": (lambda x: ft.scan(cell, x[0], x, reverse=True), lambda x: unrolled(x, True)),
    "nested scans": (
        lambda x: ft.scan(lambda c, row: ft.scan(lambda c, y: (c / 2 + y, c), c, row), x.sum(), x)[0],
        lambda x: x.sum() / 2.0 ** x.numel() + (x.flatten().flip(0) * 0.5 ** torch.arange(x.numel())).sum(),
    ),
    "custom_vjp": (scaled_back, scaled_back),
    "custom_jvp": (mixing, mixing),
    "vmap of custom_vjp": (ft.vmap(scaled_back), lambda x: torch.stack(list(map(scaled_back, x)))),
    "autograd.Function": (Flat.apply, Flat.apply),
    "a backward that runs in Python": (Reading.apply, Reading.apply),
    "hooks": (hooked, hooked),
    "autograd.grad": (inner_gradient, inner_gradient),
}


@pytest.mark.parametrize("name", CASES)
def test_one_trace_serves_other_sizes(name):
    ours, eager = CASES[name]
    assert further_traces(ours, matrix, "torch", [(5, 7), (4, 4), (2, 8), (3, 2)], eager) == 0


def test_each_pending_hook_has_the_sizes_of_its_own_call():
    jitted, xs = ft.jit(hooked, backend="torch", dynamic=True), [randn(5, 7), randn(3, 4), randn(6, 2)]
    ours, eager = (torch.autograd.grad(sum(f(x).square().sum() for x in xs), xs) for f in (jitted, hooked))
    torch.testing.assert_close(ours, eager)


def test_a_rule_may_use_sizes_that_are_fixed_later():
    def f(x):
        y = Flat.apply(scaled_back(x))
        return y * int(x.shape[0])

    assert further_traces(f, matrix, "torch", [(19, 7), (19, 19), (3, 4)]) == 1


@pytest.mark.parametrize("name", ["scan", "reversed scan", "nested scans"])
def test_a_symbolic_scan_is_one_native_loop(name, monkeypatch):
    ours, eager = CASES[name]
    encoders, loop = [], NativePlan._control_flow
    monkeypatch.setattr(
        NativePlan, "_control_flow", lambda *args: encoders.append(loop(*args)) or encoders[-1]
    )
    jitted = ft.jit(ours, backend="cpu", dynamic=True)
    for x in (randn(5, 17).detach(), randn(6, 21).detach()):
        torch.testing.assert_close(jitted(x), eager(x))
    assert encoders and all(encoders)
