"""Every ordered pair and triple of the transforms, against autograd and Python loops.

Each entry of TRANSFORMS turns a function from a vector to a vector into another, so that they chain. The modules
in `composition/` add further functions and transforms.
"""

import importlib
import itertools
import pkgutil
import random

import pytest
import torch
import torch.nn.functional as F

import functrace as ft
from tests.support import loops
from tests.support.eager import assert_same, seeded
from tests.support.programs import normal
from tests.transforms import composition

weights, rows = normal(3, 3, seed=1), normal(2, 3, seed=2)


def two_examples(x):
    return torch.stack([x, -0.7 * x.flip(0)])


def pulled_back(y, x, cotangent):
    return torch.autograd.grad(y, x, cotangent, create_graph=True)[0]


def eager_grad(f):
    def gradient(x):
        x = x.clone()
        return pulled_back(f(x).sin().sum(), x, None)

    return gradient


def eager_jvp(f):
    def directional(x):
        point = x.clone()
        y = f(point)
        dummy = torch.zeros_like(y, requires_grad=True)
        return y + pulled_back(pulled_back(y, point, dummy), dummy, x.cos())

    return directional


def eager_vmap(f):
    def mapped(x):
        state, results = torch.get_rng_state(), []
        for example in two_examples(x):
            torch.set_rng_state(state)
            results.append(f(example))
        return results[0] - 2 * results[1]

    return mapped


def our_vmap(f):
    def mapped(x):
        results = ft.vmap(f, randomness="same")(two_examples(x))
        return results[0] - 2 * results[1]

    return mapped


TRANSFORMS = {
    "grad": (lambda f: ft.grad(lambda x: f(x).sin().sum()), eager_grad),
    "jvp": (lambda f: lambda x: torch.add(*ft.jvp(f, (x,), (x.cos(),))), eager_jvp),
    "vmap": (our_vmap, eager_vmap),
    "remat": (ft.remat, lambda f: f),
    "jit": (ft.jit, lambda f: f),
}


class Squash(torch.autograd.Function):
    """tanh with a derivative that is not its own, as the reference for both kinds of custom rule."""

    @staticmethod
    def forward(ctx, x):
        y = x.tanh()
        ctx.save_for_backward(x, y)
        return y

    @staticmethod
    def backward(ctx, grad):
        x, y = ctx.saved_tensors
        return grad * (y * x).cos()


squash_jvp, squash_vjp = ft.custom_jvp(torch.tanh), ft.custom_vjp(torch.tanh)
squash_jvp.defjvp(lambda xs, ts: (y := squash_jvp(*xs), ts[0] * (y * xs[0]).cos()))
squash_vjp.defvjp(lambda x: (y := squash_vjp(x), y * x), lambda product, ct: (ct * product.cos(),))


def scan(t, x):
    def step(h, row):
        return (h @ weights + row * x).tanh(), h * x

    h, ys = t.scan(step, x.sin(), rows, reverse=True)
    return h + ys.sum(0)


def cond(t, x):
    return t.cond(x[0] > 0, lambda y: y * x[0].sqrt(), lambda y: x.exp() * (-x[0]).log(), x.sin())


def while_loop(t, x):
    return t.while_loop(lambda h: h.square().sum() < 30, lambda h: 1.5 * h + 0.1 * x.sin(), x)


def closure(t, x):
    return t.vmap(lambda row: t.fori_loop(1, 3, lambda i, h: (h * x * i).sin(), row))(rows).sum(0)


def custom_rules(t, x):
    first, second = (squash_jvp, squash_vjp) if t is ft else (Squash.apply, Squash.apply)
    return t.scan(lambda h, row: (second(h * row), None), first(x) * x, rows)[0]


def dropout(t, x):
    h = F.dropout(x.exp(), 0.2) + x
    return t.scan(lambda h, _: (F.dropout(h * x, 0.3).cos() + h, None), h, length=2)[0]


