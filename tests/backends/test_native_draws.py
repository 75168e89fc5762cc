"""Draws that the cpu backend makes itself."""

import threading

import pytest
import torch
import torch.nn.functional as F

import functrace as ft
from functrace import torch_internals
from functrace.backends.cpu import draws
from tests.support import loops
from tests.support.eager import assert_same

is_native = pytest.mark.skipif(
    torch_internals.twister_addresses(torch.default_generator) is None,
    reason="torch's generator is laid out otherwise",
)

DRAWS = {
    "dropout": lambda x: F.dropout(x, 0.3),
    "transposed dropout": lambda x: F.dropout(x.expand(3, -1).contiguous().T, 0.3),
    "rand": torch.rand_like,
    "rand float64": lambda x: torch.rand_like(x, dtype=torch.float64),
    "never and always": lambda x: torch.bernoulli(x, 0.0) + 2 * torch.bernoulli(x, 1.0),
    **{
        f"bernoulli {dtype}": lambda x, dtype=dtype: torch.empty_like(x, dtype=dtype).bernoulli_()
        for dtype in (torch.bfloat16, torch.int64)
    },
}


def many_kinds(x):
    """Each for both floats, with its default parameters and with others."""
    calls = [
        ("normal_",),
        ("normal_", -3, 0.1),
        ("uniform_", 2, 2.5),
        ("exponential_", 3),
        ("random_", -7, 9),
    ]
    calls += [("log_normal_",), ("cauchy_", 1, 0.3), ("geometric_", 0.2)]
    chances = (x.cumsum(0) % 9) / 8
    return (
        [getattr(y.clone(), name)(*given) for y in (x, x.double()) for name, *given in calls],
        torch.randn_like(x.expand(3, -1).contiguous().T),
        torch.randint(1000, x.shape),
        torch.bernoulli(chances.double()),
        torch.empty_like(x, dtype=torch.bool).bernoulli_(chances[1]),
    )


DRAWS["many kinds"] = many_kinds


def calls_of_torch(function, *args):
    with torch.profiler.profile() as profile:
        function(*args)
    return {event.key for event in profile.key_averages()} & {f"aten::{name}" for name in draws._KINDS}


@pytest.mark.parametrize("name", DRAWS)
def test_numbers_and_the_state_afterwards_are_eagers(name):
    def sequence(draw):
        torch.manual_seed(3)
        # A lone normal number leaves another one cached in the generator.
        sizes = 2, 7, 8, 302, 312, 623, 624, 625, 5001
        return [(draw(torch.ones(n)), torch.randn(1), torch.get_rng_state()[28:]) for n in sizes]

    assert_same(
        sequence(ft.jit(DRAWS[name], backend="cpu", dynamic=True)), sequence(DRAWS[name]), rtol=0, atol=0
    )


def test_a_chance_at_one_of_the_numbers_decides_by_all_its_bits():
    torch.manual_seed(0)
    number = torch.rand(9, dtype=torch.float64)[4].item()
    for chance, kept in ((number, False), (number + 2**-53, True)):
        draw = ft.jit(
            lambda chance=chance: torch.empty(9, dtype=torch.bool).bernoulli_(chance), backend="cpu"
        )
        torch.manual_seed(0)
        assert draw()[4].item() is kept


@is_native
def test_torch_makes_neither_a_mask_nor_its_repetition():
    def loss(x):
        return F.dropout(x.sin(), 0.5).square().sum()

    x, gradient = torch.randn(6000), ft.jit(ft.grad(ft.remat(loss)), backend="cpu")
    assert "redraw" in str(ft.make_ir(gradient)(x))
    gradient(x)
    torch.manual_seed(1)
    ours = gradient(x)
    torch.manual_seed(1)
    assert_same(ours, torch.func.grad(loss)(x))
    assert not calls_of_torch(gradient, x)


@is_native
def test_normal_numbers_in_a_loop_and_their_repetition():
    def loss(x, loops):
        def step(_, x):
            return torch.sin(x * torch.randn(20, dtype=x.dtype) + torch.randn((), dtype=x.dtype))

        return loops.fori_loop(0, 5, ft.remat(step) if loops is ft else step, x).sum()

    def seeded(gradient):
        torch.manual_seed(1)
        return gradient(x), torch.randn(3)

    x, gradient = torch.randn(20).double(), ft.jit(ft.grad(lambda x: loss(x, ft)), backend="cpu")
    assert_same(seeded(gradient), seeded(torch.func.grad(lambda x: loss(x, loops))))
    assert not calls_of_torch(gradient, x)


def test_a_generator_of_the_users_moves_and_the_default_does_not():
    ours, theirs, before = (
        torch.Generator().manual_seed(5),
        torch.Generator().manual_seed(5),
        torch.initial_seed(),
    )
    draw = ft.jit(lambda: torch.rand(700, generator=ours), backend="cpu")
    for _ in range(2):
        assert torch.equal(draw(), torch.rand(700, generator=theirs))
    assert torch.equal(torch.rand(3), torch.rand(3, generator=torch.Generator().manual_seed(before)))


def test_threads_never_get_the_same_numbers():
    def plain():
        return torch.rand(5000, dtype=torch.float64)

    jitted, found = ft.jit(plain, backend="cpu"), []
    jitted()
    torch.manual_seed(0)
    threads = [
        threading.Thread(target=lambda draw=draw: found.extend(draw() for _ in range(100)))
        for draw in (jitted, plain, jitted)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    torch.manual_seed(0)
    assert torch.equal(torch.cat(found).sort().values, torch.cat([plain() for _ in range(300)]).sort().values)


def test_a_torch_that_draws_other_numbers_is_left_to_draw(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "uniform_", lambda x, *_, generator: x.fill_(0.25), raising=False)
    monkeypatch.setattr(draws, "_agrees_with_torch", draws._agrees_with_torch.__wrapped__)
    assert ft.jit(lambda: torch.rand(1237), backend="cpu")().eq(0.25).all()


def test_a_chance_out_of_range_raises_eagers_error():
    with pytest.raises(RuntimeError, match="expects p to be in"):
        ft.jit(lambda x: x.clone().bernoulli_(1.5), backend="cpu")(torch.ones(9))
    with pytest.raises(RuntimeError, match="Expected p_in >= 0 && p_in <= 1"):
        ft.jit(lambda x: torch.bernoulli(x.double()), backend="cpu")(torch.tensor([0.5, torch.nan]))
