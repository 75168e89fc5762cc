"""Each distribution beside SciPy's. The keys are fixed, so no test fails by chance."""

import itertools
import math

import numpy as np
import pytest
import torch
from scipy import stats

import functrace as ft
from functrace import random
from tests.support.eager import assert_same

COUNT, LEVEL = 20_000, 1e-3
KEY = random.key(7)
CONTINUOUS = {
    "uniform": (lambda *args: random.uniform(*args, -2.0, 5.0), stats.uniform(-2, 7)),
    "normal": (random.normal, stats.norm()),
    "exponential": (random.exponential, stats.expon()),
    "gumbel": (random.gumbel, stats.gumbel_r()),
    "laplace": (random.laplace, stats.laplace()),
}
for name, law, cases in [
    ("truncated_normal", stats.truncnorm, [(-2, 2), (0, math.inf), (-math.inf, -8), (34, 34.5)]),
    ("gamma", stats.gamma, [(0.1,), (1,), (7.5,), (1e7,)]),
    ("beta", stats.beta, [(0.5, 0.7), (2, 30)]),
]:
    for values in cases:
        CONTINUOUS[f"{name}{values}"] = (
            lambda key, *rest, name=name, values=values: getattr(random, name)(key, *values, *rest),
            law(*values),
        )


def assert_frequencies(draws, probabilities):
    counts, probabilities = (
        np.bincount(draws.flatten(), minlength=len(probabilities)),
        np.array(probabilities),
    )
    possible = probabilities > 0
    assert not counts[~possible].any()
    expected = probabilities[possible] / probabilities.sum() * counts.sum()
    assert stats.chisquare(counts[possible], expected).pvalue > LEVEL


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", CONTINUOUS)
def test_continuous(name, dtype):
    draw, law = CONTINUOUS[name]
    x = draw(KEY, COUNT, dtype)
    assert x.dtype == dtype and law.support()[0] <= x.min() and x.max() <= law.support()[1]
    assert stats.kstest(x.double(), law.cdf).pvalue > LEVEL
    assert stats.pearsonr(x[1:].double(), x[:-1].double()).pvalue > LEVEL


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_normal_is_the_quantile_to_its_last_digits(dtype):
    eps = torch.finfo(dtype).eps
    x = random.uniform(KEY, COUNT, dtype).double() * 2 + (eps / 2 - 1)
    expected = x.erfinv() * math.sqrt(2)
    assert_same(random.normal(KEY, COUNT, dtype).double(), expected, rtol=6 * eps, atol=0)


def test_truncated_normal_is_accurate_in_both_tails():
    lower = torch.linspace(-35.5, 35, COUNT, dtype=torch.float64)
    weight = random.uniform(KEY, COUNT, torch.float64)
    expected = torch.from_numpy(stats.truncnorm.ppf(weight, lower, lower + 0.5))
    assert_same(random.truncated_normal(KEY, lower, lower + 0.5), expected, rtol=1e-13, atol=1e-14)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_rounding_never_reaches_the_open_end(dtype):
    assert random.uniform(KEY, COUNT, dtype).max() < 1
    top = 1 + 2 * torch.finfo(dtype).eps
    assert random.uniform(KEY, COUNT, dtype, 1.0, top).max() < top
    x = random.beta(KEY, 1e-3, 1e-3, 2000, dtype)
    assert x.min() > 0 and x.max() < 1 and abs(x.float().mean() - 0.5) < 0.04
    assert random.gamma(KEY, 1e-30, 10, dtype).min() > 0


def test_huge_concentrations():
    assert_same(random.beta(KEY, 3e38, 1e38), torch.tensor(0.75))
    assert_same(random.dirichlet(KEY, torch.tensor([3e38, 1e38])), torch.tensor([0.75, 0.25]))


def test_dirichlet():
    alpha = torch.tensor([0.2, 1.0, 5.0])
    x = random.dirichlet(KEY, alpha, COUNT)
    assert_same(x.sum(1), torch.ones(COUNT))
    for column, a in zip(x.T, alpha.tolist(), strict=True):
        assert stats.kstest(column, stats.beta(a, 6.2 - a).cdf).pvalue > LEVEL


@pytest.mark.parametrize("rate", [0.3, 9.9, 10, 75, 1e9])
def test_poisson(rate):
    law = stats.poisson(rate)
    edges = np.unique(law.ppf(np.linspace(0.002, 0.998, 40)))
    assert_frequencies(
        np.searchsorted(edges, random.poisson(KEY, rate, COUNT).numpy()), np.diff([0, *law.cdf(edges), 1])
    )


