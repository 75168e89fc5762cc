"""What the primitives of linear algebra share. They work on stacks of matrices, in the last two dimensions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from functrace import primitives as p
from functrace import torch_internals
from functrace.ir import Atom, Effect, Equation, Literal, Primitive, Shape, TensorType
from functrace.ir.primitive import Rule
from functrace.ir.strides import Strides, contiguous_strides, dense_strides
from functrace.ir.types import require
from functrace.primitives.rules import leading_batch
from functrace.primitives.tiling import Factor, shared_dims

LAPACK_DTYPES = frozenset({torch.float32, torch.float64, torch.complex64, torch.complex128})


def column_major(shape: Shape) -> Strides:
    """The strides of LAPACK's results."""
    rank = len(shape)
    return dense_strides(shape, (*range(rank - 2), rank - 1, rank - 2))


def require_matrices(a: TensorType, square: bool = True) -> None:
    require(a.ndim >= 2 and a.dtype in LAPACK_DTYPES, "{} is not a stack of matrices", a)
    require(not square or a.shape[-1] == a.shape[-2], "the matrices of {} are not square", a)


def info_type(a: TensorType) -> TensorType:
    """LAPACK's status for each matrix, which is zero for success."""
    return TensorType(a.shape[:-2], torch.int32, a.device)


def tile_stack(equation: Equation) -> list[Factor]:
    return shared_dims(equation, range(equation.operands[0].ndim - 2))


def factorization(name: str, infer: Rule, run: Rule, passes: float, **rules: Any) -> Primitive:
    """A primitive with one operand and several results. An m x n matrix takes `passes * m * n * n` operations."""

    def strides(a: TensorType, **params: Any) -> list[Strides]:
        results = infer(a, **params)
        return [(column_major if y.ndim == a.ndim else contiguous_strides)(y.shape) for y in results]

    def flops(equation: Equation) -> int:
        (a,) = equation.operands
        return a.type.numel * a.shape[-1] * round(3 * passes) // 3

    rules.setdefault("strides", strides)
    return Primitive(
        name, infer, run, batch=leading_batch(name), flops=flops, tiling=tile_stack, multiple=True, **rules
    )


def adjoint(x: Atom) -> Atom:
    return p.conj(p.transposed(x))


def _column_minus_row(x: TensorType) -> Atom:
    return p.positions(x, x.ndim - 1) - p.positions(x, x.ndim - 2)


def on_diagonal(x: TensorType) -> Atom:
    return p.eq(p.positions(x, x.ndim - 1), p.positions(x, x.ndim - 2))


def triangle(x: Atom, upper: bool, strict: bool = False) -> Atom:
    """`x` with zeros in its other triangle, and with `strict` on its diagonal too."""
    offset = _column_minus_row(x.type)
    return p.where(offset >= int(strict) if upper else offset <= -int(strict), x, 0)


def identity_like(x: Atom) -> Atom:
    square = x.type.with_shape(x.shape[-2:])
    return p.broadcast_to(p.where(on_diagonal(square), Literal(1, square), 0), x.shape)


def diagonal_of(x: Atom) -> Atom:
    """A view, if the square matrices are column-major."""
    *stack, order, _ = x.shape
    return p.slice(p.reshape(p.transposed(x), (*stack, order * order)), len(stack), 0, order, order + 1)


def in_each_row(vector: Atom, like: Atom) -> Atom:
    """Matrices whose every row is `vector`, so that multiplying by them scales columns."""
    return p.broadcast_along(p.convert(vector, like.dtype), like.shape, [like.ndim - 2])


def in_each_column(vector: Atom, like: Atom) -> Atom:
    return p.broadcast_along(p.convert(vector, like.dtype), like.shape, [like.ndim - 1])


def matrix_axes(x: Atom) -> Sequence[int]:
    return x.ndim - 2, x.ndim - 1


def _run_check_info(info: torch.Tensor, api: str) -> list[torch.Tensor]:
    if not info.is_meta:
        torch_internals.linalg_check_errors(info.contiguous(), api, is_matrix=not info.ndim)
    return []


# Raises the error of the torch function `api` for the first matrix whose status is not zero.
check_info = Primitive(
    "check_info",
    lambda info, api: [],
    _run_check_info,
    batch=leading_batch("check_info"),
    effects=frozenset({Effect.CHECK}),
    needs_host=lambda api: f"{api} waits for the GPU",
    multiple=True,
)
