"""Matrix products as native steps.

Small ones run here so that they do not cut a program into many calls from Python. Large ones go to torch,
except where its BLAS is MKL on an AMD processor, for which MKL has no fast code.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from functrace.backends.c.arguments import ceil_div, is_small, is_symbolic
from functrace.backends.cpu import host
from functrace.backends.cpu.codegen import CpuKernel
from functrace.backends.cpu.gemm import GEMM, TILE_ROWS, panel_width
from functrace.backends.cpu.routines import Header, Routine, from_template, lanes_of
from functrace.ir import Equation, Shape
from functrace.ir.sizes import maximum, minimum, value_of
from functrace.ir.strides import Strides

_PRODUCT = Header("product.c", lambda _: {})
# A block of the right operand takes half of the smallest second-level cache that is common.
_BLOCK_ROWS, _BLOCK_DEPTH, _BLOCK_BYTES = 48, 320, 1 << 18
# In multiplications: up to about the cost of a few torch calls, and what is worth another thread.
_SMALL = 1 << 20
_WORK_PER_THREAD = 1 << 18
# A symbolic product that starts small stays native until it is this many times too large.
_LEEWAY = 32
# matvec.c is for up to this many rows, times a matrix of enough elements to be worth a second routine.
_FEW_ROWS, _MANY_ELEMENTS = 16, 1 << 13
# small_product.c is for up to this many multiplications, and elements of the right operand.
_TINY, _TINY_OPERAND = 1 << 13, 1 << 9


class _Shape(NamedTuple):
    """A stack of `count` products, with each matrix's steps between rows and between columns."""

    count: int  # type: ignore[assignment]
    m: int
    k: int
    n: int
    addend: Strides
    a: Strides
    b: Strides
    c: Strides

    @property
    def transposed(self) -> _Shape:
        steps = (x[::-1] for x in (self.addend, self.b, self.a, self.c))
        return _Shape(self.count, self.n, self.k, self.m, *steps)


def routines(equation: Equation, strides: Sequence[Strides], always: bool = False) -> list[Routine]:
    """For `matmul` and `add_matmul`. With `always`, also where torch would be quicker."""
    *addends, a, b = equation.operands
    *stack, m, k = a.shape
    n = b.shape[-1]
    if a.dtype not in (torch.float32, torch.float64) or any(x != 1 for x in equation.params.values()):
        return []
    strides = strides if addends else [(0,) * a.ndim, *strides]
    if addends and strides[0][-1] != 1 and n != 1:
        return []
    of_addend, of_a, of_b = (x[-2:] for x in strides)
    shape = _Shape(math.prod(stack), m, k, n, of_addend, of_a, of_b, (n, 1))
    operands = [addends[0] if addends else None, a, b]

    def without_tiles(shape: _Shape) -> CpuKernel | None:
        return _with_few_rows(shape, a.dtype) or _tiny(shape, a.dtype, bool(addends))

    kernel = without_tiles(shape)
    if kernel is None and (kernel := without_tiles(shape.transposed)):
        shape, operands[1:], strides = shape.transposed, (b, a), (strides[0], strides[2], strides[1])
    kernel = kernel or in_tiles("matmul.c", a.dtype, shape[:4], shape.a, k, always)
    if kernel is None:
        return []
    settings = (*shape[1:4], *shape.addend, *shape.a, *shape.b, *shape.c, shape.count, len(stack), 0)
    settings += tuple(x for dim in zip(stack, *strides, strict=False) for x in dim)
    return [Routine(kernel, settings, (*operands, *equation.outputs))]


