"""Comparisons, predicates, and the operators that select by them."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import torch

from functrace import primitives as p
from functrace.ir import Atom, full_like
from functrace.ir.promotion import Kind, common_dtype
from functrace.ir.torch_version import TORCH_VERSION
from functrace.ir.types import ALL, BOOL, FLOAT, HALF, ORDERED, REAL, require
from functrace.tracing.lowerings.elementwise import COMPUTABLE, elementwise_op, promoting
from functrace.tracing.lowerings.operands import Value, align, cast, checked_cast, operand_type, widened
from functrace.tracing.lowerings.registry import lowers

# From this version, tensors that tie in clamp, fmax and fmin share the gradient as they do in maximum,
# and a value at a bound that is a number gets none.
_SHARES_TIES = TORCH_VERSION >= (2, 14)


def _truth(x: Atom) -> Atom:
    return p.convert(x, torch.bool)


def _signbit(x: Atom) -> Atom:
    return p.signbit(x) if x.dtype in FLOAT else x < 0


def _is_infinity(x: Atom, infinity: float) -> Atom:
    return p.eq(x, infinity) if x.dtype in FLOAT else p.isinf(x)


def _skipping_nan(compare: Any, extremum: Any, x: Atom, y: Atom) -> Atom:
    value = p.where(compare(x, y) | p.isnan(y), x, y)
    return p.reroute(value, extremum(x, y)) if _SHARES_TIES else value


for _name in ("lt", "le", "gt", "ge"):
    promoting(_name, Kind.ALWAYS_BOOL, ORDERED, getattr(operator, _name))
for _name in ("eq", "ne", "isnan", "isinf", "isfinite"):
    promoting(_name, Kind.ALWAYS_BOOL, ALL, getattr(p, _name))

promoting("signbit", Kind.ALWAYS_BOOL, ORDERED, _signbit, casts_result=False)
promoting("isposinf", Kind.ALWAYS_BOOL, ORDERED, lambda x: _is_infinity(x, math.inf), casts_result=False)
promoting("isneginf", Kind.ALWAYS_BOOL, ORDERED, lambda x: _is_infinity(x, -math.inf), casts_result=False)
promoting("logical_not", Kind.ALWAYS_BOOL, BOOL | COMPUTABLE, lambda x: ~_truth(x))
promoting("logical_and", Kind.ALWAYS_BOOL, BOOL | COMPUTABLE, lambda x, y: _truth(x) & _truth(y))
promoting("logical_or", Kind.ALWAYS_BOOL, BOOL | COMPUTABLE, lambda x, y: _truth(x) | _truth(y))
promoting("logical_xor", Kind.ALWAYS_BOOL, BOOL | COMPUTABLE, lambda x, y: _truth(x) ^ _truth(y))
promoting("maximum", Kind.DEFAULT, ORDERED, p.maximum)
promoting("minimum", Kind.DEFAULT, ORDERED, p.minimum)
promoting("fmax", Kind.DEFAULT, ORDERED, functools.partial(_skipping_nan, operator.ge, p.maximum))
promoting("fmin", Kind.DEFAULT, ORDERED, functools.partial(_skipping_nan, operator.le, p.minimum))


@elementwise_op("where", casts_result=False)
def _where(condition: Atom, *choices: Value) -> Any:
    if not choices:
        return NotImplemented  # where(condition) is nonzero
    require(condition.dtype in (torch.bool, torch.uint8), "where needs a boolean condition")
    dtype = common_dtype(map(operand_type, choices))
    x, y = (
        cast(x, dtype) if isinstance(x, Atom) or dtype in HALF else checked_cast(x, dtype) for x in choices
    )
    return p.where(*align(_truth(condition), x, y))


@lowers("masked_fill", takes_floats=True)
def _masked_fill(x: Atom, mask: Atom, value: Value) -> Atom:
    require(mask.dtype in BOOL, "masked_fill needs a boolean mask")
    require(not isinstance(value, Atom) or not value.shape, "masked_fill needs a 0-dim value")
    return p.where(*align(mask, checked_cast(value, x.dtype), x))


def clamped(x: Atom, low: Atom | None, high: Atom | None) -> Atom:
    """The value of a clamp, with no derivative. Callers select `x` wherever it is to have one."""
    x = x if low is None else p.maximum(x, low)
    return p.stop_gradient(x if high is None else p.minimum(x, high))


def _active_bound(x: Atom, low: Atom | None, high: Atom | None) -> Atom:
    """The bound that eager gives the derivative to, and zero where neither gets it."""
    bound: Atom = full_like(x, 0)
    if low:
        bound = p.where((x < low) & (low < high) if high else x < low, low, bound)
    if high:
        bound = p.where((x > high) | (high < low) if low else x > high, high, bound)
    return bound


def _sharing_ties(x: Atom, low: Atom | None, high: Atom | None) -> Atom:
    """A value with the derivative of a clamp by tensors, where a tie gives half to each side."""
    if low is None or high is None:
        return p.maximum(x, low) if low else p.minimum(x, high)

    def share(value: Atom, whole: Atom, half: Atom) -> Atom:
        return p.where(half & (low < high), value * 0.5, p.where(whole, value, full_like(value, 0)))

    below, above, at_low, at_high = x < low, x > high, p.eq(x, low), p.eq(x, high)
    return (
        share(x, ~(below | above), at_low | at_high)
        + share(low, below & (low <= high), at_low)
        + share(high, (above & (low <= high)) | (high < low), at_high)
    )


def _clamp(x: Atom, min: Value | None = None, max: Value | None = None) -> Atom:
    bounds = [bound for bound in (min, max) if bound is not None]
    require(bounds, "clamp needs at least one bound")
    by_tensors = isinstance(bounds[0], Atom)
    dtype = common_dtype(map(operand_type, (x, *bounds)))
    accepts = ORDERED if by_tensors and len(bounds) == 1 else REAL
    require(dtype in accepts, "clamp is not implemented for {}", dtype)
    converted = [cast(x, dtype), *((cast if by_tensors else checked_cast)(bound, dtype) for bound in bounds)]
    x, *limits = align(*map(widened, converted))
    low, high = None if min is None else limits[0], None if max is None else limits[-1]

    def inside(above: Any, below: Any) -> Atom:
        tests = [compare(x, limit) for compare, limit in ((above, low), (below, high)) if limit]
        return functools.reduce(operator.and_, tests)

    outside = clamped(x, low, high)
    if by_tensors and not _SHARES_TIES:
        outside = p.reroute(outside, _active_bound(x, low, high))
    value = p.where(inside(operator.ge, operator.le), x, outside)
    if _SHARES_TIES and dtype in FLOAT:
        if by_tensors:
            value = p.reroute(value, _sharing_ties(x, low, high))
        else:
            value = p.reroute(value, p.where(inside(operator.gt, operator.lt), x, outside))
    return p.convert(value, dtype)


for _name, _rule in (
    ("clamp", _clamp),
    ("clip", _clamp),
    ("clamp_min", _clamp),
    ("clamp_max", lambda x, max: _clamp(x, None, max)),
):
    elementwise_op(_name, casts_result=False)(_rule)
    elementwise_op(f"{_name}.Tensor", f"{_name}.Tensor_out")(_rule)
