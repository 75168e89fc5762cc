"""The squared norms of sums of outer products, from the Gram matrices of their sides.

    |sum_t outer(u_t, v_t)|^2 = sum_t sum_s (u_t . u_s) (v_t . v_s)

Each vector is first divided by its largest element, so nothing overflows or vanishes unless the products do. Where
terms cancel, this formula loses twice the digits that forming the matrix would, so it runs in twice the precision.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from functrace import primitives as p
from functrace.compiler.contractions.terms import OneHot, Side, Terms, widest
from functrace.ir import Atom, Literal, TensorType

_TWICE_AS_PRECISE = {
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
    torch.float32: torch.float64,
}


class _Normalized(NamedTuple):
    unit: Side
    # The magnitudes of each vector's elements, [batch, terms].
    largest: Atom
    smallest: Atom


def _normalized(side: Side, dtype: torch.dtype) -> _Normalized:
    if isinstance(side, OneHot):  # its zeros are never multiplied by anything
        one = Literal(1, side.positions.type.with_dtype(dtype))
        return _Normalized(side, one, one)
    magnitudes = p.abs(p.convert(side, widest([side.dtype, torch.float32])))
    largest, smallest = (p.convert(extreme(magnitudes, [2]), dtype) for extreme in (p.max, p.min))
    divisor = p.broadcast_along(p.where(p.eq(largest, 0), 1, largest), side.shape, [2])
    return _Normalized(p.convert(side, dtype) / divisor, largest, smallest)


def _gram(a: Side, b: Side, type: TensorType) -> Atom:
    """The product of each vector of `a` with each of `b`."""
    if isinstance(a, OneHot):
        index = p.broadcast_in_dim(a.positions, type.shape, (0, 1))
        if isinstance(b, OneHot):
            return p.convert(p.eq(index, p.broadcast_in_dim(b.positions, type.shape, (0, 2))), type.dtype)
        return p.gather(b, p.iota(type.shape, 0, b.device), p.iota(type.shape, 2, b.device), index)
    if isinstance(b, OneHot):
        batch, rows, columns = type.shape
        return p.transposed(_gram(b, a, type.with_shape((batch, columns, rows))))
    if a.shape[1] == b.shape[1] == 1:
        return p.reshape(p.sum(a * b, [2]), type.shape)
    return a @ p.transposed(b)


def _inner_product(first: Sequence[_Normalized], second: Sequence[_Normalized]) -> Atom:
    own, other = (left.largest * right.largest for left, right in (first, second))
    type = own.type.with_shape((*own.shape, other.shape[1]))
    left, right = (_gram(a.unit, b.unit, type) for a, b in zip(first, second, strict=True))
    weighted = left * right * p.broadcast_in_dim(own, type.shape, (0, 1))
    return p.sum(weighted * p.broadcast_in_dim(other, type.shape, (0, 2)), [1, 2])


def squared_norms(parts: Sequence[Terms], rounded_to: torch.dtype, dtype: torch.dtype) -> Atom | None:
    """One for each example, in at least `dtype`, and as accurate as if the matrices were formed in `rounded_to`."""
    if len(parts) > 1 or parts[0].length != 1:
        if rounded_to not in _TWICE_AS_PRECISE:
            return None
        dtype = widest([dtype, _TWICE_AS_PRECISE[rounded_to]])
    normalized = [[_normalized(side, dtype) for side in terms] for terms in parts]
    pairs = itertools.combinations_with_replacement(normalized, 2)
    total = functools.reduce(p.add, [_inner_product(a, b) * (1 if a is b else 2) for a, b in pairs])
    # An infinite element has made the total NaN. It stays so only if a matrix has a NaN, as from infinity times zero.
    total = p.where(p.isnan(total), math.inf, p.maximum(total, 0))
    for left, right in normalized:
        extremes = left.largest * right.smallest + left.smallest * right.largest
        total = p.where(p.isnan(p.max(extremes, [1])), math.nan, total)
    for side in itertools.chain(*parts):
        total = total + p.convert(side.background, dtype) if isinstance(side, OneHot) else total
    return total


def squares(parts: Sequence[Terms], dtype: torch.dtype) -> Terms | None:
    """Where each matrix is one outer product, so is that of its elements' squares."""
    if len(parts) > 1 or parts[0].length != 1 or len(parts[0].dense) < 2:
        return None
    left, right = (p.convert(side, dtype) for side in parts[0].dense)
    # Both sides are brought to one magnitude, so that the squares of neither leave the range before the products do.
    ratio = p.sqrt(p.max(p.abs(right), [2])) / p.sqrt(p.max(p.abs(left), [2]))
    ratio = p.where((ratio > 0) & (ratio < math.inf), ratio, 1)
    left = left * p.broadcast_along(ratio, left.shape, [2])
    right = right / p.broadcast_along(ratio, right.shape, [2])
    return Terms(left * left, right * right)
