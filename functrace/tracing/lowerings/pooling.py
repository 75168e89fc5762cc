"""Pooling and interpolation. Most 1-D pools, and forms that take scale factors, are torch's composites."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from functrace import primitives as p
from functrace import torch_internals
from functrace.ir import CPU, Atom, Primitive, Shape
from functrace.ir.sizes import minimum
from functrace.ir.strides import Strides, channel_strides, looks_channels_last
from functrace.ir.substitution import evaluated, is_symbolic, substituted
from functrace.ir.types import FLOAT, INEXACT, require
from functrace.tracing.lowerings.operands import widened
from functrace.tracing.lowerings.registry import contiguous, lowers
from functrace.tracing.trace import Trace
from functrace.tracing.tracer import Layout


@functools.lru_cache(maxsize=1024)
def _probed_size(kernel: p.PlaneKernel, shape: Shape, dtype: torch.dtype, rank: int) -> Shape:
    """The kernel's own answer, and its own refusals, for a batch with no example."""
    examples = 0 if dtype.is_floating_point else 1  # it looks at the dtype only once there is work
    with torch_internals.untraced():
        result = kernel(torch.zeros((examples, min(shape[1], 1), *shape[2:]), dtype=dtype, device="cpu"))
        return tuple((result[0] if isinstance(result, tuple) else result).shape[-rank:])


