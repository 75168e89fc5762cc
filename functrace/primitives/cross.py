"""The cross product."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from functrace import primitives as p
from functrace.ir import Atom, Primitive, TensorType
from functrace.ir.promotion import compute_dtype
from functrace.ir.types import NUMERIC, require
from functrace.primitives.rules import Linear, NotLinear, Tangent, leading_batch, next_axis, total
from functrace.primitives.tiling import tile_other_dims


def _infer(a: TensorType, b: TensorType, axis: int) -> TensorType:
    fits = a == b and a.dtype in NUMERIC and a.shape[axis] == 3
    require(fits, "no cross product of {} and {} along axis {}", a, b, axis)
    return a


def _jvp(tangents: Sequence[Tangent], operands: Sequence[Atom], _: Atom, axis: int) -> Tangent:
    (da, db), (a, b) = tangents, operands
    return total([da and cross(da, b, axis=axis), db and cross(a, db, axis=axis)])


def _transpose(ct: Atom, operands: Sequence[Atom], axis: int) -> list[Tangent]:
    a, b = operands
    if isinstance(a, Linear) and isinstance(b, Linear):
        raise NotLinear
    return [cross(b, ct, axis=axis), None] if isinstance(a, Linear) else [None, cross(ct, a, axis=axis)]


def _expand(a: Atom, b: Atom, axis: int) -> Atom:
    """Eager rounds each product of half types."""
    wide = compute_dtype(a.dtype)

    def term(i: int, j: int) -> Atom:
        left, right = (p.convert(p.slice(x, axis, at, 1), wide) for x, at in ((a, i), (b, j)))
        return p.convert(p.convert(left * right, a.dtype), wide)

    return p.concat([p.convert(term(i, j) - term(j, i), a.dtype) for i, j in ((1, 2), (2, 0), (0, 1))], axis)


cross: Primitive = Primitive(
    "cross",
    _infer,
    lambda a, b, axis: torch.linalg.cross(a, b, dim=axis),
    _jvp,
    transpose=_transpose,
    batch=leading_batch("cross", axis=next_axis),
    expand=_expand,
    tiling=tile_other_dims,
)
