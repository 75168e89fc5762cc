"""Subscripts that hold 0-dim integer tensors. Eager reads their values; here they stay operands."""

from __future__ import annotations

from typing import Any

import torch

from functrace.ir.types import INTEGER
from functrace.tracing.aliasing.steps import Lookup
from functrace.tracing.lowerings.subscripts import checked_subscript, moved_to
from functrace.tracing.trace import current_trace
from functrace.tracing.tracer import Layout

_MASKS = (torch.bool, torch.uint8)


def _is_scalar_index(item: Any) -> bool:
    return isinstance(item, torch.Tensor) and not item.ndim and item.dtype in INTEGER - {torch.uint8}


def _axes_covered(item: Any) -> int | None:
    """How many axes one item of a subscript takes, or None if only torch can tell."""
    if item is None or item is ... or type(item) is bool:
        return 0
    if isinstance(item, torch.Tensor):
        return item.ndim if item.dtype in _MASKS else 1
    is_flat_list = type(item) is list and all(type(element) is int for element in item)
    return 1 if is_flat_list or type(item) in (int, slice) else None


def _look_up(tensor: torch.Tensor, axis: int, index: torch.Tensor) -> torch.Tensor:
    trace = current_trace()
    trace.mark()
    alias = trace.alias(tensor)
    shape, strides, offset = alias.layout
    type = alias.value.type
    position = checked_subscript(trace.read(index), type, axis)
    layout = Layout(shape[:axis] + shape[axis + 1 :], strides[:axis] + strides[axis + 1 :], offset)
    return trace.view(tensor, layout, Lookup(axis, moved_to(position, (), type.device)))


def apply_scalar_indices(tensor: torch.Tensor, subscript: Any) -> tuple[torch.Tensor, Any]:
    """The view of `tensor` that the subscript's 0-dim tensors select, and the rest of the subscript."""
    items = list(subscript) if type(subscript) is tuple else [subscript]
    if not any(map(_is_scalar_index, items)):
        return tensor, subscript
    covered = [count for count in map(_axes_covered, items) if count is not None]
    ellipses = [position for position, item in enumerate(items) if item is ...]
    spare = tensor.ndim - sum(covered)
    if len(covered) < len(items) or len(ellipses) > 1 or spare < 0 or not tensor.numel():
        return tensor, subscript
    for position in ellipses:
        covered[position] = spare
    for position in reversed(range(len(items))):
        if _is_scalar_index(items[position]):
            tensor = _look_up(tensor, sum(covered[:position]), items.pop(position))
    return tensor, tuple(items)
