"""Orderings. They give positions only: the values, and so their derivatives, come from a gather."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from functrace import primitives as p
from functrace.ir import Atom, Primitive, TensorType, zeros
from functrace.ir.types import HALF, ORDERED, REAL, require
from functrace.primitives.rules import Batching, leading_batch, next_axis
from functrace.primitives.tiling import tile_other_dims


def _infer_argsort(x: TensorType, axis: int, descending: bool, stable: bool) -> TensorType:
    require(x.dtype in ORDERED and 0 <= axis < x.ndim, "cannot sort axis {} of {}", axis, x)
    return x.with_dtype(torch.int64)


argsort = Primitive(
    "argsort",
    _infer_argsort,
    lambda x, axis, descending, stable: x.argsort(dim=axis, descending=descending, stable=stable),
    batch=leading_batch("argsort", axis=next_axis),
    tiling=tile_other_dims,
)


def _infer_argtopk(x: TensorType, axis: int, count: int, largest: bool, ordered: bool) -> TensorType:
    fits = x.dtype in REAL and 0 <= axis < x.ndim and 0 <= count <= x.shape[axis]
    require(fits, "cannot take the top {} along axis {} of {}", count, axis, x)
    return TensorType((*x.shape[:axis], count, *x.shape[axis + 1 :]), torch.int64, x.device)


argtopk = Primitive(
    "argtopk",
    _infer_argtopk,
    lambda x, axis, count, largest, ordered: x.topk(count, axis, largest, ordered).indices,
    batch=leading_batch("argtopk", axis=next_axis),
    tiling=tile_other_dims,
)


def _infer_searchsorted(table: TensorType, x: TensorType, right: bool) -> TensorType:
    fits = table.ndim == 1 or (table.ndim > 1 and table.shape[:-1] == x.shape[:-1])
    require(fits and table[1:] == x[1:] and x.dtype in REAL, "cannot look for {} in {}", x, table)
    return x.with_dtype(torch.int64)


def _batch_searchsorted(
    batching: Batching, operands: Sequence[Atom], batched: Sequence[bool], right: bool
) -> Atom:
    table, x = operands
    if table.ndim == 1:
        return searchsorted(table, x, right=right)
    table, x = batching.lift_all(operands, batched)
    rows = p.reshape(x, (*table.shape[:-1], math.prod(x.shape[table.ndim - 1 :])))
    return p.reshape(searchsorted(table, rows, right=right), x.shape)


def _expand_searchsorted(table: Atom, x: Atom, right: bool) -> Atom:
    """It probes where eager does, so a NaN or a table that is out of order gives the same position."""
    size, steps = table.shape[-1], 0
    rows = [p.iota(x.shape, dim, x.device) for dim in range(table.ndim - 1)]
    table, x = (p.convert(y, torch.float32) if y.dtype in HALF else y for y in (table, x))
    start: Atom = zeros(x.type.with_dtype(torch.int64))
    end = p.constant_like(size, start.type)
    while size >= 1 << steps:
        steps += 1
        middle = p.shift_right(start + end, 1)
        # The range can be empty only in the last step.
        is_last = size < 1 << steps
        probe = p.gather(table, *rows, p.minimum(middle, size - 1) if is_last else middle)
        is_before = probe > x if right else probe >= x
        start = p.where(is_before, start, p.minimum(middle + 1, end) if is_last else middle + 1)
        end = p.where(is_before, middle, end)
    return start


# For each of `x`, how many elements of its row of the sorted table are less, or with `right` no greater.
searchsorted: Primitive = Primitive(
    "searchsorted",
    _infer_searchsorted,
    lambda table, x, right: torch.searchsorted(table.contiguous(), x.contiguous(), right=right),
    batch=_batch_searchsorted,
    expand=_expand_searchsorted,
)
