"""Linear algebra. The public functions reach these operators through torch's composite definitions."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from functrace import primitives as p
from functrace.ir import CPU, Atom, Shape, TensorType, current_builder, zeros
from functrace.ir.strides import contiguous_strides, same_strides
from functrace.ir.types import require
from functrace.tracing.lowerings.operands import axis_of, broadcast_shape
from functrace.tracing.lowerings.registry import Strided, lowers
from functrace.tracing.trace import Trace

# How many equations back a matrix's factors are looked for. Simplification merges those that are further apart.
_LOOK_BACK = 256


def _is_lapacks(a: Atom) -> bool:
    """Other devices lay out their results in other ways."""
    return a.dtype in p.LAPACK_DTYPES and a.device.type in ("cpu", "cuda", "meta")


def _lowers_lapack(name: str) -> Callable[[Callable[..., Any]], Any]:
    def register(rule: Callable[..., Any]) -> Any:
        return lowers(name)(lambda a, *xs, **kw: rule(a, *xs, **kw) if _is_lapacks(a) else NotImplemented)

    return register


def _by_columns(x: Atom) -> Strided:
    return Strided(x, p.column_major(x.shape))


def _checked(info: Atom, check_errors: bool, api: str) -> Atom:
    if check_errors:
        p.check_info.many(info, api=api)
    return info


@lowers("_linalg_check_errors")
def _check_errors(info: Atom, api: str, is_matrix: bool) -> None:
    _checked(info, True, api)


class _Factors(NamedTuple):
    lu: Atom
    pivots: Atom
    info: Atom
    transposed: bool


def _factors(a: Atom, transposed: bool = False) -> _Factors:
    """Those that `a` already has, if any, so that a loop or a backward pass also saves them only once."""
    for equation in current_builder().equations[-_LOOK_BACK:]:
        if equation.primitive is p.factorize and equation.operands[0] is a:
            return _Factors._make((*equation.outputs, equation.params["transposed"]))
    return _Factors._make((*p.factorize.many(a, transposed=transposed), transposed))


def _solved(solver: Callable[..., Atom], b: Atom, *factors: Atom) -> Atom:
    """`solver(*factors, b)`, with the stacks broadcast."""
    require(b.ndim >= 2 and factors[0].ndim >= 2, "a solve needs matrices")
    own = factors[0].shape[:-2]
    stack = broadcast_shape([own, b.shape[:-2]])
    b = p.broadcast_to(b, stack + b.shape[-2:])
    if stack and not own:
        return p.reshape(
            p.solve_sharing(solver, p.reshape(b, (math.prod(stack), *b.shape[-2:])), *factors), b.shape
        )
    return solver(*(p.broadcast_to(x, stack + x.shape[len(own) :]) for x in factors), b)


def _swapped(x: Atom, swaps: bool) -> Atom:
    require(x.ndim >= 2, "{} is not a stack of matrices", x.type)
    return p.transposed(x) if swaps else x


@_lowers_lapack("linalg_cholesky_ex")
def _cholesky(a: Atom, upper: bool = False, check_errors: bool = False) -> tuple[Strided, Atom]:
    factor, info = p.cholesky.many(a, upper=upper)
    return _by_columns(factor), _checked(info, check_errors, "linalg.cholesky_ex")


@_lowers_lapack("cholesky_solve")
def _cholesky_solve(b: Atom, factor: Atom, upper: bool = False) -> Strided:
    return _by_columns(_solved(p.cholesky_solve, b, p.adjoint(factor) if upper else factor))


@_lowers_lapack("linalg_solve_triangular")
def _solve_triangular(
    a: Atom, b: Atom, upper: bool, left: bool = True, unitriangular: bool = False
) -> Strided:
    solver = functools.partial(p.triangular_solve, upper=upper == left, unit=unitriangular)
    return _by_columns(_swapped(_solved(solver, _swapped(b, not left), _swapped(a, not left)), not left))


@_lowers_lapack("linalg_lu_factor_ex")
def _lu_factor(a: Atom, pivot: bool = True, check_errors: bool = False) -> Any:
    if not pivot or a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        return NotImplemented
    lu, pivots, info = p.lu_factor.many(a)
    return _by_columns(lu), pivots, _checked(info, check_errors, "torch.linalg.lu_factor_ex")


@_lowers_lapack("linalg_lu_solve")
def _lu_solve(lu: Atom, pivots: Atom, b: Atom, left: bool = True, adjoint: bool = False) -> Strided | Atom:
    wanted = TensorType(lu.shape[:-1], torch.int32, lu.device)
    require(pivots.type == wanted, "the pivots of {} must be {}", lu.type, wanted)
    if lu.device == CPU and b.type.numel:
        message = "Pivots given to lu_solve must all be from 1 to LU.size(-2), but one is {}."
        pivots = p.check(pivots, (pivots >= 1) & (pivots <= lu.shape[-1]), RuntimeError, message)
    solver = functools.partial(p.lu_solve, transposed=adjoint == left)
    x = _solved(solver, _swapped(b, not left), p.conj(lu) if adjoint else lu, pivots)
    return _by_columns(x) if left else p.transposed(x)


@_lowers_lapack("_linalg_solve_ex")
def _solve(a: Atom, b: Atom, left: bool = True, check_errors: bool = False) -> tuple[Any, ...]:
    lu, pivots, info, transposed = _factors(a)
    is_vector = b.ndim == 1 or b.shape == a.shape[:-1]
    require(left or not is_vector, "a vector cannot stand on the left")
    solver = functools.partial(p.solve, transposed=transposed == left)
    columns = p.reshape(b, (*b.shape, 1)) if is_vector else _swapped(b, not left)
    x = _solved(solver, columns, _swapped(a, not left), lu, pivots)
    x = p.reshape(x, x.shape[:-1]) if is_vector else _swapped(x, not left)
    result = _by_columns(x) if left and x.ndim > 1 else x
    return result, _by_columns(lu), pivots, _checked(info, check_errors, "torch.linalg.solve_ex")


@_lowers_lapack("linalg_inv_ex")
def _inv(a: Atom, check_errors: bool = False) -> tuple[Strided, Atom]:
    lu, pivots, info, transposed = _factors(a)
    inverse = p.inverse(a, lu, pivots, transposed=transposed)
    return _by_columns(inverse), _checked(info, check_errors, "linalg.inv_ex")


def _determinant(results_of: Callable[..., Sequence[Atom]], trace: Trace, matrix: Tensor) -> Any:
    """Eager factors the transpose where that spares it a copy, and which one it is decides what cancels exactly."""
    a, (shape, strides, _) = trace.read(matrix), trace.alias(matrix).layout
    if not _is_lapacks(a):
        return NotImplemented
    is_row_major = same_strides(shape, strides, contiguous_strides(shape))
    lu, pivots, _, transposed = _factors(a, is_row_major and not a.dtype.is_complex)
    results = results_of(a, lu, pivots, transposed=transposed)
    return (
        *(trace.wrap(y, contiguous_strides(y.shape), matrix.requires_grad) for y in results),
        trace.wrap(lu, p.column_major(shape)),
        trace.wrap(pivots, contiguous_strides(pivots.shape)),
    )


lowers("_linalg_det", takes_tensors=True)(functools.partial(_determinant, p.det.many))
lowers("_linalg_slogdet", takes_tensors=True)(functools.partial(_determinant, p.slogdet.many))


def _nothing(like: Atom) -> Atom:
    """What stands for a result that was not asked for."""
    return zeros(like.type.with_shape((0,)))


@_lowers_lapack("_linalg_eigh")
def _eigh(a: Atom, triangle: str = "L", vectors: bool = True) -> tuple[Atom, Strided | Atom]:
    require(triangle.upper() in ("L", "U"), "UPLO must be 'L' or 'U'")
    values, basis = p.eigh.many(a, upper=triangle.upper() == "U")
    return values, _by_columns(basis) if vectors else _nothing(a)


@_lowers_lapack("_linalg_svd")
def _svd(a: Atom, full: bool = False, vectors: bool = True, driver: str | None = None) -> Any:
    if driver is not None:
        return NotImplemented
    results = p.svd.many(a, full=full)
    if not vectors:
        return _nothing(a), results[1], _nothing(a)
    return tuple(map(Strided, results, p.svd_strides(a.type, full)))


@_lowers_lapack("linalg_qr")
def _qr(a: Atom, mode: str = "reduced") -> tuple[Strided | Atom, ...]:
    require(mode in ("reduced", "complete", "r"), "qr has no mode {}", mode)
    return *[_nothing(a)] * (mode == "r"), *map(_by_columns, p.qr.many(a, mode=mode))


_lowers_lapack("linalg_matrix_exp")(p.matrix_exp)


@lowers("linalg_cross")
def _cross(a: Atom, b: Atom, dim: int = -1) -> Atom:
    axis = axis_of(dim, a.ndim)
    require(a.ndim == b.ndim > 0 and a.shape[axis] == b.shape[axis], "cannot cross {} and {}", a.type, b.type)
    shape: Shape = broadcast_shape([a.shape, b.shape])
    return p.cross(p.broadcast_to(a, shape), p.broadcast_to(b, shape), axis=axis)
