"""Matrix products as native steps.

Small ones run here so that they do not cut a program into many calls from Python. Large ones go to torch,
except where its BLAS is MKL on an AMD processor with AVX-512: MKL uses half of the vector width there.
"""

from __future__ import annotations

import functools
import math
import re
from pathlib import Path
from typing import NamedTuple

import torch

from functrace.backends.c.arguments import ceil_div, is_small
from functrace.backends.c.expression import register_type
from functrace.backends.c.library import CType
from functrace.backends.cpu import host
from functrace.backends.cpu.codegen import CpuKernel
from functrace.backends.cpu.library import CpuLibrary
from functrace.ir import TensorType
from functrace.ir.sizes import at_least, maximum, minimum, value_of
from functrace.ir.strides import Strides, reshaped_strides

_TILE_ROWS = 6
# A block of the right operand stays in the second-level cache while the left one streams past it.
_BLOCK_ROWS, _BLOCK_DEPTH, _BLOCK_BYTES = 96, 256, 1 << 19
# In multiplications: up to about the cost of a few torch calls, and what is worth another thread.
_SMALL = 1 << 20
_WORK_PER_THREAD = 1 << 18
# A symbolic product that starts small stays native until it is this many times too large.
_LEEWAY = 32


class Product(NamedTuple):
    """A kernel whose buffers are the two operands and the result, followed by `settings`."""

    kernel: CpuKernel
    settings: tuple[int, ...]


class _Tiling(NamedTuple):
    kernel: CpuKernel
    width: int
    block_columns: int


@functools.cache
def _tiling(dtype: torch.dtype) -> _Tiling:
    library, lanes = CpuLibrary(), host.simd().nbytes // dtype.itemsize
    vector = register_type(dtype, lanes)
    vectors = 4 if "avx512" in host.simd().tags else 2
    block_columns = _BLOCK_BYTES // _BLOCK_DEPTH // dtype.itemsize
    library.type(CType("i64"))
    macros = {
        "NAME": f"matmul_{vector.element}",
        **{name: library.expand(token, vector) for name, token in zip("SVIW", "STIW", strict=True)},
        "FMA(a, b, c)": library.expand(
            "accumulate(a, b, c)" if "x86" in host.simd().tags else "a * b + c", vector
        ),
        "ROWS": _TILE_ROWS,
        "VECTORS": vectors,
        "BLOCK_ROWS": _BLOCK_ROWS,
        "BLOCK_DEPTH": _BLOCK_DEPTH,
        "BLOCK_COLUMNS": block_columns,
        "ZIP_LOW": ", ".join(str(lane // 2 + lane % 2 * lanes) for lane in range(lanes)),
        "ZIP_HIGH": ", ".join(str((lane + lanes) // 2 + lane % 2 * lanes) for lane in range(lanes)),
    }
    text = "".join(f"#define {name} {value}\n" for name, value in macros.items())
    text += Path(__file__).with_name("matmul.c").read_text()
    # Other kernels may follow in the same file.
    text += "".join(f"#undef {name}\n" for name in dict.fromkeys(re.findall(r"#define (\w+)", text)))
    kernel = CpuKernel(str(macros["NAME"]), library.declarations, text, {}, 0, 0, 0, combines=False)
    return _Tiling(kernel, vectors * lanes, block_columns)


def native_product(a: TensorType, a_strides: Strides, b: TensorType, b_strides: Strides) -> Product | None:
    """The native step for `a @ b` into a contiguous result, or None if torch should compute it."""
    *stack, m, k = a.shape
    batch, n = math.prod(stack), b.shape[-1]
    a_steps = reshaped_strides(a.shape, a_strides, (batch, m, k))
    b_steps = reshaped_strides(b.shape, b_strides, (batch, k, n))
    if a.dtype not in (torch.float32, torch.float64) or a_steps is None or b_steps is None or not k:
        return None
    kernel, width, block_columns = _tiling(a.dtype)
    rows, panels = ceil_div(m, _TILE_ROWS), ceil_div(n, width)
    work = batch * rows * _TILE_ROWS * k * ceil_div(n, width // 2) * (width // 2)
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
    return Product(kernel, (m, k, n, *a_steps, *b_steps, shares_columns, packs_a, panel_bytes))


def _is_quicker(work: int, useful: int) -> bool:
    """Than torch's. Choosing torch leaves no guard, since at worst it costs a call from Python."""
    if host.blas_is_narrow() and value_of(work) <= 2 * value_of(useful):
        return True
    return is_small(work, _SMALL, _LEEWAY)
