import collections
import dataclasses
import gc
import weakref

import numpy as np
import pytest
import torch

import functrace as ft
from benchmarks import workloads
from tests.support.eager import assert_same, eager_vjp, float_leaves

Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass(frozen=True)
class Layer:
    weight: torch.Tensor
    name: str = "layer"


SMALL = {
    "cross_entropy": (33, 1025),
    "narrow_nll": (1001, 30),
    "norm_gelu": (130, 70),
    "norm_swiglu": (130, 70),
    "mixture": (333, 5, 3),
    "tiny_mlp": (),
    "gpt": (2, 32, 2, 2, 9, 50),
}


@pytest.mark.parametrize("name", SMALL)
def test_workloads_match_autograd_without_using_it(name, backend, monkeypatch):
    loss, params, data = workloads.WORKLOADS[name](*SMALL[name])
    (value,), _, expected = eager_vjp(lambda params: loss(params, *data), (params,), [torch.tensor(1.0)])

    def refuse(*args, **kwargs):
        raise AssertionError("functrace must differentiate on its own")

    for owner, names in ((torch.autograd, "grad backward"), (torch.func, "grad vjp jvp vmap grad_and_value")):
        for attribute in names.split():
            monkeypatch.setattr(owner, attribute, refuse)
    for f in (ft.value_and_grad(loss), ft.jit(ft.value_and_grad(loss)), ft.value_and_grad(ft.remat(loss))):
        actual, grads = f(params, *data)
        assert_same([actual, *float_leaves(grads)], [value.detach(), *expected])
    _, tangent = ft.jvp(lambda params: loss(params, *data), (params,), (grads,))
    assert_same(
        tangent, sum(gradient.double().square().sum() for gradient in expected).float(), rtol=1e-5, atol=0
    )


def test_gradients_mirror_any_pytree():
    def f(tree):
        return tree["b"].x.sum() * 2 + tree["a"][0].weight.sum() * tree["b"].y + len(tree["a"][0].name)

    tree = {"b": Point(torch.ones(2), 3), "a": [Layer(torch.ones(1)), None, torch.ones(2), torch.arange(2)]}
    grads = ft.grad(f)(tree)
    assert list(grads) == ["b", "a"]
    assert_same(grads["b"], Point(torch.full((2,), 2.0), None))
    assert_same([grads["a"][0].weight, *grads["a"][1:]], [torch.tensor([3.0]), None, torch.zeros(2), None])


def test_argnums_aux_and_keywords():
    def f(x, y, *, scale):
        return (x * y).sum() * scale, {"product": x * y, "note": "static"}

    x, y = torch.randn(3), torch.randn(3)
    (value, aux), grads = ft.value_and_grad(f, argnums=(1, 0), has_aux=True)(x, y, scale=2)
    assert_same((value, aux, grads), (*f(x, y, scale=2), (2 * x, 2 * y)))
    assert_same(ft.grad(f, -1, has_aux=True)(x, y, scale=1), (x, aux))


def test_each_leaf_gets_its_own_partial_derivative(backend):
    x = torch.randn(4)
    first, second = ft.grad(lambda a, b: (a * b * b * x).sum(), argnums=(0, 1))(x, x)
    assert_same((first, second), (x**3, 2 * x**3))


def test_gradients_are_writable_and_share_no_memory(backend):
    grads = ft.grad(lambda xs: (xs[0] + xs[1]).sum())([torch.ones(3), torch.ones(3), torch.ones(3)])
    grads[0][0] = 5.0
    grads[2][0] = 7.0
    assert_same(grads, [torch.tensor([5.0, 1, 1]), torch.ones(3), torch.tensor([7.0, 0, 0])])


def test_numbers_and_numpy_leaves():
    assert_same(ft.grad(lambda x: x**3)(2.0), torch.tensor(12.0))
    assert_same(ft.grad(lambda x: x**3)(np.float64(2)), torch.tensor(12.0, dtype=torch.float64))
    array = np.arange(4.0)[::-1]
    assert_same(ft.grad(lambda x, k: (x * x * k).sum())(array, np.float32(2)), torch.tensor(4 * array))


@pytest.mark.parametrize(
    "layout",
    [
        lambda x: x.transpose(0, 3),
        lambda x: x[:, ::2, 1:],
        lambda x: x[:1].expand(4, -1, -1, -1),
        lambda x: x.contiguous(memory_format=torch.channels_last),
        lambda x: x[:0],
        lambda x: x[0, 0, 0, 0],
        lambda x: torch.complex(x, x * 2).conj().imag,
        torch.nn.Parameter,
    ],
)
def test_any_layout_of_strides(layout, backend):
    x = layout(torch.randn(2, 5, 3, 4))
    assert_same(ft.grad(lambda x: (x.sin() * x).sum())(x), x.cos() * x + x.sin())


