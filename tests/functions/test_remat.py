"""remat's policies, its nesting and its draws, and the cut that is made without it."""

import collections

import pytest
import torch
import torch.nn.functional as F

import functrace as ft
from functrace import policies
from tests.support.eager import assert_same, seeded


def layers(w, x):
    hidden = ft.checkpoint_name(torch.tanh(x @ w), "hidden")
    return torch.sin(torch.exp(hidden @ w)).sum()


def inputs():
    return torch.randn(8, 8) / 3, torch.randn(5, 8)


def computed(f, *args):
    """How often the program that runs computes each primitive."""
    program = ft.explain(f, *args, backend="torch").program
    return collections.Counter(equation.primitive.name for equation in program.equations)


@pytest.mark.parametrize(
    ("policy", "tanhs", "exps", "matmuls"),
    [
        (None, 2, 2, 7),
        (policies.nothing_saveable, 2, 2, 7),
        (policies.everything_saveable, 1, 1, 5),
        (policies.dots_saveable, 2, 2, 5),
        (policies.save_only_these_names("hidden"), 1, 2, 6),
        (policies.save_only_these_names("other"), 2, 2, 7),
        (lambda value: value.primitive == "exp" and value.type.shape == (5, 8), 2, 1, 6),
    ],
)
def test_a_policy_picks_what_is_recomputed(policy, tanhs, exps, matmuls):
    args, gradient = inputs(), ft.value_and_grad(ft.remat(layers, policy=policy))
    counts = computed(gradient, *args)
    assert (counts["tanh"], counts["exp"], counts["matmul"]) == (tanhs, exps, matmuls)
    assert_same(gradient(*args), torch.func.grad_and_value(layers)(*args)[::-1])


def test_each_level_of_nesting_recomputes(backend):
    inner = ft.remat(lambda x: torch.sin(torch.exp(x)))
    gradient = ft.value_and_grad(ft.remat(lambda x: torch.cos(inner(x)).sum()))
    x = torch.randn(6)
    assert computed(gradient, x)["exp"] == 3
    assert_same(gradient(x)[1], torch.func.grad(lambda x: x.exp().sin().cos().sum())(x))


def test_a_name_changes_nothing_else():
    def f(x):
        named = ft.checkpoint_name({"row": x.t(), "count": 2}, "tree")
        named["row"].mul_(named["count"])
        return x.sin(), named["row"]

    x = torch.randn(3, 4)
    assert ft.checkpoint_name(x, "eager") is x
    assert_same(ft.jit(f)(x.clone()), f(x.clone()))


NOISES = {
    "dropout": lambda x: F.dropout(x, 0.5),
    "native_dropout": lambda x: torch.native_dropout(x, 0.3, True)[0],
    "normal": lambda x: x * torch.randn_like(x),
    "bernoulli": lambda x: x * torch.bernoulli(x.detach().sigmoid()),
}


def noisy(name):
    return lambda x: NOISES[name](NOISES[name](x.tanh()).sin()).square().sum()


@pytest.mark.parametrize("name", NOISES)
def test_draws_are_replayed_and_the_generator_moves_once(name):
    x = torch.randn(100, 80)
    gradient = ft.grad(ft.remat(noisy(name)))
    assert computed(gradient, x)["redraw"] == 2
    ours = seeded(gradient, x), torch.get_rng_state()
    assert_same(ours, (seeded(torch.func.grad(noisy(name)), x), torch.get_rng_state()))


def test_a_pullback_replays_draws_from_their_own_generator():
    generator, x = torch.Generator(torch.get_default_device()), torch.randn(4000, requires_grad=True)
    f = lambda x: (x * torch.rand(4000, generator=generator)).sin()
    generator.manual_seed(3)
    expected = torch.autograd.grad(f(x).sum(), x)
    generator.manual_seed(3)
    _, pullback = ft.vjp(ft.remat(f), x.detach())
    torch.rand(7, generator=generator)
    state = generator.get_state()
    assert_same([pullback(torch.ones(4000)), pullback(torch.ones(4000))], [expected, expected])
    assert torch.equal(generator.get_state(), state)


def in_a_branch(f):
    return lambda x: ft.cond(x[0] > 0, f, torch.sum, x)


def in_a_loop(f):
    return lambda x: ft.scan(lambda total, _: (total + f(x + total / 6000), None), x[0], length=3)[0]


TRANSFORMS = {
    "different": lambda f: ft.vmap(ft.grad(f), randomness="different"),
    "same": lambda f: ft.vmap(ft.grad(f), randomness="same"),
    "branch": lambda f: ft.vmap(ft.grad(in_a_branch(f)), randomness="different"),
    "shared branch": lambda f: ft.vmap(ft.grad(in_a_branch(f)), randomness="same"),
    "branch not taken": lambda f: lambda x: ft.vmap(ft.grad(in_a_branch(f)), randomness="same")(-x.abs()),
    "loop": lambda f: lambda x: ft.grad(in_a_loop(f))(x[0]),
    "jacrev": lambda f: ft.jacrev(lambda x: torch.stack([f(x[0]), f(x[1])])),
    "second order": lambda f: ft.grad(lambda x: ft.grad(f)(x).square().sum()),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_replayed_draws_compose(transform):
    x = torch.randn(3, 6000, dtype=torch.float64)
    x[:, 0] = torch.tensor([-1.0, 1.0, 1.0])
    f = noisy("dropout")
    assert_same(seeded(transform(ft.remat(f)), x), seeded(transform(f), x))


def test_the_default_cut_recomputes_from_an_argument(backend):
    """The backward pass widens the bfloat16 logits again, and keeps nothing as large as they are."""
    logits, labels = torch.randn(64, 1024, dtype=torch.bfloat16), torch.randint(1024, (64,))
    ours, theirs = logits.clone().requires_grad_(), logits.clone().requires_grad_()
    loss = ft.jit(lambda x, y: F.cross_entropy(x.float(), y))(ours, labels)
    large = [x for x in loss.grad_fn.saved_tensors if x.numel() >= logits.numel()]
    assert {x.data_ptr() for x in large} == {ours.data_ptr()}
    loss.backward()
    F.cross_entropy(theirs.float(), labels).backward()
    assert_same(ours.grad, theirs.grad)


def test_bfloat16_cross_entropy_under_jit_and_backward(backend):
    logits, labels = torch.randn(64, 1024, dtype=torch.bfloat16), torch.randint(1024, (64,))
    ours, theirs = logits.clone().requires_grad_(), logits.clone().requires_grad_()
    ft.jit(F.cross_entropy)(ours, labels).backward()
    F.cross_entropy(theirs, labels).backward()
    assert_same(ours.grad, theirs.grad)


@pytest.mark.parametrize(
    "call",
    [
        lambda: ft.remat(layers, policy="dots"),
        lambda: ft.checkpoint_name("hidden", torch.ones(1)),
        lambda: policies.save_only_these_names(["a", "b"]),
    ],
)
def test_bad_policies_and_names_are_refused(call):
    with pytest.raises(TypeError):
        call()
