"""The pieces that `tiling` rules are made of: the axes along which an equation can be done a piece at a time."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from functrace.ir import Equation

Dims = tuple[int | None, ...]


class Factor(NamedTuple):
    """Cut each operand along its dimension, or leave it whole for None, and the results are cut along theirs.

    For a result, None means that the pieces' results add up to it.
    """

    operands: Dims
    results: Dims


def shared_dims(equation: Equation, dims: Iterable[int]) -> list[Factor]:
    """A factor for each of `dims`, which every operand and result has in the same position."""
    return [Factor((dim,) * len(equation.operands), (dim,) * len(equation.outputs)) for dim in dims]


def other_dims(equation: Equation, ndim: int) -> list[int]:
    """The dimensions that the parameter `axis` or `axes` does not name."""
    params = equation.params
    along = params.get("axes", (params.get("axis"),))
    return [dim for dim in range(ndim) if dim not in along]


def tile_other_dims(equation: Equation) -> list[Factor]:
    """The rule of a primitive that keeps the rank, and works only along its `axis` or `axes`."""
    return shared_dims(equation, other_dims(equation, equation.outputs[0].ndim))


def tile_kept_dims(equation: Equation) -> list[Factor]:
    """The rule of a reduction. Any operands after the first are shaped like the result."""
    x, *others = equation.operands
    return [Factor((dim, *[at] * len(others)), (at,)) for at, dim in enumerate(other_dims(equation, x.ndim))]
