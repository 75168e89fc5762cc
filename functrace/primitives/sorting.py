"""Orderings. They give positions only: the values, and so their derivatives, come from a gather."""

from __future__ import annotations

import torch

from functrace.ir import Primitive, TensorType
from functrace.ir.types import ORDERED, REAL, require
from functrace.primitives.rules import leading_batch, next_axis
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
