"""Pooling and interpolation: kernels that map each plane of [examples, channels, *positions] alone."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch

from functrace import primitives as p
from functrace.ir import Atom, Equation, Primitive, Shape, TensorType
from functrace.ir.atoms import PRIMITIVES
from functrace.ir.primitive import Rule
from functrace.ir.strides import Strides, channel_strides
from functrace.ir.types import require
from functrace.primitives.rules import Batching, Tangent, leading_batch, linear_jvp
from functrace.primitives.tiling import Factor, shared_dims


class PlaneKernel(NamedTuple):
    """An ATen operator with its arguments after the input, and the memory format that it works in."""

    name: str
    arguments: tuple[Hashable, ...]
    channels_last: bool = False

    def __call__(self, x: torch.Tensor) -> Any:
        return getattr(torch.ops.aten, self.name).default(self._formatted(x), *self.arguments)

    def backward(self, y: torch.Tensor, size: Shape) -> torch.Tensor:
        """The transpose of a linear kernel, for an input of spatial shape `size`."""
        operator = getattr(torch.ops.aten, f"{self.name}_backward").default
        y, shape = self._formatted(y), (*y.shape[:2], *size)
        if "upsample" in self.name:
            return operator(y, self.arguments[0], shape, *self.arguments[1:])
        return operator(y, self._unread(y, size), *(() if "adaptive" in self.name else self.arguments))

    def backward_of_max(self, y: torch.Tensor, index: torch.Tensor, size: Shape) -> torch.Tensor:
        operator = getattr(torch.ops.aten, f"{self.name}_backward").default
        return operator(self._formatted(y), self._unread(y, size), *self.arguments, self._formatted(index))

    def _unread(self, y: torch.Tensor, size: Shape) -> torch.Tensor:
        """An input that gives only its shape and format."""
        shape = (*y.shape[:2], *size)
        return y.new_empty_strided(shape, channel_strides(shape, self.channels_last))

    def _formatted(self, x: torch.Tensor) -> torch.Tensor:
        return x.contiguous(memory_format=p.memory_format(x.ndim, self.channels_last))


def _infer(x: TensorType, size: Shape, **_: Any) -> TensorType:
    require(x.ndim == len(size) + 2, "cannot map the planes of {} to {}", x, size)
    return x.with_shape(x.shape[:2] + size)


def _strides(x: TensorType, kernel: PlaneKernel, size: Shape) -> Strides:
    return channel_strides(x.shape[:2] + size, kernel.channels_last)


def _tile_planes(equation: Equation) -> list[Factor]:
    params = equation.params
    return shared_dims(
        equation, range(equation.outputs[0].ndim - (params.get("rank") or len(params["size"])))
    )


def _batch_as_examples(name: str) -> Rule:
    def batch(_: Batching, operands: Sequence[Atom], __: Sequence[bool], **params: Any) -> Any:
        primitive, (x,) = PRIMITIVES[name], operands
        folded = p.reshape(x, (x.shape[0] * x.shape[1], *x.shape[2:]))
        results = [p.reshape(y, x.shape[:2] + y.shape[1:]) for y in primitive.bind([folded], params)]
        return primitive.unlisted(results)

    return batch


def _linear_map(name: str, run: Rule, transpose: str) -> Primitive:
    return Primitive(
        name,
        _infer,
        run,
        linear_jvp(name),
        transpose=lambda ct, xs, kernel, size: [
            PRIMITIVES[transpose](ct, kernel=kernel, size=xs[0].shape[2:])
        ],
        batch=_batch_as_examples(name),
        strides=_strides,
        tiling=_tile_planes,
    )


# Average pooling or interpolation. `size` is the spatial shape of the result.
resample = _linear_map("resample", lambda x, kernel, size: kernel(x), "resample_back")
resample_back = _linear_map("resample_back", lambda y, kernel, size: kernel.backward(y, size), "resample")


def _infer_max_pool(x: TensorType, size: Shape, **_: Any) -> list[TensorType]:
    values = _infer(x, size)
    return [values, values.with_dtype(torch.int64)]


def _jvp_max_pool(
    tangents: Sequence[Atom], _: Sequence[Atom], results: Sequence[Atom], kernel: PlaneKernel, size: Shape
) -> list[Tangent]:
    # CUDA's backward kernel needs no atomics, and keeps the memory format.
    has_backward = results[0].device.type == "cuda" and kernel.name == "max_pool2d_with_indices"
    origin = {"kernel": kernel} if has_backward else {}
    return [pool_at(tangents[0], results[1], rank=len(size), **origin), None]


# The maximum of each window, and its flat position in the plane. Of equal elements the first wins.
max_pool = Primitive(
    "max_pool",
    _infer_max_pool,
    lambda x, kernel, size: kernel(x),
    _jvp_max_pool,
    batch=_batch_as_examples("max_pool"),
    strides=lambda x, **params: [_strides(x, **params)] * 2,
    tiling=_tile_planes,
    multiple=True,
)


def _infer_pool_at(x: TensorType, index: TensorType, rank: int, **_: Any) -> TensorType:
    require(
        x.shape[:-rank] == index.shape[:-rank] and index.dtype == torch.int64,
        "cannot pool {} at {}",
        x,
        index,
    )
    return index.with_dtype(x.dtype)


def _infer_unpool(y: TensorType, index: TensorType, size: Shape, **_: Any) -> TensorType:
    require(index == y.with_dtype(torch.int64), "cannot unpool {} at {}", y, index)
    return y.with_shape(y.shape[: -len(size)] + size)


def _unpool_strides(
    y: TensorType, _: TensorType, size: Shape, kernel: PlaneKernel | None = None, channels_last: bool = False
) -> Strides:
    """Only a plan asks for `channels_last`."""
    channels_last |= bool(kernel and kernel.channels_last and y.ndim == 4)
    return channel_strides(y.shape[: -len(size)] + size, channels_last)


def _run_unpool(
    y: torch.Tensor, index: torch.Tensor, size: Shape, kernel: PlaneKernel | None = None, **_: bool
) -> torch.Tensor:
    rank = len(size)
    if kernel and y.numel():
        x = kernel.backward_of_max(y.flatten(0, -4), index.flatten(0, -4), size)
        return x.unflatten(0, y.shape[:-3]) if y.ndim > 4 else x
    x = y.new_zeros((*y.shape[:-rank], *size))
    x.flatten(-rank).scatter_add_(-1, index.flatten(-rank), y.flatten(-rank))
    return x


# The elements at flat positions within the last `rank` dimensions. Unlike `gather`, it needs no index
# for the other dimensions, and its transpose runs over the planes in parallel. With `kernel`, the positions
# are those that it chose, and the transpose is its backward kernel.
pool_at: Primitive = Primitive(
    "pool_at",
    _infer_pool_at,
    lambda x, index, rank, **_: x.flatten(-rank).gather(-1, index.flatten(-rank)).view(index.shape),
    linear_jvp("pool_at", 1),
    transpose=lambda ct, operands, rank, **origin: [
        unpool(ct, operands[1], size=operands[0].shape[-rank:], **origin)
    ],
    batch=leading_batch("pool_at"),
    tiling=_tile_planes,
)
unpool: Primitive = Primitive(
    "unpool",
    _infer_unpool,
    _run_unpool,
    linear_jvp("unpool", 1),
    transpose=lambda ct, operands, size, **origin: [pool_at(ct, operands[1], rank=len(size), **origin)],
    batch=leading_batch("unpool"),
    strides=_unpool_strides,
    tiling=_tile_planes,
)
