"""Cholesky and LU factors, and the linear systems that they solve."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from functrace import primitives as p
from functrace.ir import Atom, Primitive, TensorType
from functrace.ir.atoms import PRIMITIVES
from functrace.ir.primitive import Rule
from functrace.ir.sizes import is_same, value_of
from functrace.ir.types import require
from functrace.primitives.matrices import (
    adjoint,
    column_major,
    factorization,
    identity_like,
    info_type,
    require_matrices,
    tile_stack,
    triangle,
)
from functrace.primitives.rules import Batching, Linear, NotLinear, Tangent, leading_batch, total

# Up to this order, reading a matrix again for each right-hand side costs less than reordering those.
_SMALL_ORDER = 32


def solve_sharing(solver: Callable[..., Atom], b: Atom, *factors: Atom) -> Atom:
    """`solver(*factors, b)`, where only `b` has its first dimension."""
    count, *stack, rows, columns = b.shape
    if value_of(rows) <= _SMALL_ORDER and not is_same(columns, 1):
        return solver(*(p.broadcast_to(x, (count, *x.shape)) for x in factors), b)
    wide = solver(*factors, p.reshape(p.move_axis(b, 0, -2), (*stack, rows, count * columns)))
    return p.move_axis(p.reshape(wide, (*stack, rows, count, columns)), -2, 0)


def _solver(name: str, tangent_of: Rule, transposed: Rule, **rules: Any) -> Primitive:
    """A primitive `(*factors, b) -> x` with `A @ x = b`, for some matrix A that the factors stand for.

    `tangent_of(tangents, factors, x)` gives `dA @ x`, and `transposed(*factors, b)` solves with A's transpose.
    """

    def infer(a: TensorType, *others: TensorType, **_: Any) -> TensorType:
        b = others[-1]
        require_matrices(a)
        require(a.shape[:-1] == b.shape[:-1] and a[1:] == b[1:], "cannot solve {} for {}", a, b)
        return b

    def jvp(tangents: Sequence[Tangent], operands: Sequence[Atom], x: Atom, **params: Any) -> Tangent:
        moved = tangent_of(tangents[:-1], operands[:-1], x, **params) if any(tangents[:-1]) else None
        b = total([tangents[-1], moved and -moved])
        return b and PRIMITIVES[name](*operands[:-1], b, **params)

    def transpose(ct: Atom, operands: Sequence[Atom], **params: Any) -> list[Tangent]:
        if any(isinstance(x, Linear) for x in operands[:-1]):
            raise NotLinear
        return [*[None] * len(operands[:-1]), transposed(*operands[:-1], ct, **params)]

    def batch(batching: Batching, operands: Sequence[Atom], batched: Sequence[bool], **params: Any) -> Atom:
        solver = functools.partial(PRIMITIVES[name], **params)
        if any(batched[:-1]):
            return solver(*batching.lift_all(operands, batched))
        return solve_sharing(solver, operands[-1], *operands[:-1])

    if "run" in rules:
        rules["strides"] = lambda *types, **_: column_major(types[-1].shape)
    return Primitive(
        name,
        infer,
        jvp=jvp,
        transpose=transpose,
        batch=batch,
        flops=lambda equation: 2 * equation.outputs[0].type.numel * equation.outputs[0].shape[-2],
        tiling=tile_stack,
        **rules,
    )


def _run_triangular_solve(a: Tensor, b: Tensor, upper: bool, unit: bool) -> Tensor:
    return torch.linalg.solve_triangular(a, b, upper=upper, unitriangular=unit)


# It reads one triangle of `a`. With `unit`, the diagonal counts as ones.
triangular_solve: Primitive = _solver(
    "triangular_solve",
    lambda tangents, _, x, upper, unit: triangle(tangents[0], upper, unit) @ x,
    lambda a, b, upper, unit: triangular_solve(p.transposed(a), b, upper=not upper, unit=unit),
    run=_run_triangular_solve,
)


def divide_on_right(b: Atom, a: Atom, upper: bool, unit: bool = False) -> Atom:
    """`b` times the inverse of the triangular `a`."""
    return p.transposed(triangular_solve(p.transposed(a), p.transposed(b), upper=not upper, unit=unit))


def _infer_cholesky(a: TensorType, upper: bool) -> list[TensorType]:
    require_matrices(a)
    return [a, info_type(a)]


def _jvp_cholesky(
    tangents: Sequence[Atom], operands: Sequence[Atom], reverse: bool, upper: bool
) -> tuple[Sequence[Atom], list[Tangent]]:
    """As in eager, a tangent is taken to be Hermitian, and a gradient is made so."""
    factor, _ = results = cholesky.many(*operands, upper=upper)
    lower, da = adjoint(factor) if upper else factor, tangents[0]
    inner = divide_on_right(triangular_solve(lower, da, upper=False, unit=False), adjoint(lower), upper=True)
    halved = (triangle(inner, False) + triangle(adjoint(inner) if reverse else inner, False, True)) * 0.5
    return results, [adjoint(lower @ halved) if upper else lower @ halved, None]


# a -> (factor, info)
cholesky: Primitive = factorization(
    "cholesky",
    _infer_cholesky,
    lambda a, upper: torch.linalg.cholesky_ex(a, upper=upper),
    1 / 3,
    joint_jvp=_jvp_cholesky,
)


def _cholesky_tangent_of(tangents: Sequence[Atom], factors: Sequence[Atom], x: Atom) -> Atom:
    (d_lower,), (lower,) = tangents, factors
    return d_lower @ (adjoint(lower) @ x) + lower @ (adjoint(d_lower) @ x)


def _expand_cholesky_solve(lower: Atom, b: Atom) -> Atom:
    halfway = triangular_solve(lower, b, upper=False, unit=False)
    return triangular_solve(adjoint(lower), halfway, upper=True, unit=False)


# A primitive because eager's derivative, unlike that of its expansion, reads both triangles of the factor.
cholesky_solve: Primitive = _solver(
    "cholesky_solve",
    _cholesky_tangent_of,
    lambda lower, b: cholesky_solve(p.conj(lower), b),
    expand=_expand_cholesky_solve,
)


def _infer_lu(a: TensorType, **_: Any) -> list[TensorType]:
    require_matrices(a)
    return [a, info_type(a).with_shape(a.shape[:-1]), info_type(a)]


# a -> LAPACK's (lu, pivots, info) for `a` or its transpose. They have no derivative: their readers also take `a`.
factorize = factorization(
    "factorize",
    _infer_lu,
    lambda a, transposed: torch.linalg.lu_factor_ex(a.mT if transposed else a),
    2 / 3,
    jvp=lambda *_, **__: [None] * 3,
)


def _run_lu_solve(lu: Tensor, pivots: Tensor, b: Tensor, transposed: bool) -> Tensor:
    if not transposed or not lu.is_complex():
        return torch.linalg.lu_solve(lu, pivots, b, adjoint=transposed)
    return torch.linalg.lu_solve(lu, pivots, b.conj(), adjoint=True).conj_physical_()


def _lu_tangent_of(tangents: Sequence[Atom], factors: Sequence[Atom], x: Atom, transposed: bool) -> Atom:
    d_lu, (lu, pivots) = tangents[0], factors
    lower, upper = triangle(lu, False, True) + identity_like(lu), triangle(lu, True)
    terms = (triangle(d_lu, False, True), upper), (lower, triangle(d_lu, True))
    if not transposed:
        return _permuted(pivots, p.add(*(left @ (right @ x) for left, right in terms)), lu, back=True)
    x = _permuted(pivots, x, lu)
    return p.add(*(p.transposed(right) @ (p.transposed(left) @ x) for left, right in terms))


# (lu, pivots, b), where `lu` and `pivots` factor the matrix, or its transpose if `transposed`
lu_solve: Primitive = _solver(
    "lu_solve",
    _lu_tangent_of,
    lambda *operands, transposed: lu_solve(*operands, transposed=not transposed),
    run=_run_lu_solve,
)


def _permuted(pivots: Atom, x: Atom, lu: Atom, back: bool = False) -> Atom:
    """`x` with its rows swapped as those of the factored matrix were."""
    return lu_solve(identity_like(lu), pivots, x, transposed=back)


def _jvp_lu_factor(tangents: Sequence[Atom], _: Sequence[Atom], results: Sequence[Atom]) -> list[Tangent]:
    lu, pivots, _info = results
    halfway = triangular_solve(lu, _permuted(pivots, tangents[0], lu), upper=False, unit=True)
    inner = divide_on_right(halfway, lu, upper=True)
    below = triangle(inner, False, True)
    return [
        below + triangle(lu, False, True) @ below + triangle(inner, True) @ triangle(lu, True),
        None,
        None,
    ]


# `factorize` with a derivative, for those who ask for the factors.
lu_factor = Primitive(
    "lu_factor",
    _infer_lu,
    jvp=_jvp_lu_factor,
    batch=leading_batch("lu_factor"),
    expand=lambda a: factorize.many(a, transposed=False),
    multiple=True,
)

# (a, lu, pivots, b). It is `lu_solve` with the derivative in `a`, which takes no more than another solve.
solve: Primitive = _solver(
    "solve",
    lambda tangents, _, x, transposed: tangents[0] and tangents[0] @ x,
    lambda a, *others, transposed: solve(p.transposed(a), *others, transposed=not transposed),
    expand=lambda _, *others, transposed: lu_solve(*others, transposed=transposed),
)

# (a, lu, pivots)
inverse = Primitive(
    "inverse",
    lambda a, *_, **__: a,
    jvp=lambda tangents, _, y, transposed: tangents[0] and -(y @ tangents[0] @ y),
    batch=leading_batch("inverse"),
    expand=lambda _, lu, pivots, transposed: lu_solve(lu, pivots, identity_like(lu), transposed=transposed),
)
