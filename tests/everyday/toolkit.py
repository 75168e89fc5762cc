"""A case is written once against a toolkit `t`, and runs with eager torch and then with functrace."""

import contextlib
import functools
import random
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils import _pytree as pytree

import functrace as ft

MODES = ("nojit", "default", "cpu", "torch")
f64 = torch.float64


def _grad(f):
    def gradient(x, *rest):
        leaves, tree = pytree.tree_flatten(x)
        nested = any(v.requires_grad for v in pytree.tree_leaves((x, rest)) if isinstance(v, torch.Tensor))
        leaves = [v.clone() if v.requires_grad else v.detach().requires_grad_() for v in leaves]
        with torch.enable_grad():
            y = f(pytree.tree_unflatten(leaves, tree), *rest)
            grads = torch.autograd.grad(y, leaves, create_graph=nested, materialize_grads=True)
        return pytree.tree_unflatten(list(grads), tree)

    return gradient


def _vmap(f, in_dims=0, randomness=None):
    def mapped(*args):
        dims = in_dims if isinstance(in_dims, tuple) else (in_dims,) * len(args)
        n = next(pytree.tree_leaves(a)[0].shape[d] for a, d in zip(args, dims, strict=True) if d is not None)
        rows = [
            f(
                *[
                    a if d is None else pytree.tree_map(lambda v: v.select(d, i), a)
                    for a, d in zip(args, dims, strict=True)
                ]
            )
            for i in range(n)
        ]
        return pytree.tree_map(lambda *v: torch.stack(v), *rows)

    return mapped


def _scan(f, carry, xs):
    ys = []
    for i in range(len(pytree.tree_leaves(xs)[0])):
        carry, y = f(carry, pytree.tree_map(lambda v: v[i], xs))
        ys.append(y)
    return carry, pytree.tree_map(lambda *v: torch.stack(v), *ys)


def _while(test, body, carry):
    while test(carry):
        carry = body(carry)
    return carry


def toolkit(mode):
    A = torch.autograd.functional
    loops = {"scan": _scan, "while_loop": _while, "cond": lambda p, a, b, *x: a(*x) if p else b(*x)}
    if mode == "eager":
        jac = lambda f: lambda x: A.jacobian(f, x, create_graph=x.requires_grad)
        return types.SimpleNamespace(
            mode=mode,
            jit=lambda f: f,
            grad=_grad,
            vmap=_vmap,
            jacrev=jac,
            jacfwd=jac,
            remat=lambda f: f,
            hessian=lambda f: lambda x: A.hessian(f, x),
            jvp=lambda f, x, v: A.jvp(f, x, v),
            **loops,
        )
    names = ("grad", "vmap", "jacrev", "jacfwd", "hessian", "jvp")
    jit = {"nojit": lambda f: f, "default": ft.jit}.get(mode) or functools.partial(ft.jit, backend=mode)
    return types.SimpleNamespace(mode=mode, jit=jit, **{n: getattr(ft, n) for n in (*names, *loops, "remat")})


def run(body, mode):
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    return body(toolkit(mode))


def same(got, want, tol, where="result"):
    brief = lambda v: " ".join(
        str(v.detach().flatten()[:6].tolist() if isinstance(v, torch.Tensor) else v).split()
    )[:160]
    if isinstance(want, dict):
        assert isinstance(got, dict) and got.keys() == want.keys(), (
            f"{where}: expected {brief(want)}, got {brief(got)}"
        )
        for key in want:
            same(got[key], want[key], tol, f"{where}[{key!r}]")
    elif isinstance(want, (list, tuple)):
        assert len(got) == len(want), f"{where}: expected {len(want)} items, got {len(got)}"
        for i, (a, b) in enumerate(zip(got, want, strict=True)):
            same(a, b, tol, f"{where}[{i}]")
    elif isinstance(want, torch.Tensor):
        assert isinstance(got, torch.Tensor), f"{where}: expected {brief(want)}, got {got!r}"
        got.detach() + 0  # a leaked stand-in raises here
        assert (got.dtype, got.shape) == (want.dtype, want.shape), (
            f"{where}: expected {want.dtype}{list(want.shape)}, got {got.dtype}{list(got.shape)}"
        )
        tol = (
            tol
            if tol is not None
            else {f64: 1e-8, torch.half: 4e-3, torch.bfloat16: 3e-2}.get(want.dtype, 1e-4)
        )
        assert torch.allclose(got, want, rtol=tol, atol=tol, equal_nan=True), (
            f"{where}: expected {brief(want)}, got {brief(got)}"
        )
    else:
        assert type(got) is type(want) and got == want, f"{where}: expected {brief(want)}, got {brief(got)}"


def like_eager(may_refuse=False):
    """Makes a test of a case. With `may_refuse`, a clear error of functrace's own is as good as eager's answer."""

    def as_test(body):
        @pytest.mark.parametrize("mode", MODES)
        def test(mode):
            want = run(body, "eager")
            with contextlib.suppress(*[ft.errors.FunctraceError] * may_refuse):
                same(run(body, mode), want, None)

        test.__doc__ = body.__doc__
        return test

    return as_test


def mlp(*middle):
    return nn.Sequential(nn.Linear(3, 4), *(middle or [nn.Tanh()]), nn.Linear(4, 2))


def weights(module):
    return {k: v.detach().clone() for k, v in module.named_parameters()}


def train(module, call, steps=3):
    """A few SGD steps on the loss `call(step)`. Gives the losses and the final state."""
    optimizer, losses = torch.optim.SGD(module.parameters(), lr=0.1), []
    for step in range(steps):
        optimizer.zero_grad()
        loss = call(step)
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return losses, {k: v.clone() for k, v in module.state_dict().items()}
