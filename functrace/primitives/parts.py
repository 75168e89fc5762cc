"""The `parts` rules: complex arithmetic in real primitives, which is how kernels compute it.

Products, quotients and sums use torch's formulas, so they overflow and give NaN where eager does. The other functions
follow C99, as torch's do: they overflow only with their result, and keep the sign of a zero on a branch cut.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from functrace import primitives as p
from functrace.ir import Atom, Number, full_like
from functrace.ir.promotion import REAL_PART


class Parts(NamedTuple):
    real: Atom
    imag: Atom

    def map(self, function: Callable[[Atom], Atom]) -> Parts:
        return Parts(function(self.real), function(self.imag))

    @property
    def swapped(self) -> Parts:
        return Parts(self.imag, self.real)

    def number(self, value: Number) -> Parts:
        """A constant of the same type."""
        return Parts(full_like(self.real, value.real), full_like(self.real, value.imag))


def convert(x: Atom | Parts, dtype: torch.dtype) -> Parts:
    whole = x if isinstance(x, Parts) else Parts(x, full_like(x, 0))
    return whole.map(lambda part: p.convert(part, REAL_PART[dtype]))


def where(condition: Atom, z: Parts, w: Parts) -> Parts:
    return Parts(p.where(condition, z.real, w.real), p.where(condition, z.imag, w.imag))


def eq(z: Parts, w: Parts) -> Atom:
    return p.eq(z.real, w.real) & p.eq(z.imag, w.imag)


def neg(z: Parts) -> Parts:
    return z.map(p.neg)


def add(z: Parts, w: Parts) -> Parts:
    """torch multiplies `w` by an `alpha` of 1 + 0j, so one infinite part makes the other NaN."""
    return Parts(z.real + (w.real - w.imag * 0), z.imag + (w.imag + w.real * 0))


def sub(z: Parts, w: Parts) -> Parts:
    return Parts(z.real + (-w.real - w.imag * 0), z.imag + (w.real * 0 - w.imag))


def mul(z: Parts, w: Parts) -> Parts:
    return Parts(z.real * w.real - z.imag * w.imag, z.real * w.imag + z.imag * w.real)


def div(z: Parts, w: Parts) -> Parts:
    """Smith's method, which scales by the larger part of `w`."""
    is_flat = p.abs(w.real) >= p.abs(w.imag)
    (large, small), (first, second) = where(is_flat, w, w.swapped), where(is_flat, z, z.swapped)
    ratio = small / large
    scale = 1 / (large + small * ratio)
    cross = p.where(is_flat, second - first * ratio, first * ratio - second)
    quotient = Parts((first + second * ratio) * scale, cross * scale)
    return where(eq(w, w.number(0)), z.map(lambda part: part * math.inf), quotient)


def reciprocal(z: Parts) -> Parts:
    return div(z.number(1), z)


def abs(z: Parts) -> Atom:
    return p.hypot(*z)


def sign(z: Parts) -> Parts:
    length = abs(z)
    return z.map(lambda part: p.where(p.eq(length, 0), 0, part / length))


def _sizes(z: Parts) -> tuple[Atom, Atom]:
    """The larger and the smaller magnitude of the two parts."""
    sizes = z.map(p.abs)
    return p.maximum(*sizes), p.minimum(*sizes)


def sqrt(z: Parts) -> Parts:
    x, y = z
    larger, limits = _sizes(z)[0], torch.finfo(x.dtype)
    is_huge, is_tiny = larger > limits.max / 4, larger < 4 * limits.tiny

    def power_of_two(exponent: int) -> Atom:
        unless_huge = p.where(is_tiny, 2.0 ** (32 * exponent), full_like(x, 1))
        return p.where(is_huge, 2.0**-exponent, unless_huge)

    scaled = z.map(lambda part: part * power_of_two(2))
    large = p.sqrt((p.abs(scaled.real) + abs(scaled)) * 0.5) * power_of_two(-1)
    small = p.where(p.eq(large, 0), 0, p.abs(y) / (large + large))
    real, imag = where(x < 0, Parts(small, large), Parts(large, small))
    return where(p.isinf(y), Parts(p.abs(y), y), Parts(real, p.copysign(imag, y)))


def rsqrt(z: Parts) -> Parts:
    return reciprocal(sqrt(z))


def log(z: Parts) -> Parts:
    larger, smaller = _sizes(z)
    ratio = p.where(p.eq(larger, 0), 0, smaller / larger)
    length = p.log(larger) + 0.5 * p.log1p(ratio * ratio)
    return Parts(p.where(p.isinf(z.real) | p.isinf(z.imag), math.inf, length), p.atan2(z.imag, z.real))


def log2(z: Parts) -> Parts:
    return log(z).map(lambda part: part / math.log(2))


def log10(z: Parts) -> Parts:
    return log(z).map(lambda part: part / math.log(10))


