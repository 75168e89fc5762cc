"""Each form of an argument gives what the plain one gives, and results belong to the caller."""

import collections
import dataclasses
import functools

import numpy as np
import optree
import pytest
import torch

import functrace as ft
from functrace.errors import UnsupportedError
from tests.support.eager import assert_same

Pair = collections.namedtuple("Pair", "a b")
Fields = dataclasses.make_dataclass("Fields", ["a", "b"])
Frozen = dataclasses.make_dataclass("Frozen", ["a", "b"], frozen=True, slots=True)
A, B = torch.linspace(-1, 1, 48).view(2, 2, 3, 4), torch.linspace(2, 1, 48).view(2, 2, 3, 4)


def loss(a, b):
    return (a.sin() * b).sum()


def with_backward(f, a, b):
    weight = torch.ones((), requires_grad=True)
    ft.jit(lambda a, b: f(a, b) * weight)(a, b).backward()
    return weight.grad


def under_each_transform(f, a, b):
    ones = torch.ones(a.shape)
    return [
        ft.jit(f)(a, b),
        ft.remat(f)(a, b),
        ft.value_and_grad(f, (0, 1))(a, b),
        ft.jit(ft.grad(f, (0, 1)))(a, b),
        ft.vjp(f, a, b)[1](torch.ones(())),
        ft.jvp(f, (a, b), (ones, ones)),
        ft.vmap(ft.grad(f))(a, b) if a.ndim else None,
        ft.scan(lambda total, rows: (total + f(*rows), None), 0.0, (a, b))[0] if a.ndim else None,
        with_backward(f, a, b),
    ]


def read_only(x):
    array = x.numpy().copy()
    array.flags.writeable = False
    return array


LEAVES = {
    "transposed": lambda x: x.transpose(0, 3).contiguous().transpose(0, 3),
    "sliced": lambda x: x.repeat_interleave(2, 3)[..., 1::2],
    "expanded": lambda x: x[:1, :, :1].expand_as(x),
    "channels-last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "empty": lambda x: x[:, :0],
    "0-dim": lambda x: x[1, 1, 1, 1],
    "parameter": torch.nn.Parameter,
    "inference": torch.inference_mode()(torch.clone),
    "array": lambda x: x.numpy(),
    "reversed array": lambda x: x.numpy()[::-1],
    "Fortran array": lambda x: np.asfortranarray(x),
    "big-endian array": lambda x: x.numpy().astype(">f4"),
    "read-only array": read_only,
    "0-dim array": lambda x: np.array(x[1, 1, 1, 1].item(), np.float32),
}
KERNELS = ("sliced", "expanded", "channels-last")  # the other forms reach a backend as one of these, or plain


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("form", "name"), [(x, "torch") for x in LEAVES] + [(x, "cpu") for x in KERNELS])
def test_each_form_of_leaf(form, name, monkeypatch):
    given = [LEAVES[form](x) for x in (A, B)]
    plain = [torch.tensor(x.tolist()).view(x.shape) for x in given]
    monkeypatch.setenv("FUNCTRACE_BACKEND", "torch")
    expected = under_each_transform(loss, *plain)
    monkeypatch.setenv("FUNCTRACE_BACKEND", name)
    assert_same(under_each_transform(loss, *given), expected)


@pytest.fixture
def no_kernels(monkeypatch):
    monkeypatch.setenv("FUNCTRACE_BACKEND", "torch")


def test_the_same_tensor_twice(no_kernels):
    assert_same(under_each_transform(loss, A, A), under_each_transform(loss, A, A.clone()))


TREES = {
    "dict": (lambda a, b: {"z": a, 0: b}, lambda tree: (tree["z"], tree[0])),
    "list": (lambda a, b: [a, None, [b], ()], lambda tree: (tree[0], tree[2][0])),
    "namedtuple": (Pair, lambda tree: (tree.a, tree.b)),
    "OrderedDict": (lambda a, b: collections.OrderedDict(z=a, y=b), lambda tree: tree.values()),
    "defaultdict": (lambda a, b: collections.defaultdict(list, z=a, y=b), lambda tree: tree.values()),
    "deque": (lambda a, b: collections.deque([a, b]), tuple),
    "dataclass": (Fields, lambda tree: (tree.a, tree.b)),
    "frozen dataclass with slots": (Frozen, lambda tree: (tree.a, tree.b)),
    "static leaves": (
        lambda a, b: (a, b, "text", torch.nn.Tanh(), len, {1}, np.array(["x"]), torch.float32),
        lambda tree: tree[:2],
    ),
}


