import torch

import functrace as ft
from tests.primitives.cases.opaque import traced
from tests.support.programs import normal


def solved(matrix, b):
    """The solvers hide the matrix from differentiation, so only the implicit derivative can be right."""
    dominant = matrix / 4 + torch.eye(len(b), device=b.device)
    return ft.custom_linear_solve(
        lambda x: dominant @ x,
        b,
        lambda _, y: torch.linalg.solve(dominant.detach(), y),
        lambda _, y: torch.linalg.solve(dominant.detach().T, y),
    )


CASES = [
    traced("opaque linear_solve", solved, normal(2, 2), normal(2, seed=1)),
    traced(
        "opaque complex linear_solve", solved, *(normal(*x, dtype=torch.complex128) for x in [(2, 2), (2,)])
    ),
]
