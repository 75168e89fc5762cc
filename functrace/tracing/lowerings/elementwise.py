"""Elementwise operators that are a row in a table: a promotion kind, the dtypes accepted, a formula."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from typing import Any

import torch

from functrace import primitives as p
from functrace.ir import Atom
from functrace.ir.promotion import Kind
from functrace.ir.types import BOOL, COMPLEX, FLOAT, INEXACT, INTEGER, NUMERIC, ORDERED, REAL, require
from functrace.tracing.lowerings.operands import Value, cast_like, promote
from functrace.tracing.lowerings.registry import like_operands, lowers

# complex32 promotes like any dtype, but eager computes with it in only a few operators.
COMPUTABLE = NUMERIC - {torch.complex32}
ANALYTIC = INEXACT & COMPUTABLE


def elementwise_op(*names: str, casts_result: bool = True) -> Any:
    return lowers(*names, layout=like_operands, casts_result=casts_result, takes_floats=True)


def promoting(
    names: str,
    kind: Kind,
    accepts: Collection[torch.dtype],
    emit: Callable[..., Atom],
    casts_result: bool = True,
) -> None:
    """Register operators that promote all of their arguments together, and round once."""

    @elementwise_op(*names.split(), casts_result=casts_result)
    def rule(*values: Value) -> Atom:
        operands, dtype = promote(kind, *values, accepts=accepts)
        return p.convert(emit(*operands), dtype)


def _rounding(primitive: Callable[[Atom], Atom]) -> Callable[[Atom], Atom]:
    return lambda x: primitive(x) if x.dtype in FLOAT else p.copy(x)


def _sign(x: Atom) -> Atom:
    return p.copy(x) if x.dtype in BOOL else p.sign(x)


def _sinc(x: Atom) -> Atom:
    zero = p.eq(x, 0)
    angle = p.where(zero, 1, x) * math.pi
    # Near zero, the two terms of the quotient's derivative would cancel.
    is_small = p.abs(angle) < (0.25 if x.dtype in (torch.float32, torch.complex64) else 0.01)
    near, far = p.where(is_small, angle, 0), p.where(is_small, 1, angle)
    square = near * near
    series = 1 - square * (1 / 6 - square * (1 / 120 - square * (1 / 5040)))
    return p.where(zero, 1, p.where(is_small, series, p.sin(far) / far))


_EXPONENTIALS = ("exp", "exp2", "expm1", "sigmoid")
for _name in (*_EXPONENTIALS, "log", "log2", "log10", "log1p", "sqrt", "rsqrt", "reciprocal"):
    promoting(_name, Kind.INT_TO_FLOAT, ANALYTIC, getattr(p, _name))
for _circular in ("sin", "cos", "tan"):
    for _name in (_circular, f"a{_circular}", f"{_circular}h", f"a{_circular}h"):
        promoting(_name, Kind.INT_TO_FLOAT, ANALYTIC, getattr(p, _name))
for _name in ("erf", "erfc", "erfinv", "lgamma", "atan2", "copysign", "xlogy"):
    promoting(_name, Kind.INT_TO_FLOAT, FLOAT, getattr(p, _name))
for _name in ("floor", "ceil", "trunc"):
    promoting(_name, Kind.DEFAULT, REAL, _rounding(getattr(p, _name)), casts_result=False)
for _name in ("and", "or", "xor"):
    promoting(f"bitwise_{_name} __{_name}__", Kind.DEFAULT, BOOL | INTEGER, getattr(p, f"bitwise_{_name}"))

promoting("neg", Kind.DEFAULT, NUMERIC, p.neg, casts_result=False)
promoting("sign", Kind.DEFAULT, ORDERED, _sign, casts_result=False)
promoting("sgn", Kind.DEFAULT, BOOL | NUMERIC, _sign, casts_result=False)
promoting("round", Kind.DEFAULT, REAL, _rounding(p.round), casts_result=False)
promoting("frac", Kind.DEFAULT, FLOAT, lambda x: x - p.trunc(x), casts_result=False)
promoting("sinc", Kind.INT_TO_FLOAT, ANALYTIC, _sinc)
promoting("digamma", Kind.INT_TO_FLOAT, FLOAT, lambda x: p.polygamma(x, order=0))
promoting("deg2rad", Kind.INT_TO_FLOAT, FLOAT, lambda x: x * (math.pi / 180))
promoting("rad2deg", Kind.INT_TO_FLOAT, FLOAT, lambda x: x * (180 / math.pi))
promoting("special_xlog1py", Kind.INT_TO_FLOAT, FLOAT, p.xlog1py)
promoting("hypot", Kind.DEFAULT, FLOAT, p.hypot)
promoting("logaddexp", Kind.DEFAULT, ANALYTIC, p.logaddexp)
promoting("logaddexp2", Kind.DEFAULT, FLOAT, p.logaddexp2)
promoting("bitwise_not", Kind.DEFAULT, BOOL | INTEGER, p.bitwise_not, casts_result=False)
promoting("bitwise_left_shift __lshift__", Kind.DEFAULT, INTEGER, p.shift_left)
promoting("bitwise_right_shift __rshift__", Kind.DEFAULT, INTEGER, p.shift_right)


@elementwise_op("abs", casts_result=False)
def _abs(x: Atom) -> Atom:
    if x.dtype in BOOL and x.device.type == "cuda":
        return p.copy(x)
    (x,), dtype = promote(Kind.COMPLEX_TO_REAL, x, accepts=NUMERIC)
    return p.convert(p.abs(x), dtype)


@elementwise_op("round.decimals", "round.decimals_out", casts_result=False)
def _round_to_decimals(x: Atom, decimals: int) -> Atom:
    (x,), dtype = promote(Kind.DEFAULT, x, accepts=FLOAT)
    scale = cast_like(10.0 ** abs(decimals), x)
    return p.convert(p.round(x / scale) * scale if decimals < 0 else p.round(x * scale) / scale, dtype)


@elementwise_op("polygamma")
def _polygamma(order: int, x: Atom) -> Atom:
    if isinstance(order, Atom):  # the in-place form takes the tensor first
        order, x = x, order
    require(order >= 0, "polygamma needs an order that is not negative")
    (x,), dtype = promote(Kind.INT_TO_FLOAT, x, accepts=FLOAT)
    return p.convert(p.polygamma(x, order=order), dtype)


@elementwise_op("logit")
def _logit(x: Atom, eps: float | None = None) -> Atom:
    (x,), dtype = promote(Kind.INT_TO_FLOAT, x, accepts=FLOAT)
    if eps is not None and eps >= 0:
        low = cast_like(eps, x)
        high = 1 - low
        x = p.where(x < low, low, p.where(x > high, high, x))
    return p.convert(p.logit(x), dtype)


@elementwise_op("nan_to_num", casts_result=False)
def _nan_to_num(
    x: Atom, nan: Value | None = None, posinf: Value | None = None, neginf: Value | None = None
) -> Atom:
    if x.dtype in COMPLEX:
        require(x.dtype in COMPUTABLE, "nan_to_num is not implemented for {}", x.dtype)
        return p.make_complex(*(_nan_to_num(part(x), nan, posinf, neginf) for part in (p.real, p.imag)))
    if x.dtype not in FLOAT:
        return p.copy(x)
    largest, result = torch.finfo(x.dtype).max, x
    for special, given, default in (
        (p.isnan(x), nan, 0.0),
        (p.eq(x, math.inf), posinf, largest),
        (p.eq(x, -math.inf), neginf, -largest),
    ):
        result = p.where(special, cast_like(default if given is None else given, x), result)
    return result
