"""Integers, categories and orders."""

from __future__ import annotations

import math

import torch

from functrace import primitives as p
from functrace.functions.random.bits import LOW_WORD, bits, fractions, high_word, subkey
from functrace.functions.random.continuous import gumbel
from functrace.ir import Atom, Shape
from functrace.ir.promotion import compute_dtype

_SIGN = -(2**63)


def bernoulli(key: Atom, probability: Atom, shape: Shape, dtype: torch.dtype) -> Atom:
    """`dtype` is that of the comparison."""
    return fractions(key, shape, compute_dtype(dtype)) < p.convert(probability, compute_dtype(dtype))


def rademacher(key: Atom, shape: Shape, dtype: torch.dtype) -> Atom:
    return p.convert(p.shift_right(bits(key, shape, torch.int32), 31) | 1, dtype)


def _high_product(x: Atom, y: Atom, is_narrow: bool = False) -> Atom:
    """The high 64 bits of the product of two unsigned numbers. `is_narrow` says that `y` has at most 32."""
    middle = high_word(x) * (y & LOW_WORD) + high_word((x & LOW_WORD) * (y & LOW_WORD))
    if is_narrow:
        return high_word(middle)
    other = (x & LOW_WORD) * high_word(y) + (middle & LOW_WORD)
    return high_word(x) * high_word(y) + high_word(middle) + high_word(other)


def _below(key: Atom, span: Atom, is_narrow: bool) -> Atom:
    """`span` times a random fraction, rounded down. That has 128 bits for a wide span, so no bias exceeds 2**-32."""
    first = bits(key, span.shape, torch.int64)
    result = _high_product(first, span, is_narrow)
    if is_narrow:
        return result
    extra = _high_product(bits(subkey(key, -1), span.shape, torch.int64), span)
    carries = ((first * span + extra) ^ _SIGN) < (extra ^ _SIGN)
    return result + p.convert(carries & p.ne(high_word(span), 0), torch.int64)


def randint(key: Atom, low: Atom, high: Atom, shape: Shape, dtype: torch.dtype, is_narrow: bool) -> Atom:
    """`is_narrow` says that the span is known to be under 2**32, which changes no result."""
    low, high, limits = p.convert(low, torch.int64), p.convert(high, torch.int64), torch.iinfo(dtype)
    low = p.check(low, low < high, ValueError, "randint needs minval < maxval, but minval is {}.")
    if dtype != torch.int64:
        message = f"randint has the bound {{}}, which is out of range for {dtype}."
        low = p.check(low, low >= limits.min, ValueError, message)
        high = p.check(high, high <= limits.max + 1, ValueError, message)
    return p.convert(low + _below(key, high - low, is_narrow), dtype)


def categorical(key: Atom, logits: Atom, shape: Shape, axis: int) -> Atom:
    """`shape` has the categories at `axis`."""
    logits = p.convert(p.stop_gradient(logits), compute_dtype(logits.dtype))
    own_axis = axis - len(shape) + logits.ndim
    largest = p.max(logits, [own_axis])
    message = "categorical needs logits whose largest is finite, but it is {}."
    largest = p.check(largest, p.isfinite(largest), ValueError, message)
    # Beside large logits, the noise would be rounded away.
    logits = logits - p.broadcast_along(largest, logits.shape, [own_axis])
    return p.argmax(gumbel(key, shape, logits.dtype) + p.broadcast_to(logits, shape), axis=axis)


def permutation(key: Atom, count: int) -> Atom:
    """The generator is a bijection, so there are no ties."""
    return p.argsort(bits(key, (count,), torch.int64), axis=0, descending=False, stable=True)


def _relative(weights: Atom) -> Atom:
    """In float64, with a largest of 1."""
    weights = p.convert(p.stop_gradient(weights), torch.float64)
    message = "choice needs weights p that are finite and not negative, but one is {}."
    weights = p.check(weights, (weights >= 0) & p.isfinite(weights), ValueError, message)
    largest = p.max(weights, [0])
    largest = p.check(largest, largest > 0, ValueError, "choice needs weights p that are not all zero.")
    return weights / p.broadcast_to(largest, weights.shape)


def _with_replacement(key: Atom, weights: Atom, shape: Shape) -> Atom:
    """The weights become integers, whose partial sums are the same in any order."""
    unit = 2.0**62 * p.reciprocal(p.size_value(weights.shape[0], torch.float64))
    whole = p.convert(weights * p.broadcast_to(unit, weights.shape, key.device), torch.int64)
    points = _high_product(bits(key, shape, torch.int64), p.broadcast_to(p.sum(whole, [0]), shape))
    return p.searchsorted(p.cumsum(whole, axis=0), points, right=True)


def _weighted_order(key: Atom, weights: Atom, count: int) -> Atom:
    """Sorting by log-weights plus Gumbel noise is drawing one at a time. The first `count` have weight."""
    has_weight = weights > 0
    available = p.sum(p.convert(has_weight, torch.int64), [0])
    message = "choice cannot draw that many without replacement: only {} of the weights p are positive."
    p.check(available, available >= count, ValueError, message)
    logits = p.reproducible_log(p.maximum(weights, torch.finfo(weights.dtype).tiny))
    scores = p.where(has_weight, logits + gumbel(key, weights.shape, weights.dtype), -math.inf)
    return p.argsort(scores, axis=0, descending=True, stable=True)


def choice(key: Atom, weights: Atom | None = None, *, count: int, shape: Shape, replace: bool) -> Atom:
    """Positions below `count`."""
    if replace and weights:
        return _with_replacement(key, _relative(weights), shape)
    if replace:
        span = p.broadcast_to(p.size_value(count, torch.int64), shape, key.device)
        return _below(key, span, is_narrow=count < 2**32)
    drawn = math.prod(shape)
    order = _weighted_order(key, _relative(weights), drawn) if weights else permutation(key, count)
    return p.reshape(p.slice(order, 0, 0, drawn), shape)
