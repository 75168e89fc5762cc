"""Backward hooks on the submodules of a jitted module, and gradients of its activations."""

import warnings

import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.nn.modules import module as modules

import functrace as ft
from functrace.errors import DifferentiationError, UnsupportedError
from tests.support.eager import assert_same
from tests.support.modules import gradients
from tests.support.programs import normal

pytestmark = pytest.mark.filterwarnings("ignore:Full backward hook is firing")


def jit(f):
    return ft.jit(f, backend="torch")


class Fork(nn.Module):
    """Has arguments and results with no gradient, and reads a value."""

    def forward(self, x, scale, mask, unused):
        return (x.sin() * scale if mask.any() else x), "name", x.cos(), mask + 1


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.fork, self.act, self.last = nn.Linear(3, 4), Fork(), nn.Tanh(), nn.Linear(4, 2)
        self.double()

    def forward(self, x):
        h = self.first(x)
        forked = self.fork(h, 2.0, torch.ones(2), h * 2)[0]
        return self.last(self.act(self.act(forked) + h))


def assert_like_eager(run, wrap=jit):
    assert_same(run(wrap), run(lambda f: f))


def recording(seen, scale):
    def hook(module, *given):
        seen.append([type(module).__name__, *given])
        return scale and tuple(x if x is None else x * scale for x in given[0])

    return hook


def hooked(seen, kinds=("hook", "pre_hook"), scale=1.5):
    model = Net()
    for child in model.children():
        for kind in kinds:
            getattr(child, f"register_full_backward_{kind}")(recording(seen, scale))
    return model


@pytest.mark.parametrize("kinds", [["hook"], ["pre_hook"], ["hook", "pre_hook", "hook"]], ids="-".join)
@pytest.mark.parametrize("needs_grad", [False, True])
def test_hooks_see_and_change_eagers_gradients_in_its_order(kinds, needs_grad):
    def run(wrap):
        seen = []
        model = wrap(hooked(seen, kinds))
        for rows in 2, 3, 5:
            x = normal(rows, 3).requires_grad_(needs_grad)
            model(x).square().sum().backward()
            seen.append(x.grad)
        return seen, gradients(model)

    assert_like_eager(run)


@pytest.mark.parametrize(
    "wrap", [ft.jit, lambda x: ft.jit(ft.remat(x)), lambda x: ft.remat(x, budget="1MiB")]
)
def test_two_calls_in_one_graph_that_is_used_twice(wrap, backend):
    def run(wrap):
        seen = []
        model = wrap(hooked(seen))
        loss = (model(normal(2, 3)) * model(normal(2, 3, seed=1))).sum()
        loss.backward(retain_graph=True)
        loss.backward()
        return seen, gradients(model)

    assert_like_eager(run, wrap)


@pytest.mark.counts_traces
def test_hooks_come_and_go_and_the_trace_is_reused():
    def run(wrap):
        seen, model, x = [], Net(), normal(2, 3)
        model.last.register_forward_pre_hook(lambda *_: traces.append(None))
        fast = wrap(model)
        for register in (
            model.act.register_full_backward_hook,
            modules.register_module_full_backward_hook,
            modules.register_module_full_backward_pre_hook,
        ):
            fast(x).sum().backward()
            with register(recording(seen, 2.0)):
                for _ in range(3):
                    fast(x).sum().backward()
        return seen, gradients(model)

    traces = []
    ours = run(jit)
    assert len(traces) == 4
    assert_same(ours, run(lambda f: f))


def test_a_hook_gives_eagers_errors_and_warnings():
    def run(wrap):
        model = Net()
        model.first.register_full_backward_hook(lambda *_: None)
        with warnings.catch_warnings(record=True, action="always") as caught:
            wrap(model)(normal(2, 3)).sum().backward()
        model.last.register_full_backward_hook(lambda *_: ())
        with pytest.raises(RuntimeError, match="invalid number of grad_input"):
            wrap(model)(normal(2, 3)).sum().backward()
        model = nn.Sequential(model.last, nn.ReLU(inplace=True))
        with pytest.raises(RuntimeError, match="is a view and is being modified inplace"):
            wrap(model)(normal(2, 4))
        return [str(x.message) for x in caught]

    assert_like_eager(run)


def test_under_functraces_derivatives_and_autograd_grad():
    seen, xs = [], normal(3, 2, 3)
    model = hooked(seen)
    loss = lambda params, x: functional_call(model, params, x).square().sum()
    params = dict(model.named_parameters())

    def by_autograd(params, x):
        return dict(zip(params, torch.autograd.grad(loss(params, x), list(params.values())), strict=True))

    def outcome(f):
        seen.clear()
        return {name: x.detach() for name, x in f(params, xs[0]).items()}, list(seen)

    for f in ft.grad(loss), jit(ft.grad(loss)), jit(by_autograd):
        assert_same(outcome(f), outcome(by_autograd))

    chain = nn.Sequential(model.first, model.act, model.last)
    each = torch.stack([torch.autograd.grad(chain(x.requires_grad_()).sum(), x)[0] for x in xs.clone()])
    assert_same(ft.vmap(ft.grad(lambda x: chain(x).sum()))(xs).detach(), each)
    with pytest.raises(DifferentiationError):
        ft.grad(lambda x: ft.grad(lambda x: chain(x).sum())(x).sum())(xs[0])


