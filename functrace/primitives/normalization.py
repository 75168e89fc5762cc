"""Softmax and standardisation. They are primitives so that their derivatives can reuse their results."""

from __future__ import annotations

import math
from collections.abc import Sequence

from functrace import primitives as p
from functrace.ir import Atom, Primitive, Shape, TensorType
from functrace.ir.types import FLOAT, require
from functrace.primitives.reduction import reduced_type
from functrace.primitives.rules import Tangent, dense, leading_batch, next_axes, next_axis
from functrace.primitives.tiling import tile_other_dims


def mean(x: Atom, axes: Shape) -> Atom:
    return p.sum(x, axes) / math.prod(x.shape[axis] for axis in axes)


def minus_peak(x: Atom, axis: int) -> Atom:
    """`x` less its maximum along `axis`, for functions that such a shift does not change."""
    if not x.shape[axis]:
        return x
    return x - p.broadcast_along(p.stop_gradient(p.max(x, (axis,))), x.shape, (axis,))


def log_softmax(x: Atom, axis: int) -> Atom:
    shifted = minus_peak(x, axis)
    return shifted - p.broadcast_along(p.log(p.sum(p.exp(shifted), (axis,))), x.shape, (axis,))


def _infer_softmax(x: TensorType, axis: int) -> TensorType:
    require(x.dtype in FLOAT and 0 <= axis < x.ndim, "no softmax along axis {} of {}", axis, x)
    return x


def _expand_softmax(x: Atom, axis: int) -> Atom:
    weights = p.exp(minus_peak(x, axis))
    return weights * p.broadcast_along(p.reciprocal(p.sum(weights, (axis,))), x.shape, (axis,))


def _jvp_softmax(tangents: Sequence[Atom], _: Sequence[Atom], y: Atom, axis: int) -> Atom:
    # Spelled so that its transpose is y * (ct - sum(y * ct)), as in eager.
    weighted = tangents[0] * y
    return weighted - y * p.broadcast_along(p.sum(weighted, (axis,)), y.shape, (axis,))


softmax = Primitive(
    "softmax",
    _infer_softmax,
    lambda x, axis: x.softmax(axis),
    _jvp_softmax,
    batch=leading_batch("softmax", axis=next_axis),
    expand=_expand_softmax,
    tiling=tile_other_dims,
)


def centered_moments(x: Atom, axes: Shape) -> tuple[Atom, Atom, Atom]:
    """An estimate of the mean that has no derivative, the mean less that estimate, and the biased variance.

    The second pass sums the rounding error of the first, so the moments of a constant `x` are exact.
    """
    estimate = p.stop_gradient(mean(x, axes))
    deviation = x - p.broadcast_along(estimate, x.shape, axes)
    error = mean(deviation, axes)
    variance = mean(p.power(deviation, 2), axes) - p.power(error, 2)
    return estimate, error, p.where(variance < 0, 0, variance)


def moments(x: Atom, axes: Shape) -> tuple[Atom, Atom]:
    """The mean and the biased variance."""
    estimate, error, variance = centered_moments(x, axes)
    return estimate + error, variance


def _infer_standardize(x: TensorType, eps: TensorType, axes: Shape) -> list[TensorType]:
    require(x.dtype in FLOAT and eps == reduced_type(x, axes), "cannot standardize {} with {}", x, eps)
    return [x, eps, eps]


def _expand_standardize(x: Atom, eps: Atom, axes: Shape) -> list[Atom]:
    center, variance = moments(x, axes)
    scale = p.rsqrt(variance + eps)
    return [
        (x - p.broadcast_along(center, x.shape, axes)) * p.broadcast_along(scale, x.shape, axes),
        center,
        variance,
    ]


def _jvp_standardize(
    tangents: Sequence[Tangent], operands: Sequence[Atom], results: Sequence[Atom], axes: Shape
) -> list[Atom]:
    (x, eps), (y, _, variance) = operands, results
    dx, scale = dense(tangents[0], x), p.rsqrt(variance + eps)
    drift, stretch = mean(dx, axes), mean(dx * y, axes)
    shrink = stretch if tangents[1] is None else stretch + tangents[1] * (0.5 * scale)
    dy = dx - p.broadcast_along(drift, x.shape, axes) - y * p.broadcast_along(shrink, x.shape, axes)
    return [dy * p.broadcast_along(scale, x.shape, axes), drift, stretch * (2 / scale)]


# standardize(x, eps) gives (x - mean) / sqrt(variance + eps), the mean and the variance.
standardize = Primitive(
    "standardize",
    _infer_standardize,
    jvp=_jvp_standardize,
    batch=leading_batch("standardize", axes=next_axes),
    expand=_expand_standardize,
    multiple=True,
)
