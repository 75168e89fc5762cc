"""The named operators that read or write at positions held in a tensor."""

from __future__ import annotations

import math

import torch

from functrace import primitives as p
from functrace.ir import Atom, Literal, TensorType, zeros
from functrace.ir.strides import contiguous_strides
from functrace.ir.types import FLOAT, HALF, INEXACT, require
from functrace.tracing.gradient_flow import is_differentiated
from functrace.tracing.lowerings.copies import like_first
from functrace.tracing.lowerings.creation import filled, filled_like
from functrace.tracing.lowerings.operands import Value, axis_of, cast_like, checked_cast, widened
from functrace.tracing.lowerings.registry import lowers
from functrace.tracing.lowerings.shapes import at_least_1d, flattened, resized
from functrace.tracing.trace import Trace, current_trace

_INDEX_DTYPES = (torch.int32, torch.int64)


def _checked(index: Atom, x: Atom, axis: int, error: type[Exception], wrap: bool = False) -> Atom:
    """`index` as positions along an axis of `x`."""
    require(index.dtype in _INDEX_DTYPES and index.device == x.device, "cannot index by {}", index.type)
    message = f"index {{}} is out of bounds for dimension {axis} with size {{size}}"
    return p.check_index(index, x.shape[axis], wrap, error, message)


def _vector(index: Atom) -> Atom:
    require(index.ndim <= 1, "the index must be a vector, not {}", index.type)
    return at_least_1d(index)


def _counts(index: Atom, size: int) -> Atom:
    return p.add_along(zeros(index.type.with_shape((size,))), Literal(1, index.type), index, 0)


def _note_sparse(is_sparse: bool, x: Atom, use: str) -> None:
    trace = current_trace()
    if is_sparse and torch.is_grad_enabled() and is_differentiated(trace, x):
        for each in trace.lineage():
            each.training.sparse_use = use


@lowers("embedding")
def _embedding(
    weight: Atom, index: Atom, padding_idx: int = -1, scale_grad_by_freq: bool = False, sparse: bool = False
) -> Atom:
    require(weight.ndim == 2, "'weight' must be 2-D")
    _note_sparse(sparse, weight, "an embedding with sparse=True")
    index = _checked(index, weight, 0, IndexError)
    # When it scales, eager's kernel sums in float32 however few the rows are. So does the gradient of a gather.
    has_kernel = weight.device.type == "cuda" and weight.dtype in (
        FLOAT - HALF if scale_grad_by_freq else FLOAT
    )
    rows = (p.embedding if has_kernel else p.gather)(weight, index)
    if weight.dtype not in INEXACT or (padding_idx < 0 and not scale_grad_by_freq):
        return rows
    # Both options change the gradient alone: eager's forward mode knows nothing of them.
    counted = rows
    if scale_grad_by_freq:
        counts = _counts(flattened(index), weight.shape[0])
        wide = widened(rows)
        times = p.broadcast_along(p.convert(p.gather(counts, index), wide.dtype), rows.shape, [index.ndim])
        counted = p.convert(wide / times, rows.dtype)
    if padding_idx >= 0:
        counted = p.where(p.broadcast_along(p.eq(index, padding_idx), rows.shape, [index.ndim]), 0, counted)
    return p.reroute(rows, counted, reverse_only=True)


@lowers("embedding_renorm")
def _embedding_renorm(weight: Atom, index: Atom, max_norm: float, norm_type: float) -> Atom:
    if not 0 < norm_type < math.inf:
        return NotImplemented
    require(weight.ndim == 2, "'weight' must be 2-D")
    index = _checked(flattened(index), weight, 0, IndexError, wrap=True)
    rows = widened(p.gather(weight, index))
    norms = p.power(p.sum(p.power(p.abs(rows), norm_type), [1]), 1 / norm_type)
    limit = cast_like(max_norm, norms)
    scales = p.broadcast_along(p.where(norms > limit, limit / (norms + 1e-7), 1), rows.shape, [1])
    return p.scatter(weight, p.convert(rows * scales, weight.dtype), index)


@lowers("one_hot")
def _one_hot(x: Atom, num_classes: int = -1) -> Atom:
    require(x.dtype == torch.int64, "one_hot is only applicable to index tensor of type LongTensor.")
    if num_classes == -1:
        num_classes = current_trace().item(p.max(x, range(x.ndim))) + 1
    require(num_classes > 0, "one_hot needs a positive number of classes")
    message = f"Class values must be non-negative and smaller than num_classes={num_classes}, but got {{}}"
    index = p.check_index(x, num_classes, False, RuntimeError, message)
    return p.place(Literal(1, x.type), index, axis=x.ndim, size=num_classes)


@lowers("index_select")
def _index_select(x: Atom, dim: int, index: Atom) -> Atom:
    axis, rows = axis_of(dim, x.ndim), at_least_1d(x)
    # Eager's CPU kernel has two paths, which report a bad index with different classes.
    error = RuntimeError if axis == 1 else IndexError
    result = p.select_along(rows, _checked(_vector(index), rows, axis, error), axis)
    return result if x.shape else p.reshape(result, ())


