"""Sparse products under `jit`, beside eager's, at a usual size and at ten times that."""

import argparse
import functools
import itertools
import warnings

import torch

import functrace as ft
from benchmarks.timing import check_results, interleaved, machine, print_table

ROWS = 10_000


def mesh(rows):
    """The nine entries a row of bilinear finite elements, with one vector."""
    side = int(rows**0.5)
    offsets = torch.tensor([i * side + j for i in (-1, 0, 1) for j in (-1, 0, 1)])
    return (torch.arange(rows)[:, None] + offsets) % rows, ()


def graph(rows):
    """Ten random neighbours a node, with 64 features."""
    return torch.randint(rows, (rows, 10)), (64,)


def make(pattern, rows, layout):
    columns, features = pattern(rows)
    indices = torch.stack([torch.arange(rows)[:, None].expand_as(columns).flatten(), columns.flatten()])
    matrix = torch.sparse_coo_tensor(indices, torch.randn(columns.numel()), (rows, rows)).coalesce()
    return matrix.to_sparse_csr() if layout == "CSR" else matrix, torch.randn(rows, *features)


def product(a, x):
    return a @ x


def transposed(a, x):
    return a.t() @ x


def gradient_by_eager(a, x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad((a @ x).square().sum(), x)[0]


def loss_of_values(a, values, x):
    """By torch.sparse.mm, since eager gives any other product a dense gradient first."""
    if a.is_sparse:
        a = torch.sparse_coo_tensor(a.indices(), values, a.shape, is_coalesced=True)
    else:
        a = torch.sparse_csr_tensor(a.crow_indices(), a.col_indices(), values, a.shape)
    return torch.sparse.mm(a, x.view(len(x), -1)).square().sum()


def of_values_by_eager(a, x):
    values = a.values().detach().requires_grad_()
    return torch.autograd.grad(loss_of_values(a, values, x), values)[0]


# Eager's form and ours.
TASKS = {
    "A @ x": (product, product),
    "A.t() @ x": (transposed, transposed),
    "gradient in x": (gradient_by_eager, ft.grad(lambda a, x: (a @ x).square().sum(), 1)),
    "gradient in values": (of_values_by_eager, lambda a, x: ft.grad(loss_of_values, 1)(a, a.values(), x)),
}


def measure(task, a, x, rounds):
    eager, ours = TASKS[task]
    runs = {
        "eager": functools.partial(eager, a, x),
        "argument": functools.partial(ft.jit(ours), a, x),
        "captured": functools.partial(ft.jit(lambda x: ours(a, x)), x),
    }
    if task == "gradient in values" and len(x) > ROWS:  # eager's takes memory for the dense matrix
        return "not run"
    for name, run in runs.items():
        check_results(f"{task}, {name}", run(), runs["eager"]())
    seconds = interleaved(runs, rounds)
    slower = max(seconds["argument"], seconds["captured"])
    return f"{seconds['eager'] / slower:.1f}x ({slower * 1e3:.3g} ms)"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    warnings.filterwarnings("ignore", "Sparse")
    torch.manual_seed(0)
    print(machine())
    print("Eager's time over ours, with the matrix as an argument or captured, whichever is slower.")
    rows = []
    for pattern, size, layout in itertools.product((mesh, graph), (ROWS, 10 * ROWS), ("CSR", "COO")):
        a, x = make(pattern, size, layout)
        rows.append(
            [f"{pattern.__name__}, {size:,} rows, {layout}", *(measure(t, a, x, rounds) for t in TASKS)]
        )
    print_table(["Matrix", *TASKS], rows)


if __name__ == "__main__":
    main()
