"""Variances and vector norms."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from functrace import primitives as p
from functrace.ir import Atom, Shape
from functrace.ir.promotion import REAL_PART, Kind, join
from functrace.ir.types import COMPLEX, INEXACT, require
from functrace.tracing.lowerings.operands import cast_like, promote, widened
from functrace.tracing.lowerings.reductions import count_of, reduce, shared_among_ties
from functrace.tracing.lowerings.registry import lowers


def _parts(x: Atom) -> list[Atom]:
    return [p.real(x), p.imag(x)] if x.dtype in COMPLEX else [x]


def _power_flat_at_zero(x: Atom, exponent: float) -> Atom:
    """`x` to a power, with torch's choice of no derivative at zero, where the true one may be infinite."""
    zero = p.eq(x, 0)
    return p.where(zero, 0 if exponent > 0 else math.inf, p.power(p.where(zero, 1, x), exponent))


def _variance(x: Atom, axes: Shape, correction: float) -> Atom:
    # As in eager, the CPU accumulates float32 in float64, so squares neither overflow nor vanish.
    in_double = x.device.type == "cpu" and REAL_PART.get(x.dtype, x.dtype) == torch.float32
    parts = [p.convert(part, torch.float64) if in_double else widened(part) for part in _parts(x)]
    biased, count = functools.reduce(p.add, [p.moments(part, axes)[1] for part in parts]), count_of(x, axes)
    return biased * count / cast_like(max(count - correction, 0), biased)


def _lower_dispersion(name: str, finish: Callable[[Atom], Atom]) -> None:
    """The overloads with `unbiased` are composites of these."""

    @lowers(f"{name}.correction", f"{name}.correction_out", casts_result=True)
    def alone(x: Atom, dim: Any = None, correction: float | None = None, keepdim: bool = False) -> Atom:
        require(x.dtype in INEXACT, "{} only supports floating point and complex dtypes", name)
        reducer = functools.partial(_variance, correction=1 if correction is None else correction)
        return p.convert(finish(reduce(reducer, x, dim, keepdim)), REAL_PART.get(x.dtype, x.dtype))

    @lowers(f"{name}_mean.correction")
    def with_mean(
        x: Atom, dim: Any = None, correction: float | None = None, keepdim: bool = False
    ) -> tuple[Atom, Atom]:
        dispersion = alone(x, dim, correction, keepdim)
        return dispersion, p.convert(reduce(p.mean, widened(x), dim, keepdim), x.dtype)


_lower_dispersion("var", lambda variance: variance)
_lower_dispersion("std", lambda variance: _power_flat_at_zero(variance, 0.5))


def _norm(x: Atom, axes: Shape, order: float) -> Atom:
    count = count_of(x, axes)
    require(count or 0 <= order < math.inf, "an empty tensor has no norm of order {}", order)
    if order == 0:
        return p.sum(p.convert(p.ne(x, 0), REAL_PART.get(x.dtype, x.dtype)), axes)
    if order == 1 or count == 1:
        return p.sum(p.abs(x), axes)
    if math.isinf(order):
        return shared_among_ties(p.max if order > 0 else p.min)(p.abs(x), axes)
    if order == 2:
        terms = functools.reduce(p.add, [p.power(part, 2) for part in _parts(x)])
    else:
        terms = _power_flat_at_zero(p.abs(x), order)
    return _power_flat_at_zero(p.sum(terms, axes), 1 / order)


@lowers("linalg_vector_norm", "norm")
def _vector_norm(
    x: Atom, order: float | None = 2, dim: Any = None, keepdim: bool = False, dtype: torch.dtype | None = None
) -> Atom:
    dtype = dtype or x.dtype
    require(x.dtype in INEXACT and not isinstance(order, complex), "no norm of order {} of {}", order, x.type)
    widens = join(x.dtype, dtype) == dtype and dtype.is_complex == x.dtype.is_complex
    require(widens, "cannot take the norm of {} in {}", x.type, dtype)
    reducer = functools.partial(_norm, order=2 if order is None else order)
    return p.convert(reduce(reducer, widened(p.convert(x, dtype)), dim, keepdim), REAL_PART.get(dtype, dtype))


@lowers("dist")
def _dist(x: Atom, y: Atom, order: float = 2) -> Atom:
    (x, y), dtype = promote(Kind.DEFAULT, x, y)
    return _vector_norm(p.convert(x - y, dtype), order)
