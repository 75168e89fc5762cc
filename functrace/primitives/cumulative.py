"""Running sums and products, and the product that takes its derivative from them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from functrace import primitives as p
from functrace.ir import Atom, Literal, Primitive, Shape, TensorType
from functrace.ir.primitive import Combiner, Rule
from functrace.ir.types import ALL, INEXACT, NUMERIC, require
from functrace.primitives.reduction import reduction
from functrace.primitives.rules import (
    Tangent,
    elementwise,
    leading_batch,
    linear_jvp,
    next_axis,
    product_transpose,
)
from functrace.primitives.tiling import tile_other_dims


def _cumulative(name: str, jvp: Rule, **rules: Any) -> Primitive:
    def infer(x: TensorType, axis: int) -> TensorType:
        require(x.dtype in NUMERIC and 0 <= axis < x.ndim, "no {} along axis {} of {}", name, axis, x)
        return x

    def run(x: torch.Tensor, axis: int) -> torch.Tensor:
        return getattr(x, name)(axis, dtype=x.dtype)

    return Primitive(
        name, infer, run, jvp, batch=leading_batch(name, axis=next_axis), tiling=tile_other_dims, **rules
    )


cumsum: Primitive = _cumulative(
    "cumsum",
    linear_jvp("cumsum"),
    transpose=lambda ct, _, axis: [p.flip(cumsum(p.flip(ct, (axis,)), axis=axis), (axis,))],
)


# A product in which zero wins over infinity and NaN: the factors beyond a zero may overflow harmlessly.
absorbing_mul: Primitive = elementwise(
    "absorbing_mul",
    lambda x, y: (x * y).masked_fill_((x == 0) | (y == 0), 0),
    INEXACT,
    "select(eq({0}, k(0)), k(0), select(eq({1}, k(0)), k(0), {0} * {1}))",
    lambda dx, x, y, z: absorbing_mul(dx, y),
    lambda dy, x, y, z: absorbing_mul(x, dy),
    transpose=product_transpose("absorbing_mul"),
)


def _jvp_cumprod(tangents: Sequence[Atom], operands: Sequence[Atom], _: Atom, axis: int) -> Atom:
    """The product rule over windows that double in length. It never divides, so zeros are not special."""
    (x,), (dx,) = operands, tangents
    size, window = x.shape[axis], 1
    while window < size:
        early, d_early = (p.slice(value, axis, 0, size - window) for value in (x, dx))
        late, d_late = (p.slice(value, axis, window, size - window) for value in (x, dx))
        x = p.concat([p.slice(x, axis, 0, window), absorbing_mul(early, late)], axis)
        d_product = absorbing_mul(d_early, late) + absorbing_mul(early, d_late)
        dx = p.concat([p.slice(dx, axis, 0, window), d_product], axis)
        window *= 2
    return dx


cumprod = _cumulative("cumprod", _jvp_cumprod)


def _as_rows(x: Atom, axes: Shape) -> Atom:
    """`x` with `axes` merged into one last axis."""
    others = [axis for axis in range(x.ndim) if axis not in axes]
    shape = [*(x.shape[axis] for axis in others), math.prod(x.shape[axis] for axis in axes)]
    return p.reshape(p.permute(x, (*others, *axes)), shape)


def _product_before(rows: Atom) -> Atom:
    last = rows.ndim - 1
    ones = Literal(1, rows.type.with_shape((*rows.shape[:last], 1)))
    factors = p.concat([ones, p.slice(rows, last, 0, rows.shape[last] - 1)], last)
    products = cumprod(factors, axis=last)
    past_zero = cumsum(p.convert(p.eq(factors, 0), torch.int32), axis=last) > 0
    return p.reroute(p.where(past_zero, 0, products), products)


def _jvp_prod(tangents: Sequence[Atom], operands: Sequence[Atom], y: Atom, axes: Shape) -> Tangent:
    if not operands[0].type.numel:
        return None
    rows, last = _as_rows(operands[0], axes), (y.ndim,)
    others = absorbing_mul(_product_before(rows), p.flip(_product_before(p.flip(rows, last)), last))
    return p.sum(_as_rows(tangents[0], axes) * others, last)


def _run_prod(x: torch.Tensor, axes: Shape) -> torch.Tensor:
    rows = x.movedim(axes, tuple(range(len(axes)))).flatten(0, len(axes) - 1)
    return rows.prod(0, dtype=x.dtype)


prod = reduction("prod", _run_prod, ALL, _jvp_prod, Combiner("mul", lambda _: 1))
