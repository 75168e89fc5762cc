"""Solvers as people write them, each with a loop whose length comes from the data."""

import optree
import torch

import functrace as ft


def dot(xs, ys):
    return sum((x.conj() * y).sum().real for x, y in zip(*map(optree.tree_leaves, (xs, ys)), strict=True))


def plus(xs, scale, ys):
    return optree.tree_map(lambda x, y: x + scale * y, xs, ys)


def conjugate_gradients(matvec, b):
    def step(state):
        x, r, direction, size = state
        product = matvec(direction)
        length = size / dot(direction, product)
        r = plus(r, -length, product)
        return plus(x, length, direction), r, plus(r, dot(r, r) / size, direction), dot(r, r)

    start = optree.tree_map(torch.zeros_like, b), b, b, dot(b, b)
    return ft.while_loop(lambda state: state[3] > 1e-26 * start[3], step, start)[0]


def iterate(update, x):
    """The fixed point of a contraction."""

    def moves(state):
        change = plus(state[1], -1, state[0])
        return dot(change, change) > 1e-26 * dot(state[1], state[1])

    return ft.while_loop(moves, lambda state: (state[1], update(state[1])), (x, update(x)))[1]


def relax(f, x):
    """The root of `f`, if `x - f(x)` is a contraction."""
    return iterate(lambda x: plus(x, -1, f(x)), x)


def richardson(matvec, b):
    """For a matrix that is close to the identity."""
    return relax(lambda x: plus(matvec(x), -1, b), b)


def dense_solve(matvec, b):
    return torch.linalg.solve(ft.jacfwd(matvec)(b), b)


def newton(f, x):
    return iterate(lambda x: x - torch.linalg.solve(ft.jacfwd(f)(x), f(x)), x)
