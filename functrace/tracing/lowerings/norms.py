"""Normalisation layers. instance_norm is a composite of batch_norm."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from functrace import primitives as p
from functrace import torch_internals
from functrace.ir import Atom, Shape
from functrace.ir.strides import Strides, channel_strides, looks_channels_last
from functrace.ir.types import FLOAT, HALF, require
from functrace.tracing.devices import usable
from functrace.tracing.lowerings.copies import like_first
from functrace.tracing.lowerings.operands import cast, cast_like, widened
from functrace.tracing.lowerings.reductions import count_of
from functrace.tracing.lowerings.registry import contiguous, lowers
from functrace.tracing.trace import Trace
from functrace.tracing.tracer import Layout


def like_input_format(shape: Shape, operands: Sequence[Layout]) -> Strides:
    """Channels last if the strides of the input suggest it, else contiguous."""
    return channel_strides(shape, looks_channels_last(shape, operands[0].strides))


def _check_parameters(x: Atom, shape: Shape, *parameters: Atom | None) -> None:
    """`parameters` have `shape`, and the dtype of `x`; for a half type they may all be float32 instead."""
    given = [parameter.type for parameter in parameters if parameter is not None]
    dtype = given[0].dtype if given else x.dtype
    fits = x.dtype in FLOAT and (dtype == x.dtype or (x.dtype in HALF and dtype == torch.float32))
    wanted = x.type.with_shape(shape).with_dtype(dtype)
    require(fits and all(type == wanted for type in given), "cannot normalise {} with {}", x.type, given)


def _check_mixed(norm: Callable[..., Tensor], size: Any, x: Atom, *parameters: Atom | None) -> None:
    """Whether a half type goes with float32 parameters is the kernel's to say. CUDA's refuses."""
    if any(parameter is not None and parameter.dtype != x.dtype for parameter in parameters):
        with torch_internals.untraced():
            weight = torch.ones(2, dtype=torch.float32, device=usable(x.device))
            norm(weight.to(x.dtype)[None], size, weight, weight)


def _standardized(x: Atom, axes: Shape, eps: float) -> Sequence[Atom]:
    x = widened(x)
    rows = p.reduced_type(x.type, axes)
    return p.standardize.many(x, p.broadcast_to(cast(eps, x.dtype), rows.shape, x.device), axes=axes)


def _inverse_deviation(variance: Atom, eps: float) -> Atom:
    return p.rsqrt(variance + cast_like(eps, variance))


def _affine(y: Atom, weight: Atom | None, bias: Atom | None, dims: Shape) -> Atom:
    if weight is not None:
        y = y * p.broadcast_in_dim(p.convert(weight, y.dtype), y.shape, dims)
    return y if bias is None else y + p.broadcast_in_dim(p.convert(bias, y.dtype), y.shape, dims)


def _trailing_axes(x: Atom, shape: Sequence[int]) -> Shape:
    require(shape and x.shape[-len(shape) :] == tuple(shape), "{} does not end in {}", x.type, shape)
    return tuple(range(x.ndim - len(shape), x.ndim))


@lowers("layer_norm")
def _layer_norm(
    x: Atom,
    shape: Sequence[int],
    weight: Atom | None = None,
    bias: Atom | None = None,
    eps: float = 1e-5,
    cudnn: bool = True,
) -> Atom:
    axes = _trailing_axes(x, shape)
    _check_parameters(x, tuple(shape), weight, bias)
    _check_mixed(torch.layer_norm, (2,), x, weight, bias)
    return p.convert(_affine(_standardized(x, axes, eps)[0], weight, bias, axes), x.dtype)


@lowers("rms_norm", layout=like_input_format)
def _rms_norm(x: Atom, shape: Sequence[int], weight: Atom | None = None, eps: float | None = None) -> Any:
    if x.dtype not in FLOAT or (weight is not None and weight.dtype not in FLOAT):
        return NotImplemented
    axes, wide = _trailing_axes(x, shape), widened(x)
    scale = _inverse_deviation(
        p.mean(p.power(wide, 2), axes), torch.finfo(wide.dtype).eps if eps is None else eps
    )
    return p.convert(_affine(wide * p.broadcast_along(scale, x.shape, axes), weight, None, axes), x.dtype)


@lowers("group_norm", layout=like_input_format, cuda_layout=contiguous)
def _group_norm(
    x: Atom,
    groups: int,
    weight: Atom | None = None,
    bias: Atom | None = None,
    eps: float = 1e-5,
    cudnn: bool = True,
) -> Atom:
    batch, channels, *area = x.shape
    require(
        groups > 0 and channels % groups == 0, "cannot split {} channels into {} groups", channels, groups
    )
    _check_parameters(x, (channels,), weight, bias)
    _check_mixed(torch.group_norm, 1, x, weight, bias)
    y = _standardized(p.reshape(x, (batch, groups, channels // groups, math.prod(area))), (2, 3), eps)[0]
    # The affine step keeps the grouped shape, and so stays in the kernel of the statistics.
    weight, bias = (None if v is None else p.reshape(v, y.shape[1:3]) for v in (weight, bias))
    return p.reshape(p.convert(_affine(y, weight, bias, (1, 2)), x.dtype), x.shape)


def _update_running(trace: Trace, running: Tensor | None, statistic: Atom, momentum: float) -> None:
    if running is not None:
        old, rate = trace.read(running), cast_like(momentum, statistic)
        new = rate * p.stop_gradient(statistic) + (1 - rate) * widened(old)
        with torch.no_grad():
            trace.write(running, p.convert(new, old.dtype))


@lowers("batch_norm", takes_tensors=True)
def _batch_norm(
    trace: Trace,
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn: bool,
) -> Tensor:
    x = trace.read(input)
    parameters = [None if t is None else trace.read(t) for t in (weight, bias, running_mean, running_var)]
    gain, offset, center, variance = parameters
    if x.ndim == 1 and not x.type.numel:  # eager looks at no shape, and ties the result to the parameters
        return NotImplemented
    on_cuda = x.device.type == "cuda"
    # There the running statistics need not have the dtype of the weights.
    for group in (parameters[:2], parameters[2:]) if on_cuda else [parameters]:
        _check_parameters(x, (x.shape[1],), *group)
    require((center is None) == (variance is None), "running_mean and running_var go together")
    axes = (0, *range(2, x.ndim))
    count = count_of(x, axes)
    if not count:
        y = widened(x)
    elif training:
        # All that varies only by channel is folded together. So the gradient needs just `x`, and takes two sums.
        estimate, error, variance = p.centered_moments(widened(x), axes)
        # A difference would be merged with that in the moments, and stored for one pass to hand to the next.
        y = widened(x) + p.broadcast_along(-estimate, x.shape, axes)
        scale = _inverse_deviation(variance, eps)
        gain = scale if gain is None else scale * widened(gain)
        offset = -error * gain if offset is None else widened(offset) - error * gain
        _update_running(trace, running_mean, estimate + error, momentum)
        _update_running(trace, running_var, variance * count / (count - 1), momentum)
    else:
        if center is None or variance is None:
            raise RuntimeError("running_mean must be defined in evaluation mode")
        y = widened(x) - p.broadcast_along(widened(center), x.shape, axes)
        scale = _inverse_deviation(widened(variance), eps)
        gain = scale if gain is None else scale * widened(gain)
    result = p.convert(_affine(y, gain, offset, (1,)), x.dtype)
    requires_grad = any(t is not None and t.requires_grad for t in (input, weight, bias))
    tensors = input, weight, bias, running_mean, running_var
    keeps_strides = on_cuda and not torch_internals.batch_norm_uses_library(*tensors, training, eps)
    layout = like_first if keeps_strides else like_input_format
    return trace.wrap(result, layout(x.shape, [trace.alias(input).layout]), requires_grad)
