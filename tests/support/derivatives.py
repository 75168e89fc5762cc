"""Checks of a traced function beyond its first gradient."""

import torch

import functrace as ft
from tests.support.eager import assert_same

STEP = 1e-6


def _difference(f, args, directions):
    high, low = (f(*(x + step * d for x, d in zip(args, directions, strict=True))) for step in (STEP, -STEP))
    return tuple((a - b) / (2 * STEP) for a, b in zip(high, low, strict=True))


def assert_higher_derivatives(f, *args):
    """Forward mode and both Hessian products, against finite differences of eager. Takes float64 tensors."""
    directions = tuple(torch.randn_like(x) for x in args)

    def loss(args):
        return f(*args).sin().sum()

    def eager_gradient(*args):
        return torch.autograd.grad(loss([x.requires_grad_() for x in args]), args)

    def slope(args):
        return sum((g * d).sum() for g, d in zip(ft.grad(loss)(args), directions, strict=True))

    (tangent,) = _difference(lambda *args: [f(*args)], args, directions)
    curvature = _difference(eager_gradient, args, directions)
    assert_same(ft.jvp(f, args, directions)[1], tangent, rtol=1e-5, atol=1e-6)
    assert_same(ft.jvp(ft.grad(loss), (args,), (directions,))[1], curvature, rtol=1e-5, atol=1e-5)
    assert_same(ft.grad(slope)(args), curvature, rtol=1e-5, atol=1e-5)


def assert_eager_strides(f, *args):
    """The traced result has the strides that `view` and `contiguous` would see in eager."""
    seen = []
    ft.eval_shape(lambda *args: seen.append(f(*args).stride()), *args)
    assert seen == [f(*args).stride()]
