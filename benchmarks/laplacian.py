"""`laplacian` under `jit`, beside folx and the trace of the Hessian. Each peer counts with its fastest form."""

import argparse
import functools
import itertools
import logging

import numpy as np
import torch

import functrace as ft
from benchmarks.timing import check_results, interleaved, machine, print_table

INPUTS = 100
ELECTRONS, DETERMINANTS = 8, 4


def layers(*sizes):
    random = np.random.default_rng(sizes)
    return [
        (random.normal(0, m**-0.5, (m, n)).astype("float32"), random.normal(0, 0.1, n).astype("float32"))
        for m, n in itertools.pairwise(sizes)
    ]


def tanh_network(width, depth):
    def f(xp, params, x):
        for w, b in params[:-1]:
            x = xp.tanh(x @ w + b)
        w, b = params[-1]
        return (x @ w + b)[0]

    return f, layers(INPUTS, *[width] * depth, 1), (INPUTS,)


def wave_function(width, depth):
    """log|psi| in the manner of FermiNet: features of electrons and of pairs, and a sum of determinants."""
    n, pair_width = ELECTRONS, width // 4

    def f(xp, params, r):
        singles, pairs, (orbital, identity) = params
        between = r[:, None] - r[None]
        radii = xp.sqrt((r * r).sum(-1))[:, None]
        h = xp.concatenate([r, radii], -1)
        g = xp.concatenate([between, xp.sqrt((between * between).sum(-1) + identity)[..., None]], -1)
        for (w, b), (v, c) in zip(singles, pairs, strict=True):
            h = xp.tanh(xp.concatenate([h, xp.broadcast_to(h.mean(0), h.shape), g.mean(1)], -1) @ w + b)
            g = xp.tanh(g @ v + c)
        orbitals = ((h @ orbital[0] + orbital[1]) * xp.exp(-radii)).reshape(n, DETERMINANTS, n)
        _, logs = xp.linalg.slogdet(xp.swapaxes(orbitals, 0, 1) + identity)
        return xp.log(xp.exp(logs).sum())

    singles = layers(12, width) + layers(2 * width + pair_width, width) * (depth - 1)
    last = layers(width, DETERMINANTS * n)[0], 2 * np.eye(n, dtype="float32")
    return f, (singles, layers(4, *[pair_width] * depth), last), (n, 3)


# The model, and the number of points or None for one.
CASES = {
    "tanh 4 x 64, one point": (tanh_network(64, 4), None),
    "tanh 4 x 64, 256 points": (tanh_network(64, 4), 256),
    "tanh 4 x 256, one point": (tanh_network(256, 4), None),
    "tanh 4 x 256, 64 points": (tanh_network(256, 4), 64),
    "tanh 4 x 256, 640 points": (tanh_network(256, 4), 640),
    "wave function, one point": (wave_function(64, 3), None),
    "wave function, 256 points": (wave_function(64, 3), 256),
}


def ours(f, params, x, points):
    """Each form gives the value, the gradient and the Laplacian."""
    f = functools.partial(f, torch)

    def hessian_trace(params, x):
        value, gradient = ft.value_and_grad(f, 1)(params, x)
        return value, gradient, ft.hessian(f, 1)(params, x).reshape(x.numel(), -1).trace()

    def second_derivatives(params, x):
        def along(v):
            return ft.jvp(lambda x: ft.jvp(lambda x: f(params, x), (x,), (v,))[1], (x,), (v,))

        slopes, curvatures = ft.vmap(along)(torch.eye(x.numel()).reshape(-1, *x.shape))
        return f(params, x), slopes.reshape(x.shape), curvatures.sum()

    forms = {
        ("laplacian", ""): ft.laplacian(f, 1),
        ("Hessian", "hessian"): hessian_trace,
        ("Hessian", "jvp of jvp"): second_derivatives,
    }
    args = ft.tree.map(torch.from_numpy, (params, x))
    return {
        name: functools.partial(ft.jit(ft.vmap(form, (None, 0)) if points else form), *args)
        for name, form in forms.items()
    }


def of_folx(f, params, x, points):
    """With dense and sparse Jacobians, and with a batch taken whole and in chunks."""
    import folx
    import jax

    def form(sparsity, chunk):
        def one(params, x):
            y = folx.forward_laplacian(functools.partial(f, jax.numpy, params), sparsity)(x)
            return y.x, y.jacobian.dense_array.reshape(x.shape), y.laplacian

        def many(params, xs):
            each = functools.partial(one, params)
            return jax.lax.map(each, xs, batch_size=chunk) if chunk else jax.vmap(each)(xs)

        jitted = jax.jit(many if points else one)
        return lambda: jax.block_until_ready(jitted(*args))

    args = jax.tree.map(jax.numpy.asarray, (params, x))
    return {
        ("folx", f"sparsity {sparsity}" + f", chunks of {chunk}" * bool(chunk)): form(sparsity, chunk)
        for sparsity in (0, 6)
        for chunk in ((0, 4, 16) if points else (0,))
    }


def measure(name, rounds):
    (f, params, shape), points = CASES[name]
    x = np.random.default_rng(0).normal(size=(points, *shape) if points else shape).astype("float32")
    runs = ours(f, params, x, points) | of_folx(f, params, x, points)
    for form, run in runs.items():
        check_results(f"{name}: {form}", run(), runs["Hessian", "hessian"]())
    seconds = interleaved(runs, rounds)
    own = seconds["laplacian", ""]
    best = [
        min((t, form) for (who, form), t in seconds.items() if who == peer) for peer in ("folx", "Hessian")
    ]
    return [name, f"{own * 1e3:.3g} ms", *(f"{t / own:.2f}x ({form})" for t, form in best)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the cases whose names have one of these")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    logging.disable(logging.WARNING)  # folx reports each operator for which it has no rule
    names = [name for name in CASES if any(word in name for word in options.words or [""])]
    print(machine())
    rows = [measure(name, options.rounds) for name in names]
    print_table(["Model", "laplacian", "folx takes", "The Hessian's trace takes"], rows)


if __name__ == "__main__":
    main()
