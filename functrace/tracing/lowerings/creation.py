"""Factories, and filling."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from functrace import primitives as p
from functrace import torch_internals
from functrace.errors import UnsupportedError
from functrace.ir import Atom, Literal, Number, TensorType, zeros
from functrace.ir.origin import located
from functrace.ir.promotion import scalar_dtype
from functrace.ir.sizes import Size
from functrace.ir.strides import is_dense
from functrace.ir.types import FLOAT, INTEGER, require
from functrace.tracing.aliasing.steps import Slice
from functrace.tracing.devices import full_device, usable
from functrace.tracing.floats import FloatTracer
from functrace.tracing.lowerings.copies import format_strides, like_first, strides_like
from functrace.tracing.lowerings.operands import Value, cast, checked_cast
from functrace.tracing.lowerings.registry import Strided, lowers
from functrace.tracing.trace import Trace, current_trace
from functrace.tracing.tracer import Layout, type_of


def new_type(
    size: Sequence[int],
    dtype: torch.dtype | None = None,
    layout: torch.layout | None = None,
    device: torch.device | None = None,
    pin_memory: bool | None = None,
) -> TensorType:
    """The type that a factory's arguments describe."""
    if layout not in (None, torch.strided):
        raise UnsupportedError(located(f"functrace makes dense tensors only, not {layout} ones."))
    require(all(each >= 0 for each in size), "Trying to create tensor with negative dimension: {}", size)
    return TensorType(tuple(size), dtype or torch.get_default_dtype(), full_device(device))


def type_like(
    x: Tensor,
    size: Sequence[int],
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    **options: Any,
) -> TensorType:
    """`new_type` for the `_like` and `new_` factories, whose defaults come from `x`."""
    own = type_of(x)
    return new_type(size, dtype or own.dtype, device=device or own.device, **options)


@functools.lru_cache(maxsize=256, typed=True)
def _check_fits(value: Number, dtype: torch.dtype, count: int) -> None:
    """Which numbers overflow is torch's to say. It is laxer when it fills a single element."""
    with torch_internals.untraced():
        torch.empty(count, dtype=dtype, device="cpu").fill_(value)


def filled(value: Value, type: TensorType) -> Atom:
    """`value` over the whole of `type`. Unlike arithmetic, filling refuses a number that overflows."""
    if isinstance(value, FloatTracer | Size):
        return p.broadcast_to(checked_cast(value, type.dtype), type.shape, type.device)
    if not isinstance(value, Atom):
        try:
            _check_fits(value, type.dtype, 2)
        except RuntimeError:  # only now does the size matter
            _check_fits(value, type.dtype, 2 if type.numel > 1 else int(type.numel))
    return p.broadcast_to(cast(value, type.dtype), type.shape, type.device)


def _uniform_factories(name: str, value: int) -> None:
    @lowers(name, dtype_from_out=True)
    def plain(size: Sequence[int], memory_format: Any = None, **options: Any) -> Strided:
        type = new_type(size, **options)
        return Strided(Literal(value, type), format_strides(type.shape, memory_format))

    @lowers(f"{name}_like", takes_tensors=True)
    def like(trace: Trace, x: Tensor, memory_format: Any = None, **options: Any) -> Tensor:
        layout = trace.alias(x).layout
        type = type_like(x, layout.shape, **options)
        return trace.wrap(Literal(value, type), strides_like(layout, memory_format))

    @lowers(f"new_{name}", takes_tensors=True)
    def new(trace: Trace, x: Tensor, size: Sequence[int], **options: Any) -> Tensor:
        return trace.wrap(Literal(value, type_like(x, size, **options)))


for _name, _value in (("empty", 0), ("zeros", 0), ("ones", 1)):
    _uniform_factories(_name, _value)


@lowers("full", dtype_from_out=True, takes_floats=True)
def _full(size: Sequence[int], value: Value, dtype: torch.dtype | None = None, **options: Any) -> Atom:
    return filled(value, new_type(size, dtype or scalar_dtype(value.__class__), **options))


@lowers("full_like", takes_tensors=True, takes_floats=True)
def _full_like(trace: Trace, x: Tensor, value: Value, memory_format: Any = None, **options: Any) -> Tensor:
    layout = trace.alias(x).layout
    type = type_like(x, layout.shape, **options)
    return trace.wrap(filled(value, type), strides_like(layout, memory_format))


@lowers("new_full", takes_tensors=True, takes_floats=True)
def _new_full(trace: Trace, x: Tensor, size: Sequence[int], value: Value, **options: Any) -> Tensor:
    return trace.wrap(filled(value, type_like(x, size, **options)))


