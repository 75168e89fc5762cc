"""What the functions of `functrace.random` accept."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Collection, Iterable
from typing import Any

import torch

from functrace.ir import Shape
from functrace.ir.origin import located
from functrace.ir.sizes import Size
from functrace.ir.types import FLOAT, INTEGER, ORDERED
from functrace.staging import pytrees
from functrace.tracing.tracer import type_of


def described(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"a tensor of type {type_of(value)}"
    return repr(value) if isinstance(value, numbers.Number | None) else f"a {type(value).__name__}"


def as_key(key: Any) -> torch.Tensor:
    if isinstance(key, torch.Tensor) and key.dtype == torch.int64:
        if not key.ndim:
            return key
        message = f"One key is needed, but this is a batch of them, of type {type_of(key)}."
        raise ValueError(located(message, advice="Index it, or map over it with functrace.vmap."))
    message = f"The first argument must be a key, which is a 0-dim int64 tensor, but it is {described(key)}."
    raise TypeError(located(message, advice="Make one with functrace.random.key(seed)."))


def as_int(value: Any, name: str) -> int:
    """A symbolic size stays one."""
    if type(value) in (int, Size):
        return value
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(located(f"{name} must be an int, not {described(value)}.")) from None


def as_integers(value: Any, name: str) -> Any:
    """An int that fits int64, or a tensor of integers."""
    if isinstance(value, torch.Tensor):
        if value.dtype not in INTEGER:
            raise TypeError(located(f"{name} must hold integers, but it is {described(value)}."))
        return value
    value = as_int(value, name)
    if not -(2**63) <= value < 2**63:
        raise ValueError(located(f"{name} must fit 64 bits, but it is {value}."))
    return value


def as_word(value: Any, name: str) -> Any:
    """One integer of 64 bits, with or without a sign."""
    if isinstance(value, torch.Tensor):
        if value.ndim:
            message = f"{name} must be one integer, but it is {described(value)}."
            raise ValueError(located(message, advice="Map over several with functrace.vmap."))
    elif 2**63 <= (value := as_int(value, name)) < 2**64:
        value -= 2**64
    return as_integers(value, name)


def as_reals(value: Any, name: str) -> Any:
    """A float, a symbolic size, or a tensor that is not complex."""
    if isinstance(value, torch.Tensor):
        if value.dtype in ORDERED:
            return value
    elif type(value) in (float, Size) or pytrees.is_traced_float(value):
        return value
    elif isinstance(value, numbers.Real):
        return float(value)
    raise TypeError(located(f"{name} must be a real number or tensor, not {described(value)}."))


def as_rows(value: Any, name: str, dim: Any = -1) -> tuple[torch.Tensor, int]:
    """A real tensor with elements along `dim`, and that dimension from 0."""
    if not isinstance(value, torch.Tensor) or value.dtype not in ORDERED:
        raise TypeError(located(f"{name} must be a real tensor, not {described(value)}."))
    axis = as_dim(dim, value, name)
    if value.shape[axis] == 0:
        raise ValueError(located(f"{name} has no elements along dimension {dim}."))
    return value, axis


def as_dim(dim: Any, x: torch.Tensor, name: str) -> int:
    dim = int(as_int(dim, "dim"))
    if not -x.ndim <= dim < x.ndim:
        raise IndexError(located(f"{name} needs a dimension {dim}, but it is {described(x)}."))
    return dim % x.ndim


def as_shape(shape: Any) -> Shape:
    is_several = isinstance(shape, Iterable) and not isinstance(shape, torch.Tensor)
    sizes = tuple([as_int(size, "A size") for size in (shape if is_several else (shape,))])
    for size in sizes:
        if size < 0:
            raise ValueError(located(f"A shape cannot have a negative size, but this is {sizes}."))
    return sizes


def broadcast_shape(shape: Any, *others: Shape) -> Shape:
    """`shape`, to which all `others` must broadcast. For None, the smallest such."""
    result = [] if shape is None else list(as_shape(shape))
    for other in filter(None, others):
        if shape is None:
            result = [1] * (len(other) - len(result)) + result
            for dim, size in enumerate(other, len(result) - len(other)):
                result[dim] = size if result[dim] == 1 else result[dim]
        pairs = zip(reversed(other), reversed(result), strict=False)
        if len(other) > len(result) or any(size != 1 and size != full for size, full in pairs):
            raise ValueError(located(f"A parameter of shape {other} does not broadcast to {tuple(result)}."))
    return tuple(result)


def shape_for(shape: Any, *parameters: Any) -> Shape:
    return broadcast_shape(shape, *[tuple(x.shape) for x in parameters if isinstance(x, torch.Tensor)])


def dtype_among(dtype: Any, allowed: Collection[torch.dtype], kind: str) -> torch.dtype:
    if not (isinstance(dtype, torch.dtype) and dtype in allowed):
        raise TypeError(located(f"dtype must be {kind} dtype of torch's, not {dtype!r}."))
    return dtype


def float_dtype(dtype: Any, *parameters: Any) -> torch.dtype:
    """By default that of the parameters which are float tensors, and otherwise torch's default."""
    if dtype is not None:
        return dtype_among(dtype, FLOAT, "a floating-point")
    for x in parameters:
        if isinstance(x, torch.Tensor) and x.dtype in FLOAT:
            dtype = torch.promote_types(dtype or x.dtype, x.dtype)
    return dtype or torch.get_default_dtype()


def integer_dtype(dtype: Any) -> torch.dtype:
    return dtype_among(dtype, INTEGER, "an integer")
