"""Matrix multiplication."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

import torch

from functrace import primitives as p
from functrace.ir import Atom, Equation, Primitive, TensorType
from functrace.ir.strides import Strides, contiguous_strides
from functrace.ir.types import HALF, NUMERIC, require
from functrace.primitives.rules import Batching, Linear, NotLinear, Tangent, total
from functrace.primitives.tiling import Factor, shared_dims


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
    """A batch of left operands against one right operand, as a single taller matmul."""
    rows = p.move_axis(a, 0, -3)
    *stack, size, height, inner = rows.shape
    product = p.reshape(rows, (*stack, size * height, inner)) @ b
    return p.move_axis(p.reshape(product, (*stack, size, height, b.shape[-1])), -3, 0)


def _batch(_: Batching, operands: Sequence[Atom], batched: Sequence[bool]) -> Atom:
    a, b = operands
    if all(batched):
        return a @ b
    return _fold_into_rows(a, b) if batched[0] else transposed(_fold_into_rows(transposed(b), transposed(a)))


# The planning rules serve every primitive whose last two operands are the matrices.


def matmul_flops(equation: Equation) -> int:
    a, b = equation.operands[-2:]
    return 2 * a.type.numel * b.shape[-1]


def _repacked_bytes(matrix: Atom, strides: Strides) -> int:
    """BLAS takes a stack of matrices as it is only if it has one stride, and their rows or columns are dense."""
    *stack, rows, columns = zip(matrix.shape, strides, strict=True)
    stack = [dim for dim in stack if dim[0] > 1]
    even = all(outer[1] == size * stride for outer, (size, stride) in itertools.pairwise(stack))
    dense = any(
        (size == 1 or stride == 1) and (count == 1 or pitch >= size)
        for (size, stride), (count, pitch) in ((rows, columns), (columns, rows))
    )
    return 0 if even and dense else matrix.type.nbytes


def matmul_scratch(equation: Equation, strides_of: Callable[[Atom], Strides]) -> int:
    """Half types are accumulated in a float32 copy of the result."""
    results = sum(y.type.nbytes for y in equation.outputs)
    widened = 2 * results if equation.operands[0].dtype in HALF else 0
    return widened + sum(_repacked_bytes(x, strides_of(x)) for x in equation.operands[-2:])


def _tiling(equation: Equation) -> list[Factor]:
    """The stack, the rows, the columns, and without an addend, which each piece would add, the inner axis."""
    columns = equation.outputs[0].ndim - 1
    rows, addend = columns - 1, len(equation.operands) - 2
    return [
        *shared_dims(equation, range(rows)),
        Factor((*[rows] * addend, rows, None), (rows,)),
        Factor((*[columns] * addend, None, columns), (columns,)),
        *[Factor((columns, rows), (None,))] * (not addend),
    ]


# [..., m, k] @ [..., k, n], with equal leading dimensions.
matmul_p = Primitive(
    "matmul",
    _infer,
    torch.matmul,
    _jvp,
    transpose=_transpose,
    batch=_batch,
    run_into=torch.matmul,
    flops=matmul_flops,
    scratch=matmul_scratch,
    tiling=_tiling,
    is_dot=True,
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
    flops=matmul_flops,
    scratch=matmul_scratch,
    tiling=_tiling,
    is_dot=True,
)
