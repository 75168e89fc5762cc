"""The gradient of max pooling as a routine, for either layout."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from functrace.backends.c.arguments import ceil_div
from functrace.backends.cpu.routines import Routine, from_template
from functrace.compiler.layouts import result_strides
from functrace.ir import Equation
from functrace.ir.sizes import maximum, minimum
from functrace.ir.strides import Strides, reshaped_strides

# Of a channels-last tensor, for one thread.
_CHANNELS = 64
_ELEMENTS_PER_THREAD = 1 << 15


def routines(equation: Equation, strides: Sequence[Strides]) -> list[Routine]:
    (y, index), (x,), rank = equation.operands, equation.outputs, len(equation.params["size"])
    if y.dtype not in (torch.float32, torch.float64) or y.ndim < rank + 2:
        return []
    examples, channels = math.prod(y.shape[: -rank - 1]), y.shape[-rank - 1]
    windows, positions = math.prod(y.shape[-rank:]), math.prod(x.shape[-rank:])
    block = _CHANNELS if equation.params.get("channels_last") else 1
    settings = [channels, block, windows, positions]
    for tensor, own in zip((y, index, x), (*strides, *result_strides(equation)), strict=True):
        steps = reshaped_strides(tensor.shape, own, (examples, channels, math.prod(tensor.shape[-rank:])))
        if steps is None:
            return []
        settings += steps
    trips = examples * ceil_div(channels, block)
    threads = maximum(1, minimum(trips, x.type.numel // _ELEMENTS_PER_THREAD))
    return [
        Routine(
            from_template("unpool.c", y.dtype)._replace(trips=trips, max_threads=threads), tuple(settings)
        )
    ]
