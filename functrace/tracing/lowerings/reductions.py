"""Sums, products, extrema and tests over dimensions."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from functrace import primitives as p
from functrace.ir import Atom, Literal, Primitive, Shape
from functrace.ir.promotion import Kind, compute_dtype, operator_dtypes, reduction_dtype
from functrace.ir.sizes import minimum
from functrace.ir.types import BOOL, FLOAT, INEXACT, require
from functrace.tracing.lowerings.operands import axes_of, axis_of, promote, widened
from functrace.tracing.lowerings.registry import lowers
from functrace.tracing.lowerings.shapes import at_least_1d, flattened
from functrace.tracing.trace import current_trace

# (x, a non-empty tuple of axes) -> x reduced over them
Reducer = Callable[[Atom, Shape], Atom]


def kept(result: Atom, x: Atom, axes: Shape, keepdim: bool) -> Atom:
    """The reduction of `x` over `axes`, with those left as size 1 if `keepdim`."""
    if not keepdim:
        return result
    return p.reshape(result, [1 if axis in axes else size for axis, size in enumerate(x.shape)])


def reduce(reducer: Reducer, x: Atom, dim: Any = None, keepdim: bool = False) -> Atom:
    """`reducer` applied as torch's `dim` and `keepdim` ask."""
    rows = at_least_1d(x)
    axes = axes_of(dim, rows.ndim)
    return kept(reducer(rows, axes), x, axes, keepdim)


def count_of(x: Atom, axes: Shape) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def _truth(extremum: Reducer, if_empty: bool) -> Reducer:
    def reducer(x: Atom, axes: Shape) -> Atom:
        if not count_of(x, axes):
            return Literal(if_empty, p.reduced_type(x.type, axes).with_dtype(torch.bool))
        return extremum(p.convert(x, torch.bool), axes)

    return reducer


_any, _all = _truth(p.max, if_empty=False), _truth(p.min, if_empty=True)


