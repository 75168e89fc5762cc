"""Classes, attributes, flags and identity of arguments and results are eager's."""

import collections
import copy

import opt_einsum
import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.testing import assert_close

import functrace as ft

X = torch.tensor([0.5, -1.0, 2.0])


class Image(torch.Tensor):
    gamma = 2

    @property
    def brightness(self):
        return self.mean()

    def corrected(self):
        return self**self.gamma

    def norm(self):
        return super().norm() + 1


class Photo(Image):
    pass


class Scaled(nn.Parameter):
    def doubled(self):
        return self * 2


def described(value):
    """All that a user could tell a result by."""
    if isinstance(value, torch.Tensor):
        contents = [round(x, 4) for x in value.detach().flatten().tolist()]
        return type(value), value.requires_grad, value.is_leaf, described(vars(value)), contents
    if isinstance(value, dict):
        return {key: described(item) for key, item in value.items()}
    return list(map(described, value)) if isinstance(value, tuple | list) else value


def tagged(tensor, **attributes):
    tensor = copy.copy(tensor)
    vars(tensor).update(attributes)
    return tensor


def assert_as_eager(f, *calls, traces=None):
    """Each of `calls` makes arguments. They are compared afterwards too. Each is made thrice, for the fast path."""
    count = []

    def counted(*args):
        count.append(None)
        return f(*args)

    jitted, rematerialized = ft.jit(counted, backend="torch"), ft.remat(f)
    for make in calls:
        for _ in range(3):
            outcomes = [(g(*(args := make())), args) for g in (f, jitted, rematerialized)]
            assert described(outcomes[1]) == described(outcomes[0]) == described(outcomes[2])
    assert traces is None or len(count) == traces


KINDS = [
    lambda: (X.clone(),),
    lambda: (X.clone().as_subclass(Image),),
    lambda: (X.clone().as_subclass(Photo),),
    lambda: (nn.Parameter(X.clone(), requires_grad=False),),
    lambda: (nn.Parameter(X.clone()),),
    lambda: (Scaled(X.clone()),),
]


@pytest.mark.counts_traces
def test_the_class_of_an_argument_is_seen_and_reaches_results():
    def f(x):
        seen = [isinstance(x, cls) for cls in (Image, Photo, nn.Parameter, Scaled)]
        return (
            seen,
            x.__class__,
            x,
            x.sin(),
            x[0],
            2 * x + torch.ones(3),
            torch.cat([x, x]),
            x.max(0),
            x.detach(),
        )

    assert_as_eager(f, *KINDS, traces=len(KINDS))


@pytest.mark.counts_traces
def test_methods_and_properties_of_a_subclass():
    image = KINDS[1]()[0]
    f = lambda x: (x.brightness, x.corrected(), x.norm(), x + image)
    assert_as_eager(f, KINDS[1], KINDS[2], lambda: (tagged(image, gamma=3),), traces=3)
    assert_as_eager(lambda w: w.doubled(), KINDS[-1], traces=1)


def test_as_subclass():
    def f(x):
        image = (x * 2).as_subclass(Photo)
        return image.corrected().as_subclass(torch.Tensor), image, x.as_subclass(Image)

    assert_as_eager(f, *KINDS[:2], KINDS[4])


def test_as_subclass_keeps_the_gradient_of_a_captured_tensor():
    w = nn.Parameter(X.clone())
    ft.jit(lambda x: (w.as_subclass(Image) * x).sum(), backend="torch")(X).backward()
    assert_close(w.grad, X)


def test_subclasses_under_other_transforms():
    image = X.as_subclass(Image)
    value, gradient = ft.value_and_grad(lambda x: x.corrected().sum())(image)
    assert described([value, gradient]) == described([image.corrected().sum(), 2 * X])
    assert described(ft.vmap(lambda x: x.corrected())(image)) == described(image.corrected())
    assert described(ft.cond(X[0] > 0, Image.corrected, torch.sin, image)) == described(image.corrected())
    carry, _ = ft.scan(lambda c, x: (c.corrected() + x.brightness, None), image, image[:1])
    assert described(carry) == described(image.corrected() + image[0])


@pytest.mark.counts_traces
def test_attributes_of_an_argument_are_never_stale():
    def f(x):
        return x * getattr(x, "scale", 1) * getattr(x, "mask", 1) + sum(getattr(x, "sizes", ()))

    cases = [
        {},
        {"scale": 2.0},
        {"scale": 3.0},
        {"mask": X > 0},
        {"mask": X < 0},
        {"sizes": [1]},
        {"sizes": [2]},
    ]
    assert_as_eager(f, *[lambda case=case: (tagged(X, **case),) for case in cases], lambda: (X,), traces=5)


@pytest.mark.counts_traces
def test_attributes_are_set_on_results_and_arguments():
    def f(x):
        y = x * 2
        y.__dict__.update(x.__dict__)
        y.scale, y.source, y.unit = x.scale * 2, x.sin(), "m"
        x.seen = True
        x.log.append(x.sum())
        del x.scale
        return y

    assert_as_eager(
        f, lambda: (tagged(X, scale=2.0, log=[]),), lambda: (tagged(X, scale=5.0, log=[]),), traces=1
    )


def test_attributes_under_grad():
    def f(x):
        y = x * x.scale
        y.half = y / 2
        return y.sum(), y

    gradient, y = ft.grad(f, has_aux=True)(tagged(X, scale=4))
    assert described([gradient, y]) == described([torch.full((3,), 4.0), f(tagged(X, scale=4))[1]])


