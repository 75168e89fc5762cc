"""Arguments and results that are neither tensors nor built-in containers."""

import collections
import dataclasses
import types

import pytest
import torch
from torch.utils import _pytree

import functrace as ft
from tests.support.eager import assert_same


class Scaled:
    def __init__(self, values, scale):
        self.values, self.scale = values, scale


_pytree.register_pytree_node(Scaled, lambda x: ([x.values], [x.scale]), lambda xs, c: Scaled(*xs, *c))


def test_a_class_registered_with_torch_is_a_pytree():
    x = torch.randn(2, 3)
    gradient = ft.jit(ft.vmap(ft.grad(lambda s: s.values.square().sum() * s.scale)), backend="torch")
    for scale in (2.0, 3.0):
        result = gradient(Scaled(x, scale))
        assert_same((result.values, result.scale), (2 * scale * x, scale))


@dataclasses.dataclass
class Output(collections.OrderedDict):
    first: torch.Tensor
    missing: None = None


def test_a_dataclass_that_is_a_dict_keeps_its_items():
    def f(x):
        output = Output(x.sin())
        output.update(extra=x.cos(), first=output.first)
        return output

    x = torch.randn(2, 3)
    output = ft.vmap(f)(x)
    assert list(output) == ["extra", "first"] and output["first"] is output.first
    assert_same([output.first, output["extra"], output.missing], [x.sin(), x.cos(), None])


class Box:
    def __init__(self, content):
        self.content = content


class Slotted:
    __slots__ = ("content",)
    __init__ = Box.__init__


class Items(dict):
    pass


class Row(list):
    pass


HOLDERS = {
    "attribute": (Box, lambda box: box.content),
    "slot": (Slotted, lambda box: box.content),
    "namespace": (lambda x: types.SimpleNamespace(x=x), lambda box: box.x),
    "nested": (lambda x: Box([1, {"a": Slotted(x)}]), lambda box: box.content[1]["a"].content),
    "dict subclass": (lambda x: Items(a=x), lambda box: box["a"]),
    "list subclass": (lambda x: Row([x]), lambda box: box[0]),
    "distribution": (lambda x: torch.distributions.Normal(x, 1.0), lambda box: box.mean),
}


@pytest.mark.parametrize("name", HOLDERS)
def test_a_returned_object_holds_each_call_s_own_tensors(name):
    pack, unpack = HOLDERS[name]
    jitted = ft.jit(lambda x: pack(x.sin()), backend="torch")
    xs = torch.randn(2, 3)
    boxes = [jitted(x) for x in xs]
    assert type(boxes[0]) is type(pack(xs))
    assert_same([unpack(box) for box in boxes], list(xs.sin()))
    _, aux = ft.grad(lambda x: (x.sum(), pack(x.cos())), has_aux=True)(xs)
    assert_same(unpack(aux), xs.cos())
    with pytest.raises(ft.errors.UnsupportedError, match="vmap cannot look into"):
        ft.vmap(pack)(xs)


def test_an_object_without_traced_tensors_comes_back_as_itself():
    box = Box(torch.ones(2))
    assert ft.jit(lambda x: (x, box), backend="torch")(torch.ones(2))[1] is box


def looped(x):
    box = Box(x)
    box.itself = box
    return box


@pytest.mark.parametrize("f", [looped, lambda x: lambda: x, lambda x: Box(lambda: x)])
def test_an_object_that_cannot_be_rebuilt_is_refused(f):
    with pytest.raises(ft.errors.UnsupportedError, match="holds traced tensors"):
        ft.jit(f)(torch.ones(2))
