"""The Laplacian, against autograd twice, and sparse products, against dense ones."""

import torch

import functrace as ft
from tests.support.laplacians import eager_laplacian

INDICES = torch.tensor([[2, 0, 1, 0, 2, 0], [0, 1, 2, 1, 2, 0]])
GRAPH = torch.tensor([[0.0, 0.5, 0.0], [-1.0, 0.0, 0.3], [0.0, 0.0, 0.7]], dtype=torch.float64)


def sparse(t, x):
    values = torch.cat([x.sin(), x * x.flip(0)])
    if t is ft:
        built = torch.sparse_coo_tensor(INDICES, values, (3, 3), check_invariants=False)
        starts, columns = torch.tensor([0, 1, 3, 4]), torch.tensor([1, 0, 2, 2])
        entries = GRAPH[[0, 1, 1, 2], [1, 0, 2, 2]]
        graph = torch.sparse_csr_tensor(starts, columns, entries, (3, 3), check_invariants=False)
    else:
        built, graph = x.new_zeros(3, 3).index_put(tuple(INDICES), values, accumulate=True), GRAPH
    return t.fori_loop(0, 2, lambda _, h: (built @ h + h @ graph).tanh(), graph @ x)


def transform(laplacian):
    """Of a scalar, since the reference differentiates each result once for every input."""

    def combined(f, x):
        value, gradient, second = laplacian(lambda x: f(x).sin().sum(), x)
        return value * x.sin() + gradient + 0.3 * second * x.cos()

    return lambda f: lambda x: combined(f, x)


FUNCTIONS = [sparse]
TRANSFORMS = {"laplacian": (transform(lambda f, x: ft.laplacian(f)(x)), transform(eager_laplacian))}
