"""Advanced indexing: `x[indices]` and `x[indices] = values`. torch has applied the slices already."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from functrace import primitives as p
from functrace.ir import CPU, Atom, Shape, TensorType
from functrace.ir.strides import (
    Strides,
    contiguous_strides,
    dense_strides,
    elementwise_order,
    reshaped_strides,
)
from functrace.ir.types import require
from functrace.tracing.lowerings.copies import like_first
from functrace.tracing.lowerings.data_dependent import true_coordinates
from functrace.tracing.lowerings.operands import broadcast_shape
from functrace.tracing.lowerings.registry import lowers
from functrace.tracing.trace import Trace
from functrace.tracing.tracer import Layout

_MASKS = (torch.bool, torch.uint8)


def checked_subscript(index: Atom, x: TensorType, axis: int) -> Atom:
    message = f"index {{}} is out of bounds for dimension {axis} with size {{size}}"
    return p.check_index(index, x.shape[axis], True, IndexError, message)


def moved_to(value: Atom, shape: Shape, device: torch.device) -> Atom:
    """`value` broadcast to `shape` on `device`. A 0-dim CPU value stays where it is."""
    return p.broadcast_to(p.to_device(value, device) if value.shape else value, shape, device)


class _Selection(NamedTuple):
    """A subscript in the terms of `p.gather`, which wants the indexed axes first."""

    order: Shape  # the tensor's axes, with the indexed ones first
    indices: list[Atom]
    shape: Shape  # of the result as torch arranges it
    gathered: Shape  # the result's axes in the order that `p.gather` gives them


def _by_axis(x: TensorType, indices: Sequence[Atom | None]) -> dict[int, Atom]:
    """Each index under the first axis that it covers. A mask covers as many as it has itself."""
    found, axis = {}, 0
    for index in indices:
        if index is not None:
            require(index.dtype in (*_MASKS, torch.int32, torch.int64), "cannot index by {}", index.type)
            require(index.device in (CPU, x.device), "cannot index {} by {}", x, index.type)
            found[axis] = index
        if index is not None and index.dtype in _MASKS:
            fits = index.shape and index.shape == x.shape[axis : axis + index.ndim]
            require(fits, "the mask {} does not match {}", index.type, x)
            axis += index.ndim
        else:
            axis += 1
    require(found and axis <= x.ndim, "wrong number of indices for {}", x)
    return found


def _select(x: TensorType, given: dict[int, Atom]) -> _Selection:
    indices: dict[int, Atom] = {}
    for axis, index in given.items():
        indices.update(enumerate(true_coordinates(index) if index.dtype in _MASKS else [index], axis))
    common = broadcast_shape(index.shape for index in indices.values())
    checked = [
        p.convert(index, torch.int64) if 0 in common else checked_subscript(index, x, axis)
        for axis, index in indices.items()
    ]
    others = [axis for axis in range(x.ndim) if axis not in indices]
    # The indices' dimensions replace the indexed axes if those are adjacent, and otherwise go first.
    start = min(indices) if max(indices) - min(indices) < len(indices) else 0
    sizes = [x.shape[axis] for axis in others]
    end = start + len(common)
    return _Selection(
        (*indices, *others),
        [moved_to(index, common, x.device) for index in checked],
        (*sizes[:start], *common, *sizes[start:]),
        (*range(start, end), *range(start), *range(end, len(common) + len(others))),
    )


def _result_strides(selection: _Selection, x: Layout, indices: Sequence[Layout]) -> Strides:
    """Eager treats the tensor and the indices as the operands of one elementwise operator."""
    common, places = selection.indices[0].shape, p.inverse_order(selection.gathered)
    kept = [x.strides[axis] for axis in selection.order[len(selection.indices) :]]
    padded = tuple((common + (1,) * len(kept))[place] for place in places)
    operands = [[([0] * len(common) + kept)[place] for place in places]]
    for shape, strides, _ in indices:
        sizes = zip(shape, common[len(common) - len(shape) :], strides, strict=True)
        expanded = [0] * (len(common) - len(shape)) + [s if size == full else 0 for size, full, s in sizes]
        viewed = zip(padded, selection.shape, reshaped_strides(common, expanded, padded) or (), strict=True)
        operands.append([stride if size == full else 0 for size, full, stride in viewed])
    return dense_strides(selection.shape, elementwise_order(selection.shape, operands))


@lowers("index", "_unsafe_index", takes_tensors=True)
def _index(trace: Trace, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    value = trace.read(x)
    given = _by_axis(value.type, [None if index is None else trace.read(index) for index in indices])
    selection = _select(value.type, given)
    gathered = p.gather(p.permute(value, selection.order), *selection.indices)
    layouts = [trace.alias(i).layout for i in indices if i is not None and i.dtype not in _MASKS]
    if len(layouts) < len(given):
        common = selection.indices[0].shape
        layouts.append(Layout(common[-1:], contiguous_strides(common[-1:])))
    strides = _result_strides(selection, trace.alias(x).layout, layouts)
    return trace.wrap(p.permute(gathered, p.inverse_order(selection.gathered)), strides, x.requires_grad)


def _put_by_mask(x: Atom, axis: int, mask: Atom, values: Atom, accumulate: bool) -> Atom | None:
    """A `where`, which needs no count of the mask, if every selected position gets the same values."""
    rank = x.ndim - mask.ndim + 1
    values = p.reshape(values, ()) if values.type.numel == 1 else values
    shape = (1,) * (rank - values.ndim) + values.shape
    if len(shape) != rank or shape[axis] != 1:
        return None
    values = p.reshape(values, (*shape[:axis], *(1,) * mask.ndim, *shape[axis + 1 :]) if values.shape else ())
    values = moved_to(values, x.shape, x.device)
    mask = p.to_device(p.convert(mask, torch.bool), x.device)
    return p.where(
        p.broadcast_in_dim(mask, x.shape, range(axis, axis + mask.ndim)),
        x + values if accumulate else values,
        x,
    )


@lowers("index_put", "_unsafe_index_put", "_index_put_impl", layout=like_first)
def _index_put(
    x: Atom, indices: Sequence[Atom | None], values: Atom, accumulate: bool = False, unsafe: bool = False
) -> Atom:
    require(values.dtype == x.dtype, "Index put requires the source and destination dtypes match")
    require(values.device == x.device or not values.shape, "cannot put {} into {}", values.type, x.type)
    given = _by_axis(x.type, indices)
    (axis, first), *more = given.items()
    if not more and first.dtype in _MASKS and (result := _put_by_mask(x, axis, first, values, accumulate)):
        return result
    selection = _select(x.type, given)
    updates = p.permute(moved_to(values, selection.shape, x.device), selection.gathered)
    scatter = p.add_at if accumulate else p.scatter
    result = scatter(p.permute(x, selection.order), updates, *selection.indices)
    return p.permute(result, p.inverse_order(selection.order))
