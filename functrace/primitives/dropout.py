"""A GPU's fused dropout, which draws the mask and applies it in one launch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from functrace import primitives as p
from functrace.ir import Atom, Equation, Literal, Primitive, TensorType
from functrace.ir.promotion import compute_dtype
from functrace.ir.strides import Strides, contiguous_strides, is_dense, preserved_strides, same_strides, span
from functrace.primitives.random import Emit, draw_p, drawing_kernel, fill
from functrace.primitives.rules import Batching

# The kernel deals its numbers out by vectors of up to this many bytes, as far as its operand is dense and aligned.
# So to draw eager's mask, the operand needs eager's `strides`, and its `misalignment` in bytes where that is known.
VECTOR_BYTES = 16


def _run(x: torch.Tensor, rate: float, strides: Strides, misalignment: int | None) -> Sequence[torch.Tensor]:
    shape = tuple(x.shape)
    if not same_strides(shape, x.stride(), strides) or misalignment not in (
        None,
        x.data_ptr() % VECTOR_BYTES,
    ):
        # Any gap has the same effect as eager's, whose elements may overlap.
        gap, start = 1 if is_dense(shape, strides) else 2, (misalignment or 0) // x.itemsize
        strides = tuple(gap * stride for stride in preserved_strides(shape, strides))
        x = x.new_empty(start + span(shape, strides)).as_strided(shape, strides, start).copy_(x)
    return torch.native_dropout(x, rate, True)


def masked(x: Atom, mask: Atom, rate: float) -> Atom:
    """What the kernel computes: a product and not a selection, which turns a dropped infinity into NaN."""
    wide = p.convert(x, compute_dtype(x.dtype))
    scale = Literal(0.0 if rate == 1 else 1 / (1 - rate), wide.type)
    return p.convert(wide * p.where(p.broadcast_to(mask, x.shape), scale, 0), x.dtype)


def _batch(
    batching: Batching, operands: Sequence[Atom], batched: Sequence[bool], emit: Emit, **params: Any
) -> Sequence[Atom]:
    (x,), rate = operands, params["rate"]
    if batching.randomness == "different":
        x = batching.lift(x, batched[0])
        # torch.vmap expands an operand that has no batch, so the kernel does not find it dense.
        step = span(x.shape[1:], params["strides"]) if batched[0] else 0
        return emit(dropout, x, rate=rate, strides=(step, *params["strides"]), misalignment=None)
    # torch.vmap draws a shared mask with `bernoulli_`, and so other numbers than the kernel would.
    type = TensorType(x.shape[batched[0] :], torch.bool, x.device)
    strides = contiguous_strides(type.shape)
    (mask,) = emit(draw_p, sampler=fill, arguments=(None, "bernoulli_", 1 - rate), type=type, strides=strides)
    return [masked(x, mask, rate), mask]


def _operand_strides(equation: Equation) -> dict[Atom, Strides]:
    (x,), strides = equation.operands, equation.params["strides"]
    return {x: strides} if is_dense(x.shape, strides) else {}


def _scratch(equation: Equation, strides_of: Any) -> int:
    (x,), strides = equation.operands, equation.params["strides"]
    if same_strides(x.shape, strides_of(x), strides) and not equation.params["misalignment"]:
        return 0
    return x.type.nbytes * (1 if is_dense(x.shape, strides) else 2)


# x -> (masked(x, mask, rate), mask). As a draw it has no derivative.
dropout: Primitive = drawing_kernel(
    "dropout",
    lambda x, **_: [x, x.with_dtype(torch.bool)],
    _run,
    _batch,
    strides=lambda x, strides, **_: [preserved_strides(x.shape, strides)] * 2,
    operand_strides=_operand_strides,
    scratch=_scratch,
)
