"""Subscripts that hold 0-dim integer tensors. Eager reads their values; here they stay operands."""

from __future__ import annotations

from typing import Any

import torch

from functrace import primitives as p
from functrace import torch_internals
from functrace.ir import Atom, Literal
from functrace.ir.sizes import Size
from functrace.ir.types import INTEGER
from functrace.tracing.aliasing.steps import Lookup
from functrace.tracing.lowerings.subscripts import checked_subscript, moved_to
from functrace.tracing.trace import Trace, current_trace, is_scalar_operand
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


def _is_traced_slice(item: Any) -> bool:
    return type(item) is slice and _is_scalar_index(item.start) and _is_scalar_index(item.stop)


def _as_sum(trace: Trace, x: Atom) -> dict[Atom | None, int]:
    """An integer as the factor of each value that it is a sum of. None stands for 1."""
    if isinstance(x, Literal):
        return {None: int(x.value.real)}
    if x in trace.sources and is_scalar_operand(number := trace.sources[x]):
        with torch_internals.untraced():
            return {None: int(number)}
    equation = trace.reader.producer(x)
    if equation is None or not all(y.dtype in INTEGER for y in equation.operands):
        return {x: 1}
    primitive = equation.primitive
    if primitive is p.size_p:
        return {None: equation.params["value"]}
    if primitive in (p.copy, p.broadcast_p):
        return _as_sum(trace, equation.operands[0])
    if primitive in (p.add, p.sub, p.mul):
        a, b = (_as_sum(trace, y) for y in equation.operands)
        if primitive is not p.mul:
            return _plus(a, b, 1 if primitive is p.add else -1)
        for factor, other in (a, b), (b, a):
            if set(factor) == {None}:
                return _plus({}, other, factor[None])
    return {x: 1}


def _plus(a: dict[Atom | None, int], b: dict[Atom | None, int], factor: int) -> dict[Atom | None, int]:
    return a | {term: a.get(term, 0) + factor * count for term, count in b.items()}


def _first_position(trace: Trace, start: Atom, size: int, length: int, last_negative: int) -> Atom | None:
    """A call under `jit` checks what this reads, so the usual case takes few equations."""
    start = p.convert(start, torch.int64)
    from_start = (start >= 0) & (start <= size - length)
    from_end = (start >= -size) & (start <= last_negative)
    if not trace.has_single_values and trace.reader.varies(start):
        message = "In a loop or under vmap a slice has one length, but the one from {} does not fit."
        start = p.check(start, from_start | from_end, IndexError, message)
        return p.where(start < 0, start + size, start)
    return start if trace.item(from_start) else start + size if trace.item(from_end) else None


def _window(
    tensor: torch.Tensor, axis: int, start: Atom, length: int, last_negative: int
) -> torch.Tensor | None:
    """`length` positions from `start`, or None if eager has to take a shorter slice or raise."""
    trace = current_trace()
    shape, strides, offset = trace.alias(tensor).layout
    # In a narrow dtype, the slice's end could wrap.
    is_possible = 0 < length <= shape[axis] and (
        start.dtype == torch.int64 or shape[axis] <= torch.iinfo(start.dtype).max
    )
    first = _first_position(trace, start, shape[axis], length, last_negative) if is_possible else None
    if first is None:
        return None
    layout = Layout((*shape[:axis], length, *shape[axis + 1 :]), strides, offset)
    return trace.view(tensor, layout, Lookup(axis, moved_to(first, (), trace.read(tensor).device), length))


def _slice(tensor: torch.Tensor, axis: int, item: slice) -> torch.Tensor | None:
    """The span of a slice whose bounds differ by a number, as in `x[i : i + 3]`."""
    trace = current_trace()
    trace.mark()
    start, stop = trace.read(item.start), trace.read(item.stop)
    difference = _plus(_as_sum(trace, stop), _as_sum(trace, start), -1)
    length = difference.pop(None, 0)
    # A slice from the end that stops at 0 is empty.
    return None if any(difference.values()) else _window(tensor, axis, start, length, -length - 1)


def narrowed(tensor: torch.Tensor, dim: Any, start: Any, length: Any) -> torch.Tensor | None:
    if not (_is_scalar_index(start) and type(dim) is int and type(length) in (int, Size)):
        return None
    trace = current_trace()
    trace.mark()
    return (
        _window(tensor, dim % tensor.ndim, trace.read(start), length, -length)
        if -tensor.ndim <= dim < tensor.ndim
        else None
    )


def apply_scalar_indices(tensor: torch.Tensor, subscript: Any) -> tuple[torch.Tensor, Any]:
    """The view of `tensor` that the subscript's 0-dim tensors select, and the rest of the subscript."""
    items = list(subscript) if type(subscript) is tuple else [subscript]
    if not any(_is_scalar_index(item) or _is_traced_slice(item) for item in items):
        return tensor, subscript
    covered = [count for count in map(_axes_covered, items) if count is not None]
    ellipses = [position for position, item in enumerate(items) if item is ...]
    spare = tensor.ndim - sum(covered)
    if len(covered) < len(items) or len(ellipses) > 1 or spare < 0:
        return tensor, subscript
    for position in ellipses:
        covered[position] = spare
    for position in reversed(range(len(items))):
        item, axis = items[position], sum(covered[:position])
        if _is_scalar_index(item) and tensor.numel():
            tensor = _look_up(tensor, axis, items.pop(position))
        elif _is_traced_slice(item) and (window := _slice(tensor, axis, item)) is not None:
            tensor, items[position] = window, slice(None, None, item.step)
    return tensor, tuple(items)
