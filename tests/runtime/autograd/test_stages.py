"""Results that depend on each other, or do not."""

import gc
import random
import weakref

import pytest
import torch
from torch import nn
from torch.autograd import grad
from torch.autograd.graph import get_gradient_edge
from torch.utils.checkpoint import checkpoint

import functrace as ft
from tests.support import loops
from tests.support.eager import assert_same
from tests.support.uses import WRAPPERS, assert_use_matches_eager, leaves


def chain(x, w):
    """Each result depends on the one before it, and on a value that is not returned."""
    first = (x * w).tanh()
    skip = first.sin()
    second = (skip * w).exp() + 1
    return ((second + skip) * w).square().sum(dim=-1), second, first


def only_as_input(y, second, first, x, w):
    return grad(y.sum() + second.sum(), [first, second])


def among_the_inputs(y, second, first, x, w):
    return grad(y.sum() + second.sum(), [w, second, x])


def by_its_edge(y, second, first, x, w):
    return grad(y.sum(), [get_gradient_edge(first), w])


def retained(y, second, first, x, w):
    first.retain_grad()
    (y.sum() + first.square().sum()).backward()
    return first.grad, w.grad


def as_input_of_backward(y, second, first, x, w):
    y.sum().backward(inputs=[second])
    return second.grad, w.grad


def hooked(y, second, first, x, w):
    seen = []
    second.register_hook(lambda g: seen.append(g) or g.clamp(-0.5, 0.5))
    first.register_hook(lambda g: seen.append(g) or -g)
    (y.sum() + second.sum()).backward()
    return seen, x.grad, w.grad


def node_hooked(y, second, first, x, w):
    second.grad_fn.register_prehook(lambda gs: (gs[0] * 3, *gs[1:]))
    return grad(y.sum(), [x, w])


def observed_in_a_later_pass(y, second, first, x, w):
    return grad(y.sum(), w, retain_graph=True), grad(y.sum(), first, retain_graph=True), grad(y.sum(), x)


def penalized(y, second, first, x, w):
    (slope,) = grad(y.sum(), first, create_graph=True)
    return slope, grad(slope.square().sum(), [first, second, x, w])


def hooked_at_second_order(y, second, first, x, w):
    first.register_hook(lambda g: g * 0.25)
    (slope,) = grad(y.sum(), x, create_graph=True)
    return slope, grad(slope.square().sum(), [x, w])


def written_afterwards(y, second, first, x, w):
    second.mul_(2)
    return grad(y.sum() + second.sum(), [second, first, w])


USES = [
    only_as_input,
    among_the_inputs,
    by_its_edge,
    retained,
    as_input_of_backward,
    hooked,
    node_hooked,
    observed_in_a_later_pass,
    penalized,
    hooked_at_second_order,
    written_afterwards,
]


@pytest.mark.parametrize("wrap", [*WRAPPERS.values(), ft.vmap], ids=[*WRAPPERS, "vmap"])
@pytest.mark.parametrize("use", USES)
def test_the_gradient_of_one_result_in_another(use, wrap):
    def run(wrap):
        x, w = leaves((2, 3), (2, 3))
        return use(*wrap(chain)(x, w), x, w)

    assert_use_matches_eager(run, wrap)


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_hook_outlives_its_result(create_graph, backend):
    def run(wrap):
        x, w = leaves((3,), (3,))
        y, second, first = wrap(chain)(x, w)
        first.register_hook(lambda g: g * 0.25)
        del first, second
        (slope,) = grad(y, x, create_graph=create_graph)
        return grad(slope.square().sum(), w) if create_graph else slope

    assert_use_matches_eager(run)


def test_a_result_of_a_function_that_differentiates():
    def energy_and_force(x, w):
        h = (x * w).sin()
        energy = h.square().sum()
        return energy, grad(energy, x, create_graph=True)[0], h

    def run(wrap):
        x, w = leaves((3,), (3,))
        energy, force, h = wrap(energy_and_force)(x, w)
        return grad(energy + force.square().sum(), [h, w])

    assert_use_matches_eager(run)


