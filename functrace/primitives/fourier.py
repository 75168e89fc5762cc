"""Discrete Fourier transforms over the last `rank` dimensions.

`scaling` says what the sums are divided by: the number of points to the power of 0, 1/2 or 1.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from functrace import primitives as p
from functrace import torch_internals
from functrace.ir import CPU, Atom, Equation, Literal, Primitive, Shape, TensorType, zeros
from functrace.ir.primitive import Rule
from functrace.ir.promotion import COMPLEX_OF, REAL_PART
from functrace.ir.sizes import value_of
from functrace.ir.strides import contiguous_strides
from functrace.ir.types import require
from functrace.primitives.rules import leading_batch, linear_jvp
from functrace.primitives.tiling import shared_dims

_REAL = frozenset({torch.float32, torch.float64})
_COMPLEX = frozenset(COMPLEX_OF[dtype] for dtype in _REAL)
FOURIER_DTYPES = _REAL | _COMPLEX


def _require_signal(x: TensorType, rank: int, dtypes: frozenset[torch.dtype]) -> None:
    fits = x.dtype in dtypes and 0 < rank <= x.ndim and 0 not in x.shape[-rank:]
    require(fits, "cannot transform the last {} dimensions of {}", rank, x)


def _operations(equation: Equation) -> int:
    shape = max((x.shape for x in (*equation.operands, *equation.outputs)), key=lambda x: value_of(x[-1]))
    return math.prod(shape) * value_of(math.prod(shape[-equation.params["rank"] :])).bit_length()


def _transform(name: str, infer: Rule, call: Rule, transpose: Rule) -> Primitive:
    """`call` is torch's operator, whose last argument is the primitive's one further parameter."""

    def run(x: torch.Tensor, rank: int, scaling: float, **own: int) -> torch.Tensor:
        if x.numel():
            return call(x, (*range(x.ndim - rank, x.ndim),), int(2 * scaling), *own.values())
        # `vmap` can make a batch of none, which MKL refuses.
        shape, dtype, _ = infer(TensorType(tuple(x.shape), x.dtype, x.device), rank, scaling, **own)
        return x.new_empty(shape, dtype=dtype)

    return Primitive(
        name,
        infer,
        run,
        linear_jvp(name),
        transpose=transpose,
        batch=leading_batch(name),
        strides=lambda x, **params: contiguous_strides(infer(x, **params).shape),
        operand_strides=lambda equation: {x: contiguous_strides(x.shape) for x in equation.operands},
        elements=_operations,
        # torch may copy the operand, and keeps one transform between its passes.
        scratch=lambda equation, _: 2 * equation.operands[0].type.nbytes + equation.outputs[0].type.nbytes,
        tiling=lambda equation: shared_dims(
            equation, range(equation.outputs[0].ndim - equation.params["rank"])
        ),
    )


def _infer_fft(z: TensorType, rank: int, scaling: float, forward: bool) -> TensorType:
    _require_signal(z, rank, _COMPLEX)
    return z


# Its matrix is symmetric, so it is its own transpose.
fft: Primitive = _transform(
    "fft", _infer_fft, torch_internals.fft_c2c, lambda ct, _, **params: [fft(ct, **params)]
)


def _infer_rfft(x: TensorType, rank: int, scaling: float, onesided: bool) -> TensorType:
    _require_signal(x, rank, _REAL)
    bins = x.shape[-1] // 2 + 1 if onesided else x.shape[-1]
    return TensorType((*x.shape[:-1], bins), COMPLEX_OF[x.dtype], x.device)


def _weighted_conjugate(z: Atom, size: int, weight: float) -> Atom:
    """`weight` goes to the bins that also stand for their mirror images in a spectrum of `size`."""
    bins = p.iota(z.shape[-1:], 0, z.device)
    real = bins.type.with_dtype(REAL_PART[z.dtype])
    weights = p.where((bins > 0) & (bins < (size + 1) // 2), Literal(weight, real), 1)
    return p.conj(z) * p.broadcast_to(p.convert(weights, z.dtype), z.shape)


def _transpose_rfft(
    ct: Atom, operands: Sequence[Atom], rank: int, scaling: float, onesided: bool
) -> list[Atom]:
    shape: Shape = operands[0].shape
    if onesided and ct.device == CPU:
        return [irfft(_weighted_conjugate(ct, shape[-1], 0.5), rank=rank, scaling=scaling, size=shape[-1])]
    # cuFFT's inverse is only defined for the spectrum of a real signal, which a cotangent need not be.
    whole = p.update_slice(zeros(ct.type.with_shape(shape)), ct, ct.ndim - 1, 0)
    return [p.real(fft(whole, rank=rank, scaling=scaling, forward=True))]


# The transform of a real signal. With `onesided`, the last dimension keeps only the bins that are not redundant.
rfft: Primitive = _transform("rfft", _infer_rfft, torch_internals.fft_r2c, _transpose_rfft)


def _infer_irfft(z: TensorType, rank: int, scaling: float, size: int) -> TensorType:
    _require_signal(z, rank, _COMPLEX)
    require(size > 0 and z.shape[-1] == size // 2 + 1, "{} is not half of a spectrum of {} points", z, size)
    return TensorType((*z.shape[:-1], size), REAL_PART[z.dtype], z.device)


def _transpose_irfft(ct: Atom, _: Sequence[Atom], rank: int, scaling: float, size: int) -> list[Atom]:
    return [_weighted_conjugate(rfft(ct, rank=rank, scaling=scaling, onesided=True), size, 2)]


# The inverse of a one-sided `rfft`, whose last dimension had `size` points.
irfft: Primitive = _transform("irfft", _infer_irfft, torch_internals.fft_c2r, _transpose_irfft)
