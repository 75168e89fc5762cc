"""Each device's own generator: seeding it inside a function, and repeating its draws."""

import threading
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.cuda import manual_seed

import functrace as ft
from functrace import primitives as p
from functrace.errors import UnsupportedError
from functrace.ir import TensorType
from functrace.ir.random_state import state_type
from tests.cuda.placement import GPU
from tests.support.eager import assert_same, seeded

SEED_7 = torch.tensor([7] + [0] * 15, dtype=torch.uint8)
SEEDERS = {
    "manual_seed": lambda: manual_seed(7),
    "manual_seed_all": lambda: torch.cuda.manual_seed_all(7),
    "set_rng_state": lambda: torch.cuda.set_rng_state(SEED_7),
    "every device": lambda: torch.manual_seed(7),
}
each_seeder = pytest.mark.parametrize("seed", SEEDERS.values(), ids=SEEDERS)


@pytest.fixture(params=[1, 2], ids=["alone", "among threads"])
def threads(request, monkeypatch):
    monkeypatch.setattr(threading, "active_count", lambda: request.param)


def rand():
    return torch.rand(4, device=GPU)


@each_seeder
@pytest.mark.parametrize("draws", [False, True])
def test_seeding_holds_on_every_call_even_if_the_first_changes_nothing(seed, draws, gpu, threads):
    def f(x):
        seed()
        return x + rand() if draws else x + 1

    def run_all(g):
        seed()
        return [(g(x), rand()) for _ in range(3)]

    x = rand()
    assert_same(run_all(ft.jit(f, backend="torch")), run_all(f))


@pytest.mark.parametrize("seed", [*SEEDERS.values(), lambda: torch.cuda.default_generators[0].manual_seed(7)])
def test_seeding_after_a_draw_is_refused(seed, gpu, threads):
    seed()
    with pytest.raises(UnsupportedError, match="after a draw"):
        ft.jit(lambda: (rand(), seed() and None, rand()))()
    assert torch.equal(torch.cuda.get_rng_state(), SEED_7)


def test_seeding_a_generator_of_the_caller_s_after_a_draw_is_refused(gpu):
    def f(generator):
        return [torch.rand(4, device=GPU, generator=generator.manual_seed(1)) for _ in range(2)]

    with pytest.raises(UnsupportedError, match="after a draw"):
        ft.jit(f)(torch.Generator(GPU))


@each_seeder
def test_seeding_under_vmap_is_refused(seed, gpu):
    x = rand()
    seed()
    with pytest.raises(UnsupportedError, match="vmap"):
        ft.vmap(lambda x: (seed() and None, x + rand())[1], randomness="different")(x)


def test_a_fork_is_refused_only_if_it_draws(gpu):
    def f(draws):
        first = rand()
        with torch.random.fork_rng([GPU]):
            return rand() if draws else first

    assert_same(seeded(ft.jit(f, backend="torch"), False), seeded(f, False))
    with pytest.raises(UnsupportedError, match="after a draw"):
        ft.jit(f)(True)


def test_a_function_that_draws_continues_eager_s_stream(gpu):
    def f():
        first = rand()
        return (first if first[0] > -1 else -first), torch.rand(3, device="cuda:1"), rand(), torch.rand(2)

    def run_all(g):
        return [g() for _ in range(3)], torch.cuda.get_rng_state_all()

    assert_same(seeded(run_all, ft.jit(f, backend="torch")), seeded(run_all, f))


def test_a_draw_is_replayed_from_the_state_of_seed_zero(gpu):
    """That is 16 bytes of zeros, which on the CPU would mean that the draw never happened."""
    f, x = lambda x: (x * torch.rand_like(x)).square().sum(), torch.ones(64, device=GPU)
    gradients = []
    for loss in (f, ft.remat(f)):
        torch.manual_seed(0)
        gradients.append((ft.grad(loss)(x), rand()))
    assert_same(*gradients)


def noisy(x):
    return (x * torch.rand_like(x)).sin().sum()


@pytest.mark.parametrize("device", ["cuda:1", "mps:0", "xpu:0"])
def test_remat_saves_the_state_of_the_device_that_draws(device):
    program = ft.make_ir(ft.grad(ft.remat(noisy)))(ft.TensorType((4096,), torch.float32, device))
    (saved,) = [e.params["generator"] for e in program.equations if e.primitive is p.generator_state]
    assert saved == torch.device(device)


def test_a_draw_on_mps_is_replayed_with_its_generator(monkeypatch):
    generator, mps = torch.Generator().manual_seed(3), torch.device("mps", 0)
    monkeypatch.setattr(torch.mps, "_get_default_mps_generator", lambda: generator)
    monkeypatch.setattr(torch.mps, "is_available", lambda: True)
    state, drawn = p.generator_state.run(generator=mps), []
    assert state_type(mps) == TensorType.of(state)
    first, after = torch.rand(4, generator=generator), generator.get_state()
    with mock.patch("torch.empty_strided"):
        sampler = lambda *_: drawn.append(torch.rand(4, generator=generator))
        p.redraw.run(
            state, sampler=sampler, arguments=(None,), type=TensorType((4,), first.dtype, mps), strides=(1,)
        )
    assert_same((drawn, generator.get_state()), ([first], after))


def test_a_budgeted_scan_that_draws(gpu):
    x = torch.ones(256, device=GPU)
    assert_same(*(seeded(ft.grad(f), x) for f in (ft.remat(looped, budget=30_000), looped)))


def looped(x):
    step = lambda carry, _: (F.dropout(carry, 0.1).sin(), ())
    return ft.scan(step, x, torch.zeros(64, device=x.device))[0].sum()


def test_a_budgeted_scan_that_draws_is_explained_without_a_gpu():
    report = ft.explain(ft.grad(ft.remat(looped, budget=30_000)), torch.ones(256), backend="cuda")
    assert "snapshots" in str(report)


@pytest.mark.parametrize("in_dim", [None, 0])
@pytest.mark.parametrize("step", [1, 2])
@pytest.mark.parametrize("size", [1, 4])
def test_dropout_under_vmap_has_the_masks_of_torch_vmap(in_dim, step, size, emulated_gpu):
    x = torch.randn(size, 16)
    f = lambda row, x: row + F.dropout(x[::step], 0.5)
    args = x[:, ::step], x[0] if in_dim is None else x
    ours, theirs = (vmap(f, (0, in_dim), randomness="different") for vmap in (ft.vmap, torch.vmap))
    assert_same(seeded(ours, *args), seeded(theirs, *args))
