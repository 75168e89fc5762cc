"""Grouped products as native steps, wherever a product of the average group would be one."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from functrace.backends.c.arguments import ceil_div
from functrace.backends.cpu.matmul import in_tiles
from functrace.backends.cpu.routines import Routine
from functrace.ir import Equation
from functrace.ir.strides import Strides


def routines(equation: Equation, strides: Sequence[Strides]) -> list[Routine]:
    """For `grouped_matmul` and `grouped_outer`."""
    (x, other, ends), (x_steps, other_steps, ends_steps) = equation.operands, strides
    if x.ndim != 2 or x.dtype not in (torch.float32, torch.float64):
        return []
    (rows, width), (groups,), n = x.shape, ends.shape, other.shape[-1]
    is_outer, average = other.ndim == 2, ceil_div(rows, groups)
    if is_outer:
        sizes, a_steps, b_steps = (width, rows, n), x_steps[::-1], (0, *other_steps)
        kernel = in_tiles("grouped_products.c", x.dtype, (groups, width, average, n), a_steps, rows)
    else:
        sizes, a_steps, b_steps = (rows, width, n), x_steps, other_steps
        kernel = in_tiles("grouped_products.c", x.dtype, (groups, average, width, n), a_steps, width)
    return (
        [Routine(kernel, (*sizes, *a_steps, *b_steps, groups, *ends_steps, int(is_outer)))] if kernel else []
    )
