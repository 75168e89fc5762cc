"""Sorting and selection by rank."""

from __future__ import annotations

from functrace import primitives as p
from functrace.ir import Atom
from functrace.tracing.lowerings.copies import like_first
from functrace.tracing.lowerings.operands import axis_of
from functrace.tracing.lowerings.registry import lowers
from functrace.tracing.lowerings.shapes import at_least_1d


def _values_and_positions(x: Atom, index: Atom, axis: int) -> tuple[Atom, Atom]:
    values = p.select_along(at_least_1d(x), index, axis)
    return (values, index) if x.ndim else (p.reshape(values, ()), p.reshape(index, ()))


@lowers("sort", layout=like_first)
def _sort(x: Atom, dim: int = -1, descending: bool = False, stable: bool | None = None) -> tuple[Atom, Atom]:
    axis = axis_of(dim, x.ndim)
    index = p.argsort(at_least_1d(x), axis=axis, descending=descending, stable=bool(stable))
    return _values_and_positions(x, index, axis)


@lowers("topk")
def _topk(x: Atom, k: int, dim: int = -1, largest: bool = True, ordered: bool = True) -> tuple[Atom, Atom]:
    axis = axis_of(dim, x.ndim)
    # The top 0 of a 0-dim tensor is, in eager, still that tensor.
    count = 1 if not x.ndim and k == 0 else k
    index = p.argtopk(at_least_1d(x), axis=axis, count=count, largest=largest, ordered=ordered)
    return _values_and_positions(x, index, axis)
