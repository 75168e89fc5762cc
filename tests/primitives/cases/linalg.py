from functools import partial

import torch

from functrace import primitives as p
from functrace.ir import Literal
from tests.support.programs import case, normal

cpu_case = partial(case, devices=("cpu",))  # on a GPU they are the same torch calls as on the torch backend
A, B = normal(3, 3), normal(3, 2, seed=1)
Z, W = normal(3, 3, dtype=torch.complex128), normal(3, 2, seed=1, dtype=torch.complex128)


def of_cholesky(a, b):
    definite = a @ p.adjoint(a) + p.identity_like(a)
    (lower, info), (upper, _) = (p.cholesky.many(definite, upper=flag) for flag in (False, True))
    p.check_info.many(info, api="linalg.cholesky")
    return [p.cholesky_solve(lower, b), p.triangular_solve(upper, b, upper=True, unit=True)]


def of_factors(a, b):
    factored = a, *p.factorize.many(a, transposed=True)[:2]
    lu, pivots, _ = p.lu_factor.many(a)
    return [
        p.solve(*factored, b, transposed=True),
        p.inverse(*factored, transposed=True),
        *p.slogdet.many(*factored, transposed=True),
        *(p.lu_solve(lu, pivots, b, transposed=flag) for flag in (False, True)),
    ]


def of_determinant(a):
    factored = a, *p.factorize.many(a, transposed=False)[:2]
    return [p.det(*factored, transposed=False), p.cofactors(*factored, transposed=False)]


def of_decompositions(a, b):
    """Only what does not depend on the phases of vectors."""
    values, vectors = p.eigh.many(a + p.adjoint(a), upper=False)
    results = [values, p.abs(vectors), p.matrix_exp(a)]
    for matrix in (b, p.transposed(b)):
        u, singular, v = p.svd.many(matrix, full=False)
        results += [singular, u @ v, *p.qr.many(matrix, mode="reduced")]
    return results


def found(table, x):
    return [p.searchsorted(table, x, right=False), p.searchsorted(table, Literal(1, x.type), right=True)]


CASES = [
    *(cpu_case(f.__name__, f, A, B) for f in (of_cholesky, of_factors, of_decompositions)),
    *(cpu_case(f"complex {f.__name__}", f, Z, W) for f in (of_cholesky, of_factors, of_decompositions)),
    cpu_case("det", of_determinant, A),
    cpu_case("det of rank 1", of_determinant, torch.outer(torch.arange(1.0, 4), torch.arange(3.0)).double()),
    case("cross", partial(p.cross, axis=0), B, normal(3, 2)),
    case("searchsorted", found, torch.tensor([0, 1, 1, 4, 7]), torch.tensor([[-1, 1], [5, 9]])),
]
