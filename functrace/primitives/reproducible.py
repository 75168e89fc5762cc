"""Functions of float32 and float64 values that have the same bits on every backend.

Math libraries differ in their last bits, and even torch's `sqrt` is not always correctly rounded. So these use only
`+`, `-`, `*`, `/` and integers, and never a fused multiply-add. Draws from keys depend on every bit of them.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import torch

from functrace import primitives as p
from functrace.ir import Atom, Fusion, Primitive
from functrace.ir.primitive import Rule
from functrace.primitives.rules import elementwise
from functrace.torch_internals.operators import standard_gamma_slope

Coefficients = tuple[float, ...]
_WIDE = frozenset({torch.float32, torch.float64})
# For each dtype: the bits of its fraction, its exponent's bias, and the bits of the square root of a half.
_FORMATS = {torch.float32: (23, 127, 0x3F3504F3), torch.float64: (52, 1023, 0x3FE6A09E667F3BCD)}
# log(2) in two parts, of which the first is short enough to be multiplied by an exponent exactly.
_LOG_2 = {
    torch.float32: (0.693359375, -2.1219444005469057e-4),
    torch.float64: (0.6931471803691238, 1.9082149292705877e-10),
}


def _run_polynomial(x: torch.Tensor, coefficients: Coefficients) -> torch.Tensor:
    result = torch.full_like(x, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        result.mul_(x).add_(coefficient)
    return result


def _polynomial_expression(_: torch.dtype, coefficients: Coefficients) -> str:
    text = f"k({float(coefficients[-1])!r})"
    for coefficient in coefficients[-2::-1]:
        text = f"({text} * {{0}} + k({float(coefficient)!r}))"
    return text


def _polynomial_tangent(dx: Atom, x: Atom, _: Atom, coefficients: Coefficients) -> Atom:
    slopes = tuple(power * coefficient for power, coefficient in enumerate(coefficients))[1:]
    return dx * (polynomial(x, coefficients=slopes) if len(slopes) > 1 else slopes[0])


# By Horner's rule, with two or more `coefficients` from the constant term up.
polynomial: Primitive = elementwise(
    "polynomial", _run_polynomial, _WIDE, _polynomial_expression, _polynomial_tangent
)


def _by_formula(name: str, formula: Callable[..., Atom], *partials: Rule | None) -> Primitive:
    """With no `run`, every backend computes `formula`."""
    rules = {"expand": formula, "fusion": Fusion.BECOMES_ELEMENTWISE}
    return elementwise(name, None, _WIDE, None, *partials, **rules)  # type: ignore[arg-type]


def _log(x: Atom) -> Atom:
    """x = m * 2**e with m near 1, and log(m) = 2 * atanh((m - 1) / (m + 1)) by its series."""
    places, _, root_of_half = _FORMATS[x.dtype]
    bits = p.reinterpret(x)
    exponent = p.shift_right(bits - root_of_half, places)
    mantissa = p.reinterpret(bits - p.shift_left(exponent, places))
    ratio = (mantissa - 1) / (mantissa + 1)
    terms = tuple(2 / (2 * n + 1) for n in range(5 if x.dtype == torch.float32 else 10))
    # Few processors convert vectors of int64 to floats.
    whole = p.convert(p.convert(exponent, torch.int32), x.dtype)
    return whole * math.log(2) + ratio * polynomial(ratio * ratio, coefficients=terms)


def _exp(x: Atom) -> Atom:
    """x = n * log(2) + r with r near 0, and exp(r) by its series."""
    places, bias, _ = _FORMATS[x.dtype]
    vanishes = x < (2 - bias) * math.log(2)
    x = p.where(vanishes, 0, x)
    whole = p.round(x * (1 / math.log(2)))
    rest = x - whole * _LOG_2[x.dtype][0] - whole * _LOG_2[x.dtype][1]
    terms = tuple(1 / math.factorial(n) for n in range(8 if x.dtype == torch.float32 else 14))
    exponent = p.convert(p.convert(whole, torch.int32) + bias, p.SAME_WIDTH[x.dtype])
    power = p.reinterpret(p.shift_left(exponent, places))
    return p.where(vanishes, 0, polynomial(rest, coefficients=terms) * power)


# For a finite operand that is positive and not subnormal.
reproducible_log = _by_formula("reproducible_log", _log, lambda dx, x, y: dx / x)
# For an operand whose result does not overflow. One that might be subnormal is zero.
reproducible_exp = _by_formula("reproducible_exp", _exp, lambda dx, x, y: dx * y)


def _no_slope(dx: Atom, *_: Atom) -> Atom:
    reason = "A gamma, beta or Dirichlet draw has only a first derivative with respect to its parameters."
    return p.unknown_tangent(dx, type=dx.type, reason=reason, advice="Use stop_gradient on the parameters.")


# (a, x) -> how fast a gamma(a) draw x moves with `a`, if its quantile stays. Its last bits are torch's.
gamma_slope = elementwise("gamma_slope", standard_gamma_slope, _WIDE, None, _no_slope, _no_slope)
# (a, x) -> x, with that derivative. The path of rejections that led to x has none.
gamma_drawn = _by_formula("gamma_drawn", lambda a, x: x, lambda da, a, x, y: da * gamma_slope(a, y))
