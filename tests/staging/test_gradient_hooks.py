"""`Tensor.register_hook` inside a traced function."""

import functools
import warnings

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import Trace_ELBO

import functrace as ft
from functrace.errors import DifferentiationError, UnsupportedError
from tests.support.eager import assert_same, seeded
from tests.support.programs import normal

x = normal(2, 3)
jit = functools.partial(ft.jit, backend="torch")


def eager_grad(f):
    def gradient(x, *rest):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(f(x, *rest), x)[0]

    return gradient


WAYS = {
    "grad": ft.grad,
    "jit_of_grad": lambda f: ft.jit(ft.grad(f)),
    "backward_of_jit": lambda f: eager_grad(jit(f)),
    "remat": lambda f: jit(ft.grad(ft.remat(f))),
}
each_way = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)


def clipped(x, scale):
    y = x.exp()
    y.register_hook(lambda g: g / g.norm() if g.norm() > 1 else None)
    return (y.square() * scale).sum()


def after_some_uses(x, scale):
    y = x.exp()
    z = y.sin() * y
    y.register_hook(lambda g: g.clamp(-1, 1))
    y.register_hook(lambda g: -scale * g)
    return (z + y).sum()


def with_later_tensors(x, scale):
    y = x.exp()
    y.register_hook(lambda g: g * z * parts["y"])
    z = y.sin()
    y.register_hook(functools.partial(torch.add, other=z))
    y.register_hook(z.detach().mul)
    parts = {"y": y}
    return z.sum()


def with_a_drawn_mask(x, scale):
    y = x.exp()
    mask = torch.rand_like(y) > 0.5
    y.register_hook(lambda g, mask=mask: g * mask)
    return y.sin().sum()


def before_a_write(x, scale):
    y = x * 2
    y.register_hook(torch.square)
    y.register_hook(torch.neg).remove()
    return y.mul_(3).sum()


def under_autograd_grad(x, scale):
    a = x.detach().requires_grad_()
    b = a.sin()
    a.register_hook(torch.square)
    b.register_hook(lambda g: g * b)
    return (x * sum(torch.autograd.grad(b.exp().sum(), (a, b)))).sum()


@each_way
@pytest.mark.parametrize(
    "f",
    [clipped, after_some_uses, with_later_tensors, with_a_drawn_mask, before_a_write, under_autograd_grad],
)
def test_a_hook_changes_the_gradient(f, way):
    fast = way(f)
    for args in ((x, 2.0), (x.cos(), 0.001)):
        assert_same(seeded(fast, *args), seeded(eager_grad(f), *args))


@each_way
def test_a_hook_sees_each_pass_once(way):
    seen = []

    def f(x):
        y, unused = x.exp(), x.sin()
        y.register_hook(seen.append)
        unused.register_hook(seen.append)
        return y.square().sum()

    fast = way(f)
    for scale in (1, 2, 3):
        fast(x * scale)
    assert_same(seen, [2 * (x * scale).exp() for scale in (1, 2, 3)])


@each_way
def test_a_hook_sees_both_passes_of_a_gradient_penalty(way):
    seen = []

    def f(x):
        y = x.sin()
        y.register_hook(lambda g: seen.append(g.detach()))
        return torch.autograd.grad(y.exp().sum(), x, create_graph=True)[0].square().sum()

    assert_same(way(f)(x), eager_grad(f)(x))
    assert_same(seen[:-2], seen[-2:])


def test_a_hook_sees_both_passes_of_a_second_derivative_taken_inside():
    seen = []

    def f(x):
        y = x.sin()
        y.register_hook(lambda g: seen.append(g.detach()))
        (slope,) = torch.autograd.grad(y.exp().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)

    a = x.clone().requires_grad_()
    assert_same(jit(f)(a), f(a))
    assert_same(seen[:-2], seen[-2:])


