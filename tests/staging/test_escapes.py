"""A tensor that a traced function stores is, afterwards, what eager would have left there."""

import functools
import gc
import pickle
import types

import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.testing import assert_close

import functrace as ft
from functrace.staging.stage import stage_call

X = torch.tensor([0.5, -1.0, 2.0])


def jit(f):
    return ft.jit(f, backend="torch")


class Through(torch.autograd.Function):
    @staticmethod
    def forward(ctx, f, x):
        return f(x)

    @staticmethod
    def backward(ctx, g):
        return None, None


def with_rule(f):
    f = ft.custom_jvp(f)
    f.defjvp(lambda primals, tangents: (f(*primals), tangents[0].sum()))
    return f


CALLS = {
    "jit": lambda f: jit(f)(X),
    "grad": lambda f: ft.grad(f)(X),
    "jit_grad": lambda f: jit(ft.grad(f))(X),
    "vjp": lambda f: ft.vjp(f, X)[1](torch.ones(())),
    "jvp": lambda f: ft.jvp(f, (X,), (X,)),
    "jacfwd": lambda f: ft.jacfwd(f)(X),
    "hessian": lambda f: ft.hessian(f)(X),
    "remat": lambda f: ft.remat(f)(X),
    "shared_by_examples": lambda f: ft.vmap(lambda x, y: f(x) + y, in_dims=(None, 0))(X, X),
    "function": lambda f: jit(lambda x: Through.apply(f, x))(X),
    "make_ir": lambda f: ft.make_ir(f)(X),
    "eval_shape": lambda f: ft.eval_shape(f, X),
    "explain": lambda f: ft.explain(f, X),
}
BODIES = {
    "vmap": lambda f: ft.vmap(f)(X.expand(2, 3)),
    "scan": lambda f: ft.scan(lambda c, x: (c, f(x)), X, X.expand(2, 3)),
    "jit_scan": lambda f: jit(lambda xs: ft.scan(lambda c, x: (c, f(x)), X, xs))(X.expand(2, 3)),
    "while": lambda f: ft.while_loop(lambda x: x.sum() < 0, lambda x: x + f(x), X),
}
BRANCHES = {
    "untaken": lambda f: ft.cond(X[0] < 0, f, torch.sum, X),
    "rule": lambda f: ft.grad(with_rule(f))(X),
}


def is_real(tensor):
    return type(tensor) is torch.Tensor and not vars(tensor)


@pytest.mark.parametrize("how", [*CALLS, *BODIES, *BRANCHES])
def test_a_cache_stays_usable(how):
    scale = torch.tensor(3.0)
    table = functools.lru_cache(lambda n: torch.arange(n).cos() * scale)
    call = {**CALLS, **BODIES, **BRANCHES}[how]
    for _ in range(2):
        call(lambda x: (x * table(3)).sum())
        assert is_real(table(3))
        assert_close(table(3), torch.arange(3).cos() * 3)
    assert table.cache_info().misses == 1


@pytest.mark.parametrize("how", CALLS)
def test_a_value_from_the_arguments_is_stored(how):
    box = types.SimpleNamespace()

    def f(x):
        box.hidden = x.sin()
        return box.hidden.square().sum()

    CALLS[how](f)
    assert is_real(box.hidden)
    assert_close(box.hidden, X.sin())


@pytest.mark.parametrize("how", BODIES)
def test_a_value_for_each_example_or_step_is_refused(how):
    kept = []
    error = ft.errors.UnsupportedError if how == "while" else ft.errors.LeakedTracerError  # it may never run
    with pytest.raises(error, match=r"each example or step|traced once"):
        BODIES[how](lambda x: kept.append(x * 2) or x.sum())
        kept[0] + 1


def test_a_value_that_each_step_changes_is_refused():
    total, kept = torch.zeros(()), []
    ft.scan(lambda c, x: (c, kept.append(total.add_(1) * 2)), X, X)
    with pytest.raises(ft.errors.LeakedTracerError):
        kept[0] + 1


def test_jit_stores_anew_on_each_call_and_returns_the_stored_tensor():
    kept = []
    f = jit(lambda x: kept.append(x * 2) or kept[-1])
    results = [f(X), f(X + 1)]
    assert_close(kept, [X * 2, X * 2 + 2])
    assert all(a is b for a, b in zip(results, kept, strict=True))


@pytest.mark.parametrize(
    "transform", [jit, ft.grad, lambda f: jit(ft.grad(f)), lambda f: lambda x: ft.vjp(f, x)]
)
def test_a_stored_value_has_its_gradient(transform):
    w, box = X.clone().requires_grad_(), {}

    def f(x):
        box.update(of_both=(x * w).exp(), of_captured=w.square())
        return box["of_both"].sum()

    transform(f)(X)
    (box["of_both"] + box["of_captured"]).sum().backward()
    assert_close(w.grad, X * (X * X).exp() + 2 * X)
    assert not box["of_both"].detach_().requires_grad


def test_a_stored_residual_still_serves_the_pullback():
    kept = []
    _, pullback = ft.vjp(lambda x: kept.append(x.exp()) or kept[0].sum(), X)
    assert_close(pullback(torch.ones(())), (X.exp(),))