@lowers("sum", dtype_from_out=True)
def _sum(x: Atom, dim: Any = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Atom:
    dtype = reduction_dtype(x.dtype, dtype)
    reducer = _any if dtype in BOOL else p.sum
    return p.convert(reduce(reducer, widened(p.convert(x, dtype)), dim, keepdim), dtype)


@lowers("nansum", dtype_from_out=True)
def _nansum(x: Atom, dim: Any = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Atom:
    is_complex = x.dtype.is_complex or (x.dtype in FLOAT and (dtype or x.dtype).is_complex)
    require(not (is_complex and x.device.type == "cpu"), "nansum does not support complex numbers on the CPU")
    return _sum(p.where(p.isnan(x), 0, x) if x.dtype in INEXACT else x, dim, keepdim, dtype)


@lowers("mean", dtype_from_out=True)
def _mean(x: Atom, dim: Any = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Atom:
    dtype = dtype or x.dtype
    require(dtype in INEXACT, "mean needs a floating point or complex dtype, got {}", dtype)
    # Unlike `sum`, it does not round its operand to a half type first.
    return p.convert(reduce(p.mean, p.convert(x, compute_dtype(dtype)), dim, keepdim), dtype)


@lowers("prod", dtype_from_out=True)
def _prod(x: Atom, dim: int | None = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Atom:
    dtype = reduction_dtype(x.dtype, dtype)
    product = reduce(lambda x, axes: p.prod(x, axes=axes), widened(p.convert(x, dtype)), dim, keepdim)
    return p.convert(product, dtype)


@lowers("logsumexp", casts_result=True)
def _logsumexp(x: Atom, dim: Any, keepdim: bool = False) -> Atom:
    require(dim or keepdim or not x.ndim, "logsumexp needs a dimension")
    dtype, _ = operator_dtypes(Kind.INT_TO_FLOAT, [x.type])
    return p.convert(reduce(p.logsumexp, widened(p.convert(x, dtype)), dim, keepdim), dtype)


@lowers("trace")
def _trace(x: Atom) -> Atom:
    is_summed = x.dtype not in BOOL or x.device.type == "cuda"
    require(x.ndim == 2 and is_summed, "trace expects a matrix of numbers, got {}", x.type)
    return _sum(p.slice(flattened(x), 0, 0, minimum(*x.shape), x.shape[1] + 1))


@lowers("count_nonzero")
def _count_nonzero(x: Atom, dim: Any = None) -> Atom:
    return _sum(p.convert(x, torch.bool), dim)


def _lower_truth(name: str, reducer: Reducer) -> None:
    @lowers(name, f"_is_{name}_true")
    def rule(x: Atom, dim: Any = None, keepdim: bool = False) -> Atom:
        # Here, unlike in other reductions, an empty list means no dimension.
        result = p.convert(x, torch.bool) if dim in ([], ()) else reduce(reducer, x, dim, keepdim)
        return p.convert(result, torch.uint8) if x.dtype == torch.uint8 else result


_lower_truth("any", _any)
_lower_truth("all", _all)


@lowers("equal")
def _equal(x: Atom, y: Atom) -> bool:
    require(x.device == y.device, "cannot compare tensors on {} and {}", x.device, y.device)
    if x.shape != y.shape:
        return False
    operands, _ = promote(Kind.ALWAYS_BOOL, x, y)
    return current_trace().item(reduce(_all, p.eq(*operands)))


def shared_among_ties(extremum: Reducer) -> Reducer:
    """`extremum`, where NaNs too count as ties and share the derivative, which in `amax` is NaN."""

    def reducer(x: Atom, axes: Shape) -> Atom:
        value = extremum(x, axes)
        if x.dtype not in FLOAT:
            return value
        ties = p.eq(x, p.broadcast_along(value, x.shape, axes)) | p.isnan(x)
        return p.reroute(value, p.sum(p.where(ties, x, 0), axes) / p.sum(p.convert(ties, x.dtype), axes))

    return reducer


def _extremum(reducer: Reducer, x: Atom, dim: Any = None, keepdim: bool = False) -> Atom:
    # Widened, because a half type cannot count many ties.
    return p.convert(reduce(reducer, widened(x), dim, keepdim), x.dtype)


def _lower_extrema(name: str, extremum: Reducer, position: Primitive) -> None:
    """`name` is "max" or "min". The overloads with two tensors are composites of maximum and minimum."""

    @lowers(f"a{name}")
    def values(x: Atom, dim: Any = None, keepdim: bool = False) -> Atom:
        return _extremum(extremum, x, dim, keepdim)

    @lowers(f"{name}.default", f"{name}.unary_out")
    def overall(x: Atom) -> Atom:
        return _extremum(shared_among_ties(extremum), x)

    @lowers(f"{name}.dim", f"{name}.dim_{name}")
    def values_and_positions(x: Atom, dim: int, keepdim: bool = False) -> tuple[Atom, Atom]:
        rows, axis = at_least_1d(x), axis_of(dim, x.ndim)
        index = position(widened(rows), axis=axis)
        value = p.convert(p.pick(widened(rows), index, axis=axis), x.dtype)
        return kept(value, x, (axis,), keepdim), kept(index, x, (axis,), keepdim)

    @lowers(f"arg{name}")
    def positions(x: Atom, dim: int | None = None, keepdim: bool = False) -> Atom:
        require(x.dtype not in BOOL, "arg{} does not support bool input", name)
        if dim is not None:
            return reduce(lambda x, axes: position(x, axis=axes[0]), widened(x), dim, keepdim)
        index = position(flattened(widened(x)), axis=0)
        return kept(index, x, tuple(range(x.ndim)), keepdim)


_lower_extrema("max", p.max, p.argmax)
_lower_extrema("min", p.min, p.argmin)


@lowers("aminmax")
def _aminmax(x: Atom, dim: int | None = None, keepdim: bool = False) -> tuple[Atom, Atom]:
    return _extremum(p.min, x, dim, keepdim), _extremum(p.max, x, dim, keepdim)


def _lower_cumulative(primitive: Primitive) -> None:
    @lowers(primitive.name, dtype_from_out=True)
    def rule(x: Atom, dim: int, dtype: torch.dtype | None = None) -> Atom:
        dtype = reduction_dtype(x.dtype, dtype)
        result = primitive(widened(p.convert(at_least_1d(x), dtype)), axis=axis_of(dim, x.ndim))
        return p.reshape(p.convert(result, dtype), x.shape)


_lower_cumulative(p.cumsum)
_lower_cumulative(p.cumprod)
