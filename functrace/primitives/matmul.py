"""The matrix product."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from functrace import primitives as p
from functrace.ir import Atom, Primitive, TensorType
from functrace.ir.strides import contiguous_strides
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


def _infer_add_matmul(addend: TensorType, a: TensorType, b: TensorType) -> TensorType:
    require(addend == _infer(a, b), "cannot add {} to the product of {} and {}", addend, a, b)
    return addend


def _run_add_matmul(addend: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    if a.ndim == 2:
        return torch.addmm(addend, a, b)
    return torch.baddbmm(*(x.flatten(0, -3) for x in (addend, a, b))).view(addend.shape)


def _batch_add_matmul(batching: Batching, operands: Sequence[Atom], batched: Sequence[bool]) -> Atom:
    addend, a = batching.lift_all(operands[:2], batched[:2])
    b = operands[2]
    if batched[2] or b.ndim > 2:
        return add_matmul(addend, a, batching.lift(b, batched[2]))
    tall = [p.reshape(x, (x.shape[0] * x.shape[1], x.shape[2])) for x in (addend, a)]
    return p.reshape(add_matmul(*tall, b), addend.shape)


# addend + a @ b with one rounding, for the half types. In wider ones a separate sum is as good, and fuses.
add_matmul: Primitive = Primitive(
    "add_matmul",
    _infer_add_matmul,
    _run_add_matmul,
    lambda tangents, operands, y: total([tangents[0], _jvp(tangents[1:], operands[1:], y)]),
    batch=_batch_add_matmul,
    expand=lambda addend, a, b: addend + a @ b,
    strides=lambda addend, *_: contiguous_strides(addend.shape),
)
