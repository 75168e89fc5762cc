import threading

import pytest
import torch
import torch.nn.functional as F

import functrace as ft
from functrace.errors import UnsupportedError
from tests.support.eager import assert_matches_eager, assert_raises_like_eager, assert_same, fresh, seeded
from tests.support.layouts import assert_layouts_match_eager
from tests.support.programs import normal

INPUTS = {
    "contiguous": normal(4, 6, 5),
    "permuted": normal(5, 4, 6).permute(1, 2, 0),
    "sliced": normal(4, 6, 10)[..., ::2],
}

DRAWS = {
    "factories": lambda x: [
        torch.rand(3, 7),
        torch.randn(40, dtype=x.dtype),
        torch.randint(5, (9,)),
        torch.randint(-3, 900, (9,), dtype=torch.int16),
        torch.randperm(9),
        torch.normal(2.0, 3.0, (20,)),
        torch.rand(3, out=x.new_empty(3)),
        torch.normal(0.0, 1.0, (4,), out=x.new_empty(0)),
        torch.bernoulli(torch.full((9,), 0.5), out=torch.empty(9, dtype=torch.bool)),
    ],
    "like": lambda x: [torch.rand_like(x), torch.randn_like(x), torch.randint_like(x, 2, 9)],
    "in place": lambda x: [
        x.clone().uniform_(-2, 3),
        x.clone().normal_(1, 2),
        x.clone()[:, 1:].normal_(),
        x.clone().exponential_(2),
        x.clone().bernoulli_(0.3),
        x.clone().bernoulli_(x[0].detach().sigmoid()),
        x.clone().random_(7),
        x.clone().log_normal_(),
        x.clone().cauchy_(),
        x.clone().geometric_(0.4),
    ],
    "parameters": lambda x: [
        torch.normal(x, 2.0),
        torch.normal(1.0, x.abs()),
        torch.normal(x[0], x.abs()),
        torch.bernoulli(x.sigmoid()),
        torch.bernoulli(x.detach(), 0.7),
        torch.poisson(x.abs()),
        torch.binomial(torch.full(x.shape, 9.0), x.detach().float().sigmoid()),
        torch.multinomial(x[0].abs(), 3),
        torch.multinomial(x[0].abs().t(), 1),
        torch.multinomial(x[0, 0].abs(), 9, replacement=True),
    ],
    "dropout": lambda x: [
        [F.dropout(x, rate) for rate in (0.0, 0.1, 1.0)],
        F.dropout(x, 0.5, training=False),
        F.dropout(x * 2, 0.3, inplace=True),
        F.dropout1d(x, 0.4),
        F.dropout2d(x[None] * 2, 0.4, inplace=True),
        F.alpha_dropout(x, 0.2, training=True),
        torch.native_dropout(x, 0.3, True),
    ],
}
each_draw = pytest.mark.parametrize("f", DRAWS.values(), ids=DRAWS)


@each_draw
def test_numbers_and_gradients_equal_eager_s(f, backend):
    assert_matches_eager(f, INPUTS["permuted"])


