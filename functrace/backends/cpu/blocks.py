"""The launch of a `blocked` loop. runtime.c's `ft_blocks` describes its settings."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from functrace.backends.c.arguments import ceil_div
from functrace.backends.cpu.codegen import CpuKernel
from functrace.backends.cpu.control_flow import NativeBody
from functrace.backends.cpu.native import Pointer, Steps
from functrace.compiler.blocks.loop import Blocks, block_type
from functrace.ir import Equation
from functrace.ir.sizes import maximum
from functrace.ir.strides import Strides

_ARENA_SLOT, _FIRST_SLOT = 1, 2


def encode(
    loop: Equation,
    bodies: Sequence[NativeBody],
    starts: Sequence[Pointer],
    strides: Sequence[Strides],
    into: Steps,
) -> None:
    """`starts` and `strides` are for the operands and then the results."""
    slots, operands = [Pointer(_FIRST_SLOT + i) for i in range(len(starts))], len(loop.operands)
    code = [into.nested() for _ in bodies]
    for body, own in zip(bodies, code, strict=True):
        body.encode(own, Pointer(_ARENA_SLOT), slots[:operands], slots[operands:])
    arena_bytes = functools.reduce(maximum, (body.arena_bytes for body in bodies))
    blocks: Blocks = loop.params["blocks"]
    stack, each = blocks.grid[:-1], blocks.count + (loop.params["tail"] is not None)
    trips, size = math.prod(stack) * each, ceil_div(arena_bytes, 64) * 64
    settings: list[Pointer | int] = [trips, each, blocks.count, len(starts), len(stack), *stack]
    for x, dims, start, layout in zip(
        (*loop.operands, *loop.outputs), blocks.cuts, starts, strides, strict=True
    ):
        *steps, row_step = (0 if dim is None else layout[dim] * x.dtype.itemsize for dim in dims)
        summed = block_type(x.type, dims, 0).nbytes if x in loop.outputs else 0
        room = ceil_div(summed, 64) * 64
        settings += (start, row_step * blocks.rows, summed, x.dtype.itemsize, size, size + room, *steps)
        size += 2 * room
    kernel = CpuKernel("ft_blocks", {}, "", {}, trips, trips, size, combines=True)
    into.launch(kernel, [code[0], code[-1], *settings])
