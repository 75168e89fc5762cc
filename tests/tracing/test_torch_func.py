"""The transforms of torch.func inside a traced function."""

import pytest
import torch
from torch import func, vmap

import functrace as ft
from functrace.errors import UnsupportedError
from tests.support.eager import assert_same
from tests.support.programs import normal

x, w, index = normal(4, 3), normal(3, seed=1), torch.tensor([0, 1, 2, 0])
TRACED = {
    "numbers": lambda x, s: vmap(lambda r: 1.5 - r * 2.0 / 3 + s)(x),
    "0-dim examples": lambda x, s: vmap(vmap(lambda r: r * 2.0 - s + 1 + r * True))(x),
    "0-dim halves": lambda x, s: vmap(lambda r: r * s + 2.1)(x[0].half()),
    "0-dim integers": lambda x, s: vmap(lambda i: i * s + 2)(index) * x[:, 0],
    "scalar parameters": lambda x, s: vmap(lambda r: r.add(w, alpha=s).clamp(max=s).abs() ** s)(x),
    "an index each": lambda x, s: vmap(lambda r, i: r[i] * w[i])(x, index),
    "a float argument": lambda x, s: vmap(lambda r, s: r @ w * s, (0, None), chunk_size=3)(x, s),
    "jvp": lambda x, s: func.jvp(lambda r: (r * 2.0 + s).sin() * w, (x,), (x,))[1],
    "jacfwd": lambda x, s: func.jacfwd(lambda r: (r * s).sin() ** 2)(x[0, 0]),
    "functionalize": lambda x, s: func.functionalize(lambda r: r.clone().mul_(2.0) * s)(x),
}


@pytest.mark.parametrize("f", TRACED.values(), ids=TRACED)
def test_it_matches_eager(f):
    fast, a = ft.jit(f, backend="torch"), x.clone().requires_grad_()
    for s in (0.7, 1.5):
        results = fast(a, s), f(a, s)
        assert_same(*results)
        assert_same(*(torch.autograd.grad(y.sum(), a) for y in results))


@pytest.mark.parametrize("transform", [func.grad, func.jacrev, func.hessian, lambda f: vmap(ft.grad(f))])
def test_reverse_mode_is_refused(transform):
    with pytest.raises(UnsupportedError, match=r"torch\.func"):
        ft.jit(transform(lambda x: x.sin().sum()))(x)
