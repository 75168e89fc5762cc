"""The core of a matrix product, for routines to include. gemm.c describes its functions."""

from __future__ import annotations

import torch

from functrace.backends.cpu import host
from functrace.backends.cpu.routines import Header, lanes_of

TILE_ROWS = 6


def panel_width(dtype: torch.dtype) -> int:
    """The columns of a tile, whose sums take three quarters of the registers."""
    return lanes_of(dtype) * (4 if "avx512" in host.simd().tags else 2)


def _macros(dtype: torch.dtype) -> dict[str, object]:
    lanes = lanes_of(dtype)
    return {
        "ROWS": TILE_ROWS,
        "VECTORS": panel_width(dtype) // lanes,
        "IN_REGISTER(x)": '__asm__ volatile("" : "+v"(x))' if "x86" in host.simd().tags else "",
        "ZIP_LOW": ", ".join(str(lane // 2 + lane % 2 * lanes) for lane in range(lanes)),
        "ZIP_HIGH": ", ".join(str((lane + lanes) // 2 + lane % 2 * lanes) for lane in range(lanes)),
    }


GEMM = Header("gemm.c", _macros)
