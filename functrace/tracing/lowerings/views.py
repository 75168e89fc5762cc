"""Operators that return views. Each gives eager's exact strides, and the steps that reach the view."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from functrace import primitives as p
from functrace.ir import Shape
from functrace.ir.sizes import are_same, value_of
from functrace.ir.strides import reshaped_strides
from functrace.ir.substitution import settled
from functrace.ir.types import require
from functrace.tracing.aliasing.steps import Detach, Permute, Reshape, Select, Slice
from functrace.tracing.lowerings.operands import axis_of
from functrace.tracing.lowerings.registry import lowers
from functrace.tracing.lowerings.shapes import resized
from functrace.tracing.trace import Trace
from functrace.tracing.tracer import Layout

_NO_END = 1 << 62  # torch passes the largest int64 for it


def view_op(*names: str) -> Any:
    return lowers(*names, takes_tensors=True, is_view=True)


@lowers("size.default", takes_tensors=True)
def _size(trace: Trace, x: Tensor) -> list[int]:
    """torch's C++ wants plain ints. `x` must stay as it is, since the caller may hold the last answer's address."""
    return list(map(int, trace.alias(x).layout.shape))


@view_op("alias")
def _alias(trace: Trace, x: Tensor) -> Tensor:
    layout = trace.alias(x).layout
    return trace.view(x, layout, Reshape(layout.shape))  # without a step it would be taken for `x` itself


@view_op("detach")
def _detach(trace: Trace, x: Tensor) -> Tensor:
    return trace.view(x, trace.alias(x).layout, Detach())


def _full_shape(size: Sequence[int], numel: int) -> Shape:
    if -1 not in size:
        return tuple(size)
    return tuple(numel // -math.prod(size) if dim == -1 else dim for dim in size)


@view_op("view.default", "_unsafe_view")
def _view(trace: Trace, x: Tensor, size: Sequence[int]) -> Tensor:
    old, strides, offset = trace.alias(x).layout
    shape = _full_shape(size, math.prod(old))
    require(math.prod(shape) == math.prod(old), "shape {} is invalid for input of shape {}", size, old)
    new_strides = reshaped_strides(old, strides, shape)
    if new_strides is None:
        raise RuntimeError("view size is not compatible with input tensor's size and stride")
    return trace.view(x, Layout(shape, new_strides, offset), Reshape(shape))


@view_op("_reshape_alias")
def _reshape_alias(trace: Trace, x: Tensor, size: Sequence[int], strides: Sequence[int]) -> Tensor:
    return trace.view(
        x, Layout(tuple(size), tuple(strides), trace.alias(x).layout.offset), Reshape(tuple(size))
    )


@view_op("permute")
def _permute(trace: Trace, x: Tensor, dims: Sequence[int]) -> Tensor:
    shape, strides, offset = trace.alias(x).layout
    order = tuple(axis_of(dim, len(shape)) for dim in dims)
    layout = Layout(tuple(shape[axis] for axis in order), tuple(strides[axis] for axis in order), offset)
    return trace.view(x, layout, Permute(order))


@view_op("transpose.int", "transpose.default")
def _transpose(trace: Trace, x: Tensor, dim0: int, dim1: int) -> Tensor:
    a, b = axis_of(dim0, x.ndim), axis_of(dim1, x.ndim)
    return _permute(trace, x, [b if axis == a else a if axis == b else axis for axis in range(x.ndim)])


@view_op("t")
def _t(trace: Trace, x: Tensor) -> Tensor:
    require(x.ndim <= 2, "t() expects at most 2 dimensions")
    return _transpose(trace, x, 0, -1)


def unsqueezed(layout: Layout, axis: int) -> Layout:
    shape, strides, offset = layout
    stride = shape[axis] * strides[axis] if axis < len(shape) else 1
    return Layout((*shape[:axis], 1, *shape[axis:]), (*strides[:axis], stride, *strides[axis:]), offset)


@view_op("unsqueeze")
def _unsqueeze(trace: Trace, x: Tensor, dim: int) -> Tensor:
    old = trace.alias(x).layout
    layout = unsqueezed(old, axis_of(dim, len(old.shape) + 1))
    return trace.view(x, layout, Reshape(layout.shape))


@view_op("squeeze")
def _squeeze(trace: Trace, x: Tensor, dim: int | Sequence[int] | None = None) -> Tensor:
    shape, strides, offset = trace.alias(x).layout
    dims = range(len(shape)) if dim is None else [dim] if isinstance(dim, int) else dim
    axes = {axis_of(dim, len(shape)) for dim in dims}
    require(len(axes) == len(dims), "a dimension appears twice in {}", dims)
    kept = [axis for axis, size in enumerate(shape) if axis not in axes or size != 1]
    layout = Layout(tuple(shape[axis] for axis in kept), tuple(strides[axis] for axis in kept), offset)
    return trace.view(x, layout, Reshape(layout.shape))


@view_op("expand")
def _expand(trace: Trace, x: Tensor, size: Sequence[int], implicit: bool = False) -> Tensor:
    old, old_strides, offset = trace.alias(x).layout
    extra = len(size) - len(old)
    require(extra >= 0, "cannot expand {} to {}", old, size)
    shape = tuple(old[axis - extra] if dim == -1 and axis >= extra else dim for axis, dim in enumerate(size))
    require(all(dim >= 0 for dim in shape), "cannot expand {} to {}", old, size)
    strides = [0] * len(shape)
    for axis in reversed(range(len(shape))):
        if axis >= extra and old[axis - extra] == shape[axis]:
            strides[axis] = old_strides[axis - extra]
        elif shape[axis] == 1 and old:
            strides[axis] = shape[axis + 1] * strides[axis + 1]
    repeats = not are_same(shape, (1,) * extra + old)
    expand = Select(
        lambda value: p.broadcast_to(value, shape), operator=lambda parent: parent.expand(settled(shape))
    )
    return trace.view(x, Layout(shape, tuple(strides), offset), expand if repeats else Reshape(shape))


def _sliced(layout: Layout, cut: Slice) -> Layout:
    shape, strides, offset = layout
    stride = strides[cut.axis]
    return Layout(
        resized(shape, cut.axis, cut.size),
        resized(strides, cut.axis, stride * cut.step),
        offset + cut.start * stride,
    )


def _clamped(bound: int, length: int) -> int:
    if type(bound) is int and bound >= _NO_END:
        return length
    if bound < 0:
        return bound + length if bound + length >= 0 else 0
    return bound if bound <= length else length


def slice_of(shape: Shape, axis: int, start: int | None, end: int | None, step: int) -> Slice:
    require(step > 0, "slice step must be positive")
    length = shape[axis]
    start = 0 if start is None else _clamped(start, length)
    end = length if end is None else _clamped(end, length)
    return Slice(axis, start, (end - start + step - 1) // step if end >= start else 0, step)


@view_op("slice.Tensor")
def _slice(
    trace: Trace, x: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Tensor:
    layout = trace.alias(x).layout
    axis = axis_of(dim, len(layout.shape))
    cut = slice_of(layout.shape, axis, start, end, step)
    return trace.view(x, _sliced(layout, cut), cut)


def _without(layout: Layout, axis: int) -> Layout:
    return Layout(resized(layout.shape, axis), resized(layout.strides, axis), layout.offset)


@view_op("select.int")
def _select(trace: Trace, x: Tensor, dim: int, index: int) -> Tensor:
    layout = trace.alias(x).layout
    axis = axis_of(dim, len(layout.shape))
    length = layout.shape[axis]
    require(-length <= index < length, "index {} is out of range for {}", index, layout.shape)
    cut = Slice(axis, index + length if index < 0 else index, 1)
    layout = _without(_sliced(layout, cut), axis)
    return trace.view(x, layout, cut, Reshape(layout.shape))


@view_op("split_with_sizes", "unsafe_split_with_sizes")
def _split_with_sizes(trace: Trace, x: Tensor, sizes: Sequence[int], dim: int = 0) -> list[Tensor]:
    layout = trace.alias(x).layout
    axis = axis_of(dim, len(layout.shape))
    starts = itertools.accumulate(sizes, initial=0)
    cuts = [Slice(axis, start, size) for start, size in zip(starts, sizes, strict=False)]
    parts = p.split(trace.read(x), axis, sizes)
    return [
        trace.view(x, _sliced(layout, cut), cut, value=part) for cut, part in zip(cuts, parts, strict=True)
    ]


@view_op("split.Tensor", "unsafe_split.Tensor")
def _split(trace: Trace, x: Tensor, split_size: int, dim: int = 0) -> list[Tensor]:
    length = x.shape[dim]
    require(split_size > 0 or (split_size == 0 and length == 0), "split_size must be positive")
    whole = (value_of(length) - 1) // value_of(split_size) if length else 0
    last = length - whole * split_size
    require(not length or 0 < last <= split_size, "this only guards the number of pieces")
    return _split_with_sizes(trace, x, [*[split_size] * whole, last], dim)


@view_op("unbind.int")
def _unbind(trace: Trace, x: Tensor, dim: int = 0) -> list[Tensor]:
    count = x.shape[dim]
    parts = _split_with_sizes(trace, x, [1] * count, dim) if count else []
    return [_squeeze(trace, part, dim) for part in parts]
