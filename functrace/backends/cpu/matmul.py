"""Matrix products as native steps.

Small ones run here so that they do not cut a program into many calls from Python. Large ones go to torch,
except where its BLAS is MKL on an AMD processor with AVX-512: MKL uses half of the vector width there.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from functrace.backends.c.arguments import ceil_div, is_small
from functrace.backends.cpu import host
from functrace.backends.cpu.gemm import GEMM, TILE_ROWS, panel_width
from functrace.backends.cpu.routines import Routine, from_template
from functrace.ir import Equation, TensorType
from functrace.ir.sizes import at_least, maximum, minimum, value_of
from functrace.ir.strides import Strides, reshaped_strides

# A block of the right operand stays in the second-level cache while the left one streams past it.
_BLOCK_ROWS, _BLOCK_DEPTH, _BLOCK_BYTES = 96, 256, 1 << 19
# In multiplications: up to about the cost of a few torch calls, and what is worth another thread.
_SMALL = 1 << 20
_WORK_PER_THREAD = 1 << 18
# A symbolic product that starts small stays native until it is this many times too large.
_LEEWAY = 32


def routines(equation: Equation, strides: Sequence[Strides]) -> list[Routine]:
    a, b = equation.operands
    product = native_product(a.type, strides[0], b.type, strides[1])
    return [product] if product else []


def native_product(a: TensorType, a_strides: Strides, b: TensorType, b_strides: Strides) -> Routine | None:
    """The native step for `a @ b` into a contiguous result, or None if torch should compute it."""
    *stack, m, k = a.shape
    batch, n = math.prod(stack), b.shape[-1]
    a_steps = reshaped_strides(a.shape, a_strides, (batch, m, k))
    b_steps = reshaped_strides(b.shape, b_strides, (batch, k, n))
    if a.dtype not in (torch.float32, torch.float64) or a_steps is None or b_steps is None or not k:
        return None
    width, block_columns = panel_width(a.dtype), _BLOCK_BYTES // _BLOCK_DEPTH // a.dtype.itemsize
    blocks = {"BLOCK_ROWS": _BLOCK_ROWS, "BLOCK_DEPTH": _BLOCK_DEPTH, "BLOCK_COLUMNS": block_columns}
    kernel = from_template("matmul.c", a.dtype, (GEMM,), (), **blocks)
    rows, panels = ceil_div(m, TILE_ROWS), ceil_div(n, width)
    work = batch * rows * TILE_ROWS * k * ceil_div(n, width // 2) * (width // 2)
    if not _is_quicker(work, batch * m * k * n):
        return None
    shares_columns = at_least(panels, 4) * at_least(n, m)
    packs_a = (a_steps[1] == 1) * at_least(a_steps[2], _BLOCK_ROWS + 1) * at_least(n, width + 1)
    depth = minimum(k, _BLOCK_DEPTH)
    panel_bytes = depth * minimum(panels * width, block_columns) * a.dtype.itemsize
    trips = batch * (rows + shares_columns * (panels - rows))
    kernel = kernel._replace(
        trips=trips,
        max_threads=maximum(1, minimum(trips, work // _WORK_PER_THREAD)),
        work_bytes=panel_bytes + packs_a * depth * _BLOCK_ROWS * a.dtype.itemsize,
    )
    return Routine(kernel, (m, k, n, *a_steps, *b_steps, shares_columns, packs_a, panel_bytes))


def _is_quicker(work: int, useful: int) -> bool:
    """Than torch's. Choosing torch leaves no guard, since at worst it costs a call from Python."""
    if host.blas_is_narrow() and value_of(work) <= 2 * value_of(useful):
        return True
    return is_small(work, _SMALL, _LEEWAY)
