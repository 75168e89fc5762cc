"""Gathers whose gradients have kernels of their own on a GPU, and the choice among those kernels.

Each gather here fuses as `gather` does. It differs only in its transpose, which is the one that eager runs.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from functrace import primitives as p
from functrace.ir import Atom, Literal, Primitive, TensorType, zeros
from functrace.ir.types import FLOAT, HALF, require
from functrace.primitives.indexing import gather
from functrace.primitives.rules import Batching, linear_jvp

# Up to this many rows, CUDA's embedding kernel rounds to the table's dtype after every 32.
_FEW_ROWS = 3072
# It gives each row a warp, and counts its threads in 32 bits.
_WARP, _MOST_ELEMENTS = 32, 2**30
# With more elements than this for each update, a float32 copy takes more memory than sorting the updates.
_SPARSE = 16


def coordinates_along(index: Atom, axis: int) -> list[Atom]:
    """For `gather`: `index` on `axis`, and each element's own position on the others."""
    return [index if dim == axis else p.iota(index.shape, dim, index.device) for dim in range(index.ndim)]


def _batch_embedding(batching: Batching, operands: Sequence[Atom], batched: Sequence[bool]) -> Atom:
    table, index = operands
    if not batched[0]:
        return embedding(table, index)
    size = table.shape[1]
    stacked = p.reshape(table, (batching.size * size, *table.shape[2:]))
    return embedding(stacked, _into_stack(batching.lift(index, batched[1]), size))


def _into_stack(index: Atom, size: int) -> Atom:
    """A batch of positions in tables of `size` rows, as positions in the tables laid end to end."""
    return p.iota(index.shape, 0, index.device) * size + index


def _infer_embedding_backward(rows: TensorType, index: TensorType, size: int) -> TensorType:
    table = rows.with_shape((size, *rows.shape[index.ndim :]))
    require(rows.dtype in FLOAT and gather.infer(table, index) == rows, "cannot sum {} by {}", rows, index)
    return table


def _run_embedding_backward(rows: torch.Tensor, index: torch.Tensor, size: int) -> torch.Tensor:
    row = rows.shape[index.ndim :]
    if not rows.numel():
        return rows.new_zeros((size, *row))
    matrix = rows.reshape(index.numel(), -1)
    table = torch.ops.aten.embedding_dense_backward.default(matrix, index.reshape(-1), size, -1, False)
    return table.view(size, *row)


def _batch_embedding_backward(
    batching: Batching, operands: Sequence[Atom], batched: Sequence[bool], size: int
) -> Atom:
    rows, index = batching.lift_all(operands, batched)
    stacked = embedding_backward(rows, _into_stack(index, size), size=batching.size * size)
    return p.reshape(stacked, (batching.size, size, *stacked.shape[1:]))


embedding: Primitive = Primitive(
    "embedding",
    gather.infer,
    gather.run,
    linear_jvp("embedding", 1),
    transpose=lambda ct, operands: [embedding_backward(ct, operands[1], size=operands[0].shape[0])],
    batch=_batch_embedding,
    expand=gather,
    tiling=gather.tiling,
)
# (rows, index) -> a table with the sum of the rows that go to each position. It uses no atomics.
embedding_backward: Primitive = Primitive(
    "embedding_backward",
    _infer_embedding_backward,
    _run_embedding_backward,
    linear_jvp("embedding_backward", 1),
    transpose=lambda ct, operands, size: [embedding(ct, operands[1])],
    batch=_batch_embedding_backward,
    scratch=lambda equation, _: equation.operands[0].type.numel * max(4, equation.operands[0].dtype.itemsize),
)


def _suits_embedding_kernel(x: Atom, updates: Atom, rows: int) -> bool:
    is_half = x.device.type == "cuda" and x.dtype in HALF
    return is_half and rows > _FEW_ROWS and _WARP * rows <= updates.type.numel <= _MOST_ELEMENTS


def add_at(x: Atom, updates: Atom, *indices: Atom) -> Atom:
    """`scatter_add`. Many rows of a half type go to the kernel that sums them in float32 as it reads them."""
    if not _suits_embedding_kernel(x, updates, indices[0].type.numel):
        return p.scatter_add(x, updates, *indices)
    position, size = indices[0], x.shape[0]
    for index, length in zip(indices[1:], x.shape[1:], strict=False):
        position, size = position * length + index, size * length
    sums = p.reshape(embedding_backward(updates, position, size=size), x.shape)
    return sums if isinstance(x, Literal) and not x.value else x + sums


# The index of these two is either a vector, as for `index_select`, or has x's rank, as for `torch.gather`.


def _infer_take_along(x: TensorType, index: TensorType, axis: int) -> TensorType:
    fits = 0 <= axis < x.ndim and index.ndim in (1, x.ndim) and index[1:] == (torch.int64, x.device)
    require(fits, "cannot take along axis {} of {} by {}", axis, x, index)
    return x.with_shape(
        (*x.shape[:axis], *index.shape, *x.shape[axis + 1 :]) if index.ndim == 1 else index.shape
    )