def test_a_hook_runs_once_under_a_budget():
    seen, rows = [], normal(64, 4)

    def f(x):
        y = (x @ x.T).tanh()
        y.register_hook(lambda g: seen.append(g) or 2 * g)
        return (y @ y).sin().sum()

    assert_same(jit(ft.grad(ft.remat(f, budget=6 * 64 * 64 * 8)))(rows), eager_grad(f)(rows))
    assert_same(seen[:-1], seen[-1:])


@pytest.mark.counts_traces
def test_a_hook_that_refers_to_traced_values_costs_no_trace(capsys):
    def f(x, scale):
        print("traced")
        y = x.exp()
        y.register_hook(lambda g: -scale * g * y)
        return y.sum()

    fast = eager_grad(jit(f))
    for scale in (1.0, 2.0, 3.0):
        assert_same(fast(x * scale, scale), -scale * (2 * x * scale).exp())
    assert capsys.readouterr().out == "traced\n"


def test_a_hook_records_in_the_object_that_holds_its_tensor():
    class Recorder:
        def __call__(self, x):
            self.features = x.exp()
            self.features.register_hook(self.record)
            return self.features.square().sum()

        def record(self, gradient):
            self.weighted = gradient * self.features

    recorder = Recorder()
    for way in WAYS.values():
        fast = way(lambda x: recorder(x))
        for scale in (1, 2):
            fast(x * scale)
            assert_same(recorder.weighted, 2 * (2 * x * scale).exp())


def test_a_handle_removes_its_hook_after_the_call():
    handles = []

    def f(x):
        y = x * 2
        handles.append(y.register_hook(torch.neg))
        return y.sum()

    fast, a = jit(f), x.clone().requires_grad_()
    loss = fast(a)
    handles[0].remove()
    assert_same(torch.autograd.grad(loss, a)[0], torch.full_like(x, 2))
    assert_same(torch.autograd.grad(fast(a), a)[0], torch.full_like(x, -2))


def test_a_hook_on_an_argument_is_on_the_callers_tensor():
    def f(y):
        y.register_hook(torch.square)
        return y.sin()

    def loss(inner, x):
        y = x * 2
        return (inner(y) + y).sum()

    expected = eager_grad(functools.partial(loss, f))(x)
    for outer in (eager_grad, eager_grad, ft.grad):
        for inner in (jit(f), ft.remat(f)):
            assert_same(outer(functools.partial(loss, inner))(x), expected)


def test_hooks_in_batches_and_loops():
    def row(x):
        return clipped(x, 1.0)

    def step(h, x):
        h = h * x
        h.register_hook(torch.tanh)
        return h.sin(), None

    expected = torch.stack([eager_grad(row)(r) for r in x])
    assert_same(ft.vmap(ft.grad(row))(x), expected)
    assert_same(ft.grad(lambda x: ft.vmap(row)(x).sum())(x), expected)
    looped = eager_grad(lambda h: step(step(h, x[0])[0], x[1])[0].sum())
    assert_same(ft.grad(lambda h: ft.scan(step, h, x)[0].sum())(x[0]), looped(x[0]))


def test_other_derivatives_through_a_hook():
    def f(hook, x):
        y = x.sin()
        y.register_hook(hook)
        return y.exp().sum()

    watched, changed = functools.partial(f, lambda g: None), functools.partial(f, torch.neg)
    for second in (ft.jacfwd, ft.jacrev):
        assert_same(second(ft.grad(watched))(x), torch.autograd.functional.hessian(watched, x))
        with pytest.raises(DifferentiationError, match="a hook changed"):
            second(ft.grad(changed))(x)
    assert_same(ft.jacfwd(changed)(x), eager_grad(watched)(x))


def test_a_faulty_hook_raises_as_in_eager():
    def f(hook, x):
        y = x * 2
        y.register_hook(hook)
        return y.sum()

    for hook, error in ((torch.sum, RuntimeError), (lambda g: 1, TypeError), (lambda g: {}[0], KeyError)):
        with pytest.raises(error):
            ft.jit(ft.grad(functools.partial(f, hook)))(x)
    with pytest.raises(RuntimeError, match="doesn't require gradient"):
        jit(lambda x: f(torch.neg, x))(x)


