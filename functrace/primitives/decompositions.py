"""The eigenvalue, singular value and QR decompositions, and the matrix exponential."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from functrace import primitives as p
from functrace.ir import Atom, Literal, Primitive, TensorType, sizes, zeros
from functrace.ir.primitive import Rule
from functrace.ir.promotion import REAL_PART
from functrace.ir.strides import Strides, contiguous_strides
from functrace.primitives.matrices import (
    adjoint,
    column_major,
    factorization,
    in_each_column,
    in_each_row,
    on_diagonal,
    require_matrices,
    tile_stack,
    triangle,
)
from functrace.primitives.rules import Linear, NotLinear, Tangent, dense, leading_batch

_PHASE_TOLERANCE = 1e-2  # eager's


def _transpose_free_phase(cts: Sequence[Tangent], operands: Sequence[Atom], of: str) -> list[Tangent]:
    left, right = (dense(ct, operands[0]) for ct in cts)
    cancels = p.abs(left + right) <= (p.abs(right) + 0.5) * _PHASE_TOLERANCE
    message = f"The loss depends on the phase of the vectors from {of}, which is arbitrary."
    p.check(cancels, cancels, RuntimeError, message)
    return [None]


# Two zero angles by which complex vectors turn. Its transpose refuses a loss that changes when both turn alike.
free_phase = Primitive(
    "free_phase",
    lambda x, of: [x, x],
    transpose=_transpose_free_phase,
    expand=lambda x, of: [zeros(x.type)] * 2,
    multiple=True,
)


def _turned(rotation: Atom, angle: Atom) -> Atom:
    """`rotation`, with the phase of each vector turning by `angle` as well."""
    return rotation + _on_diagonal_only(in_each_row(p.make_complex(0, angle), rotation))


def _on_diagonal_only(x: Atom) -> Atom:
    return p.where(on_diagonal(x.type), x, 0)


def _diagonal(x: Atom) -> Atom:
    return p.sum(_on_diagonal_only(x), (x.ndim - 2,))


def _over_gaps(x: Atom, values: Atom) -> Atom:
    """`x[i, j] / (values[j] - values[i])`, with a zero diagonal."""
    diagonal = on_diagonal(x.type)
    return p.where(diagonal, 0, x) / p.where(diagonal, 1, in_each_row(values, x) - in_each_column(values, x))


def _spectrum_type(a: TensorType) -> TensorType:
    count = sizes.minimum(*a.shape[-2:])
    return TensorType((*a.shape[:-2], count), REAL_PART.get(a.dtype, a.dtype), a.device)


def _infer_eigh(a: TensorType, upper: bool, vectors: bool = True) -> list[TensorType]:
    require_matrices(a)
    return [_spectrum_type(a), a][: 1 + vectors]


def _run_eigh(a: Tensor, upper: bool, vectors: bool = True) -> Sequence[Tensor]:
    return torch.linalg.eigh(a, "LU"[upper]) if vectors else [torch.linalg.eigvalsh(a, "LU"[upper])]


def _jvp_eigh(
    tangents: Sequence[Atom], operands: Sequence[Atom], reverse: bool, upper: bool
) -> tuple[Sequence[Atom], list[Tangent]]:
    """As in eager, a tangent is taken to be Hermitian, and a gradient is made so."""
    values, vectors = results = eigh.many(*operands, upper=upper)
    moved = tangents[0] @ vectors
    d_values = p.convert(p.sum(p.conj(vectors) * moved, (moved.ndim - 2,)), values.dtype)
    rotation = _over_gaps(adjoint(vectors) @ moved, values)
    if reverse:
        rotation = (rotation - adjoint(rotation)) * 0.5
        if vectors.dtype.is_complex:
            rotation = _turned(rotation, free_phase.many(d_values, of="linalg.eigh")[0])
    return results, [d_values, vectors @ rotation]


# a -> (values, vectors)
eigh: Primitive = factorization(
    "eigh",
    _infer_eigh,
    _run_eigh,
    9,
    joint_jvp=_jvp_eigh,
    alone=lambda position, upper, vectors=True: (
        {"upper": upper, "vectors": False} if vectors and not position else None
    ),
    needs_host=lambda **_: "linalg.eigh waits for the GPU",
    scratch=lambda equation, _: 3 * equation.operands[0].type.nbytes,
)


def _infer_svd(a: TensorType, full: bool, vectors: bool = True) -> list[TensorType]:
    require_matrices(a, square=False)
    values = _spectrum_type(a)
    *stack, rows, columns = a.shape
    count = values.shape[-1]
    left, right = (*stack, rows, rows if full else count), (*stack, columns if full else count, columns)
    return [a.with_shape(left), values, a.with_shape(right)] if vectors else [values]


def svd_strides(a: TensorType, full: bool, vectors: bool = True) -> list[Strides]:
    """cuSOLVER gives V, and not its adjoint."""
    right = contiguous_strides if a.device.type == "cuda" else column_major
    layouts: list[Rule] = [column_major, contiguous_strides, right] if vectors else [contiguous_strides]
    return [layout(y.shape) for layout, y in zip(layouts, _infer_svd(a, full, vectors), strict=True)]


def _run_svd(a: Tensor, full: bool, vectors: bool = True) -> list[Tensor]:
    return [y.resolve_conj() for y in torch.linalg.svd(a, full)] if vectors else [torch.linalg.svdvals(a)]


def _jvp_svd(
    tangents: Sequence[Atom], operands: Sequence[Atom], reverse: bool, full: bool
) -> tuple[Sequence[Atom], list[Tangent]]:
    """The vectors beyond the first `count` are arbitrary, and have no derivative."""
    left, values, right = results = svd.many(*operands, full=full)
    (da,), count, last = tangents, values.shape[-1], left.ndim - 1
    u, v = p.slice(left, last, 0, count), adjoint(p.slice(right, last - 1, 0, count))
    moved = da @ v
    d_values = p.convert(p.sum(p.conj(u) * moved, (last - 1,)), values.dtype)
    inner = adjoint(u) @ moved
    scaled = inner * in_each_row(values, inner), inner * in_each_column(values, inner)
    rotations = [_over_gaps(x + adjoint(x), values * values) for x in scaled]
    if da.dtype.is_complex:
        half = p.imag(_diagonal(inner)) / p.where(p.eq(values, 0), 1, 2 * values)
        free = free_phase.many(d_values, of="linalg.svd") if reverse else [zeros(half.type)] * 2
        rotations = [_turned(rotations[0], free[0] + half), _turned(rotations[1], free[1] - half)]
    du, dv = u @ rotations[0], v @ rotations[1]
    if da.shape[-2] > count:
        du = du + _outside(u, moved / in_each_row(values, u))
    if da.shape[-1] > count:
        dv = dv + _outside(v, adjoint(da) @ u / in_each_row(values, v))
    d_left = p.update_slice(zeros(left.type), du, last, 0)
    return results, [d_left, d_values, p.update_slice(zeros(right.type), adjoint(dv), last - 1, 0)]


def _outside(basis: Atom, x: Atom) -> Atom:
    """The part of `x` that is orthogonal to the columns of `basis`."""
    return x - basis @ (adjoint(basis) @ x)


# a -> (u, values, the adjoint of v)
svd: Primitive = factorization(
    "svd",
    _infer_svd,
    _run_svd,
    20,
    joint_jvp=_jvp_svd,
    strides=svd_strides,
    alone=lambda position, full, vectors=True: {"full": False, "vectors": False} if position == 1 else None,
    needs_host=lambda **_: "linalg.svd waits for the GPU",
    scratch=lambda equation, _: 6 * equation.operands[0].type.nbytes,
)


def _infer_qr(a: TensorType, mode: str) -> list[TensorType]:
    require_matrices(a, square=False)
    *stack, rows, columns = a.shape
    inner = rows if mode == "complete" else sizes.minimum(rows, columns)
    return [a.with_shape((*stack, rows, inner)), a.with_shape((*stack, inner, columns))][mode == "r" :]


def _jvp_qr(tangents: Sequence[Atom], _: Sequence[Atom], results: Sequence[Atom], mode: str) -> list[Atom]:
    (da,), r = tangents, results[-1]
    count, last = r.shape[-2], r.ndim - 1
    if mode == "r" or count > r.shape[-1]:
        reason = f"linalg.qr has no derivative for {da.type} with mode='{mode}'."
        return [
            p.unknown_tangent(da, type=y.type, reason=reason, advice="Use mode='reduced'.") for y in results
        ]
    q = results[0]
    moved = p.divide_on_right(p.slice(da, last, 0, count), p.slice(r, last, 0, count), upper=True)
    inner = adjoint(q) @ moved
    both = inner + adjoint(inner)
    stretch = triangle(both, True, True) + _on_diagonal_only(both) * 0.5
    dr = adjoint(q) @ da - (inner - stretch) @ r if r.shape[-1] > count else stretch @ r
    return [moved - q @ stretch, dr]


# a -> (q, r), or only r in the mode "r"
qr = factorization("qr", _infer_qr, lambda a, mode: torch.linalg.qr(a, mode)[mode == "r" :], 4, jvp=_jvp_qr)


def _infer_matrix_exp(a: TensorType) -> TensorType:
    require_matrices(a)
    return a


matrix_exp = Primitive(
    "matrix_exp",
    _infer_matrix_exp,
    torch.linalg.matrix_exp,
    lambda tangents, operands, _: matrix_exp_tangent(*operands, *tangents),
    batch=leading_batch("matrix_exp"),
    needs_host=lambda: "linalg.matrix_exp waits for the GPU",
    flops=lambda equation: 16 * equation.outputs[0].type.numel * equation.outputs[0].shape[-1],
    scratch=lambda equation, _: 12 * equation.outputs[0].type.nbytes,
    tiling=tile_stack,
)


def _expand_matrix_exp_tangent(a: Atom, da: Atom) -> Atom:
    """It is a corner of the exponential of [[a, da], [0, a]]."""
    order, last = a.shape[-1], a.ndim - 1
    blocks = p.concat([p.concat([a, da], last), p.concat([Literal(0, a.type), a], last)], last - 1)
    return p.slice(p.slice(matrix_exp(blocks), last - 1, 0, order), last, order, order)


def _transpose_matrix_exp_tangent(ct: Atom, operands: Sequence[Atom]) -> list[Tangent]:
    if isinstance(operands[0], Linear):
        raise NotLinear
    return [None, matrix_exp_tangent(p.transposed(operands[0]), ct)]


matrix_exp_tangent: Primitive = Primitive(
    "matrix_exp_tangent",
    lambda a, da: a,
    transpose=_transpose_matrix_exp_tangent,
    batch=leading_batch("matrix_exp_tangent"),
    expand=_expand_matrix_exp_tangent,
)