def test_in_a_jitted_training_step():
    def run(wrap):
        seen = []
        model = hooked(seen)
        step = wrap(lambda x: model(x).square().sum().backward())
        for x in normal(3, 2, 3):
            step(x)
        return seen, gradients(model)

    assert_like_eager(run)


def guided():
    """Guided backpropagation, whose backward hook takes what its forward hook has stored."""
    model, stack = Net(), []
    model.act.register_forward_hook(lambda module, args, output: stack.append(output))
    model.act.register_full_backward_hook(lambda module, grads, _: (grads[0].clamp(0) * (stack.pop() > 0),))
    return model


def test_a_hook_uses_what_a_forward_hook_has_stored():
    def run(wrap):
        model = wrap(guided())
        return [torch.autograd.grad(model(x.requires_grad_()).sum(), x) for x in normal(3, 2, 3)]

    assert_like_eager(run)
    for wrap in jit, lambda f: f:
        model = guided()
        with pytest.raises(UnsupportedError, match="refers to a tensor that the traced function stores"):
            wrap(ft.grad(lambda x, model=model: model(x).sum()))(normal(2, 3))


class Camera:
    """The ways in which Grad-CAM gets hold of a feature map's gradient."""

    def __init__(self, layer, way):
        self.way, self.features, self.history, self.gradient = way, None, [], None
        layer.register_forward_hook(self.look)
        if way == "backward hook":
            layer.register_full_backward_hook(lambda module, _, grads: self.keep(grads[0]))

    def keep(self, gradient):
        self.gradient = gradient

    def look(self, module, args, output):
        self.features = output
        if self.way.endswith("in a list"):
            self.history = [*self.history[-1:], output]
        if self.way == "hook inside":
            output.register_hook(self.keep)
        if self.way.startswith("retain_grad inside"):
            output.retain_grad()

    def map(self, score):
        if self.way == "hook afterwards":
            self.features.register_hook(self.keep)
        if self.way == "retain_grad afterwards":
            self.features.retain_grad()
        score.backward()
        gradient = self.features.grad if self.features.retains_grad else self.gradient
        return (gradient * self.features).detach()


@pytest.mark.parametrize("layer", [0, 1, 2], ids=["written later", "plain", "view"])
@pytest.mark.parametrize(
    "way",
    [
        "hook inside",
        "hook afterwards",
        "retain_grad inside",
        "retain_grad inside, in a list",
        "retain_grad afterwards",
        "backward hook",
    ],
)
def test_grad_cam(way, layer):
    def run(wrap):
        torch.manual_seed(0)
        activation = nn.ReLU(inplace=layer == 0 and way != "backward hook")
        model = nn.Sequential(nn.Conv2d(1, 2, 2), activation, nn.Flatten(), nn.Linear(8, 3)).double()
        camera, fast = Camera(model[layer], way), wrap(model)
        return [camera.map(fast(image)[:, 1].square().sum()) for image in normal(4, 2, 1, 3, 3)]

    assert_like_eager(run)


def test_a_stored_view_shares_memory_and_gets_the_gradient_of_its_uses():
    def f(x):
        y = x.sin()
        kept.extend([y, y.t()[1:], x[0]])
        return kept[-2].square().sum() + kept[-1].exp().sum() + y.sum()

    def run(wrap):
        kept.clear()
        x = normal(2, 3).requires_grad_()
        found = torch.autograd.grad(wrap(f)(x), [*kept, x])
        with torch.no_grad():
            kept[0].add_(1), x.add_(1)
        return found, [(x.detach().clone(), x.stride()) for x in kept]

    kept = []
    for wrap in jit, ft.remat:
        assert_like_eager(run, wrap)


def test_retain_grad_on_results_arguments_and_leaves():
    def f(x, leaf):
        y = x.sin() * leaf
        for each in x, y, leaf:
            each.retain_grad()
        return y.square().sum(), y

    def run(wrap):
        fast, found = wrap(f), []
        for seed in range(2):
            leaf = normal(3, seed=seed).requires_grad_()
            loss, y = fast(x := leaf * 2, leaf)
            loss.backward()
            found += x.grad, y.grad, leaf.grad
        return found

    for wrap in jit, ft.remat, lambda f: jit(ft.remat(f)):
        assert_like_eager(run, wrap)
    with pytest.raises(UnsupportedError, match="retain_grad under a derivative"):
        ft.grad(lambda x: f(x, x)[0])(normal(3))
    with pytest.raises(RuntimeError, match="requires_grad=False"):
        jit(f)(normal(3), normal(3))