def test_a_hook_whose_work_would_be_lost_is_refused():
    def into_argument(x, log):
        y = x * 2
        y.register_hook(log.append)
        return y.sum()

    def into_result(x):
        log = []
        return into_argument(x, log), log

    def into_tensor(x, total):
        y = x * 2
        y.register_hook(total.add_)
        return y.sum()

    def on_carry(h, x):
        h.register_hook(torch.neg)
        return h * x, h

    a = x.clone().requires_grad_()
    for message, loss in (
        ("only a copy", lambda: jit(into_argument)(a, [])),
        ("only a copy", lambda: jit(into_result)(a)[0]),
        ("writes to a tensor", lambda: jit(into_tensor)(a, torch.zeros_like(x))),
        ("loop's body", lambda: ft.scan(on_carry, a[0], x)[0].sum()),
    ):
        with pytest.raises(UnsupportedError, match=message):
            loss().backward()


def test_autograd_grad_refuses_an_input_with_a_hook_from_outside():
    a = x.clone().requires_grad_()
    fast = jit(lambda a: torch.autograd.grad(a.sin().sum(), a)[0])
    for _ in range(2):
        assert_same(fast(a), x.cos())
    a.register_hook(torch.neg)
    with pytest.raises(UnsupportedError, match="registered outside"):
        fast(a)


@each_way
def test_pyro_validates_its_loss_and_the_gradients(way):
    def model(loc):
        pyro.sample("seen", dist.Normal(pyro.sample("z", dist.Normal(0.0, 1.0)), 1.0), obs=x[0, 0])

    def guide(loc):
        pyro.sample("z", dist.Normal(loc, 0.5))

    def loss(loc, scale):
        return Trace_ELBO().differentiable_loss(model, guide, loc) * scale

    fast = way(loss)
    with pyro.validation_enabled():
        for scale in (1.0, torch.nan, 2.0):
            outcomes = []
            for gradient in (fast, eager_grad(loss)):
                with warnings.catch_warnings(record=True) as caught:
                    warnings.simplefilter("always")
                    value = seeded(gradient, x[1, 1], torch.tensor(scale))
                outcomes.append((value, [str(w.message) for w in caught if "NaN" in str(w.message)]))
            assert_same(outcomes[0][0], outcomes[1][0])
            assert sorted(outcomes[0][1]) == sorted(outcomes[1][1])
            assert bool(outcomes[0][1]) == (scale is torch.nan)


@pytest.mark.parametrize("stores", [False, True])
def test_a_hook_on_a_result_runs_before_the_callers(stores):
    def run(wrap):
        seen, kept = [], {}

        def f(x):
            y, scale = x.exp(), x.sum()
            y.register_hook(lambda g: g * scale.detach())
            kept.update({"y": y} if stores else {})
            return y.sin().sum(), None if stores else y

        fast = wrap(f)
        for a in (x.clone().requires_grad_(), (x * 2).requires_grad_()):
            loss, y = fast(a)
            y = kept.get("y", y)
            y.register_hook(lambda g: seen.append(g) or g.clamp(-1, 1))
            y.retain_grad()
            (loss + y.sum()).backward()
            seen.extend([y.grad, a.grad])
        return seen

    assert_same(run(jit), run(lambda f: f))


def test_a_hook_in_a_loop_is_not_called_again_for_a_second_derivative():
    def step(h, x):
        h = h * x
        h.register_hook(lambda g: None)
        return h.sin(), None

    gradient = ft.grad(lambda h: ft.scan(step, h, x)[0].sum())(x[0].clone().requires_grad_())
    with pytest.raises(UnsupportedError, match="repeat the gradient hooks"):
        gradient.sum().backward()