def _window_count(ceil_mode: bool, size: int, window: int, step: int, pad: int, gap: int) -> int:
    count = (size + 2 * pad - gap * (window - 1) - 1 + ceil_mode * (step - 1)) // step + 1
    # The last window starts inside the input, or in the padding before it.
    return minimum(count, (size + pad - 1) // step + 1) if ceil_mode else count


def _result_size(kernel: p.PlaneKernel, shape: Shape, dtype: torch.dtype, rank: int) -> Shape:
    probed = _probed_size(evaluated(kernel), evaluated(shape), dtype, rank)
    if not is_symbolic([shape[2:], kernel]):
        return probed
    if "upsample" in kernel.name or "adaptive" in kernel.name:
        size = _per_plane(kernel.arguments[0], rank)
    else:
        window, stride, padding, *rest = kernel.arguments
        dilation, ceil_mode = rest[:2] if "max" in kernel.name else ((1,), rest[0])
        settings = (_per_plane(x, rank) for x in (window, stride or window, padding, dilation))
        size = tuple(_window_count(bool(ceil_mode), *x) for x in zip(shape[2:], *settings, strict=True))
    if evaluated(size) != probed or not all(each > 0 for each in (*shape[1:], *size)):
        substituted((shape, kernel), int)
        return probed
    return size


def _per_plane(values: Any, rank: int) -> Shape:
    return tuple(values) * (rank // len(values))


def _probed_dtype(x: Atom) -> torch.dtype:
    """A GPU has kernels for the half types where the CPU has none."""
    return torch.float32 if x.dtype in FLOAT and x.device != CPU else x.dtype


def _lower_planes(primitive: Primitive, name: str, rank: int, defaults: tuple[Any, ...] = ()) -> None:
    """`defaults` are those of the arguments after the first two, where the backward operator has none."""
    keeps_format = rank == 2 or "pool" not in name or "with_indices" in name

    @lowers(f"{name}.default", f"{name}.out", takes_tensors=True)
    def lower(trace: Trace, tensor: torch.Tensor, *given: Any) -> Any:
        x = trace.read(tensor)
        unbatched = x.ndim == rank + 1 and "pool" in name
        require(unbatched or x.ndim == rank + 2, "{} cannot take {}", name, x.type)
        x = p.reshape(x, (1, *x.shape)) if unbatched else x
        channels_last = (
            keeps_format and not unbatched and looks_channels_last(*trace.alias(tensor).layout[:2])
        )
        arguments = tuple(tuple(a) if isinstance(a, list) else a for a in given) + defaults[len(given) - 1 :]
        kernel = p.PlaneKernel(name, arguments, channels_last)
        results = primitive.many(x, kernel=kernel, size=_result_size(kernel, x.shape, _probed_dtype(x), rank))
        shape = results[0].shape[unbatched:]
        strides = channel_strides(shape, channels_last)
        tensors = tuple(trace.wrap(p.reshape(y, shape), strides, tensor.requires_grad) for y in results)
        return primitive.unlisted(tensors)


for _rank in (2, 3):
    _lower_planes(
        p.max_pool, f"max_pool{_rank}d_with_indices", _rank, ((), (0,) * _rank, (1,) * _rank, False)
    )
    _lower_planes(p.max_pool, f"adaptive_max_pool{_rank}d", _rank)
    _lower_planes(p.resample, f"avg_pool{_rank}d", _rank, ((), (0,) * _rank, False, True, None))
    _lower_planes(p.resample, f"_adaptive_avg_pool{_rank}d", _rank)
for _rank, _linear in enumerate(("linear", "bilinear", "trilinear"), 1):
    for _name in ("upsample_nearest", "_upsample_nearest_exact", f"upsample_{_linear}"):
        _lower_planes(p.resample, f"{_name}{_rank}d", _rank)
for _name in ("upsample_bicubic2d", "_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"):
    _lower_planes(p.resample, _name, 2)


@lowers("max_pool1d")
def _max_pool1d(
    x: Atom,
    window: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> Atom:
    """The CPU has a kernel for this, with contiguous results, which the composite keeps from tracers."""
    if x.device.type != "cpu":
        return NotImplemented
    require(x.ndim in (2, 3) and x.dtype in FLOAT, "max_pool1d cannot take {}", x.type)
    ((width,), (step,), (pad,), (gap,)) = window, stride or window, padding, dilation
    kernel = p.PlaneKernel("max_pool2d_with_indices", ((1, width), (1, step), (0, pad), (1, gap), ceil_mode))
    planes = p.reshape(x, (1, *x.shape[:-1], 1, x.shape[-1])[-4:])
    size = _result_size(kernel, planes.shape, x.dtype, 2)
    return p.reshape(p.max_pool(planes, kernel=kernel, size=size), (*x.shape[:-1], size[1]))


def _global_average(x: Atom, output_size: list[int], rank: int) -> Any:
    """The composite would restride a mean in place."""
    if output_size != [1] * rank or x.ndim - rank not in (1, 2) or x.dtype not in INEXACT or not x.type.numel:
        return NotImplemented
    total = p.sum(widened(x), range(x.ndim - rank, x.ndim))
    mean = total / math.prod(x.shape[-rank:])
    return p.reshape(p.convert(mean, x.dtype), (*mean.shape, *output_size))


lowers("adaptive_avg_pool2d")(functools.partial(_global_average, rank=2))
lowers("adaptive_avg_pool3d")(functools.partial(_global_average, rank=3))


def _same_format(shape: Shape, operands: Sequence[Layout]) -> Strides:
    return channel_strides(shape, len(shape) == 4 and looks_channels_last(*operands[0][:2]))


@lowers("pixel_shuffle", layout=_same_format, cuda_layout=contiguous)
def _pixel_shuffle(x: Atom, factor: int) -> Atom:
    *stack, channels, height, width = x.shape
    require(factor > 0 and channels % factor**2 == 0, "cannot shuffle {} by {}", x.type, factor)
    channels //= factor**2
    blocks = p.reshape(x, (math.prod(stack), channels, factor, factor, height, width))
    return p.reshape(
        p.permute(blocks, (0, 1, 4, 2, 5, 3)), (*stack, channels, height * factor, width * factor)
    )


@lowers("pixel_unshuffle", layout=_same_format, cuda_layout=contiguous)
def _pixel_unshuffle(x: Atom, factor: int) -> Atom:
    *stack, channels, height, width = x.shape
    require(
        factor > 0 and height % factor == width % factor == 0, "cannot unshuffle {} by {}", x.type, factor
    )
    height, width = height // factor, width // factor
    blocks = p.reshape(x, (math.prod(stack), channels, height, factor, width, factor))
    return p.reshape(p.permute(blocks, (0, 1, 3, 5, 2, 4)), (*stack, channels * factor**2, height, width))
