"""Taking blocks out of tensors and putting them together, at positions known while tracing."""

from __future__ import annotations

import builtins
import itertools
from collections.abc import Iterable, Sequence

import torch

from functrace.ir import Atom, Fusion, Primitive, Shape, TensorType, zeros
from functrace.ir.index_maps import IndexMap, along
from functrace.ir.primitive import Block
from functrace.ir.sizes import are_same
from functrace.ir.types import require
from functrace.primitives.rules import Tangent, dense, leading_batch, linear_jvp, next_axis
from functrace.primitives.tiling import tile_other_dims


def _resized(x: TensorType, axis: int, size: int) -> TensorType:
    return x.with_shape((*x.shape[:axis], size, *x.shape[axis + 1 :]))


def _subscript(axis: int, start: int, size: int, step: int) -> tuple[builtins.slice, ...]:
    return (builtins.slice(None),) * axis + (builtins.slice(start, start + size * step, step),)


def _window(x: torch.Tensor, axis: int, start: int, size: int, step: int) -> torch.Tensor:
    return x.narrow(axis, start, size) if step == 1 else x[_subscript(axis, start, size, step)]


def _infer_slice(x: TensorType, axis: int, start: int, size: int, step: int) -> TensorType:
    require(0 <= axis < x.ndim and start >= 0 and size >= 0 and step > 0, "bad slice of {}", x)
    end = start + (size - 1) * step + 1 if size else start
    require(end <= x.shape[axis], "a slice up to {} overruns axis {} of {}", end, axis, x)
    return _resized(x, axis, size)


def _transpose_slice(
    ct: Atom, operands: Sequence[Atom], axis: int, start: int, size: int, step: int
) -> list[Atom]:
    return [update_slice(zeros(operands[0].type), ct, axis, start, step)]


def _slice_indices(x: TensorType, axis: int, start: int, size: int, step: int) -> IndexMap:
    return [along(dim, start, step) if dim == axis else along(dim) for dim in range(x.ndim)]


slice_p = Primitive(
    "slice",
    _infer_slice,
    _window,
    linear_jvp("slice"),
    transpose=_transpose_slice,
    batch=leading_batch("slice", axis=next_axis),
    view=_slice_indices,
    aliases=True,
)


def slice(x: Atom, axis: int, start: int, size: int, step: int = 1) -> Atom:
    """`size` positions along `axis`, `step` apart from `start`."""
    if are_same((size, start, step), (x.shape[axis], 0, 1)):
        return x
    return slice_p(x, axis=axis, start=start, size=size, step=step)


def _infer_update_slice(x: TensorType, block: TensorType, axis: int, start: int, step: int) -> TensorType:
    window = _infer_slice(x, axis, start, block.shape[axis], step)
    require(window == block, "cannot write {} into a slice of type {}", block, window)
    return x


def _update_into(
    x: torch.Tensor, block: torch.Tensor, out: torch.Tensor, axis: int, start: int, step: int
) -> torch.Tensor:
    _window(out.copy_(x), axis, start, block.shape[axis], step).copy_(block)
    return out


def _transpose_update_slice(
    ct: Atom, operands: Sequence[Atom], axis: int, start: int, step: int
) -> list[Atom]:
    block = operands[1].type
    return [
        update_slice(ct, zeros(block), axis, start, step),
        slice(ct, axis, start, block.shape[axis], step),
    ]


update_slice_p = Primitive(
    "update_slice",
    _infer_update_slice,
    lambda x, block, **params: _update_into(x, block, x.new_empty(x.shape), **params),
    linear_jvp("update_slice"),
    transpose=_transpose_update_slice,
    batch=leading_batch("update_slice", axis=next_axis),
    run_into=_update_into,
    copies=lambda x, block, axis, start, step: [Block(), Block(axis, start, step)],
    reaches=lambda x, block, axis, start, step: _subscript(axis, start, block.shape[axis], step),
    tiling=tile_other_dims,
)


def update_slice(x: Atom, block: Atom, axis: int, start: int, step: int = 1) -> Atom:
    """`x` with `block` in place of the matching `slice`."""
    is_whole = are_same(block.shape, x.shape) and block.type == x.type
    return block if is_whole else update_slice_p(x, block, axis=axis, start=start, step=step)


def _infer_concat(first: TensorType, *rest: TensorType, axis: int) -> TensorType:
    require(0 <= axis < first.ndim, "cannot concatenate {} along axis {}", first, axis)
    for part in rest:
        fits = part.ndim == first.ndim and _resized(part, axis, 0) == _resized(first, axis, 0)
        require(fits, "cannot concatenate {} and {} along axis {}", first, part, axis)
    return _resized(first, axis, sum(part.shape[axis] for part in (first, *rest)))


def _concat_blocks(*parts: TensorType, axis: int) -> list[Block]:
    starts = itertools.accumulate((part.shape[axis] for part in parts[:-1]), initial=0)
    return [Block(axis, start) for start in starts]


concat_p = Primitive(
    "concat",
    _infer_concat,
    lambda *parts, axis: torch.cat(parts, axis),
    linear_jvp("concat"),
    transpose=lambda ct, parts, axis: split(ct, axis, [part.shape[axis] for part in parts]),
    batch=leading_batch("concat", axis=next_axis),
    run_into=lambda *parts, out, axis: torch.cat(parts, axis, out=out),
    copies=_concat_blocks,
    tiling=tile_other_dims,
)


def concat(parts: Sequence[Atom], axis: int) -> Atom:
    return parts[0] if len(parts) == 1 else concat_p(*parts, axis=axis)


def _infer_split(x: TensorType, axis: int, sizes: Shape) -> list[TensorType]:
    fits = sum(sizes) == x.shape[axis] and all(each >= 0 for each in sizes)
    require(fits, "cannot split axis {} of {} into sizes {}", axis, x, sizes)
    return [_resized(x, axis, size) for size in sizes]


def _expand_split(x: Atom, axis: int, sizes: Shape) -> list[Atom]:
    starts = itertools.accumulate(sizes, initial=0)
    return [slice(x, axis, start, size) for start, size in zip(starts, sizes, strict=False)]


def _transpose_split(cts: Sequence[Tangent], operands: Sequence[Atom], axis: int, sizes: Shape) -> list[Atom]:
    parts = [zeros(type) for type in _infer_split(operands[0].type, axis, sizes)]
    return [concat([dense(ct, part) for ct, part in zip(cts, parts, strict=True)], axis)]


# Slices would do, but their gradients are padded and summed where this one's is a single concat.
split_p = Primitive(
    "split",
    _infer_split,
    jvp=linear_jvp("split"),
    transpose=_transpose_split,
    batch=leading_batch("split", axis=next_axis),
    expand=_expand_split,
    fusion=Fusion.BECOMES_VIEWS,
    multiple=True,
)


def split(x: Atom, axis: int, sizes: Iterable[int]) -> Sequence[Atom]:
    return split_p.many(x, axis=axis, sizes=tuple(sizes))
