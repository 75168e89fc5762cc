"""Subclasses that hold other tensors, and say so by `__tensor_flatten__`. tests/distributed has DTensor."""

import pytest
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._pytree import tree_map_only

import functrace as ft
from functrace.errors import UnsupportedError
from tests.support.eager import assert_same


class Quantized(torch.Tensor):
    @staticmethod
    def __new__(cls, codes, scale):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, codes.stride(), dtype=scale.dtype)

    def __init__(self, codes, scale):
        self.codes, self.scale = codes, scale

    def __tensor_flatten__(self):
        return ["codes", "scale"], None

    @staticmethod
    def __tensor_unflatten__(inner, *_):
        return Quantized(**inner)

    @classmethod
    def __torch_dispatch__(cls, op, types, args, kwargs=None):
        if op in (torch.ops.aten.detach.default, torch.ops.aten.t.default):
            return Quantized(op(args[0].codes), args[0].scale)
        return op(*tree_map_only(Quantized, lambda x: x.codes * x.scale, args), **kwargs or {})


def quantized_layer():
    layer = nn.Linear(3, 4)
    weight = Quantized(torch.randint(-9, 9, (4, 3), dtype=torch.int8), torch.tensor(0.25))
    layer.weight = nn.Parameter(weight, requires_grad=False)
    return layer


def contents(x):
    return [contents(x.a), contents(x.b)] if type(x) is TwoTensor else x


def pair(*shape):
    return TwoTensor(torch.randn(shape), torch.randn(shape))


@pytest.mark.counts_traces
def test_a_quantized_parameter_is_read_afresh():
    layer, x, traces = quantized_layer(), torch.randn(2, 3), []
    jitted = ft.jit(lambda x: traces.append(None) or layer(x).relu())
    with torch.no_grad():
        for _ in range(3):
            layer.weight.scale.mul_(2)
            assert_same(jitted(x), layer(x).relu())
        assert len(traces) == 1
        layer.weight.codes = -layer.weight.codes
        assert_same(jitted(x), layer(x).relu())


@pytest.mark.parametrize("wrap", [ft.jit, ft.remat])
@pytest.mark.parametrize("make", [pair, lambda *x: TwoTensor(pair(*x), pair(*x))], ids=["flat", "nested"])
def test_arguments_results_and_writes(wrap, make):
    def f(x, w):
        x[0].mul_(2)
        return {"same": x, "new": (x @ w).tanh()}

    transformed, w = wrap(f), torch.randn(3, 2)
    for _ in range(3):
        x = make(4, 3)
        twin = x.clone()
        result = transformed(x, w)
        assert result["same"] is x
        assert_same(*({key: contents(y) for key, y in each.items()} for each in (result, f(twin, w))))


def test_a_derivative_through_one_is_refused():
    """That of what it does to its parts need not be eager's."""
    layer, x = quantized_layer(), torch.randn(2, 3)
    with pytest.raises(UnsupportedError, match="differentiate through a Quantized"):
        ft.grad(lambda x: layer(x).sum())(x)
    with pytest.raises(UnsupportedError, match="differentiate through a Quantized"):
        ft.jit(layer)(x).sum().backward()
    with pytest.raises(UnsupportedError, match="differentiate a TwoTensor"):
        ft.grad(torch.sum)(pair(2))
    layer.requires_grad_(False)
    assert_same(ft.grad(lambda w: (layer(x) * w).sum())(torch.ones(2, 4)), layer(x))