def test_features_that_forward_hooks_collect():
    def run(wrap):
        net, seen = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 2)), []
        for layer in net[1::2]:
            layer.register_forward_hook(lambda module, args, output: seen.append(output))
        fast, gradients = wrap(net), []
        for _ in range(3):
            score = fast(torch.randn(2, 5, 3))[..., 0].sum()
            gradients.append(grad(score, seen[-1], retain_graph=True))
            seen[-2].retain_grad()
            score.backward()
            gradients.append(seen[-2].grad)
        return gradients

    assert_use_matches_eager(run)


@pytest.mark.parametrize("differentiate", [lambda y, w: y.backward(), grad])
def test_results_that_nobody_observes_share_one_pullback(differentiate):
    x, w = leaves((3,), (3,))
    results = ft.jit(chain)(x, w)
    with torch.profiler.profile() as profile:
        differentiate(results[0] + results[2].sum(), w)
    assert [event.name for event in profile.events()].count("functrace::pullback_chain") == 1


def test_a_backward_pass_in_pieces_has_each_effect_once_and_in_order(capsys):
    def noted(name):
        def backward(_, g):
            ft.debug.print(name)
            return (g,)

        f = ft.custom_vjp(lambda x: x * 1)
        f.defvjp(lambda x: (x * 1, None), backward)
        return f

    def f(x):
        early = noted("early")(x)
        h = noted("middle")(early)
        return noted("late")(h * early).sum(), h

    y, h = ft.jit(f)(*leaves((3,)))
    h.register_hook(lambda g: print("hook"))
    y.backward()
    assert capsys.readouterr().out.split() == ["late", "hook", "middle", "early"]


def test_independent_results_leave_the_history_of_each_others_inputs_alone(backend):
    def run(wrap):
        a, b, w = leaves((3,), (3,), (3,))
        first, second = wrap(lambda a, b: ((a * w).exp().sum(), (b * w).sin().sum()))(a.sin(), b.exp())
        first.backward()
        untouched = b.grad
        second.backward()
        return untouched, a.grad, b.grad, w.grad

    assert_use_matches_eager(run)


def test_heads_of_one_trunk_are_differentiated_one_after_the_other():
    def heads(x, a, b):
        trunk = x.sin()
        return (trunk * a).exp().sum(), (trunk * b).tanh().sum()

    def run(wrap):
        x, a, b = leaves((3,), (3,), (3,))
        first, second = wrap(heads)(x, a, b)
        return grad(first, a), grad(second, [b, x])

    assert_use_matches_eager(run)


def test_a_stage_that_has_been_freed_says_so():
    x, w = leaves((3,), (3,))
    y, second, _ = ft.jit(chain)(x, w)
    second.sum().backward()
    with pytest.raises(RuntimeError, match="backward through the graph a second time"):
        y.backward()


