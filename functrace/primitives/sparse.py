"""Products of a sparse matrix and a dense one. The sparse one is three dense operands.

    values   [..., entries]
    rows     [..., entries]; with the layout "csr", where each row starts, and then the number of entries
    columns  [..., entries]; with the layout "csc", the same for the columns

Entries may come in any order, and those at one position are summed. Whoever runs a product checks the indices.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from functrace import primitives as p
from functrace.ir import Atom, Equation, Primitive, TensorType
from functrace.ir.evaluate import CheckFailure
from functrace.ir.sizes import is_same
from functrace.ir.strides import Strides, contiguous_strides
from functrace.ir.types import NUMERIC, require
from functrace.primitives.rules import Batching, Linear, NotLinear, Tangent, leading_batch, total

TRANSPOSED_LAYOUT = {"coo": "coo", "csr": "csc", "csc": "csr"}
BAD_INDEX = "The sparse matrix has the index {}, which is out of bounds."
BAD_START = (
    "The compressed indices of the sparse matrix must rise from 0 to its number of entries, but have {}."
)


def _entries_type(
    rows: TensorType, columns: TensorType, height: int, x: TensorType, layout: str
) -> TensorType:
    """That of the values of a matrix which is `height` high, and as wide as `x` is high."""
    require(x.ndim >= 2 and x.dtype in NUMERIC, "cannot multiply a sparse matrix and {}", x)
    stack, listed = x.shape[:-2], (rows if layout == "csc" else columns).shape[-1:]
    wanted = {"coo": (listed, listed), "csr": ((height + 1,), listed), "csc": (listed, (x.shape[-2] + 1,))}
    fits = (rows.shape, columns.shape) == tuple(stack + shape for shape in wanted[layout])
    fits = fits and rows[1:] == columns[1:] and rows.dtype in (torch.int32, torch.int64)
    require(
        fits and rows.device == x.device, "the {} indices {} and {} do not fit {}", layout, rows, columns, x
    )
    return x.with_shape(stack + listed)


def _infer_product(
    values: TensorType,
    rows: TensorType,
    columns: TensorType,
    x: TensorType,
    *_: Any,
    height: int,
    layout: str,
) -> TensorType:
    fits = values == _entries_type(rows, columns, height, x, layout)
    require(fits, "cannot multiply a sparse matrix with the values {} and {}", values, x)
    return x.with_shape((*x.shape[:-2], height, x.shape[-1]))


def _infer_sampled(
    rows: TensorType, columns: TensorType, y: TensorType, x: TensorType, layout: str
) -> TensorType:
    fits = y.ndim >= 2 and y == x.with_shape((*x.shape[:-2], y.shape[-2], x.shape[-1]))
    require(fits, "cannot multiply the rows of {} and {}", y, x)
    return _entries_type(rows, columns, y.shape[-2], x, layout)


def _check_bounds(index: Tensor, size: int) -> None:
    for extreme in map(int, index.aminmax()) if index.numel() else ():
        if not 0 <= extreme < size:
            raise CheckFailure(RuntimeError, BAD_INDEX.format(extreme))


def _lengths(starts: Tensor, entries: int) -> Tensor:
    lengths = starts.diff()
    for found, is_wrong in (
        (starts[..., 0], starts[..., 0] != 0),
        (starts[..., 1:], lengths < 0),
        (starts[..., -1], starts[..., -1] != entries),
    ):
        if is_wrong.any():
            raise CheckFailure(RuntimeError, BAD_START.format(int(found[is_wrong][0])))
    return lengths


def _coordinates(rows: Tensor, columns: Tensor, shape: tuple[int, int], layout: str) -> list[Tensor]:
    """The row and the column of each entry, in one matrix that has those of the stack along its diagonal."""
    *stack, entries = (rows if layout == "csc" else columns).shape
    found, count = [], math.prod(stack)
    for index, size, compressed in zip((rows, columns), shape, ("csr", "csc"), strict=True):
        if layout == compressed:
            found.append(torch.repeat_interleave(_lengths(index, entries).flatten()).long())
            continue
        _check_bounds(index, size)
        offsets = torch.arange(count, device=index.device).view(*stack, 1) * size
        found.append((index + offsets).flatten() if stack else index.long())
    return found


def _run_product(
    values: Tensor, rows: Tensor, columns: Tensor, x: Tensor, height: int, layout: str
) -> Tensor:
    *stack, width, length = x.shape
    shape, count = (*stack, height, length), math.prod(stack)
    if x.is_meta:
        return x.new_empty(shape)
    if layout == "csr" and not stack:
        _lengths(rows, len(values))
        _check_bounds(columns, width)
        parts = (part.contiguous() for part in (rows, columns, values))
        matrix = torch.sparse_csr_tensor(*parts, (height, width), device=x.device, check_invariants=False)  # type: ignore[call-arg, arg-type]
        return (matrix @ x[:, 0] if length == 1 else matrix @ x).view(shape)
    indices = torch.stack(_coordinates(rows, columns, (height, width), layout))
    size = count * height, count * width
    matrix = torch.sparse_coo_tensor(indices, values.flatten(), size, device=x.device, check_invariants=False)
    return (matrix @ x.reshape(size[1], length)).view(shape)


# Elements of each operand that are gathered at once, which then stay in the cache.
_GATHERED = 1 << 18


def _run_sampled(rows: Tensor, columns: Tensor, y: Tensor, x: Tensor, layout: str) -> Tensor:
    result = x.new_empty((rows if layout == "csc" else columns).shape)
    if x.is_meta:
        return result
    indices = _coordinates(rows, columns, (y.shape[-2], x.shape[-2]), layout)
    y, x = y.flatten(0, -2), x.flatten(0, -2)
    piece = max(1, _GATHERED // max(1, x.shape[1]))
    for out, i, j in zip(*(part.split(piece) for part in (result.view(-1), *indices)), strict=True):
        torch.sum(y.index_select(0, i) * x.index_select(0, j), 1, out=out)
    return result


def _product(values: Atom, rows: Atom, columns: Atom, x: Atom, *dense: Atom, **params: Any) -> Atom:
    return (linked_sparse_matmul if dense else sparse_matmul)(values, rows, columns, x, *dense, **params)


def _jvp_product(tangents: Sequence[Tangent], operands: Sequence[Atom], _: Atom, **params: Any) -> Tangent:
    (values, rows, columns, x, *dense), (d_values, _rows, _columns, dx, *d_dense) = operands, tangents
    return total(
        [
            d_values and sparse_matmul(d_values, rows, columns, x, **params),
            dx and _product(values, rows, columns, dx, *dense, **params),
            *(tangent @ x for tangent in d_dense if tangent),
        ]
    )


def _transpose_product(ct: Atom, operands: Sequence[Atom], height: int, layout: str) -> list[Tangent]:
    values, rows, columns, x, *dense = operands
    if sum(isinstance(operand, Linear) for operand in operands) > 1:
        raise NotLinear
    if isinstance(values, Linear):
        return [sampled_matmul(rows, columns, ct, x, layout=layout)]
    if not isinstance(x, Linear):
        return [None, None, None, None, ct @ p.transposed(x)]
    flipped = {"height": x.shape[-2], "layout": TRANSPOSED_LAYOUT[layout]}
    return [None, None, None, _product(values, columns, rows, ct, *map(p.transposed, dense), **flipped)]


def _batch_product(
    batching: Batching, operands: Sequence[Atom], batched: Sequence[bool], **params: Any
) -> Atom:
    """Examples that share the matrix become further columns, so that its entries are read once."""
    if sum(batched) > batched[3]:
        return _product(*batching.lift_all(operands, batched), **params)
    x = p.move_axis(operands[3], 0, -2)
    *others, size, length = x.shape
    y = _product(*operands[:3], p.reshape(x, (*others, size * length)), *operands[4:], **params)
    return p.move_axis(p.reshape(y, (*y.shape[:-1], size, length)), -2, 0)


def _jvp_sampled(tangents: Sequence[Tangent], operands: Sequence[Atom], _: Atom, layout: str) -> Tangent:
    (rows, columns, y, x), (dy, dx) = operands, tangents[2:]
    pairs = (dy, x), (y, dx)
    return total(sampled_matmul(rows, columns, *pair, layout=layout) for pair in pairs if all(pair))


def _transpose_sampled(ct: Atom, operands: Sequence[Atom], layout: str) -> list[Tangent]:
    rows, columns, y, x = operands
    if not isinstance(x, Linear):
        return [None, None, sparse_matmul(ct, rows, columns, x, height=y.shape[-2], layout=layout)]
    if isinstance(y, Linear):
        raise NotLinear
    flipped = {"height": x.shape[-2], "layout": TRANSPOSED_LAYOUT[layout]}
    return [None, None, None, sparse_matmul(ct, columns, rows, y, **flipped)]


def has_dense_rows(x: Atom, strides: Strides) -> bool:
    return is_same(x.shape[-1], 1) or strides[-1] == 1


def _planning(matrices: slice, values: Callable[[Equation], Atom]) -> dict[str, Any]:
    """The rules for a primitive that reads whole rows of its operands at `matrices`."""
    return {
        "operand_strides": lambda e: {x: contiguous_strides(x.shape) for x in e.operands[matrices]},
        "takes_strides": lambda e, i, strides: i < matrices.start or has_dense_rows(e.operands[i], strides),
        "elements": lambda e: values(e).type.numel * e.operands[3].shape[-1] + e.outputs[0].type.numel,
        "needs_host": lambda **_: "a sparse product waits for the GPU to check its indices",
        "is_dot": True,
    }


# (values, rows, columns, x) -> the matrix, which is `height` high, times x
sparse_matmul: Primitive = Primitive(
    "sparse_matmul",
    _infer_product,
    _run_product,
    _jvp_product,
    transpose=_transpose_product,
    batch=_batch_product,
    **_planning(slice(3, 4), lambda equation: equation.operands[0]),
)
# With a last operand of the matrix's shape, which is never read. Its gradient is the dense one that torch.mm gives.
linked_sparse_matmul: Primitive = Primitive(
    "linked_sparse_matmul",
    _infer_product,
    jvp=_jvp_product,
    transpose=_transpose_product,
    batch=_batch_product,
    expand=lambda *operands, **params: sparse_matmul(*operands[:4], **params),
    is_dot=True,
)
# (rows, columns, y, x) -> the elements of y @ x.T at the matrix's entries
sampled_matmul: Primitive = Primitive(
    "sampled_matmul",
    _infer_sampled,
    _run_sampled,
    _jvp_sampled,
    transpose=_transpose_sampled,
    batch=leading_batch("sampled_matmul"),
    **_planning(slice(2, 4), lambda equation: equation.outputs[0]),
)