def test_donation_spares_attributes():
    x = tagged(X.clone(), mask=torch.ones(3))
    ft.jit(lambda x: (x + 1, x.mask + 1), backend="cpu", donate_argnums=[0])(x)
    assert_close(x.mask, torch.ones(3))


@pytest.mark.counts_traces
def test_the_same_tensor_twice():
    same, distinct = lambda: (X.clone(),) * 2, lambda: (X.clone(), X.clone())
    assert_as_eager(lambda a, b: a + 1 if a is b else a - b, same, distinct, same, traces=2)
    assert_as_eager(lambda a, b: a.add_(1) * b, same, distinct, traces=2)
    assert ft.grad(lambda w, a, b: w * (a is b))(1.0, X, X) == 1


@pytest.mark.counts_traces
def test_is_leaf():
    w = X.clone().requires_grad_()
    f = lambda x: (x.is_leaf, (x * 2).is_leaf, x.detach().requires_grad_().is_leaf)
    assert_as_eager(f, lambda: (w,), lambda: (w * 1,), lambda: (X,), traces=3)


@pytest.mark.parametrize("make", [torch.clone, nn.Parameter, lambda x: x.as_subclass(Image)])
def test_a_dict_keyed_by_arguments(make):
    a, b, c = make(X), make(X), make(X)
    rates = {a: 2.0, b: 3.0}
    f = lambda p: (p * rates.get(p, 1.0), p in rates, p == a)
    assert_as_eager(f, *[lambda p=p: (p,) for p in (c, a, b, c)])
    assert_close(ft.jit(ft.grad(lambda p: f(p)[0].sum()))(b), torch.full((3,), 3.0))


def test_an_argument_is_stored_as_a_key():
    state, w = collections.defaultdict(lambda: torch.zeros(3)), X.clone()
    step = ft.jit(lambda p: {p: state[p].add_(p) * 1}, backend="torch")
    for count in (1, 2, 3):
        assert_close(step(w)[w], X * count)
    assert [key is w for key in state] == [True]


@pytest.mark.counts_traces
def test_listing_parameters_costs_no_trace():
    class Net(nn.Linear):
        def forward(self, x):
            return super().forward(x.to(next(self.parameters()).dtype))

    net = Net(3, 1, bias=False)
    assert_as_eager(lambda w: functional_call(net, {"weight": w}, X), lambda: (X[None].clone(),), traces=1)


@pytest.mark.counts_traces
def test_new_leaves_are_returned_as_such():
    def f(x):
        return (
            nn.Parameter(x * 2),
            Scaled(x + 1),
            nn.Parameter(x * 3, False),
            torch.ones(2, requires_grad=True),
        )

    assert_as_eager(f, KINDS[0], KINDS[4], traces=2)


def test_a_returned_leaf_gets_its_gradient():
    def f(x):
        z = (x * 2).requires_grad_()
        return z, z.square().sum()

    jitted = ft.jit(f, backend="torch")
    for x in (X, X + 1):
        z, loss = jitted(x)
        loss.backward()
        assert_close(z.grad, 4 * x)


@pytest.mark.counts_traces
def test_requires_grad_is_set_on_an_argument():
    assert_as_eager(lambda x: x.requires_grad_() * 2, KINDS[0], traces=1)
    assert_as_eager(lambda x: x.requires_grad_(False) * 2, KINDS[4], traces=1)
    x = X.clone()
    ft.jit(lambda x: x.requires_grad_().square().sum())(x).backward()
    assert_close(x.grad, 2 * X)


def test_a_deep_copy_keeps_class_and_attributes():
    assert_as_eager(copy.deepcopy, KINDS[4], lambda: (tagged(X, unit="m"),))


@pytest.mark.counts_traces
def test_libraries_take_a_tracer_for_a_tensor():
    f = lambda a: opt_einsum.contract("i,j,j->i", a, a, a)
    assert_as_eager(f, KINDS[0], lambda: (X + 1,), traces=1)
    assert_close(ft.grad(lambda a: f(a).sum())(X), torch.func.grad(lambda a: f(a).sum())(X))
    assert_as_eager(lambda x: (type(x).__module__, type(x).__name__, x.__class__ is torch.Tensor), *KINDS[:2])


def marked(x, **attributes):
    vars(x).update(attributes)
    return x


@pytest.mark.parametrize("wrap", [lambda f: f, ft.jit])
def test_results_of_branches_loops_and_rules_keep_the_attributes_that_are_certain(wrap):
    rule = ft.custom_jvp(lambda x: marked(x * 2, unit="m"))
    rule.defjvp(lambda primals, tangents: (primals[0] * 2, tangents[0] * 2))

    def f(x):
        first = marked(x + 1, unit="m")
        return (
            rule(x),
            ft.cond(x[0] > 0, lambda: marked(x + 1, unit="m", sign=1), lambda: marked(-x, unit="m", sign=-1)),
            *ft.scan(lambda c, y: ((marked(c[0] + y, unit="m"), c[1]), None), (x, first), x)[0],
            ft.while_loop(lambda c: c[0] < 9, lambda c: marked(c + 1, unit="m", moved=True), first),
        )

    assert [vars(y) for y in wrap(f)(X.clone().requires_grad_())] == [{"unit": "m"}] * 5
