"""Random operators. Each draw repeats the call that eager makes, on a tensor with eager's strides."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Generator, Tensor

from functrace import primitives as p
from functrace.ir import Atom, Literal, Shape, TensorType
from functrace.ir.promotion import compute_dtype
from functrace.ir.strides import Strides, contiguous_strides
from functrace.ir.types import FLOAT, require
from functrace.primitives.random import Sampler, bernoulli, fill
from functrace.tracing.lowerings.copies import strides_like
from functrace.tracing.lowerings.creation import new_type, type_like
from functrace.tracing.lowerings.operands import align, cast, cast_like, widened
from functrace.tracing.lowerings.registry import like_operands, lowers
from functrace.tracing.trace import Trace, current_trace
from functrace.tracing.tracer import type_of

# Samplers. Under vmap, `out` and the tensor operands have extra leading dimensions.


def poisson(out: Tensor, rates: Tensor, generator: Generator | None) -> None:
    out.copy_(torch.poisson(rates.contiguous(), generator))


def binomial(out: Tensor, counts: Tensor, probabilities: Tensor, generator: Generator | None) -> None:
    out.copy_(torch.binomial(counts.contiguous(), probabilities.contiguous(), generator))


def permutation(out: Tensor, generator: Generator | None) -> None:
    for row in out.view(-1, out.shape[-1]) if out.numel() else ():
        torch.randperm(len(row), generator=generator, out=row)


def multinomial(
    out: Tensor, weights: Tensor, generator: Generator | None, replacement: bool, by_columns: bool
) -> None:
    rows = weights.flatten(0, -2) if weights.ndim > 2 else weights
    rows = rows.mT.contiguous().mT if by_columns else rows.contiguous()
    out.copy_(torch.multinomial(rows, out.shape[-1], replacement, generator=generator).view(out.shape))


def _draw(
    sampler: Sampler,
    type: TensorType,
    strides: Strides | None,
    generator: Generator | None,
    *arguments: Hashable,
    operands: Sequence[Atom] = (),
) -> Atom:
    current_trace().before_draw(generator, type.device)
    return p.draw(sampler, type, strides, operands, (generator, *arguments))


def _overwrite(method: str, trace: Trace, x: Tensor, *parameters: Any, generator: Any = None) -> Tensor:
    strides = trace.alias(x).layout.strides
    if parameters and isinstance(parameters[0], Tensor):
        operand = p.broadcast_to(trace.read(parameters[0]), tuple(x.shape), x.device)
        trace.write(x, _draw(bernoulli, type_of(x), strides, generator, operands=[operand]))
    else:
        trace.write(x, _draw(fill, type_of(x), strides, generator, method, *parameters))
    return x


for _name in ("uniform", "normal", "bernoulli", "exponential", "random", "cauchy", "log_normal", "geometric"):
    lowers(f"{_name}_", takes_tensors=True)(functools.partial(_overwrite, f"{_name}_"))


def _factories(name: str, method: str, default_dtype: torch.dtype | None = None) -> None:
    @lowers(name, dtype_from_out=True)
    def plain(*args: Any, generator: Any = None, dtype: torch.dtype | None = None, **options: Any) -> Atom:
        *bounds, size = args
        return _draw(
            fill, new_type(size, dtype or default_dtype, **options), None, generator, method, *bounds
        )

    @lowers(f"{name}_like", takes_tensors=True)
    def like(
        trace: Trace, x: Tensor, *args: Any, generator: Any = None, memory_format: Any = None, **options: Any
    ) -> Tensor:
        bounds = [trace.item(trace.read(arg)) if isinstance(arg, Tensor) else arg for arg in args]
        layout = trace.alias(x).layout
        type, strides = type_like(x, layout.shape, **options), strides_like(layout, memory_format)
        return trace.wrap(_draw(fill, type, strides, generator, method, *bounds), strides)


_factories("rand", "uniform_")
_factories("randn", "normal_")
_factories("randint", "random_", torch.int64)


@lowers("randperm", dtype_from_out=True)
def _randperm(n: int, generator: Any = None, dtype: torch.dtype | None = None, **options: Any) -> Atom:
    return _draw(permutation, new_type([n], dtype or torch.int64, **options), None, generator)


@lowers("normal.float_float_out", dtype_from_out=True)
@lowers("normal")
def _normal(mean: Any, std: Any = 1.0, size: Any = None, generator: Any = None, **options: Any) -> Atom:
    if size is not None:
        return _draw(fill, new_type(size, **options), None, generator, "normal_", mean, std)
    tensors = align(*(x for x in (mean, std) if isinstance(x, Atom)))
    type = tensors[0].type
    if not isinstance(std, Atom):
        noise = _draw(fill, type, None, generator, "normal_", 0.0, std)
    else:
        require(not std.dtype.is_complex, "normal expects standard deviation to be non-complex")
        p.check(std >= 0, std >= 0, RuntimeError, "normal expects all elements of std >= 0.0")
        noise = widened(_draw(fill, type, None, generator, "normal_"))
        noise = p.convert(noise * cast_like(std, noise), type.dtype)
    noise = widened(noise)
    # Eager gives the mean and the deviation a gradient of zero.
    return p.stop_gradient(p.convert(noise + cast_like(mean, noise), type.dtype))


@lowers("bernoulli", dtype_from_out=True)
def _bernoulli(
    x: Atom, probability: float | None = None, generator: Any = None, dtype: torch.dtype | None = None
) -> Atom:
    if probability is None:
        return _draw(bernoulli, x.type.with_dtype(dtype or x.dtype), None, generator, operands=[x])
    return _draw(fill, x.type, None, generator, "bernoulli_", probability)


@lowers("poisson")
def _poisson(x: Atom, generator: Any = None) -> Atom:
    return _draw(poisson, x.type, None, generator, operands=[x])


@lowers("binomial")
def _binomial(counts: Atom, probabilities: Atom, generator: Any = None) -> Atom:
    return _draw(binomial, counts.type, None, generator, operands=align(counts, probabilities))


@lowers("multinomial", takes_tensors=True)
def _multinomial(
    trace: Trace, x: Tensor, count: int, replacement: bool = False, generator: Any = None
) -> Tensor:
    weights = trace.read(x)
    require(weights.ndim in (1, 2) and weights.dtype in FLOAT and count > 0, "cannot sample {}", weights.type)
    type = TensorType((*weights.shape[:-1], count), torch.int64, weights.device)
    strides = strides_like(trace.alias(x).layout)
    by_columns = strides[0] < strides[-1]
    return trace.wrap(_draw(multinomial, type, None, generator, replacement, by_columns, operands=[weights]))


def _scaled(x: Atom, mask: Atom, scale: Atom) -> Atom:
    """A product and not a selection, since eager turns a dropped infinity into NaN."""
    wide = widened(x)
    factor = p.where(p.broadcast_to(mask, x.shape), cast_like(scale, wide), 0)
    return p.convert(wide * factor, x.dtype)


def dropout_mask(type: TensorType, rate: float, strides: Strides | None = None) -> Atom:
    """Which elements of a tensor of `type` are kept."""
    # Eager's mask has the tensor's dtype, and a GPU draws other numbers for doubles.
    dtype = type.dtype if type.dtype == torch.float64 and type.device.type != "cpu" else torch.bool
    return p.convert(_draw(fill, type.with_dtype(dtype), strides, None, "bernoulli_", 1 - rate), torch.bool)


def dropped(x: Atom, rate: float, shape: Shape, strides: Strides | None = None) -> Atom:
    """Dropout by a mask of the given layout, which broadcasts to `x`."""
    require(0 < rate <= 1, "dropout probability has to be between 0 and 1, but got {}", rate)
    if rate == 1:
        return x * 0
    mask = dropout_mask(x.type.with_shape(shape), rate, strides)
    return _scaled(x, mask, p.convert(1 / cast(1 - rate, compute_dtype(x.dtype)), x.dtype))


def _fused_dropout(x: Atom, rate: float, strides: Strides, misalignment: int | None = 0) -> tuple[Atom, Atom]:
    current_trace().before_draw(None, x.device)
    result, mask = p.dropout.many(x, rate=rate, strides=strides, misalignment=misalignment)
    return p.reroute(result, p.masked(x, mask, rate)), mask


def dropout_of(x: Atom, rate: float) -> Atom:
    """`torch.dropout` of a new, contiguous tensor."""
    if x.device.type in ("cuda", "xpu") and 0 < rate < 1 and x.type.numel:
        return _fused_dropout(x, rate, contiguous_strides(x.shape))[0]
    return dropped(x, rate, x.shape)


def _dropout(by_feature: bool, in_place: bool, trace: Trace, x: Tensor, rate: float, train: bool) -> Tensor:
    """torch's own definition, except that the mask is kept as bools."""
    value, layout = trace.read(x), trace.alias(x).layout
    fused = value.device.type != "cpu" and not by_feature and not in_place
    if fused or not (train and 0 < rate < 1 and value.type.numel and value.dtype in FLOAT):
        return NotImplemented
    require(value.ndim >= 2 or not by_feature, "Feature dropout requires at least 2 dimensions in the input")
    shape = value.shape[:2] + (1,) * (value.ndim - 2) if by_feature else value.shape
    strides = None if by_feature else strides_like(layout)
    result = dropped(value, rate, shape, strides)
    if not in_place:
        return trace.wrap(result, like_operands(value.shape, [layout]), x.requires_grad)
    trace.write(x, result)
    return x


