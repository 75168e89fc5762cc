"""torch.distributions, with validation on as it is by default."""

import pytest
import torch
from torch import distributions as D

import functrace as ft
from tests.support.eager import assert_matches_eager, assert_same, seeded

# Each is made from three positive numbers.
FAMILIES = {
    "normal": lambda x: D.Normal(x, x + 1),
    "bernoulli": lambda x: D.Bernoulli(logits=x),
    "categorical": lambda x: D.Categorical(probs=x),
    "one-hot": lambda x: D.OneHotCategorical(logits=x),
    "uniform": lambda x: D.Uniform(-x, x),
    "exponential": D.Exponential,
    "laplace": lambda x: D.Laplace(x, x),
    "gamma": lambda x: D.Gamma(x, x + 1),
    "beta": lambda x: D.Beta(x, x + 1),
    "dirichlet": D.Dirichlet,
    "poisson": D.Poisson,
    "binomial": lambda x: D.Binomial(5, logits=x),
    "student": lambda x: D.StudentT(x + 2, x),
    "log-normal": lambda x: D.LogNormal(x, x),
    "gumbel": lambda x: D.Gumbel(x, x),
    "squashed": lambda x: D.TransformedDistribution(D.Normal(x - 1, x / 4), D.TanhTransform(cache_size=1)),
    "independent": lambda x: D.Independent(D.Normal(x, x), 1),
    "mixture": lambda x: D.MixtureSameFamily(D.Categorical(logits=x), D.Normal(x, x)),
    "multivariate": lambda x: D.MultivariateNormal(x, torch.diag(x) + 0.1),
    "low rank": lambda x: D.LowRankMultivariateNormal(x, x[:, None], x),
}


def positive(*shape):
    return torch.rand(shape, dtype=torch.float64) + 0.5


@pytest.fixture
def torch_backend(monkeypatch):
    monkeypatch.setenv("FUNCTRACE_BACKEND", "torch")


@pytest.mark.parametrize("name", FAMILIES)
def test_samples_densities_and_gradients(name, torch_backend):
    def f(x):
        distribution = FAMILIES[name](x)
        sample = distribution.rsample((2,)) if distribution.has_rsample else distribution.sample((2,))
        return sample, distribution.log_prob(sample)

    assert_matches_eager(f, positive(3))


@pytest.mark.parametrize("name", FAMILIES)
def test_scores_under_vmap(name, torch_backend):
    def log_prob(x, value):
        return FAMILIES[name](x).log_prob(value).sum()

    xs = positive(4, 3).requires_grad_()
    values = torch.stack([FAMILIES[name](x).sample() for x in xs])
    (expected,) = torch.autograd.grad(sum(map(log_prob, xs, values)), xs)
    assert_same(ft.vmap(ft.grad(log_prob))(xs.detach(), values), expected)


def test_an_evidence_lower_bound(backend):
    def f(x):
        posterior = D.Normal(x, x.sigmoid())
        likelihood = D.Categorical(logits=posterior.rsample()).log_prob(torch.tensor([2, 0]))
        return likelihood.sum() - D.kl_divergence(posterior, D.Normal(0.0, 1.0)).sum()

    assert_matches_eager(f, torch.randn(2, 3))


@pytest.mark.parametrize("name", ["normal", "gamma", "dirichlet"])
def test_reparameterised_gradients_under_vmap(name, backend):
    def f(x):
        return FAMILIES[name](x).rsample().square().sum()

    xs = positive(4, 3).requires_grad_()
    samples = seeded(ft.vmap(lambda x: FAMILIES[name](x).rsample(), randomness="different"), xs)
    assert len(samples.unique()) == 12
    (expected,) = torch.autograd.grad(samples.square().sum(), xs)
    assert expected.all()
    assert_same(seeded(ft.vmap(ft.grad(f), randomness="different"), xs.detach()), expected)


def test_a_covariance_that_is_not_symmetric_is_refused_under_vmap(torch_backend):
    covariances = torch.eye(2).repeat(3, 1, 1)
    covariances[1, 0, 1] = 0.5
    with pytest.raises(ValueError, match="support"):
        ft.vmap(lambda x: D.MultivariateNormal(torch.zeros(2), x).entropy())(covariances)


@pytest.mark.parametrize("transform", [ft.jit, ft.vmap, lambda f: ft.jit(ft.vmap(f))])
def test_validation_fails_on_a_later_call(transform, backend):
    f = transform(lambda scale, value: D.HalfNormal(scale).log_prob(value))
    good = positive(3)
    bad = good * torch.tensor([1, -1, 1])
    f(good, good)
    for args in [(bad, good), (good, bad)]:
        with pytest.raises(ValueError, match=r"support|constraint"):
            f(*args)
