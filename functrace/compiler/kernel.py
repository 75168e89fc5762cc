"""The kernel IR, from which every backend generates its source.

A kernel is a nest of loops and a body of scalar values in SSA form, each referred to by its position. It
holds no variable or line of the program, so equal regions give equal kernels and compile once.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch

from functrace.ir import Number


class Address(NamedTuple):
    """`offset + sum(stride * position on that axis)`, in elements."""

    strides: tuple[int, ...]
    offset: int = 0

    @property
    def axes(self) -> frozenset[int]:
        return frozenset(axis for axis, stride in enumerate(self.strides) if stride)


class Bound(NamedTuple):
    """The condition `0 <= position < size`. The position has no negative stride."""

    position: Address
    size: int


@dataclass(frozen=True)
class Value:
    """Arithmetic on half types and on integers under 32 bits is done wider, and then rounded or wrapped."""

    dtype: torch.dtype
    args: tuple[int, ...]


@dataclass(frozen=True)
class Constant(Value):
    text: str  # the number's repr, which keeps -0.0 apart from 0.0 and NaN equal to itself

    @property
    def value(self) -> Number:
        if self.dtype == torch.bool:
            return self.text == "True"
        return float(self.text) if self.dtype.is_floating_point else int(self.text)


@dataclass(frozen=True)
class Position(Value):
    """`address` as an integer."""

    address: Address

    @property
    def axes(self) -> frozenset[int]:
        return self.address.axes


@dataclass(frozen=True)
class Load(Value):
    """The element of `buffer` at `address + sum(scale * arg)`. The args are int64 and in range.

    Where one of `bounds` does not hold, there is no such element: nothing is read, and the value is arbitrary.
    """

    buffer: int
    address: Address
    scales: tuple[int, ...]
    bounds: tuple[Bound, ...] = ()

    @property
    def axes(self) -> frozenset[int]:
        """Those that it varies along, but for its args'."""
        return self.address.axes.union(*(bound.position.axes for bound in self.bounds))


@dataclass(frozen=True)
class Apply(Value):
    """A scalar expression, whose functions are those for the dtype of the last argument."""

    expression: str


@dataclass(frozen=True)
class Convert(Value):
    pass


@dataclass(frozen=True)
class Check(Value):
    """The first argument if the second holds. Otherwise zero, and the kernel reports check `number`."""

    number: int


@dataclass(frozen=True)
class Reduce(Value):
    """The argument combined, by the function `combiner`, over all the axes `over`.

    Over the inner axes this reduces a row, and other values may use it. Over the outer axes it accumulates
    across rows, once per row or, if `per_column`, at each inner position, and it can only be stored.
    """

    combiner: str
    identity: Constant
    over: tuple[int, ...]
    per_column: bool = False


def readdressed(value: Value, move: Callable[[Address], Address]) -> Value:
    """`value` with `move` applied to each address in it."""
    if isinstance(value, Load):
        bounds = tuple(Bound(move(position), size) for position, size in value.bounds)
        return replace(value, address=move(value.address), bounds=bounds)
    return replace(value, address=move(value.address)) if isinstance(value, Position) else value


class Store(NamedTuple):
    """A buffer may have several, which write different elements."""

    buffer: int
    address: Address
    value: int


@dataclass(frozen=True)
class Kernel:
    """The first `outer` axes are independent, and the rest make up a row. No two buffers overlap if one is written."""

    sizes: tuple[int, ...]
    outer: int
    buffers: tuple[torch.dtype, ...]  # those read, then those written
    body: tuple[Value, ...]
    stores: tuple[Store, ...]

    @property
    def outer_axes(self) -> range:
        return range(self.outer)

    @property
    def inner_axes(self) -> range:
        return range(self.outer, len(self.sizes))

    @property
    def rows(self) -> int:
        return math.prod(self.sizes[: self.outer])

    @property
    def row_length(self) -> int:
        return math.prod(self.sizes[self.outer :])

    def reduces_row(self, value: Value) -> bool:
        return isinstance(value, Reduce) and value.over[0] >= self.outer

    def accumulates(self, value: Value) -> bool:
        return isinstance(value, Reduce) and value.over[0] < self.outer

    @cached_property
    def dependencies(self) -> list[frozenset[int]]:
        """For each value, the axes that it varies along. A row's reduction varies along every outer axis."""
        result: list[frozenset[int]] = []
        for value in self.body:
            if self.reduces_row(value):
                result.append(frozenset(self.outer_axes))
            elif isinstance(value, Reduce):
                result.append(frozenset(self.inner_axes if value.per_column else ()))
            else:
                own = value.axes if isinstance(value, Load | Position) else frozenset()
                result.append(own.union(*(result[arg] for arg in value.args)))
        return result

    @cached_property
    def stages(self) -> list[int]:
        """For each value, how many passes over the row must be complete before it can be computed."""
        result: list[int] = []
        for value in self.body:
            result.append(max((result[arg] for arg in value.args), default=0) + self.reduces_row(value))
        return result

    @property
    def column_reductions(self) -> int:
        return sum(isinstance(value, Reduce) and value.per_column for value in self.body)

    @property
    def schedule(self) -> str:
        rows, sums = any(map(self.reduces_row, self.body)), any(map(self.accumulates, self.body))
        if self.column_reductions:
            return "rows_and_columns" if rows else "columns"
        return "rows" if rows else "total" if sums else "pointwise"