@pytest.mark.parametrize("form", TREES)
def test_each_form_of_tree_by_position_and_by_keyword(form, no_kernels):
    make, take = TREES[form]
    f, tree = lambda tree: loss(*take(tree)), make(A, B)
    values = [ft.jit(f)(tree), ft.jit(f)(tree=tree), ft.remat(f)(tree=tree), ft.vmap(f)(tree).sum()]
    values.append(ft.grad(lambda k, tree: k * f(tree))(1.0, tree=tree))
    assert_same(values, [loss(A, B)] * 5)
    for gradient in (ft.grad(f), ft.jit(ft.grad(f)), ft.vmap(ft.grad(f)), ft.jacrev(f)):
        grads = gradient(tree)
        assert type(grads) is type(tree)
        assert_same(list(take(grads)), [A.cos() * B, A.sin()])


@pytest.mark.parametrize("k", [2, 2.5, True, 2j, np.float32(2.5), np.float64(2.5), np.int8(2), np.True_])
def test_each_form_of_number(k, no_kernels):
    f = lambda x, k: (x * k).abs().sum()
    plain = k.item() if isinstance(k, np.generic) else k
    assert_same([ft.jit(f)(B, k), ft.remat(f)(B, k), ft.vmap(f, (0, None))(B, k).sum()], [f(B, plain)] * 3)
    assert_same([ft.grad(f)(B, k), ft.jit(ft.grad(f))(B, k)], [torch.full_like(B, abs(plain))] * 2)


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        return result * 2 if function is torch.sin else result


class Labelled(torch.Tensor):
    pass


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("transform", [ft.jit, ft.grad, ft.vmap])
def test_what_is_more_than_a_plain_tensor_is_refused(transform, no_kernels):
    f = transform(lambda x: torch.sin(x).sum())
    assert_same(f(A.as_subclass(Labelled)).as_subclass(torch.Tensor), f(A))
    quantized = torch.quantize_per_tensor(A, 0.1, 0, torch.qint8)
    for x in (A.as_subclass(Doubling), np.ma.masked_less(A.numpy(), 0), quantized):
        with pytest.raises((UnsupportedError, ft.errors.DifferentiationError)):
            f(x)


def test_a_write_reaches_an_array_or_raises(no_kernels):
    f, array = ft.jit(lambda x: x.mul_(2)), np.ones(3)
    f(array)
    assert (array == 2).all()
    with pytest.raises(UnsupportedError, match="NumPy array"):
        f(array[::-1])


@pytest.mark.parametrize("size", [5, 300])
def test_a_later_call_neither_overwrites_a_result_nor_sees_a_write_to_one(size, backend):
    weight = torch.ones(size, size)

    def g(x):
        h = (x @ weight).abs()
        last, _ = ft.scan(lambda c, row: (c + row, None), h[0], h)
        return (
            h @ h,
            h,
            h.t().clone(),
            last,
            x[0].clone(),
            weight.clone(),
            torch.zeros(2),
            torch.tensor([1.0, 2.0]),
            torch.tensor(3.0),
        )

    f, xs = ft.jit(g), [torch.full((size, size), k / 4) for k in range(3)]
    expected = [[y.clone() for y in g(x)] for x in xs]
    results = [list(f(x)) for x in xs]
    assert_same(results, expected)
    memories = [y.untyped_storage().data_ptr() for y in (*optree.tree_leaves(results), *xs, weight)]
    assert len(set(memories)) == len(memories)
    for y in optree.tree_leaves(results):
        y.fill_(-1)
    assert_same([list(f(x)) for x in xs], expected)


def test_an_array_that_is_returned_is_each_call_s_own(no_kernels):
    f = ft.jit(lambda: np.zeros(2))
    f()[0] = 1
    assert not f().any()


def by_vjp(f, x):
    return functools.partial(ft.vjp(f, x)[1], torch.ones(3))


def by_jitted_pullback(f, x):
    pullback = functools.partial(ft.jit(ft.vjp(f, x)[1]), torch.ones(3))
    pullback(), pullback()
    return pullback


def by_linearize(f, x):
    return functools.partial(ft.linearize(f, x)[1], torch.ones(3))


def by_backward(f, x):
    scale = torch.ones(3, requires_grad=True)
    y = ft.jit(ft.remat(lambda x: f(x + scale - 1)))(x)
    return lambda: torch.autograd.grad(y.sum(), scale)


@pytest.mark.parametrize("derive", [by_vjp, by_jitted_pullback, by_linearize, by_backward])
@pytest.mark.parametrize("written", ["tensor", "array", "captured"])
def test_a_write_between_the_passes_raises_or_changes_nothing(derive, written, no_kernels):
    x, w = torch.arange(3.0), torch.full((3,), 2.0)
    expected, given = x.cos() * w, x.numpy() if written == "array" else x
    derivative = derive(lambda x: x.sin() * w, given)
    (w if written == "captured" else given)[:] = 7
    if written == "array":
        assert_same(optree.tree_leaves(derivative()), [expected])
    else:
        with pytest.raises(RuntimeError, match="modified"):
            derivative()
