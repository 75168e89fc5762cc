"""Solvers and callbacks, each beside the closed form that it stands for."""

import numpy as np
import torch

import functrace as ft


def _log(a):
    return ft.custom_root(
        lambda z: z.exp() - a, a, lambda _, guess: guess.log(), lambda g, y: y / g(torch.ones_like(y))
    )


def _solve(matrix, b):
    return ft.custom_linear_solve(
        lambda x: matrix @ x,
        b,
        lambda _, y: torch.linalg.solve(matrix, y),
        lambda _, y: torch.linalg.solve(matrix.mT, y),
    )


def _square(x, vmap_method):
    @ft.custom_jvp
    def square(x):
        return ft.pure_callback(np.square, x, x, vmap_method=vmap_method)

    square.defjvp(lambda xs, ts: (square(*xs), 2 * xs[0] * ts[0]))
    return square(x)


def _dense(f):
    """Strides decide what later views and writes reach."""
    return lambda *arguments: f(*arguments).clone(memory_format=torch.contiguous_format)


_PAIRS = {
    "log_as_root": (torch.log, _log),
    "implicit_solve": (torch.linalg.solve, _solve),
    "numpy_square": (lambda x, _: x * x, _square),
}
PLAIN, TRACED = ({name: _dense(pair[which]) for name, pair in _PAIRS.items()} for which in (0, 1))
