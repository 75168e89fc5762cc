"""The views that are more than a slice or a reshape: diagonals, sliding windows, and raw memory."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from functrace import primitives as p
from functrace import torch_internals
from functrace.errors import UnsupportedError
from functrace.ir import Atom, Literal, TensorType, zeros
from functrace.ir.origin import located
from functrace.ir.sizes import maximum, minimum
from functrace.ir.strides import contiguous_strides, is_dense, memory_order, span
from functrace.ir.substitution import settled
from functrace.ir.types import require
from functrace.tracing.aliasing.overlap import Footprint, find_addresses, has_dynamic_offset
from functrace.tracing.aliasing.steps import Detach, Reinterpret, Select
from functrace.tracing.devices import usable
from functrace.tracing.lowerings.copies import format_strides, like_first, strides_like
from functrace.tracing.lowerings.operands import axis_of
from functrace.tracing.lowerings.registry import lowers
from functrace.tracing.lowerings.shapes import flattened, resized
from functrace.tracing.lowerings.views import view_op
from functrace.tracing.trace import Trace
from functrace.tracing.tracer import Alias, Layout, Storage, Tracer, type_of


def _diagonal_of(layout: Layout, offset: int, dim1: int, dim2: int) -> tuple[Layout, Select]:
    shape, strides, start = layout
    rows, columns = axis_of(dim1, len(shape)), axis_of(dim2, len(shape))
    require(rows != columns, "diagonal dimensions cannot be identical")
    others = [axis for axis in range(len(shape)) if axis not in (rows, columns)]
    first_row, first_column = max(-offset, 0), max(offset, 0)
    length = maximum(minimum(shape[rows] - first_row, shape[columns] - first_column), 0)

    def view(x: Atom) -> Atom:
        steps = p.iota((length,), 0, x.device)
        matrices = p.permute(x, (rows, columns, *others))
        return p.move_axis(p.gather(matrices, steps + first_row, steps + first_column), 0, -1)

    diagonal = Layout(
        (*(shape[axis] for axis in others), length),
        (*(strides[axis] for axis in others), strides[rows] + strides[columns]),
        start + (first_row * strides[rows] + first_column * strides[columns] if length else 0),
    )
    return diagonal, Select(
        view, repeats=False, operator=lambda parent: parent.diagonal(*settled((offset, dim1, dim2)))
    )


@view_op("diagonal.default")
def _diagonal(trace: Trace, x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    return trace.view(x, *_diagonal_of(trace.alias(x).layout, offset, dim1, dim2))


@lowers("diagonal_copy")
def _diagonal_copy(x: Atom, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Atom:
    _, step = _diagonal_of(Layout(x.shape, contiguous_strides(x.shape)), offset, dim1, dim2)
    return step.apply(x)


@lowers("diagonal_scatter", layout=like_first)
def _diagonal_scatter(x: Atom, source: Atom, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Atom:
    _, step = _diagonal_of(Layout(x.shape, contiguous_strides(x.shape)), offset, dim1, dim2)
    return step.update(x, p.convert(source, x.dtype))


@view_op("unfold")
def _unfold(trace: Trace, x: Tensor, dim: int, size: int, step: int) -> Tensor:
    shape, strides, offset = trace.alias(x).layout
    axis = axis_of(dim, len(shape))
    require(0 <= size <= (shape[axis] if shape else 1) and step > 0, "bad windows for {}", shape)
    if not shape:
        return trace.view(
            x, Layout((size,), (1,), offset), Select(lambda x: p.broadcast_in_dim(x, (size,), ()))
        )
    windows = ((shape[axis] - size) // step + 1, size)

    def view(x: Atom) -> Atom:
        positions = p.iota(windows, 0, x.device) * step + p.iota(windows, 1, x.device)
        gathered = p.gather(p.move_axis(x, axis, 0), positions)
        return p.move_axis(p.move_axis(gathered, 1, -1), 0, axis)

    new_strides = (*resized(strides, axis, strides[axis] * step), strides[axis])
    unfold = Select(view, size > step, lambda parent: parent.unfold(*settled((axis, size, step))))
    return trace.view(x, Layout((*resized(shape, axis, windows[0]), size), new_strides, offset), unfold)


def _strided_positions(trace: Trace, own: Layout, wanted: Layout, device: torch.device) -> Atom | None:
    """Where the elements of `wanted` lie among those of `own` in memory order, if all of them do."""
    start, type = wanted.offset - own.offset, TensorType(wanted.shape, torch.int64, device)
    if not type.numel:
        return zeros(type)
    if is_dense(own.shape, own.strides):
        end = start + span(wanted.shape, wanted.strides)
        terms = [p.iota(wanted.shape, axis, device) * stride for axis, stride in enumerate(wanted.strides)]
        return sum(terms, Literal(start, type)) if start >= 0 and end <= math.prod(own.shape) else None
    order = memory_order(own.strides)
    shape, strides = (tuple(values[axis] for axis in order) for values in own[:2])
    held = Footprint(None, 0, shape, strides, torch.uint8).addresses()
    present, found = find_addresses(held, Footprint(None, start, *wanted[:2], torch.uint8).addresses())
    if not present.all() or len(np.unique(held)) < len(held):
        return None
    with torch_internals.untraced():
        positions = torch.from_numpy(found.reshape(wanted.shape)).to(usable(device))
    return p.to_device(trace.constant(positions), device)


@view_op("as_strided")
def _as_strided(
    trace: Trace, x: Tensor, size: Sequence[int], stride: Sequence[int], offset: int | None = None
) -> Tensor:
    own = trace.alias(x).layout
    wanted = Layout(tuple(size), tuple(stride), own.offset if offset is None else offset)
    require(len(size) == len(stride) and min(*size, *stride, wanted.offset, 0) == 0, "bad view {}", wanted)
    if offset is not None:
        trace.guard_offset(x)
    is_placed = offset is None or not has_dynamic_offset(x)
    positions = _strided_positions(trace, own, wanted, x.device) if is_placed else None
    if positions is None:
        message = "functrace can trace as_strided only where each address is one element of its input."
        raise UnsupportedError(located(message, advice="Call it on the tensor that owns the memory."))
    order = memory_order(own.strides)
    return trace.view(x, wanted, Select(lambda x: p.gather(flattened(p.permute(x, order)), positions)))


@lowers("as_strided_scatter", takes_tensors=True)
def _as_strided_scatter(
    trace: Trace,
    x: Tensor,
    source: Tensor,
    size: Sequence[int],
    stride: Sequence[int],
    offset: int | None = None,
) -> Tensor:
    """Eager writes to a copy of the whole storage, in which `x` keeps its place."""
    layout = trace.alias(x).layout
    value = p.copy(trace.read(x))
    result = Tracer.over(
        Alias(Storage(trace, value, layout, trace.builder.origin.location), (), layout, value)
    )
    if offset is not None:
        trace.guard_offset(x)
    window = _as_strided(trace, result, size, stride, offset)
    trace.write(window, p.convert(trace.read(source), x.dtype))
    requires_grad = x.requires_grad or source.requires_grad
    return trace.wrap(trace.read(result), strides_like(layout), requires_grad)


@view_op("view.dtype")
def _view_dtype(trace: Trace, x: Tensor, dtype: torch.dtype) -> Tensor:
    shape, strides, offset = layout = trace.alias(x).layout
    old, before, after = x.dtype, x.dtype.itemsize, dtype.itemsize
    require(not x.is_conj() and not x.is_neg(), "cannot reinterpret a lazily conjugated or negated view")
    if before != after:
        scaled = [count * before for count in (*strides[:-1], *shape[-1:], offset)]
        require(strides[-1:] == (1,) and not any(n % after for n in scaled), "cannot view {} so", layout)
        *outer, size, offset = (count // after for count in scaled)
        layout = Layout((*shape[:-1], size), (*outer, 1), offset)
    bits = Reinterpret(
        lambda x: p.bitcast(x, dtype=dtype), lambda x: p.bitcast(x, dtype=old), lambda x: x.view(dtype)
    )
    return trace.view(x, layout, Detach(), bits)


@lowers("resize_", takes_tensors=True)
def _resize(
    trace: Trace, x: Tensor, size: Sequence[int], memory_format: torch.memory_format | None = None
) -> Tensor:
    old, shape = type_of(x), tuple(size)
    require(all(each >= 0 for each in shape) and not x.requires_grad, "cannot resize {} to {}", old, shape)
    if shape == old.shape and memory_format is None:
        return x
    if old.numel or trace.alias(x).steps:
        message = "functrace can only resize a tensor that is empty and not a view."
        raise UnsupportedError(located(message, advice="Use reshape or slicing, or make a new tensor."))
    trace.replace(x, zeros(old.with_shape(shape)), format_strides(shape, memory_format))
    return x
