"""Gradients through `while_loop`, `switch` and `associative_scan` under `jit`, beside autograd on Python's own.

With --memory: how far the gradient of a `while_loop` under a budget raises resident memory. Needs Linux and glibc.
"""

import argparse
import ctypes
import functools
import subprocess
import sys
import time

import torch
import torch.nn.functional as F

import functrace as ft
from benchmarks.memory import peak_rise
from benchmarks.timing import check_results, interleaved, machine, print_table
from functrace import backends
from tests.support import loops

MIB = 1 << 20


def solved(t, slope, y, end, tolerance):
    """Heun's method with step control."""

    def attempt(carry):
        y, now, size = carry
        size = torch.minimum(size, end - now)
        k1 = slope(y)
        k2 = slope(y + size * k1)
        error = (size * (k2 - k1)).detach().abs().max() / tolerance + 1e-9
        y, now = t.cond(error < 1, lambda: (y + size * (k1 + k2) / 2, now + size), lambda: (y, now))
        return y, now, size * (0.9 / error.sqrt()).clamp(0.2, 2.0)

    return t.while_loop(lambda carry: carry[1] < end, attempt, (y, torch.zeros_like(end), end * 0 + 0.01))[0]


def van_der_pol(t, scale):
    def loss(mu, y, end):
        slope = lambda y: torch.stack([y[1], mu * (1 - y[0] ** 2) * y[1] - y[0]])  # noqa: E731
        return solved(t, slope, y, end, 1e-3).square().sum()

    return loss, [torch.tensor(x, dtype=torch.float64) for x in (2.0, [2.0, 0.0], 10.0 * scale)]


def neural_ode(t, scale):
    """32 rotating states of 16 numbers, with a hidden layer of 64."""

    def loss(weights, y, end):
        slope = lambda y: y.roll(1, 1) - y.roll(-1, 1) + (y @ weights[0]).tanh() @ weights[1]  # noqa: E731
        return solved(t, slope, y, end, 1e-2).square().mean()

    weights = [torch.randn(16, 64) / 4, torch.randn(64, 16) / 800]
    return loss, [weights, torch.randn(32, 16), torch.tensor(2.0 * scale)]


def residual_steps(rows, width, steps, dropout=0.0):
    def make(t, scale):
        def loss(w, h, count):
            step = lambda _, h: h + F.dropout((h @ w).tanh(), dropout) / count  # noqa: E731
            return t.fori_loop(0, count, step, h).square().mean()

        return loss, [
            torch.randn(width, width) / width**0.5,
            torch.randn(rows, width),
            torch.tensor(steps * scale),
        ]

    return make


def each_its_own_steps(t, scale):
    """16 oscillators under vmap. Eager takes one after the other."""
    one, (mu, y, end) = van_der_pol(t, scale)
    starts = y * torch.linspace(0.2, 1, 16)[:, None]
    return lambda mu, ys, end: t.vmap(lambda y: one(mu, y, end))(ys).sum(), [mu, starts, end / 10]


def switch(t, scale):
    """One of eight experts."""

    def loss(weights, h, index):
        return t.switch(index, [lambda h, w=w: (h @ w).tanh() for w in weights], h).square().mean()

    return loss, [
        [torch.randn(128, 128) / 11 for _ in range(8)],
        torch.randn(32 * scale, 128),
        torch.tensor(5),
    ]


def associative_scan(_, scale):
    """A linear recurrence. Without `jit` it is the same torch calls, which beat a Python loop by far."""

    def loss(pair):
        compose = lambda x, y: (x[0] * y[0], x[1] * y[0] + y[1])  # noqa: E731
        return ft.associative_scan(compose, pair)[1].square().mean()

    return loss, [(torch.rand(1000 * scale, 64), torch.randn(1000 * scale, 64))]


WORKLOADS = {
    "van_der_pol": van_der_pol,
    "neural_ode": neural_ode,
    "vmapped": each_its_own_steps,
    "dropout": residual_steps(8, 64, 100, 0.1),
    "medium": residual_steps(64, 256, 50),
    "large": residual_steps(512, 512, 10),
    "switch": switch,
    "associative_scan": associative_scan,
}


def made(name, t, scale):
    torch.manual_seed(0)
    return WORKLOADS[name](t, scale)


def by_autograd(loss, params, *rest):
    leaves = [x.detach().requires_grad_() for x in ft.tree.leaves(params)]
    value = loss(ft.tree.unflatten(ft.tree.flatten(params)[1], leaves), *rest)
    return value.detach(), torch.autograd.grad(value, leaves, materialize_grads=True)


def seeded(run):
    torch.manual_seed(0)
    return torch.cat([x.flatten() for x in ft.tree.leaves(run())])


def figure(number):
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"


def timings(name, rounds):
    runs = {}
    for scale in (1, 10):
        (ours, args), (theirs, _) = made(name, ft, scale), made(name, loops, scale)
        runs["jit", scale] = functools.partial(ft.jit(ft.value_and_grad(ours)), *args)
        runs["eager", scale] = functools.partial(by_autograd, theirs, *args)
        check_results(name, seeded(runs["jit", scale]), seeded(runs["eager", scale]))
    seconds = interleaved(runs, rounds)
    for scale in (1, 10):
        ours, theirs = seconds["jit", scale], seconds["eager", scale]
        yield from (figure(theirs * 1e3), figure(ours * 1e3), f"{figure(theirs / ours)}x")


def print_memory(steps, budget):
    """For a carry of 256 KiB. The first call takes two steps, and only compiles."""

    def loss(p, x, count):
        return ft.fori_loop(0, count, lambda _, x: x + 1e-4 * torch.sin(x * p), x).square().mean()

    gradient = ft.jit(ft.value_and_grad(ft.remat(loss, budget=budget * MIB) if budget else loss))
    args = torch.randn(2, MIB // 16).unbind()
    for count in (2, 100 if budget else 2):
        gradient(*args, torch.tensor(count))
    backends.release_memory()
    ctypes.CDLL(None).malloc_trim(0)
    start = time.perf_counter()
    rise = peak_rise(lambda: gradient(*args, torch.tensor(steps)))[1]
    print(f"{rise / MIB:.1f} {time.perf_counter() - start:.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=f"among {', '.join(WORKLOADS)}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--memory", action="store_true")
    parser.add_argument("--memory-of", nargs=2, type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.names) - set(WORKLOADS):
        parser.error(f"unknown workloads: {', '.join(sorted(unknown))}")
    if options.memory_of:
        print_memory(*options.memory_of)
    elif options.memory:
        rows = []
        for steps, budget in ((1000, 0), (1000, 64), (10_000, 64), (1000, 12), (10_000, 12)):
            command = [sys.executable, "-m", __spec__.name, "--memory-of", str(steps), str(budget)]
            rows.append([steps, budget or "none", *subprocess.check_output(command, text=True).split()])
        print(f"{machine()}. Memory in MiB.\n")
        print_table(["Steps", "Budget", "Rise", "Seconds"], rows)
    else:
        rows = [[f"`{name}`", *timings(name, options.rounds)] for name in options.names or WORKLOADS]
        print(f"{machine()}. A value and gradient, in ms.\n")
        print_table(["Workload", "Eager", "jit", "Ratio", "Eager, tenfold", "jit, tenfold", "Ratio"], rows)


if __name__ == "__main__":
    main()
