"""Matrix products. `einsum`, `tensordot` and `inner` reach these through torch's composite definitions."""

from __future__ import annotations

import math
from typing import Any

import torch

from functrace import primitives as p
from functrace.ir import CPU, Atom, Number
from functrace.ir.types import FLOAT, HALF, INEXACT, NUMERIC, require
from functrace.tracing.lowerings.operands import broadcast_shape, cast_like, widened
from functrace.tracing.lowerings.registry import like_operands, lowers


def _rows(x: Atom) -> Atom:
    """`x` as one tall matrix."""
    return p.reshape(x, (math.prod(x.shape[:-1]), x.shape[-1]))


def _column(vector: Atom) -> Atom:
    return p.reshape(vector, (*vector.shape, 1))


def _require_ranks(ranks: tuple[int, ...], *operands: Atom) -> None:
    require(tuple(x.ndim for x in operands) == ranks, "expected operands with {} dimensions", ranks)


def _widens(a: Atom, out_dtype: torch.dtype | None) -> bool:
    """Whether `out_dtype` asks for the float32 sums of a half product."""
    if out_dtype is None:
        return False
    require(a.device != CPU, "out_dtype is not implemented for the CPU")
    fits = out_dtype == a.dtype or (out_dtype == torch.float32 and a.dtype in HALF)
    require(fits, "out_dtype must be the same as input dtype or fp32 for fp16/bf16 inputs")
    return out_dtype != a.dtype


@lowers("mm")
def _mm(a: Atom, b: Atom, out_dtype: torch.dtype | None = None) -> Atom:
    _require_ranks((2, 2), a, b)
    return p.wide_matmul(a, b) if _widens(a, out_dtype) else a @ b


@lowers("bmm")
def _bmm(a: Atom, b: Atom, out_dtype: torch.dtype | None = None) -> Atom:
    _require_ranks((3, 3), a, b)
    return p.wide_matmul(a, b) if _widens(a, out_dtype) else a @ b


@lowers("mv")
def _mv(a: Atom, b: Atom) -> Atom:
    _require_ranks((2, 1), a, b)
    return matmul(a, b)


@lowers("dot")
def _dot(a: Atom, b: Atom) -> Atom:
    require(a.ndim == 1 and a.type == b.type and a.dtype in NUMERIC, "no dot of {} and {}", a.type, b.type)
    return p.convert(p.sum(widened(a) * widened(b), (0,)), a.dtype)


@lowers("vdot")
def _vdot(a: Atom, b: Atom) -> Atom:
    return _dot(p.conj(a), b)


@lowers("matmul")
def matmul(a: Atom, b: Atom) -> Atom:
    require(a.ndim and b.ndim, "matmul needs operands with dimensions")
    if a.ndim == b.ndim == 1:
        return _dot(a, b)
    if b.ndim == 1:
        return p.reshape(_rows(a) @ _column(b), a.shape[:-1])
    if b.ndim == 2:
        return p.reshape(_rows(a) @ b, (*a.shape[:-1], b.shape[1]))
    if a.ndim == 1:
        return matmul(p.transposed(b), a)
    if a.ndim == 2:
        return p.transposed(matmul(p.transposed(b), p.transposed(a)))
    stack = broadcast_shape([a.shape[:-2], b.shape[:-2]])
    return p.broadcast_to(a, stack + a.shape[-2:]) @ p.broadcast_to(b, stack + b.shape[-2:])


def _add_product(addend: Atom, a: Atom, b: Atom, beta: Number = 1, alpha: Number = 1) -> Atom:
    """`beta * addend + alpha * (a @ b)`, rounded once. With `beta=0` even a NaN in `addend` is ignored."""
    dtype = addend.dtype
    require(a.dtype == b.dtype == dtype, "cannot add {} to a product of {} and {}", dtype, a.dtype, b.dtype)
    addend = p.broadcast_to(addend, (*a.shape[:-1], b.shape[-1]))
    if alpha == 1 and beta == 0:
        return a @ b
    factors = {name: value for name, value in (("beta", beta), ("alpha", alpha)) if value != 1}
    # Otherwise a separate sum rounds as well, and fuses. So does an outer product, which is elementwise work.
    by_cublas = (
        a.device.type == "cuda" and dtype in FLOAT and a.shape[-1] > 1 and not (beta.imag or alpha.imag)
    )
    if by_cublas or (dtype in HALF and not factors):
        return p.add_matmul(addend, a, b, **{name: float(value.real) for name, value in factors.items()})
    return p.convert(_weighted_sum(widened(addend), widened(a) @ widened(b), beta, alpha), dtype)


