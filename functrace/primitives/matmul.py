"""The matrix product."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from functrace import primitives as p
from functrace.ir import Atom, Primitive, TensorType
from functrace.ir.types import NUMERIC, require
from functrace.primitives.rules import Batching, Linear, NotLinear, Tangent, total


def transposed(x: Atom) -> Atom:
    """`x` with its last two dimensions swapped."""
    return p.move_axis(x, -1, -2)


def _infer(a: TensorType, b: TensorType) -> TensorType:
    fits = a.ndim == b.ndim >= 2 and a.shape[:-2] == b.shape[:-2] and a.shape[-1] == b.shape[-2]
    require(fits and a[1:] == b[1:], "cannot multiply matrices {} and {}", a, b)
    require(a.dtype in NUMERIC, "matmul is not implemented for {}", a.dtype)
    return a.with_shape((*a.shape[:-1], b.shape[-1]))


def _jvp(tangents: Sequence[Tangent], operands: Sequence[Atom], _: Atom) -> Tangent:
    (da, db), (a, b) = tangents, operands
    return total([None if da is None else da @ b, None if db is None else a @ db])


def _transpose(ct: Atom, operands: Sequence[Atom]) -> list[Tangent]:
    a, b = operands
    if isinstance(a, Linear) and isinstance(b, Linear):
        raise NotLinear
    return [ct @ transposed(b), None] if isinstance(a, Linear) else [None, transposed(a) @ ct]


def _fold_into_rows(a: Atom, b: Atom) -> Atom:
    """A batch of left operands against one right operand, as a single taller product."""
    rows = p.move_axis(a, 0, -3)
    *stack, size, height, inner = rows.shape
    product = p.reshape(rows, (*stack, size * height, inner)) @ b
    return p.move_axis(p.reshape(product, (*stack, size, height, b.shape[-1])), -3, 0)


def _batch(_: Batching, operands: Sequence[Atom], batched: Sequence[bool]) -> Atom:
    a, b = operands
    if all(batched):
        return a @ b
    return _fold_into_rows(a, b) if batched[0] else transposed(_fold_into_rows(transposed(b), transposed(a)))


# [..., m, k] @ [..., k, n], with equal leading dimensions.
matmul_p = Primitive(
    "matmul", _infer, torch.matmul, _jvp, transpose=_transpose, batch=_batch, run_into=torch.matmul
)
