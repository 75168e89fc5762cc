"""Tensor types and the families of dtypes."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch

Shape = tuple[int, ...]
Number = bool | int | float | complex

CPU = torch.device("cpu")

BOOL = frozenset({torch.bool})
INTEGER = frozenset({torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64})
HALF = frozenset({torch.float16, torch.bfloat16})
FLOAT = HALF | {torch.float32, torch.float64}
COMPLEX = frozenset({torch.complex32, torch.complex64, torch.complex128})
INEXACT = FLOAT | COMPLEX
REAL = INTEGER | FLOAT
NUMERIC = REAL | COMPLEX
ORDERED = BOOL | REAL
ALL = BOOL | NUMERIC

DTYPE_NAMES = {
    torch.bool: "bool",
    torch.uint8: "u8",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
    torch.float64: "f64",
    torch.complex32: "c32",
    torch.complex64: "c64",
    torch.complex128: "c128",
}


class TypeRuleError(RuntimeError):
    """Operands that an operation does not accept. A RuntimeError, as most of torch's refusals are."""


class TensorType(NamedTuple):
    """What is known of a value before it exists. Strides are not part of it."""

    shape: Shape
    dtype: torch.dtype
    device: torch.device = CPU

    @staticmethod
    def of(tensor: torch.Tensor) -> TensorType:
        return TensorType(tuple(tensor.shape), tensor.dtype, tensor.device)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    def with_shape(self, shape: Iterable[int]) -> TensorType:
        return TensorType(tuple(shape), self.dtype, self.device)

    def with_dtype(self, dtype: torch.dtype) -> TensorType:
        return TensorType(self.shape, dtype, self.device)

    def __str__(self) -> str:
        place = "" if self.device == CPU else f"@{self.device}"
        return f"{DTYPE_NAMES.get(self.dtype, self.dtype)}[{','.join(map(str, self.shape))}]{place}"


def is_absent(device: torch.device) -> bool:
    """Whether this machine lacks the device, so that programs for it can only be looked at."""
    module = getattr(torch, device.type, None)
    return device.type not in ("cpu", "meta") and not (module and module.is_available())


def require(condition: object, message: str, *details: object) -> None:
    """Raise a TypeRuleError unless `condition` holds. `details` fill the `{}`s only on failure."""
    if not condition:
        raise TypeRuleError(message.format(*details))
