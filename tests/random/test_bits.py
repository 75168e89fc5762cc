"""A draw depends on its key and its shape, and on nothing else."""

import hashlib

import pytest
import torch

import functrace as ft
from functrace import primitives as p
from functrace import random
from tests.random.draws import float_draws, integer_draws
from tests.support.eager import assert_same
from tests.support.programs import program_of, run

EXACTLY = {"rtol": 0, "atol": 0}
# The lines "threefry2x32 20" of Random123's kat_vectors: a counter, a key and their result.
KNOWN_ANSWERS = [
    (0x00000000_00000000, 0x00000000_00000000, 0x6B200159_99BA4EFE),
    (0xFFFFFFFF_FFFFFFFF, 0xFFFFFFFF_FFFFFFFF, 0x1CB996FC_BB002BE7),
    (0x243F6A88_85A308D3, 0x13198A2E_03707344, 0xC4923A9C_483DF7A0),
]
# Users rely on these for good. If one changes, the code is wrong.
DIGESTS = [
    {
        "uniform": "f34551c6",
        "normal": "f88eb5cd",
        "exponential": "a24fd284",
        "gumbel": "847cc0ea",
        "laplace": "058ff6c0",
        "interval": "318e38c4",
        "truncated_normal": "f1c0aa25",
        "gamma": "81af398c",
        "beta": "f2bf4369",
        "dirichlet": "aa1567a6",
    },
    {
        "uniform": "7e9ebe66",
        "normal": "539f174d",
        "exponential": "b2146fb5",
        "gumbel": "b5b9af42",
        "laplace": "ec5ac481",
        "interval": "c3e94858",
        "truncated_normal": "78105942",
        "gamma": "39596762",
        "beta": "2cbac5de",
        "dirichlet": "42af398d",
    },
    {
        "split": "cd9fb265",
        "bits": "f77730a3",
        "bernoulli": "e18d50f1",
        "rademacher": "f7bc00fa",
        "randint": "17c91849",
        "wide randint": "260c08d3",
        "poisson": "138e5b6e",
        "categorical": "6349e914",
        "permutation": "67c7ced9",
        "choice": "f1321518",
        "choice without replacement": "e04d6009",
    },
]


def digests(draws):
    return {name: hashlib.sha256(x.cpu().numpy().tobytes()).hexdigest()[:8] for name, x in draws.items()}


def pinned_draws(key):
    return [
        float_draws(key, (2003,), torch.float32),
        float_draws(key, (2003,), torch.float64),
        integer_draws(key, (2003,)),
    ]


@pytest.mark.emulated
def test_the_generator_gives_the_published_answers(backend):
    counter, key, answer = (
        torch.stack([*map(random.key, each)]).repeat(7) for each in zip(*KNOWN_ANSWERS, strict=True)
    )
    words = [half.int() for x in (key, counter) for half in (x >> 32, x)]
    inputs = [key, counter, *words]
    program = program_of(lambda key, counter, *xs: [p.threefry(key, counter), p.threefry_xor(*xs)], inputs)
    assert_same(run(program, inputs, backend), [answer, (answer >> 32 ^ answer).int()])


def test_fold_in_is_the_generator():
    for counter, key, answer in KNOWN_ANSWERS:
        assert random.fold_in(random.key(key), counter).item() % 2**64 == answer


def test_keys_and_draws_are_those_of_jax():
    key = random.key(42)
    assert [divmod(x % 2**64, 2**32) for x in random.split(key).tolist()] == [
        (1832780943, 270669613),
        (64467757, 2916123636),
    ]
    assert random.bits(key, 3).tolist() == [2098992034, -1375260455, -1648100871]
    assert random.uniform(key, 3).tolist() == [0.48870956897735596, 0.6797971725463867, 0.6162714958190918]
    assert_same(random.normal(key, 3), torch.tensor([-0.0283046, 0.4671319, 0.295703]))
    assert_same(random.exponential(key, 3), torch.tensor([0.6708175, 1.1388006, 0.95782]))
    assert_same(random.gumbel(key, 3), torch.tensor([0.3340934, 0.9520195, 0.7255306]))
    assert_same(random.laplace(key, 3), torch.tensor([0.0228397, -0.4456536, -0.2646729]))


def test_plain_draws_never_change():
    assert list(map(digests, pinned_draws(random.key(2024)))) == DIGESTS


@pytest.mark.sweep
def test_cuda_kernels_give_the_same_bits(emulated_gpu):
    assert list(map(digests, ft.jit(pinned_draws)(random.key(2024)))) == DIGESTS


def test_every_backend_gives_the_same_bits(backend):
    assert list(map(digests, ft.jit(pinned_draws)(random.key(2024)))) == DIGESTS


def test_threads_and_kernels_change_no_bit():
    key, threads = random.key(1), torch.get_num_threads()
    expected = ft.jit(lambda key: random.normal(key, 300_001), backend="torch")(key)
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            assert torch.equal(random.normal(key, 300_001), expected)
    finally:
        torch.set_num_threads(threads)


def test_a_small_draw_is_the_same_once_it_has_kernels():
    first, *later = (random.normal(random.key(1), (2, 3)) for _ in range(40))
    assert all(torch.equal(x, first) and x.stride() == (3, 1) for x in later)


def test_chain_0_is_the_same_for_any_number_of_chains(monkeypatch):
    monkeypatch.setenv("FUNCTRACE_BACKEND", "torch")

    def chain(key):
        return float_draws(key, (4,), torch.float32) | integer_draws(key, (4,))

    keys = random.split(random.key(3), 9)
    assert torch.equal(random.split(random.key(3), 2), keys[:2])
    assert torch.equal(random.fold_in(random.key(3), 8), keys[8])
    together = ft.vmap(chain)(keys)
    for i in (0, 8):
        assert_same({name: x[i] for name, x in together.items()}, chain(keys[i]), **EXACTLY)


def test_a_draw_is_the_start_of_a_longer_one():
    key = random.key(4)
    short, long = (float_draws(key, shape, torch.float32) for shape in ((3, 2), (50,)))
    for name, x in short.items():
        assert torch.equal(x.flatten(), long[name].flatten()[: x.numel()]), name


def test_draws_leave_torchs_generator_alone():
    before = torch.get_rng_state()
    integer_draws(random.key(0), (3,))
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("backend_name", ["cpu", "cuda"])
def test_a_draw_joins_the_kernel_that_uses_it(backend_name):
    def noisy(x):
        key = random.key(0, device=x.device)
        return x * random.bernoulli(key, 0.9, x.shape) + random.normal(random.fold_in(key, 1), x.shape)

    report = ft.explain(noisy, torch.ones(300, 500), backend=backend_name)
    assert len(report.kernels) == 1 and report.peak_bytes < 1000