@lowers("scalar_tensor", takes_floats=True)
def _scalar_tensor(value: Value, **options: Any) -> Atom:
    return filled(value, new_type((), **options))


@lowers("empty_strided")
def _empty_strided(size: Sequence[int], stride: Sequence[int], **options: Any) -> Strided:
    require(len(size) == len(stride) and min(stride, default=0) >= 0, "bad strides {} for {}", stride, size)
    return Strided(zeros(new_type(size, **options)), tuple(stride))


@lowers("new_empty_strided", takes_tensors=True)
def _new_empty_strided(
    trace: Trace, x: Tensor, size: Sequence[int], stride: Sequence[int], **options: Any
) -> Tensor:
    type = type_like(x, size, **options)
    return trace.wrap(*_empty_strided(size, stride, dtype=type.dtype, device=type.device))


def filled_like(value: Value, x: Atom) -> Atom:
    """A number or a 0-dim tensor of any dtype and device, with the whole type of `x`."""
    if isinstance(value, Atom):
        require(not value.shape, "only a 0-dimension value tensor can fill, not {}", value.type)
        value = value if value.device.type == "cpu" else p.to_device(value, x.device)
    return filled(value, x.type)


@lowers("fill", layout=like_first, takes_floats=True)
def _fill(x: Atom, value: Value) -> Atom:
    return filled_like(value, x)


@lowers("fill_", takes_tensors=True)
def _fill_in_place(trace: Trace, x: Tensor, value: Any) -> Tensor:
    """Unlike other writes, this one is allowed where several elements share a location."""
    shape, strides, offset = trace.alias(x).layout
    cuts = [Slice(axis, 0, 1) for axis, size in enumerate(shape) if size > 1 and not strides[axis]]
    distinct = tuple(size if stride else min(size, 1) for size, stride in zip(shape, strides, strict=True))
    # An expanded input has no smaller tensor behind it in the trace, so it is left to be refused.
    is_input = not is_dense(*trace.alias(x).storage.layout[:2])
    target = trace.view(x, Layout(distinct, strides, offset), *cuts) if cuts and not is_input else x
    is_tensor = isinstance(value, Tensor)
    contents = filled_like(trace.read(value) if is_tensor else value, trace.read(target))
    trace.write(target, contents, is_tensor and value.requires_grad)
    return x


@lowers("zero_", takes_tensors=True)
def _zero(trace: Trace, x: Tensor) -> Tensor:
    return _fill_in_place(trace, x, Literal(0, TensorType((), x.dtype)))


def _computed_now(factory: Callable[..., Tensor], *args: Any, **options: Any) -> Atom:
    """A factory's own result as a constant, where a formula of ours would round differently."""
    trace = current_trace()
    numbers = [trace.item(_zero_dim(arg)) if isinstance(arg, Atom) else arg for arg in args]
    device = full_device(options.pop("device", None))
    with torch_internals.untraced():
        tensor = factory(*numbers, **options, device=usable(device))
    return p.to_device(trace.constant(tensor), device)


def _zero_dim(x: Atom) -> Atom:
    require(not x.shape, "expected a 0-dimensional tensor, got {}", x.type)
    return x


for _name in ("linspace", "logspace"):
    lowers(_name, dtype_from_out=True)(functools.partial(_computed_now, getattr(torch, _name)))
for _name in ("tril_indices", "triu_indices"):
    lowers(_name)(functools.partial(_computed_now, getattr(torch, _name)))


@lowers("arange", dtype_from_out=True)
def _arange(*bounds: Any, dtype: torch.dtype | None = None, **options: Any) -> Atom:
    whole = all(type(bound) in (int, Size) for bound in bounds)
    if not whole or dtype not in (None, *INTEGER, *FLOAT):
        return _computed_now(torch.arange, *bounds, dtype=dtype, **options)
    start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    require((stop - start) * step >= 0, "the bounds are inconsistent with the step's sign")
    shape, dtype, device = new_type([-((start - stop) // step)], dtype or torch.int64, **options)
    values = p.iota(shape, 0, device)
    if step != 1:
        values = values * filled(step, values.type)
    if type(start) is Size or start:
        values = values + filled(start, values.type)
    return p.convert(values, dtype)


@lowers("eye", dtype_from_out=True)
def _eye(n: int, m: int | None = None, **options: Any) -> Atom:
    shape, dtype, device = new_type((n, n if m is None else m), **options)
    return p.convert(p.eq(p.iota(shape, 0, device), p.iota(shape, 1, device)), dtype)
