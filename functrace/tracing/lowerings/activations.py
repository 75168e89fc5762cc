"""Activation functions, with eager's derivatives at their kinks.

A branch that `where` discards still gets a zero cotangent, which an overflow in it would turn into NaN.
So such a branch is given a harmless input wherever it is not selected.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import torch

from functrace import primitives as p
from functrace.ir import Atom, full_like
from functrace.ir.types import FLOAT, INTEGER, REAL, require
from functrace.tracing.lowerings.comparisons import clamped
from functrace.tracing.lowerings.elementwise import ANALYTIC, elementwise_op
from functrace.tracing.lowerings.operands import Value, align, axis_of, scalar_like, widened
from functrace.tracing.lowerings.registry import like_operands, lowers

Formula = Callable[..., Atom]


def _activation(name: str, accepts: Collection[torch.dtype] = FLOAT) -> Callable[[Formula], Formula]:
    """Register a formula that takes its input widened, and whose result is rounded once."""

    def register(formula: Formula) -> Formula:
        @elementwise_op(name, casts_result=False)
        def rule(x: Atom, *args: Any, **kwargs: Any) -> Atom:
            require(x.dtype in accepts, "{} is not implemented for {}", name, x.dtype)
            return p.convert(formula(widened(x), *args, **kwargs), x.dtype)

        return formula

    return register


_activation("relu", REAL)(p.relu)
_activation("silu", ANALYTIC)(p.silu)
_activation("mish")(lambda x: x * p.tanh(p.logaddexp(x, 0)))


@lowers("log_sigmoid", cuda_layout=like_operands)
def _log_sigmoid(x: Atom) -> Atom:
    require(x.dtype in FLOAT, "log_sigmoid is not implemented for {}", x.dtype)
    return p.convert(0 - p.logaddexp(-widened(x), 0), x.dtype)


@_activation("gelu")
def _gelu(x: Atom, approximate: str = "none") -> Atom:
    return {"none": p.gelu, "tanh": p.gelu_tanh}[approximate](x)


@_activation("leaky_relu")
def _leaky_relu(x: Atom, negative_slope: Value = 0.01) -> Atom:
    return p.where(x > 0, x, x * scalar_like(negative_slope, x))


@_activation("elu")
def _elu(x: Atom, alpha: Any = 1, scale: Any = 1, input_scale: Value = 1) -> Atom:
    negative = x <= 0
    exponent = p.where(negative, x, 0) * scalar_like(input_scale, x)
    # The derivative of expm1 is its result plus one, which vanishes too early.
    # At zero eager has the curve's slope, but no second derivative.
    curve = p.reroute(p.expm1(exponent), p.where(x < 0, p.exp(exponent), exponent))
    return p.where(negative, curve * scalar_like(alpha * scale, x), x * scalar_like(scale, x))


@_activation("celu")
def _celu(x: Atom, alpha: Any = 1.0) -> Atom:
    return _elu(x, alpha, 1, 1 / alpha)


@_activation("softplus")
def _softplus(x: Atom, beta: Value = 1, threshold: Value = 20) -> Atom:
    sharpness = scalar_like(beta, x)
    scaled = x * sharpness
    linear = scaled > scalar_like(threshold, x)
    curved = p.log1p(p.exp(p.where(linear, 0, scaled))) / sharpness
    if isinstance(beta, int) and beta == 0:  # the result is infinite, and eager's slope is the limit
        curved = p.reroute(curved, x * 0.5)
    return p.where(linear, x, curved)


@_activation("hardsigmoid")
def _hardsigmoid(x: Atom) -> Atom:
    shifted = x + 3
    return p.where(p.abs(x) < 3, shifted, clamped(shifted, full_like(x, 0), full_like(x, 6))) / 6


@_activation("hardswish")
def _hardswish(x: Atom) -> Atom:
    curved = p.abs(x) < 3
    inner = p.where(curved, x, 0)
    return p.where(curved, inner * (inner + 3) / 6, p.where(x <= -3, p.stop_gradient(x * 0), x))


@_activation("softshrink")
def _softshrink(x: Atom, lambd: Any = 0.5) -> Atom:
    require(0 <= lambd <= torch.finfo(x.dtype).max, "softshrink needs a lambda that is not negative")
    margin = scalar_like(lambd, x)
    return p.where(p.abs(x) <= margin, p.stop_gradient(x * 0), p.where(x > 0, x - margin, x + margin))


@elementwise_op("hardshrink", casts_result=False)
def _hardshrink(x: Atom, lambd: Value = 0.5) -> Atom:
    require(x.dtype in FLOAT, "hardshrink is not implemented for {}", x.dtype)
    return p.where(p.abs(x) <= scalar_like(lambd, x), 0, x)


@elementwise_op("threshold")
def _threshold(x: Atom, threshold: Value, value: Value) -> Atom:
    require(x.dtype in REAL, "threshold is not implemented for {}", x.dtype)
    compared = x if x.device.type == "cuda" else widened(x)
    return p.where(compared <= scalar_like(threshold, compared), scalar_like(value, x), x)


@elementwise_op("hardtanh", casts_result=False)
def _hardtanh(x: Atom, min_val: Any = -1, max_val: Any = 1) -> Atom:
    require(x.dtype in REAL, "hardtanh is not implemented for {}", x.dtype)
    if x.dtype in INTEGER:
        min_val, max_val = int(min_val), int(max_val)
        require(x.dtype.is_signed or min(min_val, max_val) >= 0, "an unsigned type has no negative limits")
    wide = widened(x)
    inside = (wide > scalar_like(min_val, wide)) & (wide < scalar_like(max_val, wide))
    low, high = scalar_like(min_val, x), scalar_like(max_val, x)
    edge = clamped(x, low, high)
    # On a limit the value is still x's own, down to the sign of a zero.
    return p.where(inside, x, p.where(p.eq(x, edge), p.stop_gradient(x), edge))


@elementwise_op("_prelu_kernel")
def _prelu(x: Atom, weight: Atom) -> Atom:
    require(x.dtype in FLOAT and x.dtype == weight.dtype, "prelu needs operands of one float dtype")
    wide, slope = align(widened(x), widened(weight))
    positive = wide > 0
    return p.convert(p.where(positive, wide, slope * p.where(positive, 0, wide)), x.dtype)


@lowers("glu", layout=lambda shape, operands: like_operands(shape, [operands[0]._replace(shape=shape)]))
def _glu(x: Atom, dim: int = -1) -> Atom:
    require(x.dtype in FLOAT, "glu is not implemented for {}", x.dtype)
    axis = axis_of(dim, x.ndim)
    value, gate = p.split(widened(x), axis, [x.shape[axis] // 2] * 2)
    return p.convert(value * p.sigmoid(gate), x.dtype)
