"""Gradients through solvers and callbacks under `jit`, beside JAX and a backward pass written by hand in eager."""

import argparse
import functools
import sys
import types

import numpy as np
import scipy.special
import torch

import functrace as ft
from benchmarks.timing import check_results, interleaved, machine, print_table

TOLERANCE = 1e-10


def python_while(goes_on, step, state):
    while goes_on(state):
        state = step(state)
    return state


class _Implicit(torch.autograd.Function):
    """The identity on f's value at its root, whose backward pass solves the transposed system."""

    @staticmethod
    def forward(ctx, value, root, solve):
        ctx.solve = solve
        return root.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -ctx.solve(gradient), None, None


def eager_root(f, guess, solve, tangent_solve):
    with torch.no_grad():
        root = solve(f, guess)
    value = f(leaf := root.detach().requires_grad_())
    vecmat = lambda u: torch.autograd.grad(value, leaf, u, retain_graph=True)[0]  # noqa: E731
    return _Implicit.apply(f(root), root, functools.partial(tangent_solve, vecmat))


def eager_linear_solve(matvec, b, solve, symmetric):
    with torch.no_grad():
        x = solve(matvec, b)
    return _Implicit.apply(matvec(x) - b, x, functools.partial(solve, matvec))


def eager_value_and_grad(loss):
    def run(x):
        value = loss(leaf := x.detach().requires_grad_())
        return value.detach(), torch.autograd.grad(value, leaf)[0]

    return run


def eager_with_slope(f, slope):
    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return f(x)

        @staticmethod
        def backward(ctx, gradient):
            return gradient * slope(*ctx.saved_tensors)

    return Function.apply


def with_slope(library, f, slope):
    f = library.custom_jvp(f)
    f.defjvp(lambda primals, tangents: (f(*primals), slope(*primals) * tangents[0]))
    return f


def namespace(name):
    """What the problems need, from one library."""
    if name == "eager":
        return types.SimpleNamespace(
            xp=torch,
            logsumexp=torch.logsumexp,
            while_loop=python_while,
            root=eager_root,
            linear_solve=eager_linear_solve,
            callback=lambda f, x: torch.from_numpy(f(x.numpy())),
            with_slope=eager_with_slope,
            value_and_grad=eager_value_and_grad,
        )
    if name in ("jit", "No jit"):
        return types.SimpleNamespace(
            xp=torch,
            logsumexp=torch.logsumexp,
            while_loop=ft.while_loop,
            root=ft.custom_root,
            linear_solve=ft.custom_linear_solve,
            callback=lambda f, x: ft.pure_callback(f, x, x),
            with_slope=functools.partial(with_slope, ft),
            value_and_grad=(lambda loss: ft.jit(ft.value_and_grad(loss)))
            if name == "jit"
            else eager_value_and_grad,
        )
    import jax

    jax.config.update("jax_enable_x64", True)

    def root(f, guess, solve, tangent_solve):
        """JAX cannot transpose a tangent solver that loops."""
        wrapped = lambda g, y: jax.lax.custom_linear_solve(g, y, tangent_solve, tangent_solve)  # noqa: E731
        return jax.lax.custom_root(f, guess, solve, wrapped)

    def value_and_grad(loss):
        run = jax.jit(jax.value_and_grad(loss))
        return lambda x: jax.block_until_ready(run(x))

    return types.SimpleNamespace(
        xp=jax.numpy,
        logsumexp=jax.nn.logsumexp,
        while_loop=jax.lax.while_loop,
        root=root,
        linear_solve=jax.lax.custom_linear_solve,
        callback=lambda f, x: jax.pure_callback(f, x, x),
        with_slope=functools.partial(with_slope, jax),
        value_and_grad=value_and_grad,
    )


def normal(t, *shape):
    return t.xp.asarray(np.random.default_rng(len(shape) + shape[0]).standard_normal(shape))


def iterate(t, change, x):
    """Subtracts `change(x)` until that is small."""

    def step(state):
        difference = change(state[0])
        return state[0] - difference, abs(difference).max()

    return t.while_loop(lambda state: state[1] > TOLERANCE, step, step((x, None)))[0]


def relaxed_root(t, f, guess):
    """For an `f` that is the identity less a contraction."""
    return t.root(f, guess, functools.partial(iterate, t), lambda g, y: iterate(t, lambda u: g(u) - y, y))


