"""Draws from keys, in plain code and under `jit`, beside torch's own generator and JAX, in one run."""

import argparse
import functools

import torch

import functrace as ft
from benchmarks.timing import interleaved, machine, print_table

# For each: the draw from either library's `random`, and eager torch's nearest.
DRAWS = {
    "uniform": (lambda random, key, n: random.uniform(key, (n,)), torch.rand),
    "normal": (lambda random, key, n: random.normal(key, (n,)), torch.randn),
    "bernoulli": (lambda random, key, n: random.bernoulli(key, 0.3, (n,)), lambda n: torch.rand(n) < 0.3),
    "randint": (
        lambda random, key, n: random.randint(key, (n,), 0, 1000),
        lambda n: torch.randint(1000, (n,)),
    ),
    "truncated_normal": (
        lambda random, key, n: random.truncated_normal(key, -2.0, 2.0, (n,)),
        lambda n: torch.nn.init.trunc_normal_(torch.empty(n)),
    ),
    "gamma": (
        lambda random, key, n: random.gamma(key, 2.5, (n,)),
        lambda n: torch.distributions.Gamma(2.5, 1.0, validate_args=False).sample((n,)),
    ),
    "poisson": (
        lambda random, key, n: random.poisson(key, 4.0, (n,)),
        lambda n: torch.poisson(torch.full((n,), 4.0)),
    ),
    "permutation": (lambda random, key, n: random.permutation(key, n), torch.randperm),
}


def contenders(name, size):
    import jax

    draw, eager = DRAWS[name]
    ours, theirs = (functools.partial(draw, x.random, n=size) for x in (ft, jax))
    key, jax_key, compiled = ft.random.key(0), jax.random.key(0), jax.jit(theirs)
    return {
        "plain": functools.partial(ours, key),
        "jit": functools.partial(ft.jit(ours), key),
        "torch": functools.partial(eager, size),
        "JAX": lambda: theirs(jax_key).block_until_ready(),
        "JAX's jit": lambda: compiled(jax_key).block_until_ready(),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="DRAW", help=f"among {', '.join(DRAWS)}")
    parser.add_argument("--sizes", type=int, nargs="+", default=[100, 1_000_000])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if unknown := set(options.names) - set(DRAWS):
        parser.error(f"unknown draws: {', '.join(sorted(unknown))}")
    rows = []
    for name in options.names or DRAWS:
        for size in options.sizes:
            runs = contenders(name, size)
            for _ in range(20 if size < 1 << 18 else 1):  # a small draw gets kernels once it has come back
                runs["plain"]()
            seconds = interleaved(runs, options.rounds)
            rows.append(
                [f"`{name}`", f"{size:,}", *(f"{float(f'{x * 1e6:.3g}'):,g}" for x in seconds.values())]
            )
    print(f"{machine()}. Times in µs.\n")
    print_table(["Draw", "Elements", *runs], rows)


if __name__ == "__main__":
    main()
