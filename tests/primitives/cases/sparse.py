import torch

from functrace import primitives as p
from functrace.primitives.sparse import linked_sparse_matmul, sampled_matmul, sparse_matmul
from tests.support.programs import case, normal

ROWS, COLUMNS = torch.tensor([2, 0, 2, 0, 2]), torch.tensor([1, 3, 0, 3, 2])


def starts(lines, entries):
    """Of lines with two entries each, until those run out. An operand would be flipped by the test of batching."""
    return p.minimum(p.iota((lines + 1,), 0, torch.device("cpu")) * 2, entries)


def both(values, rows, columns, x, y, layout):
    product = sparse_matmul(values, rows, columns, x, height=3, layout=layout)
    return [product, sampled_matmul(rows, columns, y, x, layout=layout)]


def operands(length, dtype=torch.float64):
    return (
        normal(5, dtype=dtype),
        normal(4, length, seed=1, dtype=dtype),
        normal(3, length, seed=2, dtype=dtype),
    )


def linked(rows, columns, values, x, y):
    """The last operand stands for the matrix, so it is one."""
    dense = sparse_matmul(values, rows, columns, p.identity_like(x), height=3, layout="coo")
    return [
        linked_sparse_matmul(p.stop_gradient(values), rows, columns, x, dense, height=3, layout="coo") * y
    ]


CASES = [
    case(name, body, *inputs, devices=("cpu",))
    for name, body, *inputs in [
        ("sparse coo", lambda i, j, v, x, y: both(v, i, j, x, y, "coo"), ROWS, COLUMNS, *operands(5)),
        ("sparse csr", lambda j, v, x, y: both(v, starts(3, 5), j, x, y, "csr"), COLUMNS, *operands(5)),
        (
            "sparse csc, complex",
            lambda i, v, x, y: both(v, i, starts(4, 5), x, y, "csc"),
            ROWS,
            *operands(1, torch.complex128),
        ),
        ("sparse with a dense gradient", linked, ROWS, COLUMNS, *operands(4)),
    ]
]