@pytest.mark.parametrize("transform", [jit, ft.grad, lambda f: jit(ft.grad(f))])
def test_stored_views_share_memory(transform):
    def run(transform):
        x, captured, kept = torch.arange(6.0), torch.ones(2, 2), []

        def f(x):
            y = x.view(2, 3).t() * 2
            kept.extend([y[1:], y, y.detach()[0], x, x[2::2], captured.t()[1], y[x[1].long()]])
            return y.sum()

        transform(f)(x)
        for tensor in (kept[0][1], kept[2], x, captured):
            tensor.add_(10)
        return kept, [tensor.stride() for tensor in kept]

    assert_close(run(transform), run(lambda f: f))


@pytest.mark.parametrize("transform", [ft.grad, lambda f: jit(ft.grad(f))])
def test_a_submodule_that_is_registered_twice_keeps_its_parameters(transform):
    layer = nn.Linear(3, 3)
    net, weight = nn.Sequential(layer, layer), layer.weight
    params = dict(net.named_parameters())
    grads = transform(lambda params: functional_call(net, params, X).sum())(params)
    assert layer.weight is weight
    net(X).sum().backward()
    assert_close(grads["0.weight"], weight.grad)


def test_stored_views_that_reinterpret():
    def views(z):
        return [z.conj(), z.real, (z * 2).imag, z.real.view(torch.int32), (z * 2).expand(2, 1)]

    z, kept = torch.tensor([1 + 2j]), []
    jit(lambda z: kept.extend(views(z)))(z)
    assert_close(kept, views(z))


@pytest.mark.counts_traces
@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_the_weights_that_an_rnn_caches_cost_no_trace(layer):
    net, traces = layer(3, 2), []

    def loss(params):
        traces.append(None)
        return functional_call(net, params, X[None])[0].sum()

    step = jit(ft.grad(loss))
    for shift in range(3):
        gradients = step({name: w.detach() + shift * 0.1 for name, w in net.named_parameters()})
    assert len(traces) == 1
    params = {name: w + 0.2 for name, w in net.named_parameters()}
    assert_close(list(gradients.values()), torch.autograd.grad(loss(params), list(params.values())))


def test_a_stored_draw_is_the_one_that_was_used():
    torch.manual_seed(0)
    kept = []
    gradient = ft.grad(lambda x: torch.rand(2).sum() + (x * (kept.append(torch.rand(3)) or kept[0])).sum())(X)
    torch.manual_seed(0)
    assert_close([gradient, kept[0]], [torch.rand(5)[2:]] * 2)


def test_a_cached_draw_survives_make_ir():
    noise = functools.cache(lambda: torch.rand(3))
    torch.manual_seed(0)
    ft.make_ir(lambda x: x + noise())(X)
    torch.manual_seed(0)
    assert_close(noise(), torch.rand(3))


@pytest.mark.parametrize("transform", [jit, ft.grad, lambda f: jit(ft.grad(f))])
def test_a_call_that_raises_leaves_real_tensors_and_computes_no_others(transform):
    kept = []

    def f(x):
        local = [x.cos()]  # noqa: F841
        kept.extend([torch.ones(2), x * 2])
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine") as caught:
        transform(f)(X)
    is_jitted = isinstance(transform(f), type(jit(f)))  # which stores only after a run
    assert_close(kept, [] if is_jitted else [torch.ones(2), X * 2])
    assert "Tracer" in repr(caught.traceback[-1].locals["local"])


def test_garbage_is_no_output_and_needs_no_full_collection():
    def f(x):
        cycle = [x.sin()]
        cycle.append(cycle)
        return x * 2

    gc.disable()
    try:
        full = gc.get_stats()[2]["collections"]
        staged, _ = stage_call(lambda x: f(x) + ft.grad(lambda y: f(y).sum())(x), (X,), {}, runs=True)
        assert gc.get_stats()[2]["collections"] == full
    finally:
        gc.enable()
    assert not staged.escaped and len(staged.program.outputs) == 1


def test_the_result_of_an_untaken_branch_is_not_computed():
    f = jit(lambda i: ft.cond(i < 3, lambda: X[i[None]], lambda: X[:1]))
    assert_close(f(torch.tensor(7)), X[:1])


def test_a_stored_float_acts_as_its_number():
    kept = []
    jit(lambda x, rate: kept.extend([rate, rate / 4]) or x * rate)(X, 2.0)
    rate, quarter = kept
    assert (rate + 1, 1 - quarter, rate * quarter, abs(-rate), f"{quarter}") == (3.0, 0.5, 1.0, 2.0, "0.5")
    assert type(pickle.loads(pickle.dumps(rate))) is float
    assert_close([X * rate, rate * X, jit(lambda x: x * rate)(X), jit(torch.mul)(X, rate)], [X * 2] * 4)


@pytest.mark.parametrize("start", [lambda x: x.detach(), lambda x: x.square().detach(), torch.randn_like])
def test_a_parameter_made_in_forward_is_trained_from_the_first_call(start):
    class Lazy(nn.Module):
        def forward(self, x):
            if not self._parameters:
                self.scale = nn.Parameter(start(x))
            return (x * self.scale).square().sum()

    def run(transform):
        torch.manual_seed(0)
        net = Lazy()
        f = transform(lambda x: net(x))
        for _ in range(2):
            f(X).backward()
        assert type(net.scale) is nn.Parameter and net.scale.is_leaf
        return net.scale, net.scale.grad

    assert_close(run(jit), run(lambda f: f))
