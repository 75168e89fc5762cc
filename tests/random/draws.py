"""A draw of every kind, from parameters that no math library has touched."""

import torch

from functrace import random

PLAIN = ("uniform", "normal", "exponential", "gumbel", "laplace")


def weights_on(key):
    return torch.tensor([0.25, 3.0, 0.0, 1.5, 40.0], device=key.device)


def float_draws(key, shape, dtype):
    return {
        **{name: getattr(random, name)(key, shape, dtype) for name in PLAIN},
        "interval": random.uniform(key, shape, dtype, -1.0, 3.3),
        "truncated_normal": random.truncated_normal(key, -1.0, 2.0, shape, dtype),
        "gamma": random.gamma(key, 0.3, shape, dtype),
        "beta": random.beta(key, 0.3, 4.0, shape, dtype),
        "dirichlet": random.dirichlet(key, weights_on(key) + 0.5, shape, dtype),
    }


def integer_draws(key, shape):
    weights = weights_on(key)
    return {
        "split": random.split(key, shape),
        "bits": random.bits(key, shape),
        "bernoulli": random.bernoulli(key, 0.3, shape),
        "rademacher": random.rademacher(key, shape),
        "randint": random.randint(key, shape, -5, 9),
        "wide randint": random.randint(key, shape, -(2**62), 2**63 - 1),
        "poisson": random.poisson(key, weights, (*shape, 5)),
        "categorical": random.categorical(key, weights.clamp(max=2), shape=shape),
        "permutation": random.permutation(key, shape[0]),
        "choice": random.choice(key, 5, shape, p=weights),
        "choice without replacement": random.choice(key, weights, 3, False, weights),
    }