def equilibrium(t, size=32):
    """A deep equilibrium layer of width 128, on a batch of `size`."""
    x = normal(t, size, 128)

    def loss(weight):
        return (relaxed_root(t, lambda z: z - t.xp.tanh(z @ weight + x), t.xp.zeros_like(x)) ** 2).sum()

    return loss, normal(t, 128, 128) / 16


def conjugate_gradients(t, size=1000):
    """Diffusion on a ring of `size` cells, differentiated in its conductivities."""
    source = normal(t, size)

    def solve(matvec, b):
        def step(state):
            x, r, direction, norm = state
            product = matvec(direction)
            length = norm / (direction * product).sum()
            r = r - length * product
            new = (r * r).sum()
            return x + length * direction, r, r + new / norm * direction, new

        start = t.xp.zeros_like(b), b, b, (b * b).sum()
        return t.while_loop(lambda state: state[3] > TOLERANCE**2 * start[3], step, start)[0]

    def loss(conductivity):
        def matvec(u):
            flux = conductivity * (u - t.xp.roll(u, 1))
            return u + flux - t.xp.roll(flux, -1)

        return (t.linear_solve(matvec, source, solve, symmetric=True) ** 2).sum()

    return loss, 10 + source**2


def newton(t, size=1000):
    """Kepler's equation for `size` orbits."""
    mean = normal(t, size)

    def loss(eccentricity):
        def solve(f, x):
            return iterate(t, lambda x: f(x) / (1 - eccentricity * t.xp.cos(x)), x)

        def f(x):
            return x - eccentricity * t.xp.sin(x) - mean

        return t.xp.cos(t.root(f, mean, solve, lambda g, y: y / g(t.xp.ones_like(y)))).sum()

    return loss, 0.4 + 0.3 * t.xp.sin(7 * mean)


def sinkhorn(t, size=50):
    """Unbalanced transport between `size` points and 50."""
    targets = normal(t, 50, 2) + 1

    def loss(points):
        cost = ((points[:, None] - targets) ** 2).sum(-1)

        def columns(u):
            return -0.9 * t.logsumexp(u[:, None] - cost, 0)

        u = relaxed_root(
            t, lambda u: u + 0.9 * t.logsumexp(columns(u) - cost, 1), t.xp.zeros_like(cost[:, 0])
        )
        return (t.xp.exp(u[:, None] + columns(u) - cost) * cost).sum()

    return loss, normal(t, size, 2)


def bessel(t, size=1000):
    """SciPy's J0 of `size` points, with J1 for its slope."""
    j0 = t.with_slope(lambda x: t.callback(scipy.special.j0, x), lambda x: -t.callback(scipy.special.j1, x))
    return lambda x: (j0(3 * x + 1) ** 2).sum(), normal(t, size)


PROBLEMS = {f.__name__: f for f in (equilibrium, conjugate_gradients, newton, sinkhorn, bessel)}
LIBRARIES = ("jit", "eager", "JAX", "No jit")


def measure(problem, size, rounds):
    runs = {}
    for name in LIBRARIES:
        loss, point = problem(t := namespace(name), size)
        runs[name] = functools.partial(t.value_and_grad(loss), point)
    for name in "jit", "JAX", "No jit":
        check_results(f"{problem.__name__} on {name}", runs[name](), runs["eager"](), 1e-7)
    return interleaved(runs, rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="PROBLEM", help=f"among {', '.join(PROBLEMS)}")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if unknown := set(options.names) - set(PROBLEMS):
        parser.error(f"unknown problems: {', '.join(sorted(unknown))}")
    rows = []
    for name in options.names or PROBLEMS:
        print(f"timing {name}", file=sys.stderr)
        (usual,) = PROBLEMS[name].__defaults__
        for size in usual, 10 * usual:
            seconds = measure(PROBLEMS[name], size, options.rounds)
            ratios = (f"{seconds[peer] / seconds['jit']:.1f}x" for peer in ("eager", "JAX"))
            rows.append([f"`{name}`", f"{size:,}", *(f"{seconds[x] * 1e3:.3g}" for x in LIBRARIES), *ratios])
    print(f"{machine()}. Times in ms.\n")
    print_table(["Problem", "Size", *LIBRARIES, "Over eager", "Over JAX"], rows)


if __name__ == "__main__":
    main()
