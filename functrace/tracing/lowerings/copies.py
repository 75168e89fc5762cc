"""Copies, conversions, and reads of a tensor's value."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from functrace import primitives as p
from functrace import torch_internals
from functrace.ir import Atom, Shape
from functrace.ir.promotion import scalar_dtype
from functrace.ir.strides import (
    Strides,
    channel_strides,
    contiguous_strides,
    looks_channels_last,
    preserved_strides,
)
from functrace.ir.types import require
from functrace.tracing.devices import full_device
from functrace.tracing.floats import deferred
from functrace.tracing.lowerings.operands import cast
from functrace.tracing.lowerings.registry import lowers
from functrace.tracing.trace import Trace, current_trace
from functrace.tracing.tracer import Layout


def format_strides(shape: Shape, memory_format: torch.memory_format | None) -> Strides:
    """The strides of a new tensor in `memory_format`."""
    if memory_format in (torch.channels_last, torch.channels_last_3d):
        rank = 4 if memory_format == torch.channels_last else 5
        require(len(shape) == rank, "wrong rank for channels last")
        return channel_strides(shape, channels_last=True)
    return contiguous_strides(shape)


def strides_like(layout: Layout, memory_format: torch.memory_format | None = None) -> Strides:
    """The strides that `empty_like` and `clone` give."""
    shape, strides, _ = layout
    if memory_format not in (None, torch.preserve_format):
        return format_strides(shape, memory_format)
    return preserved_strides(shape, strides)


def like_first(_: Shape, operands: Sequence[Layout]) -> Strides:
    """The layout rule of operators that work on a clone of their first argument."""
    return strides_like(operands[0])


def common_format(shape: Shape, operands: Sequence[Layout]) -> Strides:
    """The layout rule of operators that give channels last when all of their arguments are."""
    is_like = (len(x.shape) == len(shape) and looks_channels_last(x.shape, x.strides) for x in operands)
    return channel_strides(shape, bool(operands) and all(is_like))


@lowers("clone", "lift_fresh_copy", takes_tensors=True)
def _clone(trace: Trace, x: Tensor, memory_format: torch.memory_format | None = None) -> Tensor:
    return trace.wrap(
        p.copy(trace.read(x)), strides_like(trace.alias(x).layout, memory_format), x.requires_grad
    )


@lowers("lift_fresh", takes_tensors=True)
def _lift_fresh(trace: Trace, x: Tensor) -> Tensor:
    """`torch.tensor(data)`. One made from a NumPy array shares its memory, and is captured like any other."""
    with torch_internals.without_torch_function():
        owns_memory = x.untyped_storage().resizable()
    if owns_memory:
        return trace.wrap(trace.constant(x), x.stride())
    return trace.view(x, trace.alias(x).layout)


@lowers("_to_copy", takes_tensors=True)
def _to_copy(
    trace: Trace,
    x: Tensor,
    dtype: torch.dtype | None = None,
    layout: torch.layout | None = None,
    device: torch.device | None = None,
    pin_memory: bool | None = None,
    non_blocking: bool = False,
    memory_format: torch.memory_format | None = None,
) -> Tensor:
    require(layout in (None, torch.strided), "only strided tensors can be traced")
    if not isinstance(x, Tensor):  # torch.vmap converts a Python operand before it meets a 0-dim example
        x = trace.wrap(
            cast(x, {float: torch.float64, complex: torch.complex128}.get(type(x)) or scalar_dtype(type(x)))
        )
    source = trace.read(x)
    value = p.to_device(p.convert(source, dtype or source.dtype), full_device(device or source.device))
    strides = strides_like(trace.alias(x).layout, memory_format)
    return trace.wrap(p.copy(value) if value is source else value, strides, x.requires_grad)


@lowers("copy")
def _copy(x: Atom, source: Atom, non_blocking: bool = False) -> Atom:
    value = cast(source, x.dtype)
    if value.shape or value.device.type != "cpu":
        value = p.to_device(value, x.device)
    return p.broadcast_to(value, x.shape, x.device)


@lowers("item", "_local_scalar_dense")
def _item(x: Atom) -> Any:
    trace = current_trace()
    # torch's parser reads a tensor that is given for a number, as in `alpha=rate`.
    if trace.pending_floats is not None and (number := deferred(x)) is not None:
        return trace.pending_floats.hide(number)
    return trace.item(p.reshape(x, ()))


@lowers("is_nonzero")
def _is_nonzero(x: Atom) -> bool:
    return _item(p.convert(x, torch.bool))


@lowers("is_same_size")
def _is_same_size(x: Atom, other: Atom) -> bool:
    return x.shape == other.shape


@lowers("_assert_async")
def _assert(x: Atom, message: str = "Expected Tensor with single nonzero value, but got zero") -> None:
    holds = p.reshape(p.convert(x, torch.bool), ())
    p.check(holds, holds, RuntimeError, message.replace("{", "{{").replace("}", "}}"))