def test_results_have_eagers_strides(backend):
    f = lambda x: (x.t().contiguous(), x.t() * 2, (x @ x.t()).t(), x.t().sum(0))
    x = torch.randn(4, 6)
    assert [y.stride() for y in ft.jit(f)(x)] == [y.stride() for y in f(x)]


def test_transforms_nest_to_any_order(backend):
    f = lambda x: torch.sin(x) * x
    x = torch.tensor(0.3, dtype=torch.float64)
    forward = lambda f: lambda x: ft.jvp(f, (x,), (torch.ones_like(x),))[1]
    fourth = x * x.sin() - 4 * x.cos()
    assert_same(ft.grad(ft.grad(ft.grad(ft.grad(f))))(x), fourth)
    assert_same(forward(ft.jit(ft.grad(ft.remat(forward(ft.grad(ft.remat(f)))))))(x), fourth)


def test_a_pullback_can_be_called_again(backend):
    x, cotangent = torch.randn(5), torch.randn(5)
    out, pullback, aux = ft.vjp(lambda x: ({"y": x.exp(), "n": x.argmax()}, "aux"), x, has_aux=True)
    assert_same((out["y"], aux), (x.exp(), "aux"))
    out["y"].zero_()
    for scale in (1, 2):
        assert_same(pullback({"n": None, "y": scale * cotangent}), (scale * cotangent * x.exp(),))


def test_a_pullback_refuses_inputs_written_since():
    x = torch.randn(3)
    _, pullback = ft.vjp(torch.sin, x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified in place"):
        pullback(torch.ones(3))


def test_linearize_runs_the_function_once(backend):
    calls, x, tangent = [], torch.randn(5), torch.randn(5)
    out, pushforward = ft.linearize(lambda x: calls.append(1) or (x.sin(), torch.ones(2)), x)
    assert_same(out, (x.sin(), torch.ones(2)))
    for scale in (1, 2):
        assert_same(pushforward(scale * tangent), (scale * tangent * x.cos(), torch.zeros(2)))
    assert calls == [1]


def test_vjp_conjugates_and_linear_transpose_does_not(backend):
    matrix, x, cotangent = (torch.randn(shape, dtype=torch.complex128) for shape in ((3, 4), (4,), (3,)))
    f = lambda x: matrix @ x
    assert_same(ft.vjp(f, x)[1](cotangent), (matrix.mH @ cotangent,))
    assert_same(ft.linear_transpose(f, x)(cotangent), (matrix.T @ cotangent,))


def test_stop_gradient_stops_both_modes_and_no_grad_only_reverse():
    def stopped(x):
        return x * ft.stop_gradient({"x": x})["x"]

    def without_grad(x):
        with torch.no_grad():
            constant = x * 1
        return x * constant

    x, one = torch.tensor(3.0), torch.tensor(1.0)
    assert (ft.grad(stopped)(x), ft.jvp(stopped, (x,), (one,))[1]) == (3, 3)
    assert (ft.grad(without_grad)(x), ft.jvp(without_grad, (x,), (one,))[1]) == (3, 6)
    with torch.no_grad():
        assert ft.grad(torch.square)(x) == 6


def test_remat_recomputes_and_keeps_less(backend):
    def block(x, w):
        for _ in range(4):
            x = torch.tanh(x @ w)
        return x

    def net(block):
        return lambda w, x: block(block(block(block(x, w), w), w), w).sum()

    w, x = torch.randn(32, 32) / 6, torch.randn(512, 32)
    plain, cheap = ft.grad(net(block)), ft.grad(net(ft.remat(block)))
    assert_same(cheap(w, x), plain(w, x))
    assert ft.explain(cheap, w, x).peak_bytes < 0.6 * ft.explain(plain, w, x).peak_bytes
    assert "matmul" in {value.primitive for value in ft.explain(cheap, w, x).recomputed}


@pytest.mark.parametrize("transform", [ft.grad, ft.jit, ft.vmap, lambda f: ft.jit(ft.grad(ft.remat(f)))])
def test_arguments_and_results_die_without_the_collector(transform, backend):
    f = transform(lambda x: torch.cat([x.t().sin(), x.t()]).softmax(0).square().sum())
    gc.disable()
    try:
        for _ in range(3):
            x = torch.randn(3, 4)
            references = weakref.ref(x), weakref.ref(f(x))
            del x
            assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()