def _weighted_sum(addend: Atom, product: Atom, beta: Number, alpha: Number) -> Atom:
    def scaled(x: Atom, factor: Number) -> Atom:
        require(x.dtype.is_complex or not factor.imag, "cannot scale {} by {}", x.type, factor)
        return x if factor == 1 else x * cast_like(factor, x)

    product = scaled(product, alpha)
    return product if beta == 0 else product + scaled(addend, beta)


def _add_wide_product(addend: Atom, a: Atom, b: Atom, beta: Number = 1, alpha: Number = 1) -> Atom:
    require(addend.dtype in (a.dtype, torch.float32), "self dtype must match either out_dtype or mat1 dtype")
    product = p.wide_matmul(a, b)
    return _weighted_sum(p.broadcast_to(widened(addend), product.shape), product, beta, alpha)


@lowers("addmm")
def _addmm(addend: Atom, a: Atom, b: Atom, out_dtype: torch.dtype | None = None, **factors: Number) -> Atom:
    _require_ranks((2, 2), a, b)
    return (_add_wide_product if _widens(a, out_dtype) else _add_product)(addend, a, b, **factors)


@lowers("baddbmm")
def _baddbmm(addend: Atom, a: Atom, b: Atom, out_dtype: torch.dtype | None = None, **factors: Number) -> Atom:
    _require_ranks((3, 3), a, b)
    return (_add_wide_product if _widens(a, out_dtype) else _add_product)(addend, a, b, **factors)


@lowers("addbmm")
def _addbmm(addend: Atom, a: Atom, b: Atom, **factors: Number) -> Atom:
    _require_ranks((3, 3), a, b)
    require(a.shape[0] == b.shape[0] and a.shape[2] == b.shape[1], "cannot multiply {}, {}", a.type, b.type)
    return _add_product(addend, p.transposed(_rows(p.transposed(a))), _rows(b), **factors)


# Eager resizes the addend where it would have to be broadcast, which only an opaque equation can follow.
lowers("addbmm_")(lambda *_, **__: NotImplemented)


@lowers("addmv")
def _addmv(addend: Atom, a: Atom, b: Atom, **factors: Number) -> Atom:
    _require_ranks((2, 1), a, b)
    shape = a.shape[:1]
    return p.reshape(_add_product(_column(p.broadcast_to(addend, shape)), a, _column(b), **factors), shape)


@lowers("addr", layout=lambda shape, operands: like_operands(shape, operands[:1]))
def _addr(addend: Atom, a: Atom, b: Atom, **factors: Number) -> Any:
    _require_ranks((1, 1), a, b)
    if not addend.dtype == a.dtype == b.dtype or a.dtype not in NUMERIC:
        return NotImplemented
    require(a.dtype in INEXACT or all(type(x) is int for x in factors.values()), "factors must be integers")
    return _add_product(addend, _column(a), p.transposed(_column(b)), **factors)


@lowers("linear")
def linear(x: Atom, weight: Atom, bias: Atom | None = None) -> Any:
    if not x.ndim or weight.ndim != 2 or (bias and bias.type != weight.type.with_shape(weight.shape[:1])):
        return NotImplemented
    rows, columns = _rows(x), p.transposed(weight)
    product = rows @ columns if bias is None else _add_product(bias, rows, columns)
    return p.reshape(product, (*x.shape[:-1], weight.shape[0]))


@lowers("bilinear", calls=("bmm",))
def _bilinear(left: Atom, right: Atom, weight: Atom, bias: Atom | None = None) -> Atom:
    fits = left.shape[:-1] == right.shape[:-1] and weight.shape[1:] == (left.shape[-1], right.shape[-1])
    require(fits, "{} does not join {} and {}", weight.type, left.type, right.type)
    require(left.dtype == right.dtype == weight.dtype, "bilinear needs operands of one dtype")
    halfway = p.move_axis(matmul(_rows(left), weight), 0, 1)  # [rows, outputs, right's features]
    result = p.reshape(halfway @ _column(_rows(right)), (*left.shape[:-1], weight.shape[0]))
    if bias is None:
        return result
    require(bias.shape == weight.shape[:1], "bias {} does not fit {}", bias.type, weight.type)
    return result + p.broadcast_to(bias, result.shape)
