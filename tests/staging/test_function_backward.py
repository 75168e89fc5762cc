"""What the `backward` of a `torch.autograd.Function` sees, and may do, inside a traced function."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.autograd import Function
from torch.func import functional_call
from torchdiffeq import odeint_adjoint

import functrace as ft
from functrace.errors import DifferentiationError, UnsupportedError
from tests.support.eager import assert_same, seeded
from tests.support.programs import normal

x, w = normal(2, 3), normal(3, seed=1)
jit = functools.partial(ft.jit, backend="torch")


def function(forward, backward):
    return type(
        "Custom", (Function,), {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    ).apply


def eager_grad(f):
    def gradient(x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(f(x), x)[0]

    return gradient


def assert_gradients_match(f, *points):
    for fast in (ft.grad(f), ft.jit(ft.grad(f)), eager_grad(jit(f))):
        for point in points or (x,):
            assert_same(seeded(fast, point), seeded(eager_grad(f), point))


def test_backward_has_the_forwards_autocast_only_by_custom_bwd():
    big = torch.tensor([[70000.0]])
    forward, backward = lambda ctx, x: x.clone(), lambda ctx, g: (g @ big).float()
    plain = function(forward, backward)
    decorated = function(
        torch.amp.custom_fwd(forward, device_type="cpu"), torch.amp.custom_bwd(backward, device_type="cpu")
    )
    called = function(forward, lambda ctx, g: g @ big if g.sum() > 0 else g)
    ours = ft.custom_vjp(torch.clone)
    ours.defvjp(lambda x: (x.clone(), None), lambda _, g: (g @ big,))
    op = torch.library.custom_op(
        "backward_tests::big", lambda x: x * 1, mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    op.register_fake(torch.empty_like)
    op.register_autograd(backward)
    for f, expected in ((plain, big), (called, big), (ours, big), (op, big), (decorated, big * torch.inf)):
        loss = torch.autocast("cpu", torch.half)(lambda x, f=f: f(x).sum())
        for gradient in (ft.grad(loss), eager_grad(jit(loss))):
            assert_same(gradient(torch.ones(1, 1)), expected)


def test_needs_input_grad_is_eagers():
    seen = []
    probe = function(
        lambda ctx, *args: seen.append(ctx.needs_input_grad) or sum(args),
        lambda ctx, g: tuple(g if needed else None for needed in ctx.needs_input_grad),
    )

    def f(a):
        filled = torch.zeros_like(a)
        filled[0] = a[1]
        with torch.no_grad():
            frozen = a.sin()
        constants = x * 2, (a > 0).double(), a.detach().exp(), frozen, torch.ones_like(a)
        return probe(a * 2, filled + 1, *constants).square().sum()

    assert_gradients_match(f)
    assert set(seen) == {(True, True, *[False] * 5)}


def test_a_function_gets_a_derivative_that_requires_grad_does_not_show():
    twice = function(lambda ctx, x: x * 2, lambda ctx, g: g * 2 if ctx.needs_input_grad[0] else None)
    assert_same(
        ft.grad(lambda h: ft.scan(lambda h, _: (twice(h + 1), None), h, length=2)[0].sum())(w), w * 0 + 4
    )
    assert_same(ft.jvp(lambda x: twice(torch.no_grad()(torch.sin)(x)), (x,), (x,))[1], 2 * x * x.cos())


@pytest.mark.parametrize("count", [2, 3, 5])
@pytest.mark.parametrize("used", [[0], [1], [0, -1]])
def test_unmaterialized_gradients_are_none(count, used):
    def forward(ctx, x):
        ctx.set_materialize_grads(False)
        ctx.slopes = [x + i for i in range(count)]
        return *(x * i for i in range(count)), x.argmax()

    def backward(ctx, *grads):
        assert grads[-1] is None
        slopes = [ctx.slopes.pop() for _ in range(count)]
        return sum(slope.exp() if g is None else g * slope for g, slope in zip(grads, slopes, strict=False))

    def f(x):
        results = function(forward, backward)(x)[:-1]
        return sum(results[i].sin().sum() for i in used)

    assert_gradients_match(f, x, x.cos())
    assert_same(ft.grad(lambda x: ft.vmap(f)(x).sum())(x), torch.stack([eager_grad(f)(row) for row in x]))


def test_a_backward_that_takes_no_none_raises_only_when_it_gets_one():
    both = function(
        lambda ctx, x: ctx.set_materialize_grads(False) or (x * 2, x * 3), lambda ctx, a, b: a + b
    )
    assert_gradients_match(lambda x: torch.mul(*both(x)).sum())
    with pytest.raises(TypeError, match="NoneType"):
        ft.grad(lambda x: both(x)[0].sum())(x)


def clip_forward(ctx, x, limit):
    ctx.save_for_backward(x)
    ctx.limit = limit
    return x.sin()


def clip_backward(ctx, g):
    g = g * ctx.saved_tensors[0].cos()
    return g / g.norm() if g.norm() > ctx.limit else torch.from_numpy(g.numpy() * 3), None


clip = function(clip_forward, clip_backward)


def test_a_backward_reads_each_passes_gradient():
    assert_gradients_match(lambda x: clip(x, 1.0).square().sum(), x, x / 100, x * 2)
    fast = jit(ft.grad(lambda x, limit: clip(x, limit).sum()))
    for limit in (0.1, 100.0):
        assert_same(fast(x, limit), eager_grad(lambda x, limit=limit: clip(x, limit).sum())(x))

    def row(x):
        return clip(x, 1.0).square().sum()

    rows = torch.stack([w, w / 100])
    assert_same(ft.vmap(ft.grad(row))(rows), torch.stack([eager_grad(row)(r) for r in rows]))
    for unsupported in (ft.jacfwd(row), ft.jacrev(ft.grad(row))):
        with pytest.raises(DifferentiationError, match=r"Forward mode needs|runs in Python"):
            unsupported(w)


def test_a_backward_differentiates_a_graph_from_forward():
    def forward(ctx, x):
        with torch.enable_grad():
            ctx.x = x.detach().requires_grad_()
            ctx.y = nn.functional.dropout(ctx.x.sin(), 0.5).exp()
        return ctx.y.detach()

    inner = function(forward, lambda ctx, g: torch.autograd.grad(ctx.y, ctx.x, 2 * g))
    assert_gradients_match(lambda x: inner(x * w).square().sum(), x, x.cos())
    accumulating = function(forward, lambda ctx, g: ctx.y.backward(g) or ctx.x.grad)
    with pytest.raises(UnsupportedError, match="backward"):
        ft.grad(lambda x: accumulating(x).sum())(x)


def test_a_backward_seeds_when_eagers_does():
    def backward(ctx, g):
        torch.manual_seed(7)
        return g * torch.rand_like(g)

    noisy = function(lambda ctx, x: x * 2, backward)
    assert_gradients_match(
        lambda x: (noisy(x + torch.rand_like(x)) * torch.rand_like(x)).square().sum(), x, x
    )


class Checkpoint(Function):
    @staticmethod
    def forward(ctx, block, x, *parameters):
        ctx.block, ctx.state = block, torch.get_rng_state()
        ctx.save_for_backward(x, *parameters)
        return block(x)

    @staticmethod
    def backward(ctx, g):
        x, *parameters = ctx.saved_tensors
        x = x.detach().requires_grad_()
        with torch.enable_grad(), torch.random.fork_rng():
            torch.set_rng_state(ctx.state)
            y = ctx.block(x)
        if parameters:
            return None, *torch.autograd.grad(y, (x, *parameters), g)
        y.backward(g)
        return None, x.grad


class Twice(nn.Module):
    def __init__(self, passes_parameters, last=nn.Tanh):
        super().__init__()
        self.block = nn.Sequential(nn.Linear(3, 3), last()).double()
        self.passes_parameters = passes_parameters

    def forward(self, x):
        for _ in range(2):
            x = Checkpoint.apply(self.block, x, *self.block.parameters() if self.passes_parameters else ())
        return x.square().sum()


class Dynamics(nn.Linear):
    def forward(self, t, y):
        return super().forward(y).tanh() * t


class Flow(nn.Module):
    def __init__(self, method):
        super().__init__()
        self.dynamics, self.method = Dynamics(3, 3).double(), method

    def forward(self, y):
        times = torch.tensor([0.0, 0.5], dtype=y.dtype)
        return (
            odeint_adjoint(self.dynamics, y, times, method=self.method, rtol=1e-3, atol=1e-3).square().sum()
        )


def gradients(module, call, point):
    module.zero_grad()
    point = point.clone().requires_grad_()
    call(point).backward()
    return point.grad, {name: p.grad for name, p in module.named_parameters()}


MODELS = {
    "returns_gradients": lambda: Twice(True),
    "accumulates": lambda: Twice(False),
    "fixed_steps": lambda: Flow("midpoint"),
    "adaptive_steps": lambda: Flow("adaptive_heun"),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_backward_differentiates_a_modules_parameters(name):
    module = MODELS[name]()
    reference, fast = copy.deepcopy(module), jit(module)
    for point in (x, x.cos()):
        expected = gradients(reference, reference, point)
        assert_same(gradients(module, fast, point), expected)
    gradient = jit(ft.grad(lambda x, weights: functional_call(module, weights, x), (0, 1)))
    weights = {name: p.detach() for name, p in module.named_parameters()}
    if name == "accumulates":
        with pytest.raises(UnsupportedError, match="would be lost"):
            gradient(point, weights)
    else:
        assert_same(gradient(point, weights), expected)


@pytest.mark.parametrize("passes_parameters", [False, True])
def test_a_backward_that_repeats_the_forwards_draws_is_refused(passes_parameters):
    module = Twice(passes_parameters, nn.Dropout)
    with pytest.raises(UnsupportedError, match="generator"):
        gradients(module, jit(module), x)


def test_a_traced_backward_follows_the_settings_that_it_reads():
    settings = {"scale": 1.0}

    def backward(ctx, g):
        return g * settings["scale"]

    op = torch.library.custom_op(
        "backward_tests::scaled", lambda x: x * 1, mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    op.register_fake(torch.empty_like)
    op.register_autograd(backward)
    losses = [lambda x, f=f: f(x).sum() for f in (function(lambda ctx, x: x * 1, backward), op)]
    ways = [way for loss in losses for way in (eager_grad(jit(loss)), jit(ft.grad(loss)))]
    for settings["scale"] in (1.0, 2.0, 1.0, 3.0):
        for gradient in ways:
            assert_same(gradient(w), torch.full_like(w, settings["scale"]))
    op.register_autograd(lambda ctx, g: -g)
    for gradient in ways[2:]:
        assert_same(gradient(w), torch.full_like(w, -1))


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_gradient_of_none_from_a_backward_that_is_called_leaves_grad_as_none(create_graph, backend):
    gate = function(lambda _, a, b: a + b, lambda _, g: (g if g.sum() > 0 else None, None))

    def run(wrap):
        fast, seen = wrap(lambda a, b, c: gate(a.sin() * c, b) + gate(a, b * 2) + c), []
        for sign in (1, -1):
            inputs = [w.clone().requires_grad_() for _ in range(3)]
            y = (sign * fast(*inputs)).sum()
            seen.append(torch.autograd.grad(y, inputs, allow_unused=True, create_graph=create_graph))
        return seen

    assert_same(run(ft.jit), run(lambda f: f))
