"""Reductions."""

from __future__ import annotations

import math
from typing import Any

import torch

from functrace import primitives as p
from functrace.ir import Atom, Shape
from functrace.ir.promotion import reduction_dtype
from functrace.tracing.lowerings.operands import axes_of, widened
from functrace.tracing.lowerings.registry import lowers


def kept(result: Atom, x: Atom, axes: Shape, keepdim: bool) -> Atom:
    """The reduction of `x` over `axes`, with those left as size 1 if `keepdim`."""
    return (
        p.reshape(result, [1 if axis in axes else size for axis, size in enumerate(x.shape)])
        if keepdim
        else result
    )


@lowers("sum", dtype_from_out=True)
def _sum(x: Atom, dim: Any = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Atom:
    dtype, axes = reduction_dtype(x.dtype, dtype), axes_of(dim, x.ndim)
    return kept(p.convert(p.sum(widened(p.convert(x, dtype)), axes), dtype), x, axes, keepdim)


@lowers("mean", dtype_from_out=True)
def _mean(x: Atom, dim: Any = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Atom:
    axes = axes_of(dim, x.ndim)
    mean = p.sum(widened(p.convert(x, dtype or x.dtype)), axes) / math.prod(x.shape[axis] for axis in axes)
    return kept(p.convert(mean, dtype or x.dtype), x, axes, keepdim)
