"""Primitives that only select and reorder elements. In a kernel they are index arithmetic."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import torch

from functrace import primitives as p
from functrace.ir import CPU, Atom, Literal, Primitive, Shape, TensorType
from functrace.ir.index_maps import ROW_MAJOR, IndexMap, along
from functrace.ir.sizes import are_same
from functrace.ir.types import require
from functrace.primitives.rules import Batching, leading_batch, linear_jvp, next_axes, shifted


def _infer_broadcast(x: TensorType, shape: Shape, dims: Shape, device: torch.device) -> TensorType:
    fits = tuple(shape[dim] for dim in dims) == x.shape and list(dims) == sorted(set(dims))
    require(fits, "cannot broadcast {} to dimensions {} of {}", x, dims, shape)
    require(device == x.device or (x.device == CPU and not x.shape), "cannot use {} on {}", x, device)
    return TensorType(shape, x.dtype, device)


def _run_broadcast(x: torch.Tensor, shape: Shape, dims: Shape, device: torch.device) -> torch.Tensor:
    if x.device != device:
        x = torch.full((), x.item(), dtype=x.dtype, device=device)
    if dims and dims[0] != len(shape) - len(dims):
        x = x.view([size if dim in dims else 1 for dim, size in enumerate(shape)])
    return x.expand(shape)


def _transpose_broadcast(
    ct: Atom, operands: Sequence[Atom], shape: Shape, dims: Shape, device: torch.device
) -> list[Atom]:
    summed = p.sum(ct, [dim for dim in range(len(shape)) if dim not in dims])
    return [p.to_device(summed, operands[0].device)]


def _batch_broadcast(
    batching: Batching, operands: Sequence[Atom], _: object, shape: Shape, dims: Shape, device: torch.device
) -> Atom:
    return broadcast_in_dim(p.to_device(operands[0], device), (batching.size, *shape), (0, *shifted(dims)))


broadcast_p = Primitive(
    "broadcast",
    _infer_broadcast,
    _run_broadcast,
    linear_jvp("broadcast"),
    transpose=_transpose_broadcast,
    batch=_batch_broadcast,
    view=lambda x, shape, dims, device: list(map(along, dims)),
    aliases=True,
)


def broadcast_in_dim(x: Atom, shape: Shape, dims: Iterable[int], device: torch.device | None = None) -> Atom:
    """`x` repeated to `shape`, its dimensions becoming `dims`. A 0-dim CPU value may change `device`."""
    device = device or x.device
    if are_same(shape, x.shape) and device == x.device:
        return x
    if isinstance(x, Literal):
        return Literal(x.value, _infer_broadcast(x.type, shape, tuple(dims), device))
    return broadcast_p(x, shape=shape, dims=tuple(dims), device=device)


def broadcast_to(x: Atom, shape: Shape, device: torch.device | None = None) -> Atom:
    """Broadcasting as torch does it: aligned on the right, and stretching dimensions of size 1."""
    extra = len(shape) - x.ndim
    require(extra >= 0, "cannot broadcast {} to {}", x.type, shape)
    kept = [
        dim
        for dim, size in enumerate(x.shape, extra)
        if are_same([size], [shape[dim]]) or size != 1 or shape[dim] == 1
    ]
    return broadcast_in_dim(reshape(x, [x.shape[dim - extra] for dim in kept]), shape, kept, device)


def broadcast_along(x: Atom, shape: Shape, axes: Sequence[int]) -> Atom:
    """The result of a reduction over `axes`, repeated back to `shape`."""
    return broadcast_in_dim(x, shape, [dim for dim in range(len(shape)) if dim not in axes])


def _infer_reshape(x: TensorType, shape: Shape) -> TensorType:
    # Unlike `==` of two sizes, this also holds where a pass has dropped a symbolic size that it found to be 1.
    has_same_count = math.prod(shape) - x.numel == 0
    require(has_same_count and all(size >= 0 for size in shape), "cannot reshape {} to {}", x, shape)
    return x.with_shape(shape)


reshape_p = Primitive(
    "reshape",
    _infer_reshape,
    lambda x, shape: x.reshape(shape),
    linear_jvp("reshape"),
    transpose=lambda ct, operands, shape: [reshape(ct, operands[0].shape)],
    batch=leading_batch("reshape", shape=lambda shape, size: (size, *shape)),
    view=lambda x, shape: ROW_MAJOR,
    aliases=True,
)


def reshape(x: Atom, shape: Iterable[int]) -> Atom:
    shape = tuple(shape)
    return x if are_same(shape, x.shape) else reshape_p(x, shape=shape)


def _infer_permute(x: TensorType, order: Shape) -> TensorType:
    require(sorted(order) == list(range(x.ndim)), "{} is not an order for the dimensions of {}", order, x)
    return x.with_shape(x.shape[dim] for dim in order)


def inverse_order(order: Sequence[int]) -> Shape:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


permute_p = Primitive(
    "permute",
    _infer_permute,
    lambda x, order: x.permute(order),
    linear_jvp("permute"),
    transpose=lambda ct, _, order: [permute(ct, inverse_order(order))],
    batch=leading_batch("permute", order=lambda order, _: (0, *shifted(order))),
    view=lambda x, order: list(map(along, inverse_order(order))),
    aliases=True,
)


def permute(x: Atom, order: Iterable[int]) -> Atom:
    order = tuple(order)
    return x if order == tuple(range(x.ndim)) else permute_p(x, order=order)


def move_axis(x: Atom, source: int, target: int) -> Atom:
    order = [dim for dim in range(x.ndim) if dim != source % x.ndim]
    order.insert(target % x.ndim, source % x.ndim)
    return permute(x, order)


def _infer_flip(x: TensorType, axes: Shape) -> TensorType:
    require(len(set(axes) & set(range(x.ndim))) == len(axes), "cannot flip axes {} of {}", axes, x)
    return x


def _flip_indices(x: TensorType, axes: Shape) -> IndexMap:
    return [along(dim, size - 1, -1) if dim in axes else along(dim) for dim, size in enumerate(x.shape)]


flip_p = Primitive(
    "flip",
    _infer_flip,
    lambda x, axes: x.flip(axes),
    linear_jvp("flip"),
    transpose=lambda ct, _, axes: [flip(ct, axes)],
    batch=leading_batch("flip", axes=next_axes),
    view=_flip_indices,
)


def flip(x: Atom, axes: Iterable[int]) -> Atom:
    axes = tuple(sorted(axes))
    return flip_p(x, axes=axes) if axes else x
