"""The sampler of examples/nuts.ipynb under `jit`, beside the same code in JAX, in one run."""

import argparse
import functools
import json
import sys
import tempfile
import time
import types
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

import functrace as ft
from benchmarks.startup import seconds_in_new_process
from benchmarks.timing import interleaved, machine, print_table

NOTEBOOK = Path(__file__).parents[1] / "examples" / "nuts.ipynb"
WARMUP, DRAWS = 200, 300


def _normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def regression(xp):
    """The notebook's model: 30 rows and 5 parameters."""
    x = _normal(30, 4).cumsum(1) / 2
    x, y = xp.asarray(x), xp.asarray(x @ _normal(4) + _normal(30))

    def log_density(position):
        weights, log_variance = position[:-1], position[-1]
        squares = ((y - x @ weights) ** 2).sum() + (weights**2).sum()
        return -18 * log_variance - (1 + squares / 2) / xp.exp(log_variance)

    return log_density, 5


def eight_schools(xp):
    effects = xp.asarray([28.0, 8, -3, 7, -1, 1, 18, 12])
    errors = xp.asarray([15.0, 10, 16, 11, 9, 11, 10, 18])

    def log_density(position):
        mean, log_spread, offsets = position[0], position[1], position[2:]
        misfit = (((effects - mean - xp.exp(log_spread) * offsets) / errors) ** 2).sum()
        prior = log_spread - xp.log1p(xp.exp(2 * log_spread) / 25) - mean**2 / 50
        return prior - (misfit + (offsets**2).sum()) / 2

    return log_density, 10


def logistic(xp):
    """1,000 rows and 25 parameters."""
    x = _normal(1000, 25)
    signed = xp.asarray(x * np.sign(x @ _normal(25) / 3 + _normal(1000))[:, None])

    def log_density(position):
        margins = signed @ position
        return -xp.logaddexp(xp.zeros_like(margins), -margins).sum() - (position**2).sum() / 2

    return log_density, 25


def random_walk(xp):
    """200 states, each with a count."""
    counts = xp.asarray(
        np.floor(np.exp(1 + np.sin(np.arange(200, dtype=np.float32) / 20) + _normal(200) / 3))
    )

    def log_density(position):
        return (counts * position - xp.exp(position)).sum() - 2 * ((position[1:] - position[:-1]) ** 2).sum()

    return log_density, 200


MODELS = {model.__name__: model for model in (regression, eight_schools, logistic, random_walk)}


def _for_jax():
    import jax

    loops = {"scan": jax.lax.scan, "while_loop": jax.lax.while_loop}
    others = {name: getattr(jax, name) for name in ("jit", "vmap", "value_and_grad", "tree", "random")}
    xp = types.SimpleNamespace(**vars(jax.numpy), Tensor=jax.Array)
    return xp, types.SimpleNamespace(**loops, **others), jax.block_until_ready


def contender(name, library, chains, warmup=WARMUP, draws=DRAWS):
    """For JAX, the notebook's `torch` stands for jax.numpy, and its `ft` for jax and jax.lax."""
    xp, transforms, wait = _for_jax() if library == "JAX" else (torch, ft, lambda x: x)
    names = {"torch": xp, "ft": transforms, "NamedTuple": NamedTuple, "__name__": __name__}
    for cell in json.loads(NOTEBOOK.read_text())["cells"]:
        if "sampler" in cell["metadata"].get("tags", ()):
            exec("".join(cell["source"]), names)
    model, size = MODELS[name](xp)

    def sample(key):
        return names["chain"](model, key, xp.zeros(size), warmup, draws)

    keys = transforms.random.split(transforms.random.key(0), chains)
    run = transforms.jit(transforms.vmap(sample) if chains > 1 else sample)
    run = functools.partial(run, keys if chains > 1 else keys[0])
    return lambda: wait(run())


def measure(name, chains, rounds):
    """The seconds for each, and their leapfrog steps. Keys give the same numbers, but rounding parts the chains."""
    runs = {library: contender(name, library, chains) for library in ("jit", "JAX")}
    results = {library: [*map(np.asarray, run())] for library, run in runs.items()}
    ours, theirs = (positions.reshape(-1, positions.shape[-1]) for positions, _ in results.values())
    gaps = np.abs([ours.mean(0) - theirs.mean(0), ours.std(0) - theirs.std(0)]) / theirs.std(0)
    if not np.median(gaps, 1).max() < 0.2:
        raise SystemExit(f"The posteriors for {name} differ, by up to {gaps.max():.2f} standard deviations.")
    return interleaved(runs, rounds), {library: steps.sum() for library, (_, steps) in results.items()}


def first_result(name, chains, library):
    with tempfile.TemporaryDirectory() as cache:
        arguments = name, "--chains", str(chains), "--first-result-of", library
        return seconds_in_new_process("-m", __spec__.name, *arguments, cache=cache)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="MODEL", help=f"among {', '.join(MODELS)}")
    parser.add_argument("--chains", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--first", action="store_true", help="add the seconds to the first result")
    parser.add_argument("--first-result-of", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.names) - set(MODELS):
        parser.error(f"unknown models: {', '.join(sorted(unknown))}")
    if options.first_result_of:
        run, start = contender(*options.names, options.first_result_of, *options.chains), time.perf_counter()
        run()
        print(time.perf_counter() - start)
        return
    rows = []
    for name in options.names or MODELS:
        for chains in options.chains:
            seconds, steps = measure(name, chains, options.rounds)
            times = [f"{x * 1e3:.3g}" for x in seconds.values()]
            ratios = f"{seconds['JAX'] / seconds['jit']:.2f}x", f"{steps['jit'] / steps['JAX']:.2f}"
            firsts = (f"{first_result(name, chains, x):.2f} s" for x in ("jit", "JAX") * options.first)
            rows.append([f"`{name}`", chains, *times, *ratios, *firsts])
            print(*rows[-1], file=sys.stderr)
    header = ["Model", "Chains", "jit", "JAX", "Over JAX", "Steps for each of JAX's"]
    print(f"{machine()}. Times in ms, for {WARMUP} + {DRAWS} draws.\n")
    print_table(header + ["First result", "JAX's"] * options.first, rows)


if __name__ == "__main__":
    main()
