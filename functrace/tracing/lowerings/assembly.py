"""Joining, padding and rearranging, at positions known while tracing."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from functrace import primitives as p
from functrace.ir import Atom, TensorType, zeros
from functrace.ir.promotion import join
from functrace.ir.sizes import is_same, maximum, minimum
from functrace.ir.strides import contiguous_strides, reshaped_strides
from functrace.ir.types import require
from functrace.tracing.lowerings.copies import common_format, like_first, strides_like
from functrace.tracing.lowerings.creation import filled
from functrace.tracing.lowerings.operands import Value, axes_of, axis_of
from functrace.tracing.lowerings.registry import Strided, contiguous, lowers
from functrace.tracing.lowerings.shapes import flattened, resized
from functrace.tracing.lowerings.views import slice_of, unsqueezed
from functrace.tracing.trace import Trace


@lowers("cat", layout=common_format, casts_result=True)
def _cat(tensors: Sequence[Atom], dim: int = 0) -> Atom:
    require(len({x.device for x in tensors}) == 1, "cat needs tensors on one device")
    dtype = functools.reduce(join, (x.dtype for x in tensors))
    # A tensor of shape (0,) goes with any other.
    parts = [p.convert(x, dtype) for x in tensors if x.shape != (0,)]
    if not parts:
        return zeros(tensors[0].type.with_dtype(dtype))
    require(parts[0].shape, "zero-dimensional tensors cannot be concatenated")
    return p.concat(parts, axis_of(dim, parts[0].ndim))


@lowers("stack", takes_tensors=True, casts_result=True)
def _stack(trace: Trace, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    layouts = [trace.alias(x).layout for x in tensors]
    shape = layouts[0].shape
    require(all(x.shape == shape for x in layouts), "stack expects each tensor to be equal size")
    axis = axis_of(dim, len(shape) + 1)
    parts = [unsqueezed(layout, axis) for layout in layouts]
    result = _cat([p.reshape(trace.read(x), parts[0].shape) for x in tensors], axis)
    # Eager joins the tensors as they are and views the result, unless the new axis is the last.
    joined = resized(shape, axis, len(tensors) * shape[axis]) if axis < len(shape) else result.shape
    strides = common_format(joined, layouts if axis < len(shape) else parts)
    requires_grad = any(x.requires_grad for x in tensors)
    return trace.wrap(result, reshaped_strides(joined, strides, result.shape), requires_grad)


def _padded_axes(x: Atom, pad: Sequence[int]) -> list[tuple[int, int, int]]:
    """(axis, before, after) for each pair of `pad`, which starts from the last axis."""
    require(len(pad) % 2 == 0 and len(pad) <= 2 * x.ndim, "bad padding {} for {}", pad, x.type)
    return [(x.ndim - 1 - i // 2, pad[i], pad[i + 1]) for i in range(0, len(pad), 2)]


@lowers("constant_pad_nd", takes_tensors=True, takes_floats=True)
def _constant_pad_nd(trace: Trace, x: Tensor, pad: Sequence[int], value: Value = 0) -> Tensor:
    layout, result = trace.alias(x).layout, _constant_pad(trace.read(x), pad, value)
    is_plain = layout.strides == contiguous_strides(layout.shape) and x.ndim < 4  # either way gives the same
    if is_plain or any(size > 0 for size in pad):
        return trace.wrap(result, common_format(result.shape, [layout]), x.requires_grad)
    return trace.wrap(result, strides_like(layout._replace(shape=result.shape)), x.requires_grad)


def _constant_pad(x: Atom, pad: Sequence[int], value: Value = 0) -> Atom:
    for axis, before, after in _padded_axes(x, pad):
        cut_before, cut_after = (0 if size >= 0 else -size for size in (before, after))
        x = p.slice(x, axis, cut_before, x.shape[axis] - cut_before - cut_after)
        left, right = (
            [filled(value, x.type.with_shape(resized(x.shape, axis, size)))] if not is_same(size, 0) else []
            for size in (before + cut_before, after + cut_after)
        )
        x = p.concat([*left, x, *right], axis)
    return x


def _reflected(x: Atom, axis: int, before: int, after: int) -> list[Atom]:
    size = x.shape[axis]
    require(before < size and after < size, "padding must be less than the padded dimension")
    left, right = p.slice(x, axis, 1, before), p.slice(x, axis, size - 1 - after, after)
    return [p.flip(left, [axis]), x, p.flip(right, [axis])]


def _replicated(x: Atom, axis: int, before: int, after: int) -> list[Atom]:
    def edge(position: int, count: int) -> Atom:
        return p.broadcast_to(p.slice(x, axis, position, 1), resized(x.shape, axis, count))

    return [edge(0, before), x, edge(x.shape[axis] - 1, after)]


def _edge_pad(extend: Callable[..., list[Atom]], rank: int, x: Atom, pad: Sequence[int]) -> Atom:
    require(len(pad) == 2 * rank and x.ndim - rank in (1, 2), "bad padding {} for {}", pad, x.type)
    require(all(x.shape[-rank - 1 :]) and x.dtype != torch.bool, "cannot pad {}", x.type)
    axes = _padded_axes(x, pad)
    sizes = [x.shape[axis] + before + after for axis, before, after in axes]
    require(any(size > 0 for size in sizes), "the padded size is too small")
    for (axis, before, after), size in zip(axes, sizes, strict=True):
        parts = extend(x, axis, max(before, 0), max(after, 0))
        x = p.slice(p.concat([part for part in parts if part.shape[axis]], axis), axis, max(-before, 0), size)
    return x


for _rank in (1, 2, 3):
    for _name, _extend in (("reflection", _reflected), ("replication", _replicated)):
        lowers(
            f"{_name}_pad{_rank}d", layout=common_format if _rank > 1 else contiguous, cuda_layout=contiguous
        )(functools.partial(_edge_pad, _extend, _rank))


@lowers("flip", layout=like_first)
def _flip(x: Atom, dims: Sequence[int]) -> Atom:
    return p.flip(x, axes_of(dims, x.ndim) if dims else ())


@lowers("rot90", takes_tensors=True)
def _rot90(trace: Trace, x: Tensor, k: int = 1, dims: Sequence[int] = (0, 1)) -> Tensor:
    first, second = (axis_of(dim, x.ndim) for dim in dims)
    require(first != second, "expected rotation dims to be different")
    flipped = p.flip(trace.read(x), [(), (second,), (first, second), (first,)][k % 4])
    strides = strides_like(trace.alias(x).layout, None if k % 4 else torch.contiguous_format)
    order = [first + second - axis if k % 2 and axis in (first, second) else axis for axis in range(x.ndim)]
    return trace.wrap(p.permute(flipped, order), tuple(strides[axis] for axis in order), x.requires_grad)


@lowers("roll", layout=common_format, cuda_layout=contiguous)
def _roll(x: Atom, shifts: Sequence[int], dims: Sequence[int] = ()) -> Atom | Strided:
    if dims:
        return _rolled(x, shifts, dims)
    flat = _rolled(flattened(x), shifts, [0])
    return Strided(p.reshape(flat, x.shape), contiguous_strides(x.shape))


def _rolled(x: Atom, shifts: Sequence[int], dims: Sequence[int]) -> Atom:
    require(len(shifts) == len(dims) and x.shape, "shifts and dimensions must align")
    for shift, dim in zip(shifts, dims, strict=True):
        if x.type.numel:
            axis = axis_of(dim, x.ndim)
            size = x.shape[axis]
            moved = shift if 0 <= shift <= size else shift + size if -size <= shift < 0 else shift % size
            if not (is_same(moved, 0) or is_same(moved, size)):
                x = p.concat(p.split(x, axis, (size - moved, moved))[::-1], axis)
    return x


@lowers("repeat")
def _repeat(x: Atom, repeats: Sequence[int]) -> Atom:
    require(len(repeats) >= x.ndim and min(repeats, default=0) >= 0, "cannot repeat {} {}", x.type, repeats)
    pairs = list(zip(repeats, (1,) * (len(repeats) - x.ndim) + x.shape, strict=True))
    tiled = tuple(size for pair in pairs for size in pair)
    copies = p.broadcast_in_dim(x, tiled, range(len(tiled) - 2 * x.ndim + 1, len(tiled), 2))
    return p.reshape(copies, map(math.prod, pairs))


def _above_diagonal(x: Atom, diagonal: int) -> Atom:
    """How far each element of the last two dimensions lies above the given diagonal."""
    require(x.ndim >= 2, "input tensor must have at least 2 dimensions")
    rows, columns = (p.positions(x.type, axis) for axis in (x.ndim - 2, x.ndim - 1))
    return columns - rows - maximum(-x.shape[-2], minimum(diagonal, x.shape[-1]))


@lowers("tril")
def _tril(x: Atom, diagonal: int = 0) -> Atom:
    return p.where(_above_diagonal(x, diagonal) <= 0, x, 0)


@lowers("triu")
def _triu(x: Atom, diagonal: int = 0) -> Atom:
    return p.where(_above_diagonal(x, diagonal) >= 0, x, 0)


@lowers("diag_embed")
def _diag_embed(x: Atom, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Atom:
    row, column = axis_of(dim1, x.ndim + 1), axis_of(dim2, x.ndim + 1)
    require(x.shape and row != column, "diagonal dimensions cannot be identical")
    padded = _constant_pad(x, (max(-offset, 0), max(offset, 0)))
    square = p.broadcast_along(padded, (*padded.shape, padded.shape[-1]), [x.ndim])
    matrices = p.where(p.eq(_above_diagonal(square, offset), 0), square, 0)
    others = [axis for axis in range(x.ndim + 1) if axis not in (row, column)]
    return p.permute(matrices, p.inverse_order([*others, row, column]))


@lowers("block_diag")
def _block_diag(tensors: Sequence[Atom]) -> Atom:
    require(all(x.ndim <= 2 for x in tensors), "Input tensors must have 2 or fewer dimensions")
    if not tensors:
        return zeros(TensorType((1, 0), torch.get_default_dtype()))
    blocks = [p.reshape(x, (1,) * (2 - x.ndim) + x.shape) for x in tensors]
    widths = [block.shape[1] for block in blocks]
    return _cat(
        [_constant_pad(block, (sum(widths[:i]), sum(widths[i + 1 :]))) for i, block in enumerate(blocks)]
    )


@lowers("slice_scatter", layout=like_first)
def _slice_scatter(
    x: Atom, source: Atom, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Atom:
    axis = axis_of(dim, x.ndim)
    cut = slice_of(x.shape, axis, start, end, step)
    require(source.shape == resized(x.shape, axis, cut.size), "src must have the size of the slice")
    return cut.update(x, p.convert(source, x.dtype))


@lowers("select_scatter", layout=like_first)
def _select_scatter(x: Atom, source: Atom, dim: int, index: int) -> Atom:
    axis = axis_of(dim, x.ndim)
    require(source.shape == resized(x.shape, axis), "src must have the size of the slice")
    require(-x.shape[axis] <= index < x.shape[axis], "index {} is out of range for {}", index, x.type)
    start = index + x.shape[axis] if index < 0 else index
    return _slice_scatter(x, p.reshape(source, resized(x.shape, axis, 1)), axis, start, start + 1)