for _name in ("dropout", "dropout_", "feature_dropout", "feature_dropout_"):
    lowers(_name, takes_tensors=True)(functools.partial(_dropout, "feature" in _name, _name.endswith("_")))


@lowers("native_dropout", takes_tensors=True)
def _native_dropout(trace: Trace, x: Tensor, rate: float, train: bool | None) -> tuple[Tensor, Tensor]:
    value, alias = trace.read(x), trace.alias(x)
    type, strides = value.type.with_dtype(torch.bool), strides_like(alias.layout)
    require(train is False or value.dtype in FLOAT, "cannot drop elements of {}", value.type)
    if train is False:
        mask: Atom = Literal(True, type)
    elif value.device.type == "cpu":
        mask = _draw(fill, type, strides, None, "bernoulli_", 1 - rate)
        value = _scaled(value, mask, cast(0.0 if rate == 1 else 1 / (1 - rate), compute_dtype(value.dtype)))
    else:
        # The alignment of the caller's memory may differ on each call.
        start = alias.layout.offset * value.dtype.itemsize % p.VECTOR_BYTES
        misalignment = start if alias.storage.source is None else None
        value, mask = _fused_dropout(value, rate, alias.layout.strides, misalignment)
    return trace.wrap(value, strides, x.requires_grad), trace.wrap(mask, strides)
