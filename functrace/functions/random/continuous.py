"""Distributions that have a formula for their quantiles. Parameters have the result's shape and device."""

from __future__ import annotations

import torch

from functrace import primitives as p
from functrace.functions.random import normal_law
from functrace.functions.random.bits import fractions
from functrace.ir import Atom, Shape
from functrace.ir.promotion import compute_dtype


def _symmetric_fractions(key: Atom, shape: Shape, dtype: torch.dtype) -> Atom:
    """Uniform in (-1, 1)."""
    return fractions(key, shape, dtype) * 2 + (torch.finfo(dtype).eps / 2 - 1)


def unit_uniform(key: Atom, shape: Shape, dtype: torch.dtype) -> Atom:
    return p.convert(fractions(key, shape, dtype), dtype)


def uniform(key: Atom, low: Atom, high: Atom, shape: Shape, dtype: torch.dtype) -> Atom:
    low, high = (p.convert(p.convert(x, dtype), compute_dtype(dtype)) for x in (low, high))
    width = high - low
    message = "uniform needs a finite maxval - minval that is not negative, but it is {}."
    width = p.check(width, (width >= 0) & p.isfinite(width), ValueError, message)
    result = p.convert(fractions(key, shape, dtype) * width + low, dtype)
    # Rounding may reach the end that is left out.
    return p.where(p.convert(result, low.dtype) < high, result, p.convert(low, dtype))


def normal(key: Atom, shape: Shape, dtype: torch.dtype) -> Atom:
    x = _symmetric_fractions(key, shape, compute_dtype(dtype))
    return p.convert(normal_law.quantile(x, (1 - x) * (1 + x)), dtype)


def truncated_normal(key: Atom, lower: Atom, upper: Atom, shape: Shape, dtype: torch.dtype) -> Atom:
    """The masses below and above the draw are both sums of positive terms, so neither tail loses digits."""
    lower, upper = p.convert(lower, torch.float64), p.convert(upper, torch.float64)
    lower = p.check(
        lower, lower < upper, ValueError, "truncated_normal needs lower < upper, but lower is {}."
    )
    nearest = p.maximum(lower, -upper)
    message = f"truncated_normal needs an interval within {normal_law.FARTHEST} of zero, not {{}} from it."
    p.check(nearest, nearest <= normal_law.FARTHEST, ValueError, message)
    wide = compute_dtype(dtype)
    weight = p.convert(fractions(key, shape, wide), torch.float64) + torch.finfo(wide).eps / 2
    at_ends = zip(normal_law.masses(lower), normal_law.masses(upper), strict=True)
    below, above = (first * (1 - weight) + last * weight for first, last in at_ends)
    result = normal_law.quantile(below - above, 4 * below * above, in_far_tails=True)
    return p.convert(p.where(result < lower, lower, p.where(result > upper, upper, result)), dtype)


def exponential(key: Atom, shape: Shape, dtype: torch.dtype) -> Atom:
    return p.convert(0 - p.reproducible_log(1 - fractions(key, shape, compute_dtype(dtype))), dtype)


def gumbel(key: Atom, shape: Shape, dtype: torch.dtype) -> Atom:
    wide = compute_dtype(dtype)
    positive = p.maximum(fractions(key, shape, wide), torch.finfo(wide).tiny)
    return p.convert(-p.reproducible_log(-p.reproducible_log(positive)), dtype)


def laplace(key: Atom, shape: Shape, dtype: torch.dtype) -> Atom:
    x = _symmetric_fractions(key, shape, compute_dtype(dtype))
    return p.convert(p.sign(x) * p.reproducible_log(1 - p.abs(x)), dtype)
