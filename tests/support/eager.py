"""Comparing functrace with eager torch."""

import copy

import optree
import pytest
import torch

import functrace as ft


def assert_same(actual, expected, **tolerances):
    """Equal trees, dtypes and shapes, NaNs in the same places, and torch's default tolerances."""
    actual_leaves, actual_tree = optree.tree_flatten(actual)
    expected_leaves, expected_tree = optree.tree_flatten(expected)
    assert actual_tree == expected_tree
    for got, wanted in zip(actual_leaves, expected_leaves, strict=True):
        if isinstance(wanted, torch.Tensor | float):
            torch.testing.assert_close(got, wanted, equal_nan=True, **tolerances)
        else:
            assert got == wanted


def float_leaves(tree):
    return [
        x
        for x in optree.tree_leaves(tree)
        if isinstance(x, torch.Tensor) and (x.is_floating_point() or x.is_complex())
    ]


def fresh(args):
    """A copy that keeps strides, and keeps arguments that share memory sharing it."""
    return copy.deepcopy(args)


def seeded(f, *args):
    torch.manual_seed(1)
    return f(*args)


def eager_vjp(f, args, cotangents=None):
    """The float leaves of the output, their cotangents, and autograd's gradients for `args`."""
    args = fresh(args)
    inputs = [x.requires_grad_() for x in float_leaves(args)]
    outputs = float_leaves(seeded(f, *args))
    cotangents = cotangents or [torch.randn(y.shape, dtype=y.dtype, device=y.device) for y in outputs]
    pairs = [(y, ct) for y, ct in zip(outputs, cotangents, strict=True) if y.requires_grad]
    if not pairs:
        return outputs, cotangents, [torch.zeros_like(x) for x in inputs]
    ys, cts = zip(*pairs, strict=True)
    return outputs, cotangents, list(torch.autograd.grad(ys, inputs, cts, materialize_grads=True))


def assert_matches_eager(f, *args, grad=True, **tolerances):
    """`jit(f)` gives eager's results and writes, and with `grad`, `vjp` gives autograd's gradients."""
    ours, theirs = fresh(args), fresh(args)
    assert_same(seeded(ft.jit(f), *ours), seeded(f, *theirs), **tolerances)
    assert_same(ours, theirs, **tolerances)
    if grad and float_leaves(args):
        _, cotangents, expected = eager_vjp(f, args)
        leaves, tree = optree.tree_flatten(fresh(args))
        inputs = float_leaves(leaves)

        def of_floats(floats):
            given = dict(zip(map(id, inputs), floats, strict=True))
            return float_leaves(f(*tree.unflatten([given.get(id(leaf), leaf) for leaf in leaves])))

        _, pullback = seeded(ft.vjp, of_floats, inputs)
        assert_same(pullback(cotangents)[0], expected, **tolerances)


def assert_raises_like_eager(f, *args):
    """Eager raises, and `jit(f)` raises an instance of the same class that names a line of the test."""
    with pytest.raises(Exception) as eager:
        f(*fresh(args))
    with pytest.raises(eager.type, match=r"\w+\.py:\d+ in "):
        ft.jit(f)(*fresh(args))
