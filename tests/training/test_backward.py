"""`.backward()` and `.grad` inside a traced function."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import functrace as ft
from tests.support.training import assert_trains_like_eager, batch, network

pytestmark = pytest.mark.counts_traces
Unsupported = ft.errors.UnsupportedError


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def test_gradients_accumulate_in_place_with_their_tensors_strides():
    def script(wrap):
        w, unused, seen = torch.randn(3, 4).T.requires_grad_(), leaf(2), []
        step = wrap(lambda x: (x @ w).sin().sum().backward())
        for count in range(7):
            if count == 4:
                w.grad = torch.ones_like(w)
            before = w.grad
            step(torch.randn(2, 4))
            assert before is None or w.grad is before
            seen.append(w.grad.clone())
        return seen, unused.grad

    assert_trains_like_eager(script, traces=2)


def test_a_replaced_gradient_stays_as_it_was():
    def script(wrap):
        w = leaf(3)

        @wrap
        def step(x):
            w.grad = None
            (w * x).sum().backward()
            return w.grad

        kept = [step(torch.randn(3)) for _ in range(5)]
        assert kept[-1] is w.grad
        return kept

    assert_trains_like_eager(script, traces=1)


def test_arguments_get_their_own_gradients():
    def script(wrap):
        w = leaf(3)
        step = wrap(lambda a, b: (a * b.sin() * w).sum().backward())
        calls = [(leaf(3), leaf(3)), (leaf(3), leaf(3)), (w, leaf(3)), (leaf(3), leaf(3)), (leaf(3),) * 2]
        found = []
        for arguments in calls:
            w.grad = None
            step(*arguments)
            found.append([x.grad for x in (*arguments, w)])
        return found

    assert_trains_like_eager(script, traces=4)


def test_a_gradient_that_is_also_captured():
    def script(wrap):
        w = leaf(3)
        first = w.grad = torch.ones(3)
        step = wrap(lambda: (w.square().sum().backward(), first + 0)[1])
        results = [step(), step()]
        w.grad = torch.zeros(3)
        return results, step(), step(), w.grad

    assert_trains_like_eager(script)


def test_leaves_that_the_function_makes():
    def attack(x, w):
        nudged = x.detach().clone().requires_grad_()
        (nudged @ w).tanh().sum().backward()
        return nudged, x + 0.1 * nudged.grad.sign()

    def script(wrap):
        step, w = wrap(attack), leaf(4)
        results = [step(torch.randn(2, 4), w) for _ in range(3)]
        return results, [x.grad for x, _ in results], w.grad

    assert_trains_like_eager(script)


def test_an_argument_that_the_function_makes_a_leaf():
    def script(wrap):
        step, xs = wrap(lambda x: x.requires_grad_().sin().sum().backward()), list(torch.randn(3, 2))
        for x in xs:
            step(x)
        return [x.grad for x in xs]

    assert_trains_like_eager(script)


def test_new_leaves_under_other_transforms():
    def slope(x):
        x = x.detach().requires_grad_()
        x.sin().sum().backward(inputs=[x])
        return x.grad

    x = torch.randn(3, 2)
    torch.testing.assert_close(ft.vmap(slope)(x), x.cos())
    torch.testing.assert_close(ft.scan(lambda c, row: (c, slope(row)), x, x)[1], x.cos())


def test_retained_gradients_and_a_modules_backward_hook():
    def script(wrap):
        model, seen = network(), []
        model[2].register_full_backward_hook(lambda module, inputs, outputs: seen.append(outputs[0].clone()))

        @wrap
        def saliency(x):
            features = model[:2](x)
            features.retain_grad()
            model[2](features).square().sum().backward()
            return features, features.grad * features.detach()

        results = [saliency(torch.randn(2, 4)) for _ in range(3)]
        return results, [x.grad for x, _ in results], seen, model[0].weight.grad

    assert_trains_like_eager(script)


def test_options_of_backward():
    def script(wrap):
        a, b = leaf(3), leaf(3)

        @wrap
        def step(x):
            y, z = (a * b * x).sin(), (a * a * b).sum()
            y.backward(x, retain_graph=True, inputs=[a])
            torch.autograd.backward([y, z], [x.cos(), None], retain_graph=True)
            return z

        for _ in range(3):
            step(torch.randn(3)).backward()
        return a.grad, b.grad

    assert_trains_like_eager(script)


@pytest.mark.filterwarnings("ignore:Using backward")
def test_a_gradient_with_a_graph():
    def script(wrap):
        w = leaf(3)

        @wrap
        def step():
            w.grad = None
            w.sin().sum().backward(create_graph=True)
            return torch.autograd.grad(w.grad.square().sum(), w, retain_graph=True)

        return step(), step(), torch.autograd.grad(w.grad.sum(), w)

    assert_trains_like_eager(script)


def test_several_updates_in_one_call():
    def script(wrap):
        generator, critic = network(), nn.Linear(3, 1)
        first, second = (torch.optim.Adam(x.parameters(), 0.01) for x in (critic, generator))

        @wrap
        def step(noise, real):
            fake = generator(noise)
            first.zero_grad()
            (critic(fake.detach()).sigmoid().mean() - critic(real).sigmoid().mean()).backward()
            first.step()
            second.zero_grad()
            (-critic(fake).sigmoid().mean()).backward()
            second.step()
            return critic(real).sum()

        for _ in range(4):
            score = step(*batch())
        score.backward()
        return [(p, p.grad) for x in (generator, critic) for p in x.parameters()]

    assert_trains_like_eager(script)


@pytest.mark.parametrize("ends_frozen", [False, True])
def test_freezing_a_part_for_one_pass(ends_frozen):
    def script(wrap):
        generator, critic = network(), nn.Linear(3, 1)
        first, second = (torch.optim.Adam(x.parameters(), 0.01) for x in (critic, generator))

        @wrap
        def step(noise, real):
            fake = generator(noise)
            critic.requires_grad_(True).zero_grad()
            (critic(fake.detach()).sigmoid().mean() - critic(real).sigmoid().mean()).backward()
            first.step()
            critic.requires_grad_(False)
            second.zero_grad()
            (-critic(fake).sigmoid().mean()).backward()
            second.step()
            critic.requires_grad_(not ends_frozen)
            return critic(real).sum()

        scores = [step(*batch()) for _ in range(5)]
        if not ends_frozen:
            scores[-1].backward()
        tensors = [*generator.parameters(), *critic.parameters(), *scores]
        return [(x, x.is_leaf and x.grad, x.requires_grad) for x in tensors]

    assert_trains_like_eager(script)


def test_a_freed_graph_raises_as_in_eager():
    w = leaf(3)

    def step():
        loss = w.sin().sum()
        loss.backward()
        return loss, loss * 2, loss

    for results in (step(), *(f() for f in [ft.jit(step)] * 3)):
        assert results[0] is results[2]
        for result in results:
            assert result.requires_grad and not result.is_leaf
            with pytest.raises(RuntimeError, match="a second time"):
                result.backward()
        results[0].add_(1)


def test_hooks_on_parameters():
    def script(wrap):
        model, scale = network(), [2.0]
        step = wrap(lambda x, y: F.mse_loss(model(x), y).backward())

        def descend(p):
            p.data -= 0.1 * p.grad
            p.grad = None

        for count in range(9):
            if count == 2:
                handle = model[0].weight.register_hook(lambda g: g * scale[0])
                model[2].bias.register_post_accumulate_grad_hook(descend)
            scale[0] += count == 5
            if count == 7:
                handle.remove()
            step(*batch())
        return [(p, p.grad) for p in model.parameters()]

    assert_trains_like_eager(script, traces=7)


@pytest.mark.parametrize("rematerialize", [ft.remat, lambda model: ft.remat(model, budget="1MiB")])
def test_with_remat_dropout_and_buffers(rematerialize, backend):
    def script(wrap):
        model = nn.Sequential(network(), nn.BatchNorm1d(3), nn.Dropout(0.3))
        forward, optimizer = rematerialize(model), torch.optim.SGD(model.parameters(), 0.1)

        @wrap
        def step(x, y):
            F.mse_loss(forward(x), y).backward()
            optimizer.step()
            optimizer.zero_grad()

        for _ in range(3):
            step(*batch())
        return model.state_dict()

    assert_trains_like_eager(script, backend=backend)


def test_old_gradients_are_let_go():
    w = leaf(3)
    step = ft.jit(lambda: (nn.utils.clip_grad_norm_([w], 1.0), setattr(w, "grad", None), w.sum().backward()))
    gc.disable()
    try:
        for _ in range(4):
            step()
            old = weakref.ref(w.grad)
            step()
            assert old() is None
    finally:
        gc.enable()


def test_explain_changes_no_gradient():
    model = network()
    report = ft.explain(ft.jit(lambda x: model(x).sum().backward()), torch.ones(2, 4))
    assert report.peak_bytes > 0 and all(p.grad is None for p in model.parameters())


def test_what_cannot_be_followed_is_refused():
    w = leaf(3)
    step = ft.jit(lambda x: x.sum().backward())
    step(leaf(3))
    with pytest.raises(Unsupported, match="history of a tensor from outside"):
        step(w * 2)
    with pytest.raises(Unsupported, match="goes on outside this transform"):
        ft.vmap(lambda x: (x * w).sum().backward())(torch.ones(2, 3))
    with pytest.raises(Unsupported, match="goes on outside this transform"):
        ft.jit(lambda: ft.fori_loop(0, 2, lambda i, c: (w.sum().backward(), c)[1], 0.0))()
    with pytest.raises(Unsupported, match=r"\.grad of a tensor from outside"):
        ft.grad(lambda x: (x * w.grad).sum())(torch.ones(3))
    w.grad_dtype = torch.float64
    with pytest.raises(Unsupported, match="grad_dtype"):
        ft.jit(lambda: w.sum().backward())()
    assert w.grad is None


@pytest.mark.parametrize(
    "f",
    [
        lambda w: w.detach().sum().backward(),
        lambda w: (w * 2).backward(),
        lambda w: setattr(w, "grad", torch.ones(2)),
        lambda w: setattr(w, "grad", torch.ones(3, dtype=torch.float64)),
        lambda w: setattr(w, "grad", 1.0),
        lambda w: (w.sum().backward(), 1 / (w.grad[0].item() - 1)),
    ],
)
def test_mistakes_raise_as_in_eager(f):
    with pytest.raises(Exception) as eager:
        f(leaf(3))
    with pytest.raises(eager.type):
        ft.jit(f)(leaf(3))


def test_a_write_through_a_detached_argument_leaves_the_gradient():
    def script(wrap):
        w = leaf(3)
        wrap(lambda w, alias: (alias.mul_(2), w.sin().sum())[1])(w, w.detach()).backward()
        alias = w.detach()
        wrap(lambda w, alias: (alias.zero_(), torch.no_grad()(w.add_)(1)))(w, alias)
        return w, w.grad, alias.requires_grad

    assert_trains_like_eager(script)


def test_a_captured_tensor_that_an_earlier_call_also_passed():
    captured = torch.ones(3)
    f = ft.jit(lambda x: (x.add_(1), captured + 0)[1])
    assert [f(x)[0].item() for x in (captured, captured, torch.zeros(3))] == [2, 3, 3]
