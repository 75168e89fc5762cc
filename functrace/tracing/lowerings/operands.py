"""Making promotion and broadcasting explicit."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch

from functrace import primitives as p
from functrace.ir import CPU, Atom, Number, Shape, TensorType
from functrace.ir.promotion import Kind, Operand, compute_dtype, join, operator_dtypes
from functrace.ir.sizes import are_same, cached
from functrace.ir.types import BOOL, COMPLEX, INEXACT, INTEGER, require
from functrace.tracing.floats import FloatTracer
from functrace.tracing.trace import current_trace

# What an operator accepts where its schema says Tensor or Scalar.
Value = Atom | Number | FloatTracer


def operand_type(value: Value) -> Operand:
    return value.type if isinstance(value, Atom) else value.__class__


def cast(value: Value, dtype: torch.dtype) -> Atom:
    """`value` in `dtype`. A Python number becomes a run-time operand, so a new one needs no new kernel."""
    if isinstance(value, Atom):
        return p.convert(value, dtype)
    if isinstance(value, FloatTracer):
        return p.convert(value.atom(), dtype)
    return current_trace().scalar(value, dtype)


def _limits(dtype: torch.dtype, from_integer: bool) -> tuple[float, float]:
    """The numbers that torch agrees to convert to `dtype`. A negative integer may wrap into uint8."""
    info = torch.iinfo(dtype) if dtype in INTEGER else torch.finfo(dtype)
    return -info.max if from_integer and dtype == torch.uint8 else info.min, info.max


def _fits(value: Number, dtype: torch.dtype) -> bool:
    if isinstance(value, complex):
        return _fits(value.real, dtype) and (_fits(value.imag, dtype) if dtype in COMPLEX else not value.imag)
    low, high = _limits(dtype, isinstance(value, int))
    return low <= value <= high or (dtype in INEXACT and not math.isfinite(value))


def checked_cast(value: Value, dtype: torch.dtype) -> Atom:
    """`cast` for arguments such as `alpha=`, which torch refuses if they overflow `dtype`.

    A value that is known only at run time is checked then.
    """
    message = f"value cannot be converted to type {dtype} without overflow"
    if dtype in BOOL:
        return cast(value, dtype)
    if not isinstance(value, Atom | FloatTracer):
        require(_fits(value, dtype), message)
        return cast(value, dtype)
    x = value if isinstance(value, Atom) else value.atom()
    if x.dtype in COMPLEX and dtype not in COMPLEX:
        x = p.check(p.real(x), p.eq(p.imag(x), 0), RuntimeError, message)
    may_overflow = (
        dtype in INTEGER or dtype == torch.float16 or (x.dtype == torch.float64 and dtype not in COMPLEX)
    )
    if may_overflow and join(x.dtype, dtype) != dtype:
        low, high = _limits(dtype, x.dtype in INTEGER)
        wide = p.convert(x, torch.float64)
        valid = (wide >= low) & (wide <= high)
        x = p.check(x, valid if dtype in INTEGER else valid | ~p.isfinite(wide), RuntimeError, message)
    return p.convert(x, dtype)


def cast_like(value: Value, like: Atom) -> Atom:
    """`value` with the whole type of `like`."""
    return p.broadcast_to(cast(value, like.dtype), like.shape, like.device)


def scalar_like(value: Value, like: Atom, dtype: torch.dtype | None = None) -> Atom:
    """`cast_like` through `checked_cast`. With `dtype`, the value is rounded to that on the way."""
    return cast_like(checked_cast(value, dtype or like.dtype), like)


def widened(x: Atom) -> Atom:
    """`x` in the dtype that it is computed in: single precision for the half types."""
    return p.convert(x, compute_dtype(x.dtype))


def broadcast_shape(shapes: Iterable[Shape]) -> Shape:
    result: Shape = ()
    for shape in shapes:
        if shape and not are_same(shape, result):
            rank = max(len(shape), len(result))
            left, right = ((1,) * (rank - len(sizes)) + sizes for sizes in (result, shape))
            pairs = list(zip(left, right, strict=True))
            fits = all(1 in (a, b) or a == b for a, b in pairs)
            require(fits, "cannot broadcast {} with {}", result, shape)
            result = tuple(b if a == 1 else a for a, b in pairs)
    return result


def common_device(operands: Iterable[Atom | TensorType]) -> torch.device:
    """The one device of `operands`. A 0-dim CPU tensor goes with any."""
    devices = {x.device for x in operands if x.shape or x.device != CPU}
    require(len(devices) < 2, "Expected all tensors to be on the same device, but found {}", devices)
    return devices.pop() if devices else CPU


@cached(4096)
def _common_place(*types: TensorType) -> tuple[Shape, torch.device]:
    return broadcast_shape(type.shape for type in types), common_device(types)


def align(*operands: Atom) -> list[Atom]:
    """`operands` broadcast to one shape and device."""
    shape, device = _common_place(*[x.type for x in operands])
    return [
        x if are_same(x.shape, shape) and x.device == device else p.broadcast_to(x, shape, device)
        for x in operands
    ]


@cached(4096)
def _promotion(
    kind: Kind, default: torch.dtype, *types: Operand
) -> tuple[torch.dtype, torch.dtype, torch.dtype, bool]:
    """The common, result and compute dtypes under a `default` dtype, and whether the operands are fit as they are."""
    common, result = operator_dtypes(kind, types)
    compute, first = compute_dtype(common), types[0]
    is_ready = isinstance(first, TensorType) and first.dtype == compute and len(set(types)) == 1
    return common, result, compute, is_ready


def promote(
    kind: Kind, *values: Value, unrounded: Sequence[int] = (), accepts: Collection[torch.dtype] | None = None
) -> tuple[list[Atom], torch.dtype]:
    """The operands ready for a primitive, in their compute dtype, and the dtype of the operator's result.

    Operands are rounded to the common dtype first, except those at the positions `unrounded`. A common
    dtype that is not among `accepts` is refused.
    """
    common, result, compute, is_ready = _promotion(
        kind, torch.get_default_dtype(), *map(operand_type, values)
    )
    require(accepts is None or common in accepts, "the operator is not implemented for {}", common)
    if is_ready:
        return list(values), result  # type: ignore[arg-type]
    converted = [
        cast(x, compute) if i in unrounded else p.convert(cast(x, common), compute)
        for i, x in enumerate(values)
    ]
    return align(*converted), result


def axis_of(dim: int, ndim: int) -> int:
    """A possibly negative dimension as an axis. A 0-dim tensor accepts 0 and -1."""
    rank = max(ndim, 1)
    if not -rank <= dim < rank:
        raise IndexError(
            f"Dimension out of range (expected to be in range of [{-rank}, {rank - 1}], but got {dim})"
        )
    return dim % rank


def axes_of(dims: Any, ndim: int) -> Shape:
    """The axes of a reduction: `dims` is None or empty for all of them, one int, or several."""
    if dims is None or dims in ([], ()):
        return tuple(range(ndim))
    axes = [axis_of(dim, ndim) for dim in ([dims] if isinstance(dims, int) else dims)]
    require(len(set(axes)) == len(axes), "a dimension appears twice in {}", dims)
    return tuple(sorted(axes)) if ndim else ()
