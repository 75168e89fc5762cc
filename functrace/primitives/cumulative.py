"""Running sums and products, and the product that takes its derivative from them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from functrace import primitives as p
from functrace.ir import Atom, Literal, Primitive, Shape, TensorType, build_program, zeros
from functrace.ir.evaluate import evaluate
from functrace.ir.primitive import Combiner, Rule
from functrace.ir.types import ALL, INEXACT, NUMERIC, require
from functrace.primitives.reduction import reduction
from functrace.primitives.rules import (
    Linear,
    NotLinear,
    Tangent,
    elementwise,
    leading_batch,
    linear_jvp,
    next_axis,
    product_transpose,
    total,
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


def _infer_linear_recurrence(links: TensorType, terms: TensorType, axis: int, reverse: bool) -> TensorType:
    shape = (*terms.shape[:axis], terms.shape[axis] - 1, *terms.shape[axis + 1 :])
    require(terms.dtype in INEXACT and links == terms.with_shape(shape), "cannot link {} by {}", terms, links)
    return terms


def _by_doubling(links: Atom, terms: Atom, axis: int, reverse: bool) -> Atom:
    """Each round doubles the distance that the links span, and the number of terms that a result holds."""
    if reverse:
        return p.flip(_by_doubling(p.flip(links, (axis,)), p.flip(terms, (axis,)), axis, False), (axis,))
    size, window = terms.shape[axis], 1
    while window < size:
        reached = absorbing_mul(links, p.slice(terms, axis, 0, size - window))
        terms = p.concat(
            [p.slice(terms, axis, 0, window), reached + p.slice(terms, axis, window, size - window)], axis
        )
        if 2 * window < size:
            links = absorbing_mul(*(p.slice(links, axis, start, size - 2 * window) for start in (0, window)))
        window *= 2
    return terms


def _run_linear_recurrence(
    links: torch.Tensor, terms: torch.Tensor, axis: int, reverse: bool
) -> torch.Tensor:
    types = [TensorType(tuple(x.shape), x.dtype, x.device) for x in (links, terms)]
    return evaluate(build_program(types, lambda a, b: [_by_doubling(a, b, axis, reverse)]), [links, terms])[0]


def _jvp_linear_recurrence(
    tangents: Sequence[Tangent], operands: Sequence[Atom], y: Atom, axis: int, reverse: bool
) -> Atom:
    (d_links, d_terms), (links, _) = tangents, operands
    if d_links is not None:
        moved = absorbing_mul(d_links, p.slice(y, axis, int(reverse), links.shape[axis]))
        d_terms = total([d_terms, p.update_slice(zeros(y.type), moved, axis, int(not reverse))])
    return linear_recurrence_p(links, d_terms, axis=axis, reverse=reverse)


def _transpose_linear_recurrence(
    ct: Atom, operands: Sequence[Atom], axis: int, reverse: bool
) -> list[Tangent]:
    if isinstance(operands[0], Linear):
        raise NotLinear
    return [None, linear_recurrence_p(operands[0], ct, axis=axis, reverse=not reverse)]


# y[i] = absorbing_mul(links[i - 1], y[i - 1]) + terms[i] along `axis`, or with `reverse` from the other end.
linear_recurrence_p: Primitive = Primitive(
    "linear_recurrence",
    _infer_linear_recurrence,
    _run_linear_recurrence,
    _jvp_linear_recurrence,
    transpose=_transpose_linear_recurrence,
    batch=leading_batch("linear_recurrence", axis=next_axis),
    tiling=tile_other_dims,
)


def _product_before(x: Atom, axis: int, products: Atom | None = None) -> Atom:
    """Of the factors before each one. `products` is `cumprod(x)`, if that is at hand."""
    size = x.shape[axis]
    ones = Literal(1, x.type.with_shape((*x.shape[:axis], 1, *x.shape[axis + 1 :])))
    if size == 1:
        return ones
    earlier = p.slice(x, axis, 0, size - 1)
    products = cumprod(earlier, axis=axis) if products is None else p.slice(products, axis, 0, size - 1)
    positions = p.positions(earlier.type, axis)
    first_zero = p.min(p.where(p.eq(earlier, 0), positions, size - 1), (axis,))
    past_zero = positions >= p.broadcast_along(first_zero, earlier.shape, (axis,))
    return p.concat([ones, p.reroute(p.where(past_zero, 0, products), products)], axis)


def _jvp_cumprod(tangents: Sequence[Atom], operands: Sequence[Atom], y: Atom, axis: int) -> Atom:
    """The product rule, a factor at a time. It never divides, so zeros are not special."""
    (x,), (dx,), size = operands, tangents, y.shape[axis]
    if size < 2:
        return dx
    links, terms = p.slice(x, axis, 1, size - 1), absorbing_mul(_product_before(x, axis, y), dx)
    if x.device.type == "cpu":
        return linear_recurrence_p(links, terms, axis=axis, reverse=False)
    return _by_doubling(links, terms, axis, reverse=False)


cumprod = _cumulative("cumprod", _jvp_cumprod)


def _as_rows(x: Atom, axes: Shape) -> Atom:
    """`x` with `axes` merged into one last axis."""
    others = [axis for axis in range(x.ndim) if axis not in axes]
    shape = [*(x.shape[axis] for axis in others), math.prod(x.shape[axis] for axis in axes)]
    return p.reshape(p.permute(x, (*others, *axes)), shape)


def _jvp_prod(tangents: Sequence[Atom], operands: Sequence[Atom], y: Atom, axes: Shape) -> Tangent:
    (x,) = operands
    if not x.type.numel:
        return None
    rows, last = _as_rows(x, axes), (y.ndim,)
    others = absorbing_mul(
        _product_before(rows, *last), p.flip(_product_before(p.flip(rows, last), *last), last)
    )
    order = [*(axis for axis in range(x.ndim) if axis not in axes), *axes]
    others = p.permute(p.reshape(others, (x.shape[axis] for axis in order)), p.inverse_order(order))
    if x.dtype == torch.float32 and x.device.type == "cpu":
        others = p.reroute(_product_of_others(x, axes), others)
    return p.sum(tangents[0] * others, axes)


def _product_of_others(x: Atom, axes: Shape) -> Atom:
    """By division, in float64, whose range is far wider. The factors that cannot be divided out are counted."""

    def elsewhere(holds: Atom) -> Atom:
        own = p.convert(holds, x.dtype)
        return p.broadcast_along(p.sum(own, axes), x.shape, axes) > own

    zero, infinite, nan = p.eq(x, 0), p.eq(p.abs(x), math.inf), p.isnan(x)
    factors = p.convert(p.where(zero | nan, 1, p.where(infinite, p.sign(x), x)), torch.float64)
    quotient = p.convert(p.broadcast_along(prod(factors, axes=axes), x.shape, axes) / factors, x.dtype)
    quotient = p.where(elsewhere(infinite), p.copysign(math.inf, quotient), quotient)
    return p.where(elsewhere(zero), 0, p.where(elsewhere(nan), math.nan, quotient))


def _run_prod(x: torch.Tensor, axes: Shape) -> torch.Tensor:
    rows = x.movedim(axes, tuple(range(len(axes)))).flatten(0, len(axes) - 1)
    return rows.prod(0, dtype=x.dtype)


prod = reduction("prod", _run_prod, ALL, _jvp_prod, Combiner("mul", lambda _: 1))