def _write_along(adds: bool, x: Atom, updates: Atom, index: Atom, axis: int) -> Atom:
    return (
        p.add_along(x, updates, index, axis) if adds else p.scatter_along(p.scatter, x, updates, index, axis)
    )


def _write_rows(
    adds: bool,
    x: Atom,
    dim: int,
    index: Atom,
    source: Atom,
    error: type[Exception],
    wrap: bool = False,
) -> Atom:
    axis, rows, index = axis_of(dim, x.ndim), at_least_1d(x), _vector(index)
    index = _checked(index, rows, axis, error, wrap)
    return p.reshape(_write_along(adds, rows, at_least_1d(source), index, axis), x.shape)


@lowers("index_add", takes_floats=True)
def _index_add(x: Atom, dim: int, index: Atom, source: Atom, alpha: Value = 1) -> Atom:
    require(source.ndim == x.ndim, "source tensor shape must match self tensor shape")
    is_plain = type(alpha) is int and alpha == 1
    if not is_plain:
        source = source * cast_like(checked_cast(alpha, source.dtype), source)
    # Eager hands the first and last of several dimensions to scatter_add, and reports as that does.
    axis = axis_of(dim, x.ndim)
    scatters = x.ndim > 1 and axis in (0, x.ndim - 1) and index.dtype == torch.int64 and is_plain
    return _write_rows(True, x, dim, index, source, RuntimeError if scatters else IndexError)


@lowers("index_copy")
def _index_copy(x: Atom, dim: int, index: Atom, source: Atom) -> Atom:
    require(index.dtype == torch.int64, "Expected a long tensor for index")
    require(at_least_1d(source).ndim == at_least_1d(x).ndim, "source and destination differ in dimensions")
    return _write_rows(False, x, dim, index, source, IndexError)


@lowers("index_fill", layout=like_first, takes_floats=True)
def _index_fill(x: Atom, dim: int, index: Atom, value: Value) -> Atom:
    require(index.dtype == torch.int64, "Expected dtype int64 for index")
    axis, rows = axis_of(dim, x.ndim), at_least_1d(x)
    index = _checked(_vector(index), rows, axis, IndexError, wrap=True)
    # Through a mask, so that a repeated index counts once in the gradient of `value`.
    none = zeros(TensorType((rows.shape[axis],), torch.bool, x.device))
    mask = p.scatter(none, Literal(True, index.type.with_dtype(torch.bool)), index)
    return p.where(p.reshape(p.broadcast_in_dim(mask, rows.shape, [axis]), x.shape), filled_like(value, x), x)


def _corner(x: Atom, index: Atom, but: int | None = None) -> Atom:
    """The part of `x` that `index` spans, on every axis but one."""
    require(x.ndim == index.ndim, "Index tensor must have the same number of dimensions as the other tensors")
    for axis, size in enumerate(index.shape):
        x = x if axis == but else p.slice(x, axis, 0, size)
    return x


def _repeated_vector(trace: Trace, x: torch.Tensor, dim: int, index: torch.Tensor) -> Atom | None:
    """The checked vector, if `index` expands one to whole slices of `x`. A kernel would store it expanded."""
    value, (shape, strides, _) = trace.read(x), trace.alias(index).layout
    axis = axis_of(dim, value.ndim)
    if not 1 < len(shape) == value.ndim or 0 in shape:
        return None
    if shape[axis] == 1 or shape != resized(value.shape, axis, shape[axis]):
        return None
    vector = trace.read(index)
    for other, (size, stride) in enumerate(zip(shape, strides, strict=True)):
        if other != axis and size > 1 and stride:
            return None
        vector = vector if other == axis else p.slice(vector, other, 0, 1)
    return _checked(flattened(vector), value, axis, RuntimeError)


@lowers("gather", takes_tensors=True)
def _gather_tensors(
    trace: Trace, x: torch.Tensor, dim: int, index: torch.Tensor, sparse_grad: bool = False
) -> torch.Tensor:
    value = trace.read(x)
    _note_sparse(sparse_grad, value, "gather with sparse_grad=True")
    if vector := _repeated_vector(trace, x, dim, index):
        result = p.select_along(value, vector, axis_of(dim, value.ndim))
    else:
        result = _gather(value, dim, trace.read(index))
    return trace.wrap(result, contiguous_strides(result.shape), x.requires_grad)


def _gather(x: Atom, dim: int, index: Atom) -> Atom:
    axis, shape = axis_of(dim, x.ndim), index.shape
    if not index.type.numel:
        return zeros(x.type.with_shape(shape))
    x, index = at_least_1d(x), at_least_1d(index)
    x, index = _corner(x, index, but=axis), _checked(index, x, axis, RuntimeError)
    if index.shape[axis] == 1:
        return p.reshape(p.pick(x, p.reshape(index, resized(index.shape, axis)), axis=axis), shape)
    return p.select_along(x, index, axis)