def _run_take_along(x: torch.Tensor, index: torch.Tensor, axis: int) -> torch.Tensor:
    return x.index_select(axis, index) if index.ndim == 1 else x.gather(axis, index)


def gather_along(x: Atom, index: Atom, axis: int) -> Atom:
    if index.ndim == 1:
        return p.move_axis(gather(p.move_axis(x, axis, 0), index), 0, axis)
    return gather(x, *coordinates_along(index, axis))


def scatter_along(scatter: Callable[..., Atom], x: Atom, updates: Atom, index: Atom, axis: int) -> Atom:
    if index.ndim == 1:
        return p.move_axis(scatter(p.move_axis(x, axis, 0), p.move_axis(updates, axis, 0), index), 0, axis)
    return scatter(x, updates, *coordinates_along(index, axis))


def _index_for_batch(batching: Batching, x: Atom, index: Atom, is_batched: bool, axis: int) -> Atom:
    """For `x` with a batch, where `axis` has become the next one."""
    if index.ndim - is_batched > 1:
        return batching.lift(index, is_batched)
    if not is_batched:
        return index
    shape = (*x.shape[: axis + 1], index.shape[1], *x.shape[axis + 2 :])
    return p.broadcast_in_dim(index, shape, (0, axis + 1))


def _batch_take_along(
    batching: Batching, operands: Sequence[Atom], batched: Sequence[bool], axis: int
) -> Atom:
    x, index = operands
    if batched[0]:
        return take_along(x, _index_for_batch(batching, x, index, batched[1], axis), axis=axis + 1)
    # The examples' indices go end to end, so that x is not repeated, nor is its gradient.
    shape, at = index.shape[1:], axis if index.ndim > 2 else 0
    joined = p.reshape(p.move_axis(index, 0, at), (*shape[:at], batching.size * shape[at], *shape[at + 1 :]))
    y = take_along(x, joined, axis=axis)
    return p.move_axis(
        p.reshape(y, (*y.shape[:axis], batching.size, shape[at], *y.shape[axis + 1 :])), axis, 0
    )


take_along: Primitive = Primitive(
    "take_along",
    _infer_take_along,
    _run_take_along,
    linear_jvp("take_along", 1),
    transpose=lambda ct, operands, axis: [add_along(zeros(operands[0].type), ct, operands[1], axis)],
    batch=_batch_take_along,
    expand=gather_along,
)


def _infer_add_along(x: TensorType, updates: TensorType, index: TensorType, axis: int) -> TensorType:
    require(updates == _infer_take_along(x, index, axis), "cannot add {} into {}", updates, x)
    return x


def _add_along_into(
    x: torch.Tensor, updates: torch.Tensor, index: torch.Tensor, axis: int, out: torch.Tensor
) -> torch.Tensor:
    out.copy_(x)
    return out.index_add_(axis, index, updates) if index.ndim == 1 else out.scatter_add_(axis, index, updates)


def _reached_along(x: torch.Tensor, updates: torch.Tensor, index: torch.Tensor, axis: int) -> tuple[Any, ...]:
    if index.ndim == 1:
        return (*[slice(None)] * axis, index)
    others = torch.meshgrid(*(torch.arange(size, device=x.device) for size in index.shape), indexing="ij")
    return (*others[:axis], index, *others[axis + 1 :])


def _batch_add_along(
    batching: Batching, operands: Sequence[Atom], batched: Sequence[bool], axis: int
) -> Atom:
    x, updates = batching.lift_all(operands[:2], batched[:2])
    return add_along_p(
        x, updates, _index_for_batch(batching, x, operands[2], batched[2], axis), axis=axis + 1
    )


# It adds by atomics, unless `torch.use_deterministic_algorithms` is on when it runs.
add_along_p: Primitive = Primitive(
    "add_along",
    _infer_add_along,
    lambda x, updates, index, axis: _add_along_into(x, updates, index, axis, x.new_empty(x.shape)),
    linear_jvp("add_along", 2),
    transpose=lambda ct, operands, axis: [ct, take_along(ct, operands[2], axis=axis)],
    batch=_batch_add_along,
    run_into=_add_along_into,
    reaches=_reached_along,
)


def add_along(x: Atom, updates: Atom, index: Atom, axis: int) -> Atom:
    """`index_add` or `scatter_add`. Atomics on a half type would round after each term."""
    if x.device.type == "cuda" and x.dtype not in HALF:
        return add_along_p(x, updates, index, axis=axis)
    if x.device.type == "cuda" and index.ndim == x.ndim and x.type.numel <= _SPARSE * updates.type.numel:
        wide = (p.convert(value, torch.float32) for value in (x, updates))
        return p.convert(add_along_p(*wide, index, axis=axis), x.dtype)
    return scatter_along(add_at, x, updates, index, axis)


def select_along(x: Atom, index: Atom, axis: int) -> Atom:
    """`index_select` or `torch.gather`."""
    return take_along(x, index, axis=axis) if x.device.type == "cuda" else gather_along(x, index, axis)
