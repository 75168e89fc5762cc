"""`torch.nn.functional.grouped_mm` on the CPU. A GPU has a kernel of its own, which stays an opaque equation."""

from __future__ import annotations

from typing import Any

import torch

from functrace import primitives as p
from functrace.ir import CPU, Atom
from functrace.ir.strides import contiguous_strides
from functrace.ir.types import HALF
from functrace.tracing.lowerings.registry import lowers
from functrace.tracing.trace import Trace

# In bytes. torch refuses operands whose rows or columns are not so far apart, and pads the result's rows to it.
_ALIGNMENT = 16


def _is_accepted(trace: Trace, matrices: torch.Tensor) -> bool:
    shape, strides, _ = trace.alias(matrices).layout
    if len(shape) not in (2, 3) or 0 in shape:
        return False
    dense, other = (-2, -1) if strides[-2] == 1 else (-1, -2)
    is_aligned = strides[other] * matrices.dtype.itemsize % _ALIGNMENT == 0
    return strides[dense] == 1 and strides[other] >= shape[dense] and is_aligned


def _ends(offsets: Atom, rows: int) -> Atom:
    """As in a slice, a group that runs past the last row ends there."""
    ends = p.convert(offsets, torch.int64)
    starts = p.gather(ends, p.maximum(p.iota(ends.shape, 0, CPU) - 1, 0))
    message = "The offsets of grouped_mm must ascend from zero, but one is {}."
    return p.minimum(p.check(ends, (ends >= starts) & (ends >= 0), RuntimeError, message), rows)


@lowers("_grouped_mm", takes_tensors=True)
def _grouped_mm(
    trace: Trace,
    left: torch.Tensor,
    right: torch.Tensor,
    offs: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Any:
    """Whatever is unusual is left to torch."""
    if offs is None or bias is not None or not (_is_accepted(trace, left) and _is_accepted(trace, right)):
        return NotImplemented
    a, b, offsets = map(trace.read, (left, right, offs))
    fits = a.dtype == b.dtype == (out_dtype or a.dtype) and a.dtype in HALF | {torch.float32}
    fits = fits and offsets.dtype == torch.int32 and offsets.ndim == 1 and offsets.shape[0] > 0
    fits = fits and all(x.device == CPU for x in (a, b, offsets)) and a.shape[-1] == b.shape[-2]
    if not fits or b.ndim == a.ndim == 3 or b.shape[-1] * b.dtype.itemsize % _ALIGNMENT:
        return NotImplemented
    if b.ndim == 3:
        result = p.grouped_matmul(a, b, _ends(offsets, a.shape[0]))
    elif a.ndim == 3:
        result = p.transposed(p.grouped_matmul(p.transposed(b), p.transposed(a), _ends(offsets, b.shape[1])))
    else:
        result = p.grouped_outer(p.transposed(a), b, _ends(offsets, b.shape[0]))
    return trace.wrap(result, contiguous_strides(result.shape), left.requires_grad or right.requires_grad)