def _scatter_along(adds: bool, x: Atom, dim: int, index: Atom, source: Value) -> Atom:
    axis, rows, index = axis_of(dim, x.ndim), at_least_1d(x), at_least_1d(index)
    require(not isinstance(source, Atom) or source.dtype == x.dtype, "self and src must have one dtype")
    if not index.type.numel:
        return x
    _corner(rows, index, but=axis)
    if isinstance(source, Atom):
        updates = _corner(at_least_1d(source), index)
    else:
        updates = filled(source, x.type.with_shape(index.shape))
    index = _checked(index, rows, axis, RuntimeError)
    if not adds and index.shape == resized(rows.shape, axis, 1):
        # One element to a row, as in a one-hot encoding: a comparison fuses, where a scatter does not.
        hits = p.eq(p.iota(rows.shape, axis, x.device), p.broadcast_to(index, rows.shape))
        return p.reshape(p.where(hits, p.broadcast_to(updates, rows.shape), rows), x.shape)
    return p.reshape(_write_along(adds, rows, updates, index, axis), x.shape)


@lowers("scatter", takes_floats=True)
def _scatter(x: Atom, dim: int, index: Atom, source: Value, reduce: str | None = None) -> Atom:
    if reduce == "multiply":
        return NotImplemented
    require(reduce in (None, "add"), "reduce argument must be either add or multiply")
    return _scatter_along(reduce == "add", x, dim, index, source)


def _scatter_add(x: Atom, dim: int, index: Atom, source: Atom) -> Atom:
    return _scatter_along(True, x, dim, index, source)


@lowers("scatter_add", takes_tensors=True)
def _scatter_add_tensors(
    trace: Trace, x: torch.Tensor, dim: int, index: torch.Tensor, source: torch.Tensor
) -> torch.Tensor:
    value, positions, updates = map(trace.read, (x, index, source))
    if vector := _repeated_vector(trace, x, dim, index):
        result = p.add_along(value, _corner(updates, positions), vector, axis_of(dim, value.ndim))
    else:
        result = _scatter_add(value, dim, positions, updates)
    return trace.wrap(result, contiguous_strides(result.shape), x.requires_grad or source.requires_grad)


def _scatter_extremum(
    largest: bool, x: Atom, dim: int, index: Atom, source: Atom, include_self: bool
) -> Atom:
    axis, rows, index = axis_of(dim, x.ndim), at_least_1d(x), at_least_1d(index)
    _corner(rows, index, but=axis)
    updates, index = _corner(at_least_1d(source), index), _checked(index, rows, axis, RuntimeError)
    places = p.coordinates_along(index, axis)
    if not include_self:
        # In eager's gradient, an element that is left out still counts as a tie.
        neutral = Literal((p.lowest if largest else p.highest)(x.dtype), updates.type)
        start = p.scatter(rows, neutral, *places)
    else:
        start = rows
    result = p.scatter_extremum(p.stop_gradient(start), p.stop_gradient(updates), *places, largest=largest)
    if x.dtype not in INEXACT:
        return p.reshape(result, x.shape)
    own, given = p.eq(rows, result), p.eq(updates, p.select_along(result, index, axis))
    start, updates = widened(start), widened(updates)
    ties = p.add_along(p.convert(own, start.dtype), p.convert(given, start.dtype), index, axis)
    total = p.add_along(p.where(own, start, 0), p.where(given, updates, 0), index, axis)
    shares = p.convert(total / p.maximum(ties, 1), x.dtype)
    return p.reshape(p.reroute(result, shares), x.shape)


@lowers("scatter_reduce")
def _scatter_reduce(
    x: Atom, dim: int, index: Atom, source: Atom, reduce: str, include_self: bool = True
) -> Atom:
    if reduce == "prod":
        return NotImplemented
    require(source.dtype == x.dtype, "self and src must have one dtype")
    if reduce in ("amax", "amin", "max", "min"):
        return (
            _scatter_extremum("max" in reduce, x, dim, index, source, include_self) if index.type.numel else x
        )
    require(reduce in ("sum", "mean"), "unknown reduction {}", reduce)
    start = x if include_self else _scatter(x, dim, index, zeros(source.type))
    if reduce == "sum":
        return _scatter_add(start, dim, index, source)
    # In a half type, the total or the count could overflow where their quotient does not.
    start, source = widened(start), widened(source)
    total = _scatter_add(start, dim, index, source)
    counts = _scatter_add(Literal(include_self, start.type), dim, index, Literal(1, source.type))
    counts = p.where(p.eq(counts, 0), 1, counts)
    return p.convert(total / counts, x.dtype) if x.dtype in INEXACT else p.floor_divide(total, counts)


@lowers("take")
def _take(x: Atom, index: Atom) -> Atom:
    require(index.dtype == torch.int64, "Expected a long tensor for index")
    return p.gather(flat := flattened(x), _checked(index, flat, 0, IndexError, wrap=True))


@lowers("put", layout=like_first)
def _put(x: Atom, index: Atom, source: Atom, accumulate: bool = False) -> Atom:
    require(index.dtype == torch.int64, "Expected a long tensor for index")
    require(x.dtype == source.dtype, "cannot put {} into {}", source.dtype, x.dtype)
    return p.reshape(
        _write_rows(accumulate, flattened(x), 0, flattened(index), flattened(source), IndexError, True),
        x.shape,
    )