def _threads(work: int, most: int) -> int:
    return maximum(1, minimum(most, work // _WORK_PER_THREAD))


def _block_sizes(dtype: torch.dtype) -> dict[str, object]:
    elements = _BLOCK_BYTES // dtype.itemsize
    return {"BLOCK_ROWS": _BLOCK_ROWS, "BLOCK_DEPTH": _BLOCK_DEPTH, "BLOCK_ELEMENTS": elements}


def in_tiles(
    file: str, dtype: torch.dtype, sizes: Shape, a_steps: Strides, deepest: int, always: bool = False
) -> CpuKernel | None:
    """The routine in `file`, which calls blocked.c, unless torch is quicker. `sizes` are count, m, k and n."""
    count, m, k, n = sizes
    width, elements = panel_width(dtype), _BLOCK_BYTES // dtype.itemsize
    strips, panels = ceil_div(m, TILE_ROWS), ceil_div(n, width)
    work = count * strips * TILE_ROWS * k * ceil_div(n, width // 2) * (width // 2)
    if not (always or _is_quicker(work, count * m * k * n)):
        return None
    depth = minimum(deepest, _BLOCK_DEPTH)
    packed = minimum(depth * panels * width, elements) + depth * _BLOCK_ROWS * (a_steps[0] == 1)
    return from_template(file, dtype, (GEMM, _PRODUCT, Header("blocked.c", _block_sizes)))._replace(
        trips=-1,
        max_threads=_threads(work, count * strips * panels),
        work_bytes=ceil_div(packed * dtype.itemsize, 64) * 64,
    )


def _with_few_rows(shape: _Shape, dtype: torch.dtype) -> CpuKernel | None:
    count, m, k, n, *_ = shape
    if value_of(m) > min(_FEW_ROWS, value_of(n)) or 1 not in shape.b:
        return None
    few, dots = 4 if is_symbolic(m) or m > 1 else 1, shape.b[0] == 1
    if value_of(k * n) < (_MANY_ELEMENTS if few > 1 else _TINY_OPERAND + 1):
        return None
    lanes = lanes_of(dtype)
    work = count * ceil_div(m, few) * 4 * k * n  # a single row waits for memory
    dense = k if dots else n
    # A single row would fill so little of a tile that this is quicker even along one vector, until threads pay.
    shortest = lanes if few == 1 and value_of(work) <= _SMALL else 4 * lanes
    if value_of(dense) < shortest or not _is_quicker(work, work):
        return None
    if dense < shortest or not is_small(m, _FEW_ROWS, 4):
        return None
    is_narrow = dense < 4 * lanes
    if is_narrow and not is_small(work, _SMALL, _LEEWAY):
        return None
    span = 12 if dots and not is_narrow else 4 * lanes
    trips = count * ceil_div(n, span)
    row = (minimum(k, 8192) if dots else 1024) + lanes
    kernel = from_template(
        "matvec.c",
        dtype,
        (_PRODUCT,),
        ("across_add",),
        FEW=few,
        DOTS=int(dots),
        SPAN=span,
        NARROW=int(is_narrow),
    )
    return kernel._replace(
        trips=trips,
        max_threads=_threads(work, trips),
        work_bytes=ceil_div(ceil_div(m, few) * few * row * dtype.itemsize, 64) * 64,
    )


def _tiny(shape: _Shape, dtype: torch.dtype, has_addend: bool) -> CpuKernel | None:
    """A product with one column is left to its transpose, whose rows fill vectors."""
    count, m, k, n, *_ = shape
    if is_symbolic(m, k, n) or m * k * n > _TINY or k * n > _TINY_OPERAND:
        return None
    if n == 1 and m > 1 and not has_addend:
        return None
    if n > 1 and (shape.c[1] != 1 or (has_addend and shape.addend[1] != 1)):
        return None
    lanes = min(lanes_of(dtype), 1 << n.bit_length() - 1)
    return from_template("small_product.c", dtype, (_PRODUCT,), LANES=lanes)._replace(
        trips=count,
        max_threads=_threads(count * (4 * m * k * n + _TINY_OPERAND), count),
        work_bytes=ceil_div(k * lanes * dtype.itemsize, 64) * 64,
    )


def _is_quicker(work: int, useful: int) -> bool:
    """Than torch's. Choosing torch leaves no guard, since at worst it costs a call from Python."""
    if host.blas_is_narrow() and value_of(work) <= 2 * value_of(useful):
        return True
    return is_small(work, _SMALL, _LEEWAY)
