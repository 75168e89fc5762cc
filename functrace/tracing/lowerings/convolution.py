"""Convolution. torch's composites bring `conv2d` and its kin here, batched and with explicit padding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from functrace import primitives as p
from functrace.ir import CPU, Atom, Shape, zeros
from functrace.ir.strides import channel_strides, looks_channels_last
from functrace.ir.types import HALF, require
from functrace.tracing.lowerings.operands import widened
from functrace.tracing.lowerings.registry import lowers
from functrace.tracing.trace import Trace


def _per_dimension(values: Sequence[int], rank: int, least: int) -> Shape:
    require(len(values) in (1, rank) and min(values) >= least, "{} does not suit a convolution", values)
    return tuple(values) * (rank // len(values))


def _transposed(y: Atom, w: Atom, sliding: p.Sliding, extra: Shape) -> Atom:
    fits = all(
        more < max(step, gap) for more, step, gap in zip(extra, sliding.stride, sliding.dilation, strict=True)
    )
    require(fits, "output padding must be smaller than either stride or dilation")
    dimensions = zip(y.shape[2:], w.shape[2:], *sliding[:3], extra, strict=True)
    size = tuple(
        (windows - 1) * step - 2 * pad + gap * (taps - 1) + 1 + more
        for windows, taps, step, pad, gap, more in dimensions
    )
    # Output padding of a whole stride makes room for windows that `y` does not have.
    for axis, windows in enumerate(sliding.windows(size, w.shape[2:]), 2):
        whole = y.type.with_shape((*y.shape[:axis], windows, *y.shape[axis + 1 :]))
        y = p.update_slice(zeros(whole), y, axis, 0)
    return p.convolution_input(w, y, size=size, sliding=sliding)


def _works_channels_last(trace: Trace, x: torch.Tensor, weight: torch.Tensor) -> bool:
    if x.ndim == 5 and x.is_cpu and x.dtype != torch.float32:  # torch's own 3-D kernels have one format
        return False
    if x.is_cuda and x.dtype == torch.float64:  # cuDNN is not given doubles in that format
        return False
    return any(looks_channels_last(*trace.alias(tensor).layout[:2]) for tensor in (x, weight))


@lowers("convolution", "_convolution", takes_tensors=True)
def _convolution(
    trace: Trace,
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    *_: Any,
) -> torch.Tensor:
    x, w = trace.read(input), trace.read(weight)
    dtype, rank = x.dtype, w.ndim - 2
    require(1 <= rank <= 3 and groups > 0 and w.dtype == dtype, "cannot convolve {} by {}", x.type, w.type)
    sliding = p.Sliding(
        _per_dimension(stride, rank, 1),
        _per_dimension(padding, rank, 0),
        _per_dimension(dilation, rank, 1),
        groups,
        _works_channels_last(trace, input, weight),
    )
    extra = _per_dimension(output_padding, rank, 0)
    if not transposed and x.ndim == w.ndim and x.shape[1] == w.shape[1] == 0:  # torch then gives no channels
        shape = (x.shape[0], 0, *sliding.windows(x.shape[2:], w.shape[2:]))
        return trace.wrap(zeros(x.type.with_shape(shape)), None, input.requires_grad or weight.requires_grad)
    if bias is not None and dtype in HALF and x.device == CPU:  # its kernels add the bias before they round
        x, w = widened(x), widened(w)
    if transposed:
        y = _transposed(x, w, sliding, extra)
    else:
        y = p.convolution(x, w, size=sliding.windows(x.shape[2:], w.shape[2:]), sliding=sliding)
    if bias is not None:
        b = trace.read(bias)
        require(b.dtype == dtype and b.device == y.device, "bias {} does not fit {}", b.type, y.type)
        y = y + p.broadcast_in_dim(p.convert(b, y.dtype), y.shape, (1,))
    requires_grad = any(tensor is not None and tensor.requires_grad for tensor in (input, weight, bias))
    return trace.wrap(p.convert(y, dtype), channel_strides(y.shape, sliding.channels_last), requires_grad)
