"""Arithmetic, rounding and extrema."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from functrace import primitives as p
from functrace.ir import Atom, Number, Primitive, full_like
from functrace.ir.promotion import REAL_PART
from functrace.ir.types import ALL, COMPLEX, FLOAT, INEXACT, INTEGER, NUMERIC, ORDERED, REAL
from functrace.primitives import parts
from functrace.primitives.rules import Linear, NotLinear, Tangent, elementwise, product_transpose


def _transpose_div(ct: Atom, operands: Sequence[Atom]) -> list[Tangent]:
    if isinstance(operands[1], Linear):
        raise NotLinear
    return [ct / operands[1], None]


def _same(dx: Atom, *_: Atom) -> Atom:
    return dx


def _negated(dx: Atom, *_: Atom) -> Atom:
    return -dx


neg = elementwise("neg", torch.neg, NUMERIC, "-{0}", _negated, transpose=lambda ct, _: [-ct], parts=parts.neg)
add = elementwise(
    "add",
    torch.add,
    ALL,
    "add({0}, {1})",
    _same,
    _same,
    transpose=lambda ct, _: [ct, ct],
    parts=parts.add,
    takes_cpu_scalars=True,
)
sub = elementwise(
    "sub",
    torch.sub,
    NUMERIC,
    "{0} - {1}",
    _same,
    _negated,
    transpose=lambda ct, _: [ct, -ct],
    parts=parts.sub,
    takes_cpu_scalars=True,
)
mul = elementwise(
    "mul",
    torch.mul,
    ALL,
    "mul({0}, {1})",
    lambda dx, x, y, z: dx * y,
    lambda dy, x, y, z: x * dy,
    transpose=product_transpose("mul"),
    parts=parts.mul,
    takes_cpu_scalars=True,
)
div = elementwise(
    "div",
    torch.div,
    INEXACT,
    "{0} / {1}",
    lambda dx, x, y, z: dx / y,
    lambda dy, x, y, z: dy * -(z / y),
    transpose=_transpose_div,
    parts=parts.div,
    takes_cpu_scalars=True,
)
reciprocal = elementwise(
    "reciprocal",
    torch.reciprocal,
    INEXACT,
    "k(1) / {0}",
    lambda dx, x, y: dx * -(y * y),
    parts=parts.reciprocal,
)
sqrt = elementwise("sqrt", torch.sqrt, INEXACT, "sqrt({0})", lambda dx, x, y: dx / (2 * y), parts=parts.sqrt)
rsqrt: Primitive = elementwise(
    "rsqrt",
    torch.rsqrt,
    INEXACT,
    "k(1) / sqrt({0})",
    lambda dx, x, y: dx * (-0.5 * (y * y * y)),
    parts=parts.rsqrt,
)

# Exponents that torch computes without calling pow, which differs at -0.0 and -inf.
_POWERS: dict[Number, str] = {
    2: "{0} * {0}",
    3: "{0} * {0} * {0}",
    0.5: "sqrt({0})",
    -0.5: "k(1) / sqrt({0})",
    -1: "k(1) / {0}",
    -2: "k(1) / ({0} * {0})",
}


def _power_expression(_: torch.dtype, exponent: Number) -> str:
    return _POWERS.get(exponent, f"pow({{0}}, k({exponent}))")


power_p = elementwise(
    "power",
    lambda x, exponent: torch.pow(x, exponent),
    NUMERIC,
    _power_expression,
    lambda dx, x, y, exponent: dx * (exponent * power(x, exponent - 1)),
    parts=parts.power,
)


def power(x: Atom, exponent: Number) -> Atom:
    """`x` to a power that is known while tracing."""
    if exponent == 0:
        return full_like(x, 1)
    if exponent == 1:
        return x
    is_ordinary = x.dtype in INEXACT and math.hypot(exponent.real, exponent.imag) < 2**24
    return power_p(x, exponent=exponent) if is_ordinary or exponent in _POWERS else pow(x, exponent)


def _pow_exponent_tangent(dy: Atom, x: Atom, y: Atom, z: Atom) -> Atom:
    positive = p.eq(p.imag(y), 0) & (p.real(y) >= 0) if y.dtype in COMPLEX else y >= 0
    flat = p.eq(x, 0) & positive
    return dy * p.where(flat, 0, z * p.log(p.where(flat, 1, x)))


pow: Primitive = elementwise(
    "pow",
    torch.pow,
    NUMERIC,
    "pow({0}, {1})",
    lambda dx, x, y, z: p.where(p.eq(y, 0), 0, dx * (y * pow(x, p.where(p.eq(y, 0), 0, y - 1)))),
    _pow_exponent_tangent,
    parts=parts.pow,
    takes_cpu_scalars=True,
)


def _abs_tangent(dx: Atom, x: Atom, _: Atom) -> Atom:
    return p.real(dx * p.conj(sign(x))) if x.dtype in COMPLEX else dx * sign(x)


def _sign_tangent(dx: Atom, x: Atom, y: Atom) -> Tangent:
    if x.dtype not in COMPLEX:
        return None
    zero = p.eq(x, 0)
    length = p.convert(abs(p.where(zero, 1, x)), x.dtype)
    return p.where(zero, 0, (dx - y * y * p.conj(dx)) / (2 * length))


abs = elementwise(
    "abs", torch.abs, NUMERIC, "abs({0})", _abs_tangent, result=lambda t: REAL_PART.get(t, t), parts=parts.abs
)
sign = elementwise(
    "sign",
    torch.sgn,
    NUMERIC,
    "select(lt(k(0), {0}), k(1), select(lt({0}, k(0)), k(-1), k(0)))",
    _sign_tangent,
    parts=parts.sign,
)
copysign = elementwise(
    "copysign",
    torch.copysign,
    FLOAT,
    "copysign({0}, {1})",
    lambda dx, x, y, z: dx * p.where(p.eq(x, 0), 0, z / p.where(p.eq(x, 0), 1, x)),
)

floor = elementwise("floor", torch.floor, FLOAT, "floor({0})")
ceil = elementwise("ceil", torch.ceil, FLOAT, "ceil({0})")
trunc = elementwise("trunc", torch.trunc, FLOAT, "trunc({0})")
round = elementwise("round", torch.round, FLOAT, "rint({0})")


def _run_trunc_divide(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    if x.dtype not in INTEGER or not x.dtype.is_signed:
        return torch.div(x, y, rounding_mode="trunc")
    # The most negative integer over -1 would raise SIGFPE.
    flips = y == -1
    return torch.where(flips, -x, torch.div(x, torch.where(flips, 1, y), rounding_mode="trunc"))


def _run_fmod(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    signed_integer = x.dtype in INTEGER and x.dtype.is_signed
    return torch.fmod(x, torch.where(y == -1, 1, y) if signed_integer else y)


# An integer divisor must not be zero: lowerings pass it through `check_divisor`.
floor_divide = elementwise("floor_divide", torch.floor_divide, REAL, "floor_divide({0}, {1})")
trunc_divide = elementwise("trunc_divide", _run_trunc_divide, REAL, "trunc_divide({0}, {1})")
remainder = elementwise(
    "remainder",
    torch.remainder,
    REAL,
    "modulo({0}, {1})",
    _same,
    lambda dy, x, y, z: dy * -floor_divide(x, y),
)
fmod = elementwise(
    "fmod", _run_fmod, REAL, "fmod({0}, {1})", _same, lambda dy, x, y, z: dy * -trunc_divide(x, y)
)


def _share(dx: Atom, loses: Atom, tied: Atom) -> Atom:
    kept = p.where(loses, 0, dx)
    return p.where(tied, kept * 0.5, kept)


maximum = elementwise(
    "maximum",
    torch.maximum,
    ORDERED,
    "maximum({0}, {1})",
    lambda dx, x, y, z: _share(dx, x < y, p.eq(x, y)),
    lambda dy, x, y, z: _share(dy, y < x, p.eq(x, y)),
    takes_cpu_scalars=True,
)
minimum = elementwise(
    "minimum",
    torch.minimum,
    ORDERED,
    "minimum({0}, {1})",
    lambda dx, x, y, z: _share(dx, x > y, p.eq(x, y)),
    lambda dy, x, y, z: _share(dy, y > x, p.eq(x, y)),
    takes_cpu_scalars=True,
)
