"""Convolutions and their gradients as routines, on tensors whose channels are neighbours in memory.

windows.c describes how they walk over the pixels, and the panels in which they hold the weights.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from functrace.backends.c.arguments import ceil_div
from functrace.backends.cpu import host
from functrace.backends.cpu.gemm import panel_width
from functrace.backends.cpu.routines import Header, Routine, from_template, lanes_of
from functrace.ir import Equation, Shape, TensorType
from functrace.ir.sizes import maximum, minimum, value_of
from functrace.ir.strides import Strides, reshaped_strides
from functrace.ir.substitution import is_symbolic
from functrace.primitives import Sliding

# The panels that a thread works on stay in the second-level cache, beside the pixels that stream past them.
_CHUNK_BYTES = 1 << 18
_MOST_PANELS = 256
# Pixels to a block. The gradient for the weights keeps a panel of them in the first-level cache, and takes
# more where taps divide them into classes.
_BLOCK, _SUMMED_BLOCK = 512, 128
# That gradient reads this many channels of each pixel at a time.
_MOST_INPUTS = 256
# With fewer pixels, threads take panels of their own, since packing or combining them is much of the work.
_MANY_PIXELS = 1024
_SHARES = 8
# In multiplications. A depthwise one costs as much as several of a product.
_WORK_PER_THREAD, _DEPTHWISE_COST = 1 << 18, 4
# Of a pixel's results. With fewer, too many lanes are idle.
_LEAST_BYTES, _LEAST_BYTES_IN_GROUP = 24, 64
# Bounds the tables of taps and runs.
_MOST_TAPS = 1 << 12

_WINDOWS = Header(
    "windows.c", lambda dtype: {"VECTORS": panel_width(dtype) // lanes_of(dtype), "WIDTH": panel_width(dtype)}
)


class _Weights(NamedTuple):
    """Channels of the target and of the source, in each group. A depthwise convolution is one group with one input."""

    groups: int
    outputs: int
    inputs: int
    taps: int
    steps: Strides  # along each of those
    is_depthwise: bool


def is_depthwise(w: Shape, groups: int) -> bool:
    return groups > 1 and w[:2] == (groups, 1)


def has_routine(role: str, w: TensorType, sliding: Sliding) -> bool:
    """Whether the convolution that gives the tensor `role` fills enough of the vectors to be quicker than torch's."""
    is_plain = w.dtype in (torch.float32, torch.float64) and not is_symbolic(
        [w.shape, sliding._replace(padding=())]
    )
    if (
        not is_plain
        or "x86" not in host.simd().tags
        or math.prod(w.shape[2:]) + max(sliding.stride) > _MOST_TAPS
    ):
        return False
    lanes, groups = lanes_of(w.dtype), sliding.groups
    if is_depthwise(w.shape, groups):
        return groups >= lanes
    outputs = w.shape[1] if role == "x" else w.shape[0] // groups
    return outputs * w.dtype.itemsize >= (_LEAST_BYTES if groups == 1 else _LEAST_BYTES_IN_GROUP)


def weight_steps(shape: Shape, strides: Strides) -> Strides | None:
    """Along the outputs, the inputs and the taps, if the taps are evenly spaced."""
    taps = reshaped_strides(shape[2:], strides[2:], (math.prod(shape[2:]),))
    return taps and (*strides[:2], *taps)


def has_adjacent_channels(shape: Shape, strides: Strides) -> bool:
    return shape[1] == 1 or strides[1] == 1


def _weights(shape: Shape, steps: Strides, groups: int, is_transposed: bool) -> _Weights:
    (output_step, input_step, tap_step), taps = steps, math.prod(shape[2:])
    if is_depthwise(shape, groups):
        return _Weights(1, groups, 1, taps, (0, output_step, taps * tap_step, tap_step), True)
    outputs, inputs = shape[0] // groups, shape[1]
    group_step = outputs * output_step
    if is_transposed:
        return _Weights(groups, inputs, outputs, taps, (group_step, input_step, output_step, tap_step), False)
    return _Weights(groups, outputs, inputs, taps, (group_step, output_step, input_step, tap_step), False)


class _Blocks(NamedTuple):
    """How the panels are divided. See `Geometry` in windows.c."""

    width: int
    panels: int
    chunk: int
    slice: int
    block: int
    shares_pixels: bool


def _even(count: int, most: int) -> int:
    """The size of the fewest equal parts that have at most `most`."""
    return ceil_div(count, ceil_div(count, max(most, 1)))


