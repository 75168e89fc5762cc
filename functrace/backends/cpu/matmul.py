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

from functrace.backends.c.expression import register_type
from functrace.backends.c.library import CType
from functrace.backends.cpu import host
from functrace.backends.cpu.codegen import CpuKernel
from functrace.backends.cpu.library import CpuLibrary
from functrace.ir import TensorType
from functrace.ir.strides import Strides, reshaped_strides

_TILE_ROWS = 6
# A block of the right operand stays in the second-level cache while the left one streams past it.
_BLOCK_ROWS, _BLOCK_DEPTH, _BLOCK_BYTES = 96, 256, 1 << 19
# In multiplications: up to about the cost of a few torch calls, and what is worth another thread.
_SMALL = 1 << 20
_WORK_PER_THREAD = 1 << 18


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
    rows, panels = -(-m // _TILE_ROWS), -(-n // width)
    work = batch * rows * _TILE_ROWS * k * -(-n // (width // 2)) * (width // 2)
    if work > _SMALL and not (host.blas_is_narrow() and work <= 2 * batch * m * k * n):
        return None
    shares_columns = panels >= 4 and n >= m
    packs_a = a_steps[1] == 1 and a_steps[2] > _BLOCK_ROWS and n > width
    depth = min(k, _BLOCK_DEPTH)
    panel_bytes = depth * min(panels * width, block_columns) * a.dtype.itemsize
    trips = batch * (panels if shares_columns else rows)
    kernel = kernel._replace(
        trips=trips,
        max_threads=max(1, min(trips, work // _WORK_PER_THREAD)),
        work_bytes=panel_bytes + packs_a * depth * _BLOCK_ROWS * a.dtype.itemsize,
    )
    return Product(kernel, (m, k, n, *a_steps, *b_steps, shares_columns, packs_a, panel_bytes))
