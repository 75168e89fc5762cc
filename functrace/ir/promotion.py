"""torch's type promotion rules, as tables."""

from __future__ import annotations

import enum
from collections.abc import Iterable

import torch

from functrace.ir.types import ALL, BOOL, COMPLEX, FLOAT, INEXACT, INTEGER, TensorType, require

# Each dtype and those just above it. Two dtypes promote to their least upper bound.
_LATTICE = {
    torch.bool: (torch.uint8, torch.int8),
    torch.uint8: (torch.int16,),
    torch.int8: (torch.int16,),
    torch.int16: (torch.int32,),
    torch.int32: (torch.int64,),
    torch.int64: (torch.float16, torch.bfloat16),
    torch.float16: (torch.float32, torch.complex32),
    torch.bfloat16: (torch.float32,),
    torch.float32: (torch.float64, torch.complex64),
    torch.float64: (torch.complex128,),
    torch.complex32: (torch.complex64,),
    torch.complex64: (torch.complex128,),
    torch.complex128: (),
}


def _upper_bounds(dtype: torch.dtype) -> set[torch.dtype]:
    return {dtype}.union(*map(_upper_bounds, _LATTICE[dtype]))


_BOUNDS = {dtype: _upper_bounds(dtype) for dtype in _LATTICE}
JOIN = {(a, b): max(_BOUNDS[a] & _BOUNDS[b], key=lambda bound: len(_BOUNDS[bound])) for a in ALL for b in ALL}
CATEGORY = {dtype: rank for rank, family in enumerate((BOOL, INTEGER, FLOAT, COMPLEX)) for dtype in family}
REAL_PART = {torch.complex32: torch.float16, torch.complex64: torch.float32, torch.complex128: torch.float64}
# Torch 2.14 promotes to a complex bfloat16, which few of its operators take. Tracing refuses it.
_COMPLEX_BFLOAT = getattr(torch, "bcomplex32", None)
COMPLEX_OF = {real: whole for whole, real in REAL_PART.items()} | {torch.bfloat16: torch.complex64}
# Half types compute in single precision, and round after each operator.
_COMPUTE = {torch.float16: torch.float32, torch.bfloat16: torch.float32, torch.complex32: torch.complex64}


class Kind(enum.Enum):
    """How an operator gets from its operands' common dtype to the dtype of its result."""

    DEFAULT = "the common dtype"
    INT_TO_FLOAT = "the default float dtype for bool and integers"
    ALWAYS_BOOL = "bool"
    COMPLEX_TO_REAL = "the real dtype for complex"

    __hash__ = object.__hash__  # Enum's own is written in Python, and this is a key on the hot path


# A tensor's type, or the class of a Python scalar.
Operand = TensorType | type


def scalar_dtype(kind: type) -> torch.dtype:
    """The dtype that a Python scalar of class `kind` brings to promotion."""
    if kind is float:
        return torch.get_default_dtype()
    if kind is complex:
        return COMPLEX_OF[torch.get_default_dtype()]
    return torch.bool if kind is bool else torch.int64


def join(a: torch.dtype, b: torch.dtype) -> torch.dtype:
    if a == b:
        return a
    require((a, b) in JOIN, "promotion between {} and {} is not supported", a, b)
    return JOIN[a, b]


def _outrank(high: torch.dtype | None, low: torch.dtype | None) -> torch.dtype | None:
    """A lower priority counts only when it brings a higher category."""
    if high is None or low is None:
        return high or low
    if CATEGORY.get(low, 0) <= CATEGORY.get(high, 3):
        return high
    if high is torch.bfloat16 and _COMPLEX_BFLOAT:
        return _COMPLEX_BFLOAT
    return COMPLEX_OF[high] if high in FLOAT else low


def promoted_dtype(operands: Iterable[Operand]) -> torch.dtype:
    """Promotion over three priorities: tensors with dimensions, 0-dim tensors, Python scalars."""
    tiers: list[torch.dtype | None] = [None, None, None]
    for operand in operands:
        if isinstance(operand, TensorType):
            tier, dtype = (0 if operand.shape else 1), operand.dtype
        else:
            tier, dtype = 2, scalar_dtype(operand)
        seen = tiers[tier]
        tiers[tier] = dtype if seen is None else join(seen, dtype)
    result = _outrank(tiers[0], _outrank(tiers[1], tiers[2]))
    if result is None:
        raise TypeError("promotion needs at least one operand")
    return result


def common_dtype(operands: Iterable[Operand]) -> torch.dtype:
    """`promoted_dtype`, for an operator that is to compute in it."""
    dtype = promoted_dtype(operands)
    require(dtype is not _COMPLEX_BFLOAT, "functrace does not compute in {}", dtype)
    return dtype


def operator_dtypes(kind: Kind, operands: Iterable[Operand]) -> tuple[torch.dtype, torch.dtype]:
    """The dtype that an operator converts its operands to, and the dtype of its result."""
    common = common_dtype(operands)
    if kind is Kind.INT_TO_FLOAT and common not in INEXACT:
        common = torch.get_default_dtype()
    if kind is Kind.ALWAYS_BOOL:
        return common, torch.bool
    return common, REAL_PART.get(common, common) if kind is Kind.COMPLEX_TO_REAL else common


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    return _COMPUTE.get(dtype, dtype)


def reduction_dtype(operand: torch.dtype, requested: torch.dtype | None) -> torch.dtype:
    """The result of a sum or product. `requested` is `dtype=`, or else the dtype of `out=`."""
    return requested or (operand if operand in INEXACT else torch.int64)


def can_cast(source: torch.dtype, target: torch.dtype) -> bool:
    """Whether a result may be written into a tensor of dtype `target`, in place or through `out=`."""
    return source == target or CATEGORY[source] <= CATEGORY[target]