def _blocks(weights: _Weights, dtype: torch.dtype, pixels: int, sums_weights: bool) -> _Blocks:
    groups, outputs, inputs, taps, *_ = weights
    lanes = lanes_of(dtype)
    width = lanes if weights.is_depthwise else min(panel_width(dtype), ceil_div(outputs, lanes) * lanes)
    panels, row_bytes = groups * ceil_div(outputs, width), width * dtype.itemsize
    slice = _even(inputs, _CHUNK_BYTES // (taps * row_bytes))
    most = min(_CHUNK_BYTES // (taps * slice * row_bytes), _MOST_PANELS)
    has_many = value_of(pixels) >= _MANY_PIXELS
    if not sums_weights:
        chunk = _even(panels, most if has_many else min(most, panels // 2))
        return _Blocks(width, panels, chunk, slice, _BLOCK, True)
    block = _SUMMED_BLOCK * (2 if taps > 1 and row_bytes <= 128 else 1)
    if has_many and slice == inputs and panels <= 2 * most:
        return _Blocks(width, panels, panels, slice, block, True)
    slice = _even(inputs, min(slice, _MOST_INPUTS, max(ceil_div(inputs * panels, _SHARES), 48)))
    chunk = _even(panels, min(_CHUNK_BYTES // (taps * slice * row_bytes), _MOST_PANELS))
    return _Blocks(width, panels, chunk, slice, block, False)


def _dimensions(
    equation: Equation, role: str, taps: Shape, source: tuple[Shape, Strides], target: tuple[Shape, Strides]
) -> list[int]:
    """A `Dimension` of windows.c for the examples, and for each spatial dimension."""
    (sources, source_steps), (targets, target_steps) = source, target
    sliding, margins = equation.params["sliding"], equation.params["margins"]
    fields = [targets[0], sources[0], 1, 1, 0, 0, 1, 1, target_steps[0], source_steps[0]]
    for dim, (count, step, pad, gap, (before, _)) in enumerate(
        zip(taps, *sliding[:3], margins, strict=True), 2
    ):
        if role == "x":
            window = 1, pad + before, -gap, step, step // math.gcd(step, gap)
        else:
            window = step, -pad - before, gap, 1, 1
        fields += (targets[dim], sources[dim], count, *window, target_steps[dim], source_steps[dim])
    return fields


def _aligned(nbytes: int) -> int:
    return ceil_div(nbytes, 64) * 64


def routines(equation: Equation, strides: Sequence[Strides], role: str) -> list[Routine]:
    """For the direct convolution that gives the tensor `role`. Its first operand is the source of the walk."""
    source, other, fill, *bias = equation.operands
    (result,), dtype, sliding = equation.outputs, source.dtype, equation.params["sliding"]
    made = equation.primitive.strides(*(x.type for x in equation.operands), **equation.params)  # type: ignore[misc]
    pairs = (other.shape, strides[1]), (result.shape, made)
    (w, w_strides), target = pairs[::-1] if role == "w" else pairs
    steps = weight_steps(w, w_strides)
    if (
        steps is None
        or not has_adjacent_channels(source.shape, strides[0])
        or not has_adjacent_channels(*target)
    ):
        return []
    weights = _weights(w, steps, sliding.groups, role == "x")
    pixels = target[0][0] * math.prod(target[0][2:])
    width, panels, chunk, slice, block, shares_pixels = _blocks(weights, dtype, pixels, role == "w")
    panel_bytes = _aligned(chunk * weights.taps * slice * width * dtype.itemsize)
    if role == "w":
        file, spare_rows = "convolution_weight.c", block
        trips = pixels if shares_pixels else panels * ceil_div(weights.inputs, slice)
    else:
        file, spare_rows, trips = "convolution.c", 2 * chunk, panels * pixels
    runs = 1 + 2 * sum(w[2:]) + sum(sliding.stride)
    tables = 8 * (4 * chunk + 2 * weights.taps * slice + 3 * weights.taps + 5 * runs)
    cost = _DEPTHWISE_COST if weights.is_depthwise else 1
    work = cost * pixels * panels * width * weights.inputs * weights.taps
    most_threads = pixels // 256 if role == "w" and shares_pixels else trips
    helper = "write_columns" if role == "w" else "read_columns"
    kernel = from_template(file, dtype, (_WINDOWS,), (helper,), DEPTHWISE=int(weights.is_depthwise))._replace(
        trips=trips,
        max_threads=maximum(1, minimum(most_threads, work // _WORK_PER_THREAD)),
        work_bytes=_aligned(panel_bytes + spare_rows * width * dtype.itemsize + tables),
        combines=role == "w" and shares_pixels,
    )
    lead = block * value_of(source.type.numel) // value_of(pixels)
    settings = (*weights[:4], *weights.steps, width, panels, chunk, slice, pixels, block)
    settings += (
        int(equation.params["fills"]),
        int(shares_pixels),
        panel_bytes,
        strides[3][0] if bias else 0,
        lead,
        len(w) - 1,
    )
    dimensions = _dimensions(equation, role, w[2:], (source.shape, strides[0]), target)
    return [
        Routine(kernel, (*settings, *dimensions), (source, other, fill, result, bias[0] if bias else None))
    ]