def test_two_values():
    assert_frequencies(random.bernoulli(KEY, 0.2, COUNT).int(), [0.8, 0.2])
    assert_frequencies(random.rademacher(KEY, COUNT) + 1, [1, 0, 1])
    assert random.bernoulli(KEY, torch.tensor([0.0, 1.0]), (COUNT, 2)).sum(0).tolist() == [0, COUNT]


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32, torch.int64], ids=str)
def test_bits(dtype):
    assert_frequencies(random.bits(KEY, COUNT, dtype).view(torch.uint8), [1] * 256)


def test_randint():
    assert_frequencies(random.randint(KEY, COUNT, -3, 4) + 3, [1] * 7)
    assert_frequencies(random.randint(KEY, COUNT, 0, 256, torch.uint8), [1] * 256)
    # With only 64 random bits, one residue would come twice as often as the others.
    wide = random.randint(KEY, COUNT, -(2**63), 2**62)
    assert_frequencies(wide % 3, [1] * 3)
    assert_frequencies((wide >> 62) + 2, [1] * 3)
    assert torch.equal(
        random.randint(KEY, 99, 0, torch.tensor(2**32 - 1)), random.randint(KEY, 99, 0, 2**32 - 1)
    )


def test_categorical():
    weights = torch.tensor([[1.0, 0.0, 2.0, 5.0], [3.0, 3.0, 1.0, 0.0]])
    x = random.categorical(KEY, weights.log().T, 0, (COUNT, 2))
    for column, row in zip(x.T, weights.double(), strict=True):
        assert_frequencies(column, row.tolist())
    assert_frequencies(random.categorical(KEY, torch.full((3,), -1e9), shape=COUNT), [1] * 3)


def test_permutation():
    orders = ft.vmap(lambda key: random.permutation(key, 3))(random.split(KEY, 6000))
    assert_frequencies(orders[:, 0] * 3 + orders[:, 1], [0, 1, 1, 1, 0, 1, 1, 1, 0])
    x = torch.arange(12.0).view(2, 6)
    assert torch.equal(random.permutation(KEY, x, 1), x[:, random.permutation(KEY, 6)])


def test_choice():
    p = torch.tensor([0.5, 0.0, 0.375, 0.125])
    assert_frequencies(random.choice(KEY, 4, COUNT), [1] * 4)
    assert_frequencies(random.choice(KEY, 4, COUNT, p=8 * p), p.tolist())
    pairs = ft.vmap(lambda key: random.choice(key, 4, 2, False, p))(random.split(KEY, 6000))
    expected = [(i != j) * float(p[i] * p[j] / (1 - p[i])) for i, j in itertools.product(range(4), repeat=2)]
    assert_frequencies(pairs[:, 0] * 4 + pairs[:, 1], expected)
    x = torch.arange(12).view(2, 6)
    assert torch.equal(
        random.choice(KEY, x, (2, 2), False, dim=1), x[:, random.permutation(KEY, 6)[:4].view(2, 2)]
    )


def test_neighbouring_keys_are_independent():
    keys = torch.cat([ft.vmap(random.key)(torch.arange(COUNT)), random.split(KEY, COUNT)])
    x = ft.vmap(random.uniform)(keys)
    assert_frequencies((x[::2] * 8).int() * 8 + (x[1::2] * 8).int(), [1] * 64)


@pytest.mark.parametrize("a", [0.4, 3.0])
def test_gradients_of_draws_are_those_of_their_means(a):
    def means(a):
        alpha = torch.stack([a, a.new_tensor(2.0)])
        draws = (
            random.gamma(KEY, a, COUNT),
            random.beta(KEY, a, 2.0, COUNT),
            random.dirichlet(KEY, alpha, COUNT)[:, 0],
        )
        return torch.stack([x.mean() for x in draws])

    expected = torch.tensor([1, 2 / (a + 2) ** 2, 2 / (a + 2) ** 2])
    assert_same(ft.jacfwd(means)(torch.tensor(a)), expected, rtol=0.03, atol=0)
    assert_same(torch.autograd.functional.jacobian(means, torch.tensor(a)), expected, rtol=0.03, atol=0)


def test_gradients_for_bounds():
    def draws(lower, upper):
        others = random.truncated_normal(KEY, lower, math.inf), random.uniform(KEY, 3, None, lower, upper)
        return random.truncated_normal(KEY, lower, upper), *others

    lower = torch.tensor([-1.0, 0.0, 9.0], dtype=torch.float64)
    ft.testing.check_grads(draws, (lower, lower + 0.7))
