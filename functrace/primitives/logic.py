"""Comparisons, bitwise operations, selection, and checks on data."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from functrace import primitives as p
from functrace.ir import Atom, Effect, Fusion, Literal, Primitive, TensorType
from functrace.ir.evaluate import CheckFailure
from functrace.ir.types import ALL, BOOL, COMPLEX, FLOAT, INTEGER, ORDERED, require
from functrace.primitives import parts
from functrace.primitives.rules import Elementwise, Tangent, dense, elementwise, leading_batch
from functrace.primitives.tiling import tile_other_dims


def _predicate(name: str, dtypes: frozenset[torch.dtype], c: str, **rules: Any) -> Primitive:
    return elementwise(name, getattr(torch, name), dtypes, c, result=lambda _: torch.bool, **rules)


eq = _predicate("eq", ALL, "eq({0}, {1})", parts=parts.eq, takes_cpu_scalars=True)
ne = _predicate("ne", ALL, "ne({0}, {1})", parts=lambda z, w: ~parts.eq(z, w), takes_cpu_scalars=True)
lt = _predicate("lt", ORDERED, "lt({0}, {1})", takes_cpu_scalars=True)
le = _predicate("le", ORDERED, "le({0}, {1})", takes_cpu_scalars=True)
signbit = _predicate("signbit", FLOAT, "lt(copysign(k(1), {0}), k(0))")

bitwise_not = elementwise("not", torch.bitwise_not, BOOL | INTEGER, "invert({0})")
bitwise_and = elementwise("and", torch.bitwise_and, BOOL | INTEGER, "{0} & {1}", takes_cpu_scalars=True)
bitwise_or = elementwise("or", torch.bitwise_or, BOOL | INTEGER, "{0} | {1}", takes_cpu_scalars=True)
bitwise_xor = elementwise("xor", torch.bitwise_xor, BOOL | INTEGER, "{0} ^ {1}", takes_cpu_scalars=True)
shift_left = elementwise("shift_left", torch.bitwise_left_shift, INTEGER, "shift_left({0}, {1})")
shift_right = elementwise("shift_right", torch.bitwise_right_shift, INTEGER, "shift_right({0}, {1})")


def isnan(x: Atom) -> Atom:
    return ne(x, x)


def isinf(x: Atom) -> Atom:
    if x.dtype in COMPLEX:
        return isinf(p.real(x)) | isinf(p.imag(x))
    return eq(p.abs(x), math.inf) if x.dtype in FLOAT else Literal(False, x.type.with_dtype(torch.bool))


def isfinite(x: Atom) -> Atom:
    if x.dtype in COMPLEX:
        return isfinite(p.real(x)) & isfinite(p.imag(x))
    return p.abs(x) < math.inf if x.dtype in FLOAT else Literal(True, x.type.with_dtype(torch.bool))


def _infer_where(condition: TensorType, x: TensorType, y: TensorType) -> TensorType:
    require(x == y, "where needs choices of one type, got {} and {}", x, y)
    require(condition == x.with_dtype(torch.bool), "where cannot choose among {} by {}", x, condition)
    return x


def _jvp_where(tangents: Sequence[Tangent], operands: Sequence[Atom], y: Atom) -> Atom:
    return where(operands[0], dense(tangents[1], y), dense(tangents[2], y))


where: Primitive = Elementwise(
    "where",
    _infer_where,
    torch.where,
    _jvp_where,
    transpose=lambda ct, operands: [None, where(operands[0], ct, 0), where(operands[0], 0, ct)],
    batch=leading_batch("where"),
    c="select({0}, {1}, {2})",
    parts=parts.where,
    elementwise=True,
    takes_cpu_scalars=True,
)


def _infer_check(x: TensorType, valid: TensorType, **_: Any) -> TensorType:
    require(valid == x.with_dtype(torch.bool), "cannot check {} by {}", x, valid)
    return x


def _run_check(x: torch.Tensor, valid: torch.Tensor, error: type[Exception], message: str) -> torch.Tensor:
    if not x.is_meta and not valid.all():
        raise CheckFailure(error, message.format(x[~valid][0].item()))
    return x


check_p = Elementwise(
    "check",
    _infer_check,
    _run_check,
    lambda tangents, *_, **__: tangents[0],
    batch=leading_batch("check"),
    effects=frozenset({Effect.CHECK}),
    tiling=tile_other_dims,
    fusion=Fusion.CHECK,
    aliases=True,
)


def check(x: Atom, valid: Atom, error: type[Exception], message: str) -> Atom:
    """`x`, once `valid` holds everywhere; otherwise the call raises `error`.

    A `{}` in `message` shows the first offending element. Use the result in place of `x`: a kernel that
    has met a bad element runs on with zero there, so that it touches no wrong memory before it reports.
    """
    return check_p(x, valid, error=error, message=message)


def check_divisor(y: Atom) -> Atom:
    """`y`, checked if torch would refuse a zero in it. Only integer division on the CPU does."""
    if y.dtype not in INTEGER or y.device.type != "cpu":
        return y
    return check(y, p.ne(y, 0), RuntimeError, "ZeroDivisionError")
