"""Routines in which each element waits for the one before it."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from functrace import primitives as p
from functrace.backends.c.arguments import ceil_div
from functrace.backends.cpu.routines import Routine, from_template
from functrace.ir import Equation
from functrace.ir.sizes import maximum, minimum
from functrace.ir.strides import Strides, contiguous_strides

_ELEMENTS_PER_THREAD = 1 << 14
# How many rows advance together: where each has cache lines of its own, and where they share them.
_ROWS_APART, _ROWS_SIDE_BY_SIDE = 4, 256


def linear_recurrence(equation: Equation, strides: Sequence[Strides]) -> list[Routine]:
    (result,), axis = equation.outputs, equation.params["axis"]
    if result.dtype not in (torch.float32, torch.float64):
        return []
    dimensions = list(zip(result.shape, *strides, contiguous_strides(result.shape), strict=True))
    along = dimensions.pop(axis)
    *others, across = [dimension for dimension in dimensions if dimension[0] != 1] or [(1, 0, 0, 0)]
    group = _ROWS_APART if along[-1] == 1 else _ROWS_SIDE_BY_SIDE
    trips = math.prod(size for size, *_ in others) * ceil_div(across[0], group)
    threads = maximum(1, minimum(trips, result.type.numel // _ELEMENTS_PER_THREAD))
    kernel = from_template("recurrence.c", result.dtype)._replace(trips=trips, max_threads=threads)
    settings = (number for dimension in (along, across, *others) for number in dimension)
    return [Routine(kernel, (int(equation.params["reverse"]), group, len(others), *settings))]


def true_positions(equation: Equation, strides: Sequence[Strides]) -> list[Routine]:
    """`repeat_positions` of a mask."""
    (mask,), (result,) = equation.operands, equation.outputs
    if mask.dtype != torch.bool or mask.ndim != 1:
        return []
    kernel = from_template("positions.c", torch.int64)._replace(trips=1, max_threads=1)
    refusal = {
        "error": RuntimeError,
        "message": "A mask has {} true elements, and not as many as were counted.",
    }
    check = Equation(p.check_p, (), (result,), refusal, equation.origin)
    return [Routine(kernel, (*mask.shape, *strides[0], *result.shape), checks=(check,))]
