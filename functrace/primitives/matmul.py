"""Matrix multiplication."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from functrace import primitives as p
from functrace.ir import CPU, Atom, Equation, Number, Primitive, TensorType
from functrace.ir.promotion import compute_dtype
from functrace.ir.strides import Strides, contiguous_strides
from functrace.ir.types import HALF, NUMERIC, require
from functrace.primitives.rules import Batching, Linear, NotLinear, Tangent, total
from functrace.primitives.tiling import Factor, shared_dims

Product = Callable[[Atom, Atom], Atom]


def transposed(x: Atom) -> Atom:
    """`x` with its last two dimensions swapped."""
    return p.move_axis(x, -1, -2)


def _infer(a: TensorType, b: TensorType) -> TensorType:
    fits = a.ndim == b.ndim >= 2 and a.shape[:-2] == b.shape[:-2] and a.shape[-1] == b.shape[-2]
    require(fits and a[1:] == b[1:], "cannot multiply matrices {} and {}", a, b)
    require(a.dtype in NUMERIC, "matmul is not implemented for {}", a.dtype)
    return a.with_shape((*a.shape[:-1], b.shape[-1]))


def _jvp(times: Product, tangents: Sequence[Tangent], operands: Sequence[Atom]) -> Tangent:
    (da, db), (a, b) = tangents, operands
    return total([da and times(da, b), db and times(a, db)])


def _transpose(ct: Atom, operands: Sequence[Atom]) -> list[Tangent]:
    a, b = operands
    if isinstance(a, Linear) and isinstance(b, Linear):
        raise NotLinear
    return [ct @ transposed(b), None] if isinstance(a, Linear) else [None, transposed(a) @ ct]


def _fold_into_rows(times: Product, a: Atom, b: Atom) -> Atom:
    """A batch of left operands against one right operand, as a single taller matmul."""
    rows = p.move_axis(a, 0, -3)
    *stack, size, height, inner = rows.shape
    product = times(p.reshape(rows, (*stack, size * height, inner)), b)
    return p.move_axis(p.reshape(product, (*stack, size, height, b.shape[-1])), -3, 0)


def _batch(times: Product, operands: Sequence[Atom], batched: Sequence[bool]) -> Atom:
    a, b = operands
    if all(batched):
        return times(a, b)
    if batched[0]:
        return _fold_into_rows(times, a, b)
    return transposed(_fold_into_rows(times, transposed(b), transposed(a)))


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
    """The CPU accumulates half types in a float32 copy of the result."""
    results = sum(y.type.nbytes for y in equation.outputs)
    widened = 2 * results if equation.operands[0].dtype in HALF and equation.operands[0].device == CPU else 0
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
matmul_p: Primitive = Primitive(
    "matmul",
    _infer,
    torch.matmul,
    lambda tangents, operands, _: _jvp(matmul_p, tangents, operands),
    transpose=_transpose,
    batch=lambda _, operands, batched: _batch(matmul_p, operands, batched),
    run_into=torch.matmul,
    flops=matmul_flops,
    scratch=matmul_scratch,
    tiling=_tiling,
    is_dot=True,
)


def _infer_wide_matmul(a: TensorType, b: TensorType) -> TensorType:
    require(a.dtype in HALF, "only a product of half types can have a wider result, not one of {}", a)
    return _infer(a, b).with_dtype(torch.float32)


def _run_wide_matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    if a.is_cpu:  # it has no such kernel, and a trace for an absent GPU reads its values here
        return a.float() @ b.float()
    if a.ndim == 2:
        return torch.mm(a, b, out_dtype=torch.float32)
    return torch.bmm(a.flatten(0, -3), b.flatten(0, -3), out_dtype=torch.float32).unflatten(0, a.shape[:-2])


# The product of half matrices with its float32 sums left unrounded. Its gradients are half products.
wide_matmul: Primitive = Primitive(
    "wide_matmul",
    _infer_wide_matmul,
    _run_wide_matmul,
    lambda tangents, operands, _: _jvp(wide_matmul, tangents, operands),
    transpose=lambda ct, operands: _transpose(p.convert(ct, operands[0].dtype), operands),
    batch=lambda _, operands, batched: _batch(wide_matmul, operands, batched),
    flops=matmul_flops,
    scratch=lambda equation, strides_of: sum(_repacked_bytes(x, strides_of(x)) for x in equation.operands),
    tiling=_tiling,
    is_dot=True,
)


def _infer_add_matmul(addend: TensorType, a: TensorType, b: TensorType, **_: Number) -> TensorType:
    require(addend == _infer(a, b), "cannot add {} to the product of {} and {}", addend, a, b)
    return addend


def _run_add_matmul(
    addend: torch.Tensor, a: torch.Tensor, b: torch.Tensor, out: torch.Tensor | None = None, **factors: Any
) -> torch.Tensor:
    if a.ndim > 2:
        out = None if out is None else out.flatten(0, -3)
        return torch.baddbmm(*(x.flatten(0, -3) for x in (addend, a, b)), **factors, out=out).view(
            addend.shape
        )
    # cuBLASLt adds a vector as it stores the product. A matrix is first copied into the result.
    is_row = addend.stride(0) == 0 and addend.shape[0] > 0
    return torch.addmm(addend[0] if is_row else addend, a, b, **factors, out=out)


def _scaled(x: Tangent, factor: Number) -> Tangent:
    if x is None or factor == 1:
        return x
    return p.convert(p.convert(x, compute_dtype(x.dtype)) * factor, x.dtype)


def _jvp_add_matmul(
    tangents: Sequence[Tangent], operands: Sequence[Atom], _: Atom, beta: Number = 1, alpha: Number = 1
) -> Tangent:
    """The tangents are scaled, so that a gradient is scaled after its product, as eager's is."""
    product = _jvp(matmul_p, [_scaled(tangent, alpha) for tangent in tangents[1:]], operands[1:])
    return total([_scaled(tangents[0], beta) if beta else None, product])


def _expand_add_matmul(addend: Atom, a: Atom, b: Atom, beta: Number = 1, alpha: Number = 1) -> Tangent:
    return total([_scaled(addend, beta) if beta else None, _scaled(a @ b, alpha)])


def _batch_add_matmul(
    batching: Batching, operands: Sequence[Atom], batched: Sequence[bool], **factors: Number
) -> Atom:
    addend, a = batching.lift_all(operands[:2], batched[:2])
    b = operands[2]
    if batched[2] or b.ndim > 2:
        return add_matmul(addend, a, batching.lift(b, batched[2]), **factors)
    tall = [p.reshape(x, (x.shape[0] * x.shape[1], x.shape[2])) for x in (addend, a)]
    return p.reshape(add_matmul(*tall, b, **factors), addend.shape)


# beta * addend + alpha * (a @ b) in one call, which rounds once. The factors may be left out.
add_matmul: Primitive = Primitive(
    "add_matmul",
    _infer_add_matmul,
    _run_add_matmul,
    _jvp_add_matmul,
    batch=_batch_add_matmul,
    expand=_expand_add_matmul,
    run_into=_run_add_matmul,
    strides=lambda addend, *_, **__: contiguous_strides(addend.shape),
    flops=matmul_flops,
    scratch=matmul_scratch,
    tiling=_tiling,
    is_dot=True,
)
