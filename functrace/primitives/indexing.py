"""Reading and writing at positions that come from data.

Indices are int64 and in range: lowerings pass what they get from users through `check_index`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from functrace import primitives as p
from functrace.ir import Atom, Equation, Fusion, Primitive, Shape, TensorType, zeros
from functrace.ir.primitive import Combiner
from functrace.ir.sizes import Size, value_of
from functrace.ir.strides import reshaped_strides
from functrace.ir.types import ALL, HALF, require
from functrace.primitives.reduction import reduced_type, reduction
from functrace.primitives.rules import Batching, Tangent, leading_batch, linear_jvp, next_axis
from functrace.primitives.tiling import Factor, other_dims, tile_kept_dims

# With this many rows in a table for each update, sorting the updates costs less than a pass over the table.
_SPARSE = 64

iota_p = Primitive(
    "iota",
    lambda size, dtype, device: TensorType((size,), dtype, device),
    lambda size, dtype, device: torch.arange(size, dtype=dtype, device=device),
    fusion=Fusion.IOTA,
)


def iota(shape: Shape, axis: int, device: torch.device, dtype: torch.dtype = torch.int64) -> Atom:
    """Each element's position along `axis`."""
    return p.broadcast_in_dim(iota_p(size=shape[axis], dtype=dtype, device=device), shape, (axis,))


def positions(x: TensorType, axis: int) -> Atom:
    """`iota` in int32 where that is enough, which is as wide as the floats it is compared beside."""
    return iota(x.shape, axis, x.device, torch.int32 if x.shape[axis] < 2**31 else torch.int64)


class _Message(NamedTuple):
    """Stands for a message that names a symbolic size."""

    text: str
    size: int

    def format(self, index: object) -> str:
        return self.text.format(index, size=value_of(self.size))


def check_index(index: Atom, size: int, wrap: bool, error: type[Exception], text: str) -> Atom:
    """`index` as int64 within [0, size). With `wrap`, negative ones count from the end.

    `text` may have `{}` for the index, and `{size}`.
    """
    message: Any = _Message(text, size) if type(size) is Size else text.replace("{size}", str(size))
    if size == 0 and index.type.numel:
        raise error(message.format("any"))
    index = p.convert(index, torch.int64)
    index = p.check(index, (index >= (-size if wrap else 0)) & (index < size), error, message)
    return p.where(index < 0, index + size, index) if wrap else index


def _infer_gather(x: TensorType, *indices: TensorType) -> TensorType:
    require(0 < len(indices) <= x.ndim, "{} indices for {}", len(indices), x)
    for index in indices:
        require(index == TensorType(indices[0].shape, torch.int64, x.device), "bad index {} for {}", index, x)
    return x.with_shape(indices[0].shape + x.shape[len(indices) :])


def _run_gather(x: torch.Tensor, *indices: torch.Tensor) -> torch.Tensor:
    shape = indices[0].shape + x.shape[len(indices) :]
    if len(indices) == 1 and x.dtype != torch.complex32:
        return x.index_select(0, indices[0].reshape(-1)).view(shape)
    return x[tuple(index.unsqueeze(0) for index in indices)].squeeze(0)


def _with_batch_index(batching: Batching, indices: Sequence[Atom], batched: Sequence[bool]) -> list[Atom]:
    lifted = batching.lift_all(indices, batched)
    return [iota(lifted[0].shape, 0, lifted[0].device), *lifted]


def _batch_gather(batching: Batching, operands: Sequence[Atom], batched: Sequence[bool]) -> Atom:
    x, *indices = operands
    if not batched[0]:
        return gather(x, *batching.lift_all(indices, batched[1:]))
    if not any(batched[1:]):
        return p.move_axis(gather(p.move_axis(x, 0, len(indices)), *indices), indices[0].ndim, 0)
    return gather(x, *_with_batch_index(batching, indices, batched[1:]))


def _tile_gather(equation: Equation) -> list[Factor]:
    _, *indices = equation.operands
    return [Factor((None, *[dim] * len(indices)), (dim,)) for dim in range(indices[0].ndim)]


# gather(x, i, j)[s, r] = x[i[s], j[s], r]: the indices share one shape, and address x's leading dimensions.
gather = Primitive(
    "gather",
    _infer_gather,
    _run_gather,
    linear_jvp("gather", 1),
    transpose=lambda ct, operands: [p.add_at(zeros(operands[0].type), ct, *operands[1:])],
    batch=_batch_gather,
    tiling=_tile_gather,
    fusion=Fusion.GATHER,
)


def _infer_scatter(x: TensorType, updates: TensorType, *indices: TensorType) -> TensorType:
    require(updates == _infer_gather(x, *indices), "cannot scatter {} into {}", updates, x)
    return x