def test_a_pass_that_fails_leaves_nothing_for_the_next():
    def run(wrap):
        x, w = leaves((3,), (3,))
        y, second, _ = wrap(chain)(x, w)
        handle = second.register_hook(lambda g: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            grad(y, w, retain_graph=True)
        handle.remove()
        return grad(y, w)

    assert_use_matches_eager(run)


def test_a_graph_is_freed_without_the_collector():
    f = ft.jit(chain)
    x, w = leaves((3,), (3,))
    f(x * 1, w)
    gc.disable()
    try:
        x = x * 1
        y, second, first = f(x, w)
        first.register_hook(lambda g: g)
        grad(y, second, retain_graph=True)
        nodes = [weakref.ref(result.grad_fn) for result in (y, second, first)]
        del y, second, first
        assert [node() for node in nodes] == [None] * 3
    finally:
        gc.enable()


def test_gradients_of_many_parameters_are_one_node():
    params = leaves(*[(3,)] * 12)
    gradients = ft.jit(ft.grad(lambda ps: torch.stack(ps).cumsum(0).sin().sum()))(params)
    assert len({gradient.grad_fn for gradient in gradients}) == 1


@pytest.mark.parametrize("seed", range(25))
def test_random_graphs_with_random_observers(seed):
    ops = [lambda a, b: a * b, lambda a, b: a + b, lambda a, b: a.sin() * b.detach(), lambda a, b: a + 1]

    def run(wrap):
        rng = random.Random(seed)
        steps = [(rng.choice(ops), rng.randrange(n), rng.randrange(n)) for n in range(3, 13)]
        returned = rng.sample(range(3, 13), 5)

        def f(*values):
            values = list(values)
            for op, a, b in steps:
                values.append(op(values[a], values[b]))
            return [values[index] for index in returned]

        xs, seen = leaves((2,), (2,), (2,)), {}
        results = wrap(f)(xs[0], xs[1] * 2, xs[2])
        for index in rng.sample(range(5), rng.randrange(3)):
            results[index].register_hook(lambda g, index=index: seen.setdefault(index, g) * 0 + g * 2)
        loss = sum(y.sum() for y in rng.sample(results, 2))
        inputs = xs + rng.sample(results, rng.randrange(3))
        return grad(loss, inputs, allow_unused=True, create_graph=seed % 3 == 0), dict(sorted(seen.items()))

    assert_use_matches_eager(run, ft.remat if seed % 2 else ft.jit)


def test_a_returned_value_keeps_the_budget():
    ws = leaves(*[(32, 32)] * 6)

    def loss_and_logits(x):
        for w in ws:
            x = (x @ w).tanh()
        return x.square().mean(), x

    x, saved = torch.randn(512, 32, dtype=torch.float64), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        loss, _ = ft.jit(ft.remat(loss_and_logits, budget=5 * x.nbytes))(x)
    assert {t.data_ptr() for t in saved if t.nbytes >= x.nbytes} == {x.data_ptr()}
    assert_same(grad(loss, ws), grad(loss_and_logits(x)[0], ws))


@pytest.mark.parametrize("wrap", [ft.jit, ft.remat, ft.vmap])
def test_a_result_depends_on_the_argument_that_the_function_wrote(wrap):
    def f(x, total, w):
        total += x.relu_().sum(-1, keepdim=True)
        return (x * w).sin().sum(-1), total * 2

    def run(wrap):
        start, w = leaves((2, 3), (2, 3))
        x, total = start * 1, torch.zeros(2, 1, dtype=torch.float64)
        y, doubled = wrap(f)(x, total, w)
        return x, grad(y.sum() + x.sum() + doubled.sum(), [x, total, start, w])

    assert_use_matches_eager(run, wrap)


def test_a_result_of_a_subclass_retains_its_gradient():
    class Image(torch.Tensor):
        pass

    def run(wrap):
        x, w = leaves((3,), (3,))
        y, second, _ = wrap(chain)(x.as_subclass(Image), w)
        second.retain_grad()
        y.backward()
        return type(second).__name__, second.grad.as_subclass(torch.Tensor)

    assert_use_matches_eager(run)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_stages_inside_a_checkpoint(use_reentrant):
    def run(wrap):
        x, w = leaves((3,), (3,))
        y, second, _ = checkpoint(wrap(chain), x * 1, w, use_reentrant=use_reentrant)
        second.register_hook(lambda g: g * 2)
        (y + second.sum()).backward()
        return x.grad, w.grad

    assert_use_matches_eager(run)


def test_a_second_derivative_in_pieces_has_the_forward_pass_s_draws(backend):
    def f(x):
        h = nn.functional.dropout(x.sin())
        return nn.functional.dropout(h.exp()).square().sum(), h

    def run(wrap):
        (x,) = leaves((20,))
        y, h = wrap(f)(x)
        slopes = grad(y, [x, h], create_graph=True)
        return slopes, grad((slopes[0] * slopes[1]).sum(), [x, h]), torch.rand(2)

    assert_use_matches_eager(run)


def test_the_results_of_a_loop(backend):
    def f(scan, start, xs):
        h = start.sin()
        last, ys = scan(lambda c, x: ((c * x).tanh(), c * c), h, xs)
        return last.sum() * ys.sum(), last, h

    start, xs = leaves((3,), (4, 3))
    ours, theirs = ft.jit(lambda *args: f(ft.scan, *args))(start, xs), f(loops.scan, start, xs)
    assert_same(*[grad(y, [last, h, start, xs]) for y, last, h in (ours, theirs)])
