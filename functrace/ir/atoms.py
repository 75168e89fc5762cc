"""The values of a program: variables and literals."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import torch

from functrace.ir.types import BOOL, COMPLEX, INTEGER, Number, Shape, TensorType

# Every primitive by name. It lives here so that `x * y` can emit `mul` without importing the primitives.
PRIMITIVES: dict[str, Any] = {}


def _operator(name: str) -> Callable[[Atom, Atom | Number], Atom]:
    return lambda self, other: PRIMITIVES[name](self, other)


def _reflected(name: str) -> Callable[[Atom, Atom | Number], Atom]:
    return lambda self, other: PRIMITIVES[name](other, self)


class Atom:
    """An operand. Operators emit primitives and never promote or broadcast; `==` is identity."""

    __slots__ = ("type",)
    type: TensorType

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def ndim(self) -> int:
        return len(self.type.shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.type.dtype

    @property
    def device(self) -> torch.device:
        return self.type.device

    __add__, __radd__ = _operator("add"), _reflected("add")
    __sub__, __rsub__ = _operator("sub"), _reflected("sub")
    __mul__, __rmul__ = _operator("mul"), _reflected("mul")
    __truediv__, __rtruediv__ = _operator("div"), _reflected("div")
    __lt__, __gt__ = _operator("lt"), _reflected("lt")
    __le__, __ge__ = _operator("le"), _reflected("le")
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __matmul__ = _operator("matmul")

    def __neg__(self) -> Atom:
        return PRIMITIVES["neg"](self)

    def __invert__(self) -> Atom:
        return PRIMITIVES["not"](self)


class Var(Atom):
    """An input of a program or a result of an equation. It has a `type`, and can be the key of a dict."""

    __slots__ = ()

    def __init__(self, type: TensorType) -> None:
        self.type = type

    def __repr__(self) -> str:
        return f"Var({self.type})"


class Literal(Atom):
    """One number, its `value`, repeated over the whole of its `type`."""

    __slots__ = ("value",)

    def __init__(self, value: Number, type: TensorType) -> None:
        dtype = type.dtype
        cast: Any = int if dtype in INTEGER else bool if dtype in BOOL else float
        self.value: Number = complex(value) if dtype in COMPLEX else cast(value)
        self.type = type

    @property
    def key(self) -> Hashable:
        return repr(self.value), self.type  # repr tells -0.0 from 0.0, and equates NaNs

    def __repr__(self) -> str:
        return f"Literal({self.value!r}, {self.type})"


def full_like(x: Atom, value: Number) -> Literal:
    return Literal(value, x.type)


def zeros(type: TensorType) -> Literal:
    return Literal(0, type)