def _row_numbers(x: torch.Tensor, indices: Sequence[torch.Tensor]) -> torch.Tensor:
    """Where the updates go, in a vector, once the dimensions that `indices` address are merged."""
    position = indices[0]
    for index, size in zip(indices[1:], x.shape[1:], strict=False):
        position = index.add(position, alpha=size)
    return position.reshape(-1)


def _last_written(rows: torch.Tensor, position: torch.Tensor, size: int) -> torch.Tensor:
    """`rows`, each replaced by the last one that goes to the same position."""
    if len(rows) < 2:
        return rows
    if size > 256 * len(rows):  # sorting a few positions takes less than eight bytes for each possible one
        position, size = position.unique(return_inverse=True)[1], len(rows)
    order = torch.arange(len(rows), device=rows.device)
    last = order.new_zeros(size).scatter_reduce_(0, position, order, "amax")[position]
    return rows if torch.equal(last, order) else rows[last]


def _add_half_rows(table: torch.Tensor, position: torch.Tensor, rows: torch.Tensor) -> None:
    """index_add_ may round after each term. scatter_add_ sums in float32, but may widen the whole table to do so."""
    if len(table) > _SPARSE * len(rows) > 0:
        touched, position = position.unique(return_inverse=True)
        _add_half_rows(block := table[touched], position, rows)
        table[touched] = block
    else:
        table.scatter_add_(0, position.reshape(len(rows), *[1] * (rows.ndim - 1)).expand(rows.shape), rows)


def _add_half_rows_on_gpu(table: torch.Tensor, position: torch.Tensor, rows: torch.Tensor) -> None:
    """Each of CUDA's kernels rounds after each term. The sums here are in float32, with no wait for a size."""
    if len(table) <= len(rows):
        table.copy_(table.float().index_add_(0, position, rows.float()))
        return
    slot = torch.searchsorted(position.sort().values, position)  # the same for rows that go to one position
    sums = torch.zeros_like(rows, dtype=torch.float32).index_add_(0, slot, rows.float())
    table[position] = sums[slot].add_(table[position]).to(table.dtype)


def _scatter(name: str, accumulate: bool) -> Primitive:
    def run_into(
        x: torch.Tensor, updates: torch.Tensor, *indices: torch.Tensor, out: torch.Tensor
    ) -> torch.Tensor:
        rows = updates.reshape(indices[0].numel(), *x.shape[len(indices) :])
        out.copy_(x)
        sums_halves = accumulate and out.dtype in HALF
        if not (out.numel() and (out.is_cpu or (out.is_cuda and sums_halves))):
            return out.index_put_(tuple(index.reshape(-1) for index in indices), rows, accumulate)
        # The CPU's index_put_ lets threads race where an index repeats, so its results would not repeat exactly.
        position, shape = _row_numbers(x, indices), (x.shape[: len(indices)].numel(), *rows.shape[1:])
        if reshaped_strides(tuple(out.shape), out.stride(), shape) is None:
            touched, position = position.unique(return_inverse=True)
            places = torch.unravel_index(touched, x.shape[: len(indices)])
            block = out[places].contiguous()
            return out.index_put_(places, run_into(block, rows, position, out=block))
        table = out.view(shape)
        if not accumulate:
            table.index_put_((position,), _last_written(rows, position, len(table)))
        elif sums_halves:
            (_add_half_rows if out.is_cpu else _add_half_rows_on_gpu)(table, position.contiguous(), rows)
        else:
            table.index_add_(0, position, rows)
        return out

    def transpose(ct: Atom, operands: Sequence[Atom]) -> list[Tangent]:
        _, updates, *indices = operands
        written = gather(ct, *indices)  # first, so that the scatter can take the memory of `ct`
        return [ct if accumulate else scatter(ct, zeros(updates.type), *indices), written]

    def batch(batching: Batching, operands: Sequence[Atom], batched: Sequence[bool]) -> Atom:
        indices = _with_batch_index(batching, operands[2:], batched[2:])
        return primitive(*batching.lift_all(operands[:2], batched[:2]), *indices)

    def scratch(equation: Equation, _: object) -> int:
        """Half types are summed in a float32 copy of the result, or of the part that the updates reach."""
        x, updates, *indices = equation.operands
        if not accumulate or x.dtype not in HALF:
            return 0
        if (
            x.device.type == "cuda"
        ):  # the rows, their sums and what is read back; the sort's keys and positions
            return 5 * updates.type.nbytes + 4 * indices[0].type.nbytes
        if len(indices) < x.ndim:
            return 0
        return 2 * min(x.type.nbytes, _SPARSE * updates.type.nbytes)

    primitive = Primitive(
        name,
        _infer_scatter,
        lambda x, *rest: run_into(x, *rest, out=x.new_empty(x.shape)),
        linear_jvp(name, 2),
        transpose=transpose,
        batch=batch,
        run_into=run_into,
        reaches=lambda x, updates, *indices: tuple(index.reshape(-1) for index in indices),
        scratch=scratch,
    )
    return primitive


