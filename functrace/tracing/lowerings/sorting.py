"""Sorting and selection by rank."""

from __future__ import annotations

from typing import Any

import torch

from functrace import primitives as p
from functrace.ir import Atom
from functrace.ir.promotion import common_dtype
from functrace.ir.types import REAL, require
from functrace.tracing.lowerings.copies import like_first
from functrace.tracing.lowerings.operands import Value, axis_of, cast, operand_type
from functrace.tracing.lowerings.registry import lowers
from functrace.tracing.lowerings.shapes import at_least_1d


def _values_and_positions(x: Atom, index: Atom, axis: int) -> tuple[Atom, Atom]:
    values = p.select_along(at_least_1d(x), index, axis)
    return (values, index) if x.ndim else (p.reshape(values, ()), p.reshape(index, ()))


@lowers("sort", layout=like_first)
def _sort(x: Atom, dim: int = -1, descending: bool = False, stable: bool | None = None) -> tuple[Atom, Atom]:
    axis = axis_of(dim, x.ndim)
    index = p.argsort(at_least_1d(x), axis=axis, descending=descending, stable=bool(stable))
    return _values_and_positions(x, index, axis)


@lowers("topk")
def _topk(x: Atom, k: int, dim: int = -1, largest: bool = True, ordered: bool = True) -> tuple[Atom, Atom]:
    axis = axis_of(dim, x.ndim)
    # The top 0 of a 0-dim tensor is, in eager, still that tensor.
    count = 1 if not x.ndim and k == 0 else k
    index = p.argtopk(at_least_1d(x), axis=axis, count=count, largest=largest, ordered=ordered)
    return _values_and_positions(x, index, axis)


@lowers("searchsorted")
def _searchsorted(
    table: Atom,
    x: Value,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Atom | None = None,
) -> Any:
    dtype = common_dtype([table.type, operand_type(x)])
    if sorter is not None or dtype not in REAL:
        return NotImplemented
    require(side in (None, "right") or (side == "left" and not right), "side={} is not valid here", side)
    values = cast(x, dtype) if isinstance(x, Atom) else p.broadcast_to(cast(x, dtype), (), table.device)
    found = p.searchsorted(p.convert(table, dtype), values, right=right or side == "right")
    return p.convert(found, torch.int32) if out_int32 else found


@lowers("bucketize")
def _bucketize(x: Value, boundaries: Atom, out_int32: bool = False, right: bool = False) -> Any:
    require(boundaries.ndim == 1, "the boundaries must have one dimension")
    return _searchsorted(boundaries, x, out_int32, right)
