"""Solvers and callbacks. The references differentiate through dense solves, and through steps of Newton's method."""

import numpy as np
import torch

import functrace as ft
from tests.support import solvers
from tests.support.programs import normal

weights = normal(3, 3, seed=3) / 8


def linear_solve(t, x):
    matrix = torch.eye(3) + weights * x.sin()
    if t is not ft:
        return torch.linalg.solve(matrix, x.cos())
    inverse = torch.linalg.inv(matrix.detach())
    return ft.custom_linear_solve(matrix.mv, x.cos(), lambda _, y: inverse @ y, lambda _, y: y @ inverse)


def root(t, x):
    def residual(z):
        return z + z**3 / 8 - x.sin()

    if t is ft:
        return ft.custom_root(residual, x.sin(), solvers.relax, lambda g, y: y / g(torch.ones_like(y)))
    z = x.sin()
    for _ in range(6):
        z = z - residual(z) / (1 + 3 * z**2 / 8)
    return z


@ft.custom_jvp
def numpy_tanh(x):
    return ft.pure_callback(np.tanh, x, x)


numpy_tanh.defjvp(lambda xs, ts: (y := numpy_tanh(*xs), ts[0] * (1 - y * y)))


def callback(t, x):
    return (numpy_tanh if t is ft else torch.tanh)(x * x.flip(0)) + x


FUNCTIONS = [linear_solve, root, callback]