def _is_steep(x: Atom) -> Atom:
    """Whether exp(x) is about to overflow."""
    return x > math.log(torch.finfo(x.dtype).max) - 1


def _times_exp(factors: Parts, x: Atom, scale: float = 1) -> Parts:
    """A small factor may keep the product finite where exp(x) is not, so that is applied a quarter at a time."""
    is_steep = _is_steep(x)
    step = p.exp(p.where(is_steep, x * 0.25, x))
    more = p.where(is_steep, step, 1)
    return factors.map(lambda factor: factor * (step * scale if scale != 1 else step) * more * more * more)


def exp(z: Parts) -> Parts:
    x, y = z
    real, imag = _times_exp(Parts(p.cos(y), p.sin(y)), x)
    at_infinity = where(x < 0, Parts(full_like(x, 0), p.copysign(0, y)), Parts(x, imag))
    return where(p.isinf(x) & ~p.isfinite(y), at_infinity, Parts(real, p.where(p.eq(y, 0), y, imag)))


def sigmoid(z: Parts) -> Parts:
    real, imag = exp(neg(z))
    return reciprocal(Parts(1 + real, 0 + imag))


def _hyperbolic(x: Atom, factors: Parts) -> Parts:
    """sinh(x) and cosh(x), each times its factor."""
    odd, even = factors
    steep = _times_exp(Parts(odd * p.copysign(1, x), even), p.abs(x), 0.5)
    return where(_is_steep(p.abs(x)), steep, Parts(p.sinh(x) * odd, p.cosh(x) * even))


def sinh(z: Parts) -> Parts:
    x, y = z
    real, imag = _hyperbolic(x, Parts(p.cos(y), p.sin(y)))
    keeps_size = (p.eq(x, 0) | p.isinf(x)) & ~p.isfinite(y)
    return Parts(p.where(keeps_size, p.abs(x), real), p.where(p.eq(y, 0), y, imag))


def cosh(z: Parts) -> Parts:
    x, y = z
    imag, real = _hyperbolic(x, Parts(p.sin(y), p.cos(y)))
    is_real = (p.eq(x, 0) | p.eq(y, 0)) & p.isnan(imag)
    zero = p.copysign(0, x) * p.copysign(0, y)
    return Parts(p.where(p.isinf(x) & ~p.isfinite(y), math.inf, real), p.where(is_real, zero, imag))


def tanh(z: Parts) -> Parts:
    x, y = z
    cosine, sinh_x = p.cos(y), p.sinh(x)
    turn, denominator = p.sin(y) * cosine, sinh_x * sinh_x + cosine * cosine
    near = Parts(sinh_x * p.cosh(x) / denominator, turn / denominator)
    decay = p.exp(-p.abs(x))
    far = Parts(p.copysign(1, x), p.where(p.isfinite(y), 4 * turn * decay * decay, 0))
    is_far = _is_steep(2 * p.abs(x)) & (p.isfinite(y) | p.isinf(x))
    real, imag = where(is_far, far, near)
    return Parts(p.where(p.eq(x, 0), x, real), p.where(p.eq(y, 0), y, imag))


def sin(z: Parts) -> Parts:
    return sinh(z.swapped).swapped


def cos(z: Parts) -> Parts:
    return cosh(Parts(-z.imag, z.real))


def tan(z: Parts) -> Parts:
    return tanh(z.swapped).swapped


def _product_in_c(z: Parts, w: Parts) -> Parts:
    """C's product is infinite if a factor or a term is, also where the plain formula gives NaN in both parts."""

    def direction(factor: Parts) -> Parts:
        is_infinite = p.isinf(factor.real) | p.isinf(factor.imag)
        units = factor.map(lambda part: p.copysign(p.convert(p.isinf(part), part.dtype), part))
        return where(is_infinite, units, factor.map(lambda part: p.where(p.isnan(part), 0, part)))

    plain = mul(z, w)
    has_infinity = functools.reduce(p.bitwise_or, map(p.isinf, [*z, *w, *(a * b for a in z for b in w)]))
    recovered = mul(direction(z), direction(w)).map(lambda part: part * math.inf)
    return where(p.isnan(plain.real) & p.isnan(plain.imag) & has_infinity, recovered, plain)


def pow(z: Parts, w: Parts) -> Parts:
    return exp(_product_in_c(w, log(z)))


# The exponents for which torch does not call pow.
_POWERS: dict[Number, Callable[[Parts], Parts]] = {
    2: lambda z: mul(z, z),
    3: lambda z: mul(mul(z, z), z),
    0.5: sqrt,
    -0.5: rsqrt,
    -1: reciprocal,
    -2: lambda z: reciprocal(mul(z, z)),
}


def power(z: Parts, exponent: Number) -> Parts:
    return _POWERS[exponent](z) if exponent in _POWERS else pow(z, z.number(exponent))
