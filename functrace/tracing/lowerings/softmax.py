"""Softmax and its logarithm."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch

from functrace import primitives as p
from functrace.ir import Atom
from functrace.ir.types import FLOAT, require
from functrace.tracing.lowerings.operands import axis_of, widened
from functrace.tracing.lowerings.registry import lowers
from functrace.tracing.lowerings.shapes import at_least_1d


def _masked_softmax(x: Atom, axis: int) -> Atom:
    """Softmax, but zero in the rows that are wholly masked by -inf."""
    if not x.shape[axis]:
        return x
    masked = p.broadcast_along(p.eq(p.max(x, (axis,)), -math.inf), x.shape, (axis,))
    return p.where(masked, 0, p.softmax(p.where(masked, 0, x), axis=axis))


def _along(emit: Callable[..., Atom], x: Atom, dim: int, dtype: torch.dtype | None) -> Atom:
    dtype = dtype or x.dtype
    require(dtype in FLOAT, "softmax is not implemented for {}", dtype)
    result = emit(widened(p.convert(at_least_1d(x), dtype)), axis=axis_of(dim, x.ndim))
    return p.reshape(p.convert(result, dtype), x.shape)


def _lower(name: str, emit: Callable[..., Atom]) -> None:
    @lowers(name)
    def public(x: Atom, dim: int, dtype: torch.dtype | None = None) -> Atom:
        return _along(emit, x, dim, dtype)

    @lowers(f"_{name}")
    def internal(x: Atom, dim: int, half_to_float: bool) -> Atom:
        require(not half_to_float or x.device.type != "cpu", "half_to_float is not supported on the CPU")
        return _along(emit, x, dim, torch.float32 if half_to_float else None)


_lower("softmax", p.softmax)
_lower("log_softmax", p.log_softmax)


@lowers("_safe_softmax")
def _safe_softmax(x: Atom, dim: int, dtype: torch.dtype | None = None) -> Atom:
    return _along(_masked_softmax, x, dim, dtype)