# scatter(x, updates, *indices) is x with `updates` where gather(x, *indices) reads.
scatter = _scatter("scatter", accumulate=False)
scatter_add: Primitive = _scatter("scatter_add", accumulate=True)


def _run_scatter_extremum(
    x: torch.Tensor, updates: torch.Tensor, *indices: torch.Tensor, largest: bool
) -> torch.Tensor:
    result = x.clone(memory_format=torch.contiguous_format)
    if updates.numel():
        rows = updates.reshape(indices[0].numel(), -1)
        positions = _row_numbers(x, indices)[:, None].expand(rows.shape)
        result.view(-1, rows.shape[1]).scatter_reduce_(0, positions, rows, "amax" if largest else "amin")
    return result


def _batch_scatter_extremum(
    batching: Batching, operands: Sequence[Atom], batched: Sequence[bool], largest: bool
) -> Atom:
    indices = _with_batch_index(batching, operands[2:], batched[2:])
    return scatter_extremum(*batching.lift_all(operands[:2], batched[:2]), *indices, largest=largest)


# A scatter that keeps the largest, or smallest, value. It has no derivative: its lowering reroutes one.
scatter_extremum = Primitive(
    "scatter_extremum",
    lambda *operands, largest: _infer_scatter(*operands),
    _run_scatter_extremum,
    batch=_batch_scatter_extremum,
)


def _infer_pick(x: TensorType, index: TensorType, axis: int) -> TensorType:
    result = reduced_type(x, (axis,))
    require(index == result.with_dtype(torch.int64), "cannot pick along axis {} of {} by {}", axis, x, index)
    return result


def _one_hot(x: TensorType, index: Atom, axis: int) -> Atom:
    along = positions(x, axis)
    return p.eq(along, p.broadcast_along(p.convert(index, along.dtype), x.shape, (axis,)))


def _expand_pick(x: Atom, index: Atom, axis: int) -> Atom:
    return only_p(p.where(_one_hot(x.type, index, axis), x, -0.0), axes=(axis,))


# A sum in which all terms but one are -0.0, and which so keeps that one's sign. Only kernels see it.
only_p = reduction(
    "only",
    lambda x, axes: -torch.sum(-x, axes, dtype=x.dtype),
    ALL,
    linear_jvp("only"),
    Combiner("add", lambda _: -0.0),
    transpose=lambda ct, operands, axes: [p.broadcast_along(ct, operands[0].shape, axes)],
)

# One element of each row along `axis`. It fuses as a reduction, where a gather needs its operand stored.
pick = Primitive(
    "pick",
    _infer_pick,
    lambda x, index, axis: x.gather(axis, index.unsqueeze(axis)).squeeze(axis),
    linear_jvp("pick", 1),
    transpose=lambda ct, operands, axis: [place(ct, operands[1], axis=axis, size=operands[0].shape[axis])],
    batch=leading_batch("pick", axis=next_axis),
    expand=_expand_pick,
    tiling=tile_kept_dims,
)


def _infer_place(x: TensorType, index: TensorType, axis: int, size: int) -> TensorType:
    require(index == x.with_dtype(torch.int64), "cannot place {} by {}", x, index)
    return x.with_shape((*x.shape[:axis], size, *x.shape[axis:]))


def _run_place(x: torch.Tensor, index: torch.Tensor, axis: int, size: int) -> torch.Tensor:
    rows = x.new_zeros((*x.shape[:axis], size, *x.shape[axis:]))
    return rows.scatter_(axis, index.unsqueeze(axis), x.unsqueeze(axis))


def _expand_place(x: Atom, index: Atom, axis: int, size: int) -> Atom:
    result = _infer_place(x.type, index.type, axis, size)
    return p.where(_one_hot(result, index, axis), p.broadcast_along(x, result.shape, (axis,)), 0)


def _tile_place(equation: Equation) -> list[Factor]:
    return [Factor((at, at), (dim,)) for at, dim in enumerate(other_dims(equation, equation.outputs[0].ndim))]


# The transpose of `pick`: rows of zeros along a new `axis`, with one element of x in each.
place: Primitive = Primitive(
    "place",
    _infer_place,
    _run_place,
    linear_jvp("place", 1),
    transpose=lambda ct, operands, axis, size: [pick(ct, operands[1], axis=axis)],
    batch=leading_batch("place", axis=next_axis),
    expand=_expand_place,
    tiling=_tile_place,
    fusion=Fusion.BECOMES_ELEMENTWISE,
)