FUNCTIONS = [scan, cond, while_loop, closure, custom_rules, dropout]
BASIC = {*FUNCTIONS, *TRANSFORMS}
for found in pkgutil.iter_modules(composition.__path__):
    module = importlib.import_module(f"{composition.__name__}.{found.name}")
    FUNCTIONS += getattr(module, "FUNCTIONS", ())
    TRANSFORMS |= getattr(module, "TRANSFORMS", {})


def cases(count):
    return [
        (function, names) for function in FUNCTIONS for names in itertools.product(TRANSFORMS, repeat=count)
    ]


def sampled(all_cases, count):
    """The rest are left to the sweeps."""
    chosen = set(random.Random(0).sample(range(len(all_cases)), count))
    return [pytest.param(*x, marks=() if i in chosen else pytest.mark.sweep) for i, x in enumerate(all_cases)]


BASIC_PAIRS = [(function, names) for function, names in cases(2) if BASIC.issuperset([function, *names])]
OTHER_PAIRS = [case for case in cases(2) if case not in BASIC_PAIRS]
CASES = [*cases(1), *BASIC_PAIRS, *sampled(OTHER_PAIRS, 150), *sampled(cases(3), 100)]
# There is no reference for this one: a last bit of the argument moves autograd's own result by 7e-4.
CASES = [case for case in CASES if getattr(case, "values", case) != (dropout, ("laplacian",) * 3)]


def check(function, names):
    ours, reference = lambda x: function(ft, x), lambda x: function(loops, x)
    for name in reversed(names):
        ours, reference = TRANSFORMS[name][0](ours), TRANSFORMS[name][1](reference)
    x = torch.tensor([0.6, -0.4, 0.9], dtype=torch.float64)
    expected = seeded(lambda: (reference(x.clone().requires_grad_()).detach(), torch.rand(1)))
    assert_same(seeded(lambda: (ours(x), torch.rand(1))), expected)


def name_of(value):
    return "-".join(value) if isinstance(value, tuple) else value.__name__


@pytest.mark.parametrize(("function", "names"), CASES, ids=name_of)
def test_transforms_compose(function, names, monkeypatch):
    monkeypatch.setenv("FUNCTRACE_BACKEND", "torch")
    check(function, names)


@pytest.mark.parametrize(("function", "names"), random.Random(0).sample(cases(2), 24), ids=name_of)
def test_compositions_compile(function, names, monkeypatch):
    monkeypatch.setenv("FUNCTRACE_BACKEND", "cpu")
    check(function, names)


def test_nested_derivatives_do_not_confuse_their_perturbations():
    assert ft.grad(lambda x: x * ft.grad(lambda y: x + y)(1.0))(1.0) == 1
    one = torch.tensor(1.0)
    assert ft.jvp(lambda x: x * ft.jvp(lambda y: x + y, (one,), (one,))[1], (one,), (one,))[1] == 1
    assert ft.grad(lambda x: ft.grad(lambda y: x * y * y)(x))(3.0) == 12


def attention(x):
    q = x.view(1, 2, 3, 2)
    return F.scaled_dot_product_attention(q, q.sin(), q.cos(), is_causal=True)


def convolution(x):
    return F.conv2d(x.view(1, 1, 4, 3), x[:8].view(2, 1, 2, 2)).sin()


@pytest.mark.parametrize(
    "f",
    [
        attention,
        convolution,
        lambda x: F.max_pool2d(x.view(1, 4, 3), 2).sin() + F.avg_pool2d(x.view(1, 4, 3), 2).sin(),
        lambda x: F.layer_norm(x.view(3, 4), (4,), x[:4]) + F.group_norm(x.view(1, 3, 4), 3)[0],
        lambda x: F.batch_norm(x.view(4, 3), None, None, x[:3], training=True),
    ],
    ids=["attention", "convolution", "pooling", "layer_and_group_norm", "batch_norm"],
)
def test_forward_mode_and_hessians_of_layers(f):
    x = normal(12)
    ft.testing.check_grads(f, (x,))
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = torch.autograd.functional.hessian(lambda x: f(x).sin().sum(), x)
    assert_same(ft.hessian(lambda x: f(x).sin().sum())(x), expected)