@each_draw
@pytest.mark.parametrize("x", INPUTS.values(), ids=INPUTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_every_call_continues_eager_s_stream(f, x, dtype, monkeypatch):
    monkeypatch.setenv("FUNCTRACE_BACKEND", "torch")
    x = torch.empty_strided(x.shape, x.stride(), dtype=dtype).copy_(x)

    def run_twice(g):
        return g(x), g(x), torch.get_rng_state()

    assert_same(seeded(run_twice, ft.jit(f)), seeded(run_twice, f))
    assert_layouts_match_eager(f, x)


def test_dropout_turns_a_dropped_infinity_into_nan(backend):
    assert_matches_eager(F.dropout, torch.full((32,), torch.inf))


@pytest.mark.parametrize(
    "f",
    [
        lambda x: torch.rand(3, dtype=torch.int64),
        lambda x: torch.randint(3, 3, (2,)),
        lambda x: torch.randperm(-1),
        lambda x: x.uniform_(1, 0),
        lambda x: torch.normal(x, -1.0),
        lambda x: torch.normal(x, x),
        lambda x: torch.bernoulli(x),
        lambda x: torch.multinomial(x[0], 2),
        lambda x: torch.multinomial(x[0].abs(), 6),
        lambda x: torch.multinomial(x.abs(), 1),
        lambda x: torch.dropout(x, 1.5, True),
        lambda x: F.dropout(x.long()),
    ],
)
def test_refuses_what_eager_refuses(f):
    assert_raises_like_eager(f, INPUTS["contiguous"])


def noisy(x):
    return (F.dropout(x, 0.4) * torch.randn_like(x)).sin().sum()


def derivatives(f, x):
    x = fresh(x).requires_grad_()
    value = f(x)
    between = torch.rand(2)
    (first,) = torch.autograd.grad(value, x, create_graph=True)
    first.square().sum().backward()
    return value, between, first, x.grad, torch.rand(2)


@pytest.mark.parametrize("transform", [ft.jit, ft.remat, lambda f: ft.jit(ft.remat(f))])
def test_backward_and_double_backward_see_the_forward_s_numbers(transform):
    x = INPUTS["contiguous"]
    assert_same(seeded(derivatives, transform(noisy), x), seeded(derivatives, noisy, x))


@pytest.mark.parametrize("f", [noisy, ft.remat(noisy)])
def test_a_pullback_repeats_the_forward_s_numbers(f, backend):
    x = INPUTS["contiguous"]
    value, between, first, _, after = seeded(derivatives, noisy, x)
    result, pullback = seeded(ft.vjp, f, x)
    assert_same((result, torch.rand(2)), (value, between))
    for _ in range(2):
        assert_same(pullback(torch.ones_like(value)), (first,))
    assert_same(torch.rand(2), after)


def test_differentiating_a_gradient_repeats_its_numbers():
    x = fresh(INPUTS["contiguous"]).requires_grad_()
    seeded(ft.grad(noisy), x).square().sum().backward()
    assert_same(x.grad, seeded(derivatives, noisy, INPUTS["contiguous"])[3])


def test_a_generator_of_the_caller_s():
    def f(x, generator):
        noise = torch.randn(x.shape, generator=generator)
        return x * noise if noise[0, 0, 0] > 0 else torch.randperm(5, generator=generator)

    def run_all(g):
        generator = torch.Generator().manual_seed(3)
        return [g(INPUTS["contiguous"], generator) for _ in range(6)], generator.get_state(), torch.rand(2)

    assert_same(seeded(run_all, ft.jit(f)), seeded(run_all, f))


def seeds_first(x):
    torch.manual_seed(1)
    return (x * torch.rand_like(x)).sum()


def makes_a_generator(x):
    return (x * torch.rand(x.shape, generator=torch.Generator().manual_seed(5))).sum()


@pytest.mark.parametrize("f", [seeds_first, makes_a_generator])
@pytest.mark.parametrize("transform", [ft.jit, lambda f: ft.jit(lambda x: ft.value_and_grad(f)(x)[0])])
def test_seeding_before_the_first_draw_holds_on_every_call(f, transform):
    def run_all(g):
        return [g(INPUTS["contiguous"]) for _ in range(3)], torch.get_rng_state()

    assert_same(seeded(run_all, transform(f)), seeded(run_all, f))


def seeds_again():
    torch.manual_seed(0)
    first = torch.rand(2)
    torch.manual_seed(0)
    return first, torch.rand(2)


def rewinds():
    torch.rand(1)
    state = torch.get_rng_state()
    first = torch.rand(2)
    torch.set_rng_state(state)
    return first, torch.rand(2)


def forks():
    with torch.random.fork_rng(devices=[]):
        return torch.rand(2)


@pytest.mark.parametrize("f", [seeds_again, rewinds, forks])
def test_seeding_after_a_draw_is_refused(f):
    with pytest.raises(UnsupportedError, match="Seed it before the call"):
        ft.jit(f)()


def test_tracing_alone_leaves_the_generator_as_it_was():
    before = torch.get_rng_state()
    ft.make_ir(noisy)(INPUTS["contiguous"])
    assert_same(torch.get_rng_state(), before)


def test_another_thread_s_draws_are_not_taken_for_seeding():
    tracing, drawn, finished = (threading.Event() for _ in range(3))

    def bystander():
        tracing.wait()
        torch.rand(5)
        drawn.set()
        finished.wait()

    def f():
        first = torch.rand(2)
        tracing.set()
        drawn.wait()
        return torch.cat([first, torch.rand(2)])

    thread = threading.Thread(target=bystander)
    thread.start()
    try:
        result = seeded(ft.jit(f))
    finally:
        tracing.set()
        finished.set()
        thread.join()
    assert_same(result, seeded(torch.rand, 9)[5:])


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_draws_under_vmap_equal_torch_s(randomness):
    def f(x):
        return F.dropout(x), x + torch.randn(5), torch.randperm(4), x.clone().uniform_()

    x = INPUTS["contiguous"]
    assert_same(*(seeded(vmap(f, randomness=randomness), x) for vmap in (ft.vmap, torch.vmap)))


def test_seeding_under_vmap_is_refused():
    with pytest.raises(UnsupportedError, match="Seed it before the call"):
        ft.vmap(seeds_first, randomness="different")(INPUTS["contiguous"])


@pytest.mark.parametrize("wrap", [lambda f: f, ft.vmap, lambda f: ft.grad(lambda x: f(x).sum())])
@pytest.mark.parametrize("by_state", [False, True])
@pytest.mark.parametrize("threads", [1, 2])
def test_a_function_that_only_seeds_does_so_on_every_call(wrap, by_state, threads, monkeypatch):
    monkeypatch.setattr(threading, "active_count", lambda: threads)
    torch.manual_seed(5)
    if by_state:
        torch.rand(3)
    state, expected = torch.get_rng_state(), torch.rand(2)
    torch.set_rng_state(state)

    def f(x):
        torch.set_rng_state(state) if by_state else torch.manual_seed(5)
        return x + 1

    fast = ft.jit(wrap(f), backend="torch")
    for _ in range(3):
        fast(torch.ones(2))
        assert torch.equal(torch.rand(2), expected)
