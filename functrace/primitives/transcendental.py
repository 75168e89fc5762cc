"""Exponentials, logarithms, trigonometry and error functions."""

import math
from collections.abc import Sequence

import torch

from functrace import primitives as p
from functrace.ir import Atom, Primitive
from functrace.ir.primitive import Rule
from functrace.ir.types import FLOAT, INEXACT
from functrace.primitives import parts
from functrace.primitives.rules import Linear, NotLinear, elementwise


def _unary(name: str, jvp: Rule, dtypes: frozenset[torch.dtype] = INEXACT) -> Primitive:
    """A function with the same name in torch, in C's math library, and in parts.py if complex values fuse."""
    return elementwise(
        name, getattr(torch, name), dtypes, name + "({0})", jvp, parts=getattr(parts, name, None)
    )


def _gaussian(x: Atom) -> Atom:
    return exp(-(x * x)) * (2 / math.sqrt(math.pi))


exp = _unary("exp", lambda dx, x, y: dx * y)
exp2 = _unary("exp2", lambda dx, x, y: dx * (y * math.log(2)))
expm1 = _unary("expm1", lambda dx, x, y: dx * (y + 1))
log = _unary("log", lambda dx, x, y: dx / x)
log2 = _unary("log2", lambda dx, x, y: dx / (x * math.log(2)))
log10 = _unary("log10", lambda dx, x, y: dx / (x * math.log(10)))
log1p = _unary("log1p", lambda dx, x, y: dx / (x + 1))
sin = _unary("sin", lambda dx, x, y: dx * cos(x))
cos: Primitive = _unary("cos", lambda dx, x, y: dx * -sin(x))
tan = _unary("tan", lambda dx, x, y: dx * (1 + y * y))
asin = _unary("asin", lambda dx, x, y: dx * p.rsqrt(1 - x * x))
acos = _unary("acos", lambda dx, x, y: dx * -p.rsqrt(1 - x * x))
atan = _unary("atan", lambda dx, x, y: dx / (x * x + 1))
sinh = _unary("sinh", lambda dx, x, y: dx * cosh(x))
cosh: Primitive = _unary("cosh", lambda dx, x, y: dx * sinh(x))
tanh = _unary("tanh", lambda dx, x, y: dx * (1 - y * y))
asinh = _unary("asinh", lambda dx, x, y: dx * p.rsqrt(x * x + 1))
acosh = _unary(
    "acosh",
    lambda dx, x, y: dx * (p.rsqrt(x + 1) * p.rsqrt(x - 1) if x.dtype.is_complex else p.rsqrt(x * x - 1)),
)
atanh = _unary("atanh", lambda dx, x, y: dx / (1 - x * x))
erf = _unary("erf", lambda dx, x, y: dx * _gaussian(x), FLOAT)
erfc = _unary("erfc", lambda dx, x, y: dx * -_gaussian(x), FLOAT)
sigmoid = elementwise(
    "sigmoid",
    torch.sigmoid,
    INEXACT,
    "k(1) / (k(1) + exp(-{0}))",
    lambda dx, x, y: dx * ((1 - y) * y),
    parts=parts.sigmoid,
)
logit = elementwise(
    "logit",
    torch.logit,
    FLOAT,
    "log({0} / (k(1) - {0}))",
    lambda dx, x, y: dx / p.where((x < 0) | (x > 1), math.nan, x * (1 - x)),
)
erfinv = elementwise(
    "erfinv", torch.erfinv, FLOAT, None, lambda dx, x, y: dx * (exp(y * y) * (math.sqrt(math.pi) / 2))
)
lgamma = _unary("lgamma", lambda dx, x, y: dx * polygamma(x, order=0), FLOAT)
polygamma: Primitive = elementwise(
    "polygamma",
    lambda x, order: torch.polygamma(order, x),
    FLOAT,
    None,
    lambda dx, x, y, order: dx * polygamma(x, order=order + 1),
)


def _log_of_sum(name: str, dtypes: frozenset[torch.dtype], power: str, log_base: float) -> Primitive:
    """log(power(x) + power(y)). Equal operands are a case of their own, since they may be infinite."""
    gap = "select(eq({0}, {1}), k(0), -abs({0} - {1}))"
    return elementwise(
        name,
        getattr(torch, name),
        dtypes,
        f"maximum({{0}}, {{1}}) + log1p({power}({gap})) * k({1 / log_base})",
        lambda dx, x, y, z: dx * sigmoid(x - y if log_base == 1 else (x - y) * log_base),
        lambda dy, x, y, z: dy * sigmoid(y - x if log_base == 1 else (y - x) * log_base),
    )


logaddexp = _log_of_sum("logaddexp", INEXACT, "exp", 1)
logaddexp2 = _log_of_sum("logaddexp2", FLOAT, "exp2", math.log(2))


def _scaled_log(name: str, logarithm: str, pole: int) -> Primitive:
    """x * logarithm(y), but zero where x is. It is linear in x, so a zero cotangent stays zero too."""

    def transpose(ct: Atom, operands: Sequence[Atom]) -> list[Atom]:
        if isinstance(operands[1], Linear):
            raise NotLinear
        return [primitive(ct, operands[1])]

    primitive: Primitive = elementwise(
        name,
        getattr(torch.special, name),
        FLOAT,
        f"select(eq({{0}}, k(0)) & eq({{1}}, {{1}}), k(0), {{0}} * {logarithm}({{1}}))",
        lambda dx, x, y, z: p.where(p.eq(x, 0) & (y <= pole), 0, primitive(dx, y)),
        lambda dy, x, y, z: (dy / (y - pole if pole else y)) * x,
        transpose=transpose,
    )
    return primitive


xlogy = _scaled_log("xlogy", "log", 0)
xlog1py = _scaled_log("xlog1py", "log1p", -1)


def _inverse_square_length(x: Atom, y: Atom) -> Atom:
    square = x * x + y * y
    origin = p.eq(square, 0)
    return p.where(origin, 0, p.reciprocal(p.where(origin, 1, square)))


atan2 = elementwise(
    "atan2",
    torch.atan2,
    FLOAT,
    "atan2({0}, {1})",
    lambda dx, x, y, z: dx * (y * _inverse_square_length(x, y)),
    lambda dy, x, y, z: dy * (-x * _inverse_square_length(x, y)),
)
hypot = elementwise(
    "hypot",
    torch.hypot,
    FLOAT,
    "hypot({0}, {1})",
    lambda dx, x, y, z: dx * (x / z),
    lambda dy, x, y, z: dy * (y / z),
)
