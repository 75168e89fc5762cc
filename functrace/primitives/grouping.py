"""The parts of data-dependent operators that have a static shape, once a count has been read."""

from __future__ import annotations

from typing import Any

import torch

from functrace.ir import Primitive, TensorType
from functrace.ir.evaluate import CheckFailure
from functrace.ir.types import BOOL, INTEGER, ORDERED, require
from functrace.primitives.rules import leading_batch


def _infer_repeat_positions(counts: TensorType, size: int) -> TensorType:
    require(counts.shape and counts.dtype in BOOL | INTEGER, "cannot repeat by {}", counts)
    return TensorType((*counts.shape[:-1], size), torch.int64, counts.device)


def _run_repeat_positions(counts: torch.Tensor, size: int) -> torch.Tensor:
    shape = (*counts.shape[:-1], size)
    if counts.is_meta:
        return counts.new_empty(shape, dtype=torch.int64)
    if (counts.sum(-1) != size).any():
        raise CheckFailure(RuntimeError, f"The repeats do not add up to the output size, {size}.")
    if counts.dtype in BOOL:
        return counts.nonzero()[:, -1].contiguous().view(shape)
    positions = torch.repeat_interleave(counts.reshape(-1).long())
    return (positions % max(counts.shape[-1], 1)).view(shape)


# Each position along the last axis, as often as `counts` says there. For a mask, where it is true.
repeat_positions = Primitive(
    "repeat_positions",
    _infer_repeat_positions,
    _run_repeat_positions,
    batch=leading_batch("repeat_positions"),
)


def _infer_group_labels(x: TensorType, **_: Any) -> TensorType:
    require(x.shape and x.dtype in ORDERED, "cannot find the unique elements of {}", x)
    return x.with_dtype(torch.int64)


def _run_group_labels(x: torch.Tensor, consecutive: bool) -> torch.Tensor:
    labels = x.new_zeros(x.shape, dtype=torch.int64)
    rows, order = (x, None) if consecutive else x.sort(dim=-1, stable=True)
    labels[..., 1:] = (rows[..., 1:] != rows[..., :-1]).cumsum(-1)
    return labels if order is None else torch.empty_like(labels).scatter_(-1, order, labels)


# Numbers the equal values of each row in increasing order, or with `consecutive` its runs of equal values.
group_labels = Primitive(
    "group_labels", _infer_group_labels, _run_group_labels, batch=leading_batch("group_labels")
)
