"""The operators behind `torch.fft`, whose composite functions do the padding, the shifts and the conjugation."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from functrace import primitives as p
from functrace import torch_internals
from functrace.ir import Atom, Shape
from functrace.ir.strides import Strides, dense_strides, span
from functrace.ir.substitution import evaluated
from functrace.ir.types import is_absent
from functrace.tracing.lowerings.creation import new_type
from functrace.tracing.lowerings.operands import cast_like
from functrace.tracing.lowerings.registry import lowers
from functrace.tracing.trace import Trace


@functools.lru_cache(maxsize=1024)
def _result_order(
    name: str,
    shape: Shape,
    strides: Strides,
    dtype: torch.dtype,
    device: torch.device,
    dims: Shape,
    option: int,
) -> list[int]:
    """The memory order of eager's result. It depends on the library that torch was built with, so torch is asked."""
    with torch_internals.untraced():
        memory = torch.zeros(
            span(shape, strides), dtype=dtype, device="meta" if is_absent(device) else device
        )
        result = getattr(torch.ops.aten, name)(memory.as_strided(shape, strides), dims, 0, option)
    return sorted(range(result.ndim), key=lambda dim: (-result.stride(dim), result.size(dim) == 1))


def _transformed(
    trace: Trace, x: Tensor, dims: Sequence[int], name: str, option: int, emit: Callable[[Atom, int], Atom]
) -> Tensor:
    """`emit(operand, rank)` transforms the last dimensions. `option` is the last argument of a small call of `name`."""
    value, strides = trace.read(x), evaluated(trace.alias(x).layout.strides)
    is_plain = dims and len(set(dims) & set(range(value.ndim))) == len(dims) and 0 not in value.shape
    if not is_plain or value.dtype not in p.FOURIER_DTYPES:
        return NotImplemented
    # The layout follows only from the order of the strides, and from which sizes are 1.
    small, ranks = tuple(1 if size == 1 else 2 for size in value.shape), sorted({0, *strides})
    layout = _result_order(
        name, small, tuple(map(ranks.index, strides)), value.dtype, value.device, (*dims,), option
    )
    halved = [] if name == "_fft_c2c" else dims[-1:]
    order = sorted(layout, key=lambda dim: (dim in dims, dim in halved))
    result = p.permute(emit(p.permute(value, order), len(dims)), p.inverse_order(order))
    return trace.wrap(result, dense_strides(result.shape, layout), x.requires_grad)


@lowers("_fft_c2c.default", takes_tensors=True)
def _fft(trace: Trace, z: Tensor, dims: Sequence[int], normalization: int, forward: bool) -> Tensor:
    def emit(z: Atom, rank: int) -> Atom:
        return p.fft(z, rank=rank, scaling=normalization / 2, forward=forward)

    return _transformed(trace, z, dims, "_fft_c2c", forward, emit)


@lowers("_fft_r2c.default", takes_tensors=True)
def _rfft(trace: Trace, x: Tensor, dims: Sequence[int], normalization: int, onesided: bool) -> Tensor:
    def emit(x: Atom, rank: int) -> Atom:
        return p.rfft(x, rank=rank, scaling=normalization / 2, onesided=onesided)

    return _transformed(trace, x, dims, "_fft_r2c", onesided, emit)


@lowers("_fft_c2r.default", takes_tensors=True)
def _irfft(trace: Trace, z: Tensor, dims: Sequence[int], normalization: int, size: int) -> Tensor:
    def emit(z: Atom, rank: int) -> Atom:
        return p.irfft(z, rank=rank, scaling=normalization / 2, size=size)

    return _transformed(trace, z, dims, "_fft_c2r", 1 if size == 1 else 2, emit)


def _frequencies(n: int, spacing: float, count: int, first_negative: int, **options: Any) -> Atom:
    type = new_type((count,), **options)
    if type.dtype not in (torch.float32, torch.float64) or n <= 0 or not spacing:
        return NotImplemented
    bins = p.iota(type.shape, 0, type.device)
    cycles = p.convert(p.where(bins < first_negative, bins, bins - n), type.dtype)
    return cycles * cast_like(1 / (n * spacing), cycles)


@lowers("fft_fftfreq.default")
def _fftfreq(n: int, d: float = 1.0, **options: Any) -> Atom:
    return _frequencies(n, d, n, (n + 1) // 2, **options)


@lowers("fft_rfftfreq.default")
def _rfftfreq(n: int, d: float = 1.0, **options: Any) -> Atom:
    return _frequencies(n, d, n // 2 + 1, n, **options)
