"""Arithmetic operators with options, or with rules of their own for scalars."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from functrace import primitives as p
from functrace import torch_internals
from functrace.ir import CPU, Atom, Shape
from functrace.ir.evaluate import scalar_tensor
from functrace.ir.promotion import CATEGORY, Kind, common_dtype, scalar_dtype
from functrace.ir.strides import Strides, contiguous_strides
from functrace.ir.types import BOOL, FLOAT, HALF, INEXACT, INTEGER, NUMERIC, REAL, require
from functrace.tracing.floats import concrete
from functrace.tracing.lowerings.elementwise import ANALYTIC, COMPUTABLE, elementwise_op
from functrace.tracing.lowerings.operands import Value, cast_like, operand_type, promote, scalar_like, widened
from functrace.tracing.lowerings.registry import Strided, like_operands, lowers
from functrace.tracing.tracer import Layout


def _scaled(x: Atom, factor: Any, dtype: torch.dtype) -> Atom:
    """`x` times an `alpha=` or `value=`, which is rounded to `dtype` first."""
    if type(factor) is int and factor == 1:
        return x
    return scalar_like(factor, x, dtype) * x


def _check_alpha(alpha: Any, dtype: torch.dtype) -> None:
    kind = alpha.__class__
    fits = dtype in BOOL if kind is bool else CATEGORY[scalar_dtype(kind)] <= max(CATEGORY[dtype], 1)
    require(fits, "alpha cannot be a {} for a result of {}", kind.__name__, dtype)


def _is_on_cuda(x: Value, y: Value) -> bool:
    return any(isinstance(value, Atom) and value.device.type == "cuda" for value in (x, y))


def _host_scalars(x: Value, y: Value) -> tuple[int, ...]:
    """The positions of the operands that CUDA's kernel takes by value, which is not rounded to a half type."""
    if not _is_on_cuda(x, y):
        return ()
    return tuple(i for i, value in enumerate((x, y)) if not isinstance(value, Atom) or value.device == CPU)


def _terms(x: Value, y: Value, alpha: Any) -> tuple[Atom, Atom, torch.dtype, torch.dtype]:
    """The operands of a sum, its dtype, and the dtype that `alpha` is rounded to."""
    (x, y), dtype = promote(Kind.DEFAULT, x, y, unrounded=_host_scalars(x, y))
    _check_alpha(alpha, dtype)
    return x, y, dtype, x.dtype if x.device.type == "cuda" else dtype


@elementwise_op("add")
def _add(x: Value, y: Value, alpha: Any = 1) -> Atom:
    x, y, dtype, alpha_dtype = _terms(x, y, alpha)
    return p.convert(x + _scaled(y, alpha, alpha_dtype), dtype)


@elementwise_op("sub", "subtract")
def _sub(x: Value, y: Value, alpha: Any = 1) -> Atom:
    for value in (x, y):
        is_bool = value.dtype in BOOL if isinstance(value, Atom) else type(value) is bool
        require(not is_bool, "subtraction with a bool is not supported")
    x, y, dtype, alpha_dtype = _terms(x, y, alpha)
    is_plain = type(alpha) is int and alpha == 1
    return p.convert(x - y if is_plain else x + _scaled(y, -alpha, alpha_dtype), dtype)


def _like_swapped_operands(shape: Shape, operands: Sequence[Layout]) -> Strides:
    return like_operands(shape, operands[::-1])


@lowers("rsub", layout=_like_swapped_operands, casts_result=True, takes_floats=True)
def _rsub(x: Value, y: Value, alpha: Any = 1) -> Atom:
    return _sub(y, x, alpha)


def _is_single(value: Value) -> bool:
    return not isinstance(value, Atom) or value.type.numel == 1


def _unrounded_factor(x: Value, y: Value) -> tuple[int, ...]:
    """Products and quotients of half types keep a single number on their right in full precision.

    On CUDA it must be on the host.
    """
    is_kept = 1 in _host_scalars(x, y) if _is_on_cuda(x, y) else _is_single(y)
    return (1,) if is_kept and common_dtype(map(operand_type, (x, y))) in HALF else ()


@elementwise_op("mul", "multiply")
def _mul(x: Value, y: Value) -> Atom:
    (x, y), dtype = promote(Kind.DEFAULT, x, y, unrounded=_host_scalars(x, y) or _unrounded_factor(x, y))
    return p.convert(x * y, dtype)


def _division_operands(x: Value, y: Value, unrounded: Sequence[int] = ()) -> tuple[Atom, Atom, torch.dtype]:
    """The operands of a division that stays in the integers, where a zero divisor is an error."""
    (dividend, divisor), dtype = promote(Kind.DEFAULT, x, y, unrounded=unrounded, accepts=REAL)
    known_nonzero = type(y) is int and y % 256**dtype.itemsize != 0
    return dividend, divisor if known_nonzero else p.check_divisor(divisor), dtype


def _half_floor_divide(x: Atom, y: Atom, dtype: torch.dtype) -> Atom:
    """Eager's algorithm, which rounds each step to `dtype`. That can change the result by a whole unit."""

    def rounded(value: Atom) -> Atom:
        return widened(p.convert(value, dtype))

    rest = p.fmod(x, y)
    quotient = rounded(rounded(x - rest) / y)
    quotient = p.where(p.ne(rest, 0) & ((y < 0) ^ (rest < 0)), rounded(quotient - 1), quotient)
    whole = p.floor(quotient)
    nearest = p.where(quotient - whole > 0.5, whole + 1, whole)
    return p.where(p.eq(y, 0) | p.eq(quotient, 0), p.floor_divide(x, y), nearest)


def _times_reciprocal(x: Value, y: Value) -> tuple[Atom, torch.dtype]:
    """How CUDA divides by a number on the host. The quotient is not yet rounded to its dtype."""
    (x, divisor), dtype = promote(Kind.INT_TO_FLOAT, x, y, unrounded=(1,), accepts=INEXACT)
    if type(y) is not int and type(y) is not float:
        return x * p.reciprocal(divisor), dtype
    with torch_internals.untraced():
        inverse = scalar_tensor(y, x.dtype).reciprocal().item()
    return x * cast_like(inverse, x), dtype


@elementwise_op("div", "divide", "true_divide")
def _div(x: Value, y: Value, rounding_mode: str | None = None) -> Atom:
    unrounded, by_reciprocal = _unrounded_factor(x, y), 1 in _host_scalars(x, y)
    if by_reciprocal and rounding_mode is None:
        return p.convert(*_times_reciprocal(x, y))
    if by_reciprocal and rounding_mode == "trunc" and common_dtype(map(operand_type, (x, y))) in FLOAT:
        quotient, dtype = _times_reciprocal(x, y)
        return p.convert(p.trunc(quotient), dtype)
    if rounding_mode is None:
        (x, y), dtype = promote(Kind.INT_TO_FLOAT, x, y, unrounded=unrounded, accepts=ANALYTIC)
        return p.convert(x / y, dtype)
    require(rounding_mode in ("floor", "trunc"), "unknown rounding_mode {}", rounding_mode)
    x, y, dtype = _division_operands(x, y, unrounded)
    if dtype not in HALF or unrounded:
        result = p.floor_divide(x, y) if rounding_mode == "floor" else p.trunc_divide(x, y)
    elif rounding_mode == "floor":
        result = _half_floor_divide(x, y, dtype)
    else:
        result = p.trunc(widened(p.convert(x / y, dtype)))
    return p.convert(result, dtype)


@elementwise_op("floor_divide")
def _floor_divide(x: Value, y: Value) -> Atom:
    return _div(x, y, "floor")


def _modulus(name: str, primitive: Callable[[Atom, Atom], Atom]) -> None:
    @elementwise_op(name)
    def rule(x: Value, y: Value) -> Atom:
        x, y, dtype = _division_operands(x, y)
        return p.convert(primitive(x, y), dtype)


_modulus("remainder", p.remainder)
_modulus("fmod", p.fmod)


def _constant_power(x: Atom, exponent: Any) -> Atom:
    dtype = common_dtype([x.type, type(exponent)])
    require(dtype in INEXACT or exponent >= 0, "Integers to negative integer powers are not allowed.")
    if exponent in (0, 1):
        return p.copy(p.power(p.convert(x, dtype), exponent))
    require(dtype in COMPUTABLE, "pow is not implemented for {}", dtype)
    base = widened(p.convert(x, dtype))
    # Only these skip eager's general kernel, which rounds the exponent to the result's dtype.
    shortcuts = (2, 3, -1, -2, 0.5, -0.5) if dtype == torch.bfloat16 else (2, 3, -1, -2)
    if dtype in HALF | INTEGER and exponent not in shortcuts:
        return p.convert(p.pow(base, scalar_like(exponent, base, dtype)), dtype)
    return p.convert(p.power(base, exponent), dtype)


@elementwise_op("pow")
def _pow(x: Value, y: Value) -> Atom | Strided:
    if isinstance(x, Atom) and not isinstance(y, Atom):
        return _constant_power(x, concrete(y))
    operands, dtype = promote(Kind.DEFAULT, x, y, accepts=COMPUTABLE)
    result = p.convert(p.pow(*operands), dtype)
    return result if isinstance(x, Atom) else Strided(result, contiguous_strides(result.shape))


@lowers("square", layout=like_operands, casts_result=True, calls=("pow.Tensor_Scalar",))
def _square(x: Atom) -> Atom:
    return _constant_power(x, 2)


@elementwise_op("addcmul")
def _addcmul(x: Atom, left: Atom, right: Atom, value: Value = 1) -> Atom:
    (x, left, right), dtype = promote(Kind.DEFAULT, x, left, right, accepts=NUMERIC)
    factor_dtype = dtype if dtype.is_complex else x.dtype
    return p.convert(x + _scaled(left, value, factor_dtype) * right, dtype)


@elementwise_op("addcdiv")
def _addcdiv(x: Atom, dividend: Atom, divisor: Atom, value: Value = 1) -> Atom:
    require(dividend.dtype in INEXACT or divisor.dtype in INEXACT, "addcdiv does not divide integers")
    (x, dividend, divisor), dtype = promote(Kind.DEFAULT, x, dividend, divisor, accepts=ANALYTIC)
    return p.convert(x + _scaled(dividend, value, x.dtype) / divisor, dtype)


@elementwise_op("lerp")
def _lerp(start: Atom, end: Atom, weight: Value) -> Atom:
    require(start.dtype == end.dtype, "lerp needs ends of one dtype")
    if isinstance(weight, Atom):
        require(not weight.shape or weight.dtype == start.dtype, "lerp needs a weight of the ends' dtype")
        (start, end, weight), dtype = promote(Kind.DEFAULT, start, end, weight, accepts=ANALYTIC)
    else:
        (start, end), dtype = promote(Kind.DEFAULT, start, end, accepts=ANALYTIC)
        weight = scalar_like(weight, start)
    # Measuring from the nearer end makes weights of 0 and 1 exact.
    near_start = p.abs(weight) < 0.5
    step = p.where(near_start, weight, weight - 1) * (end - start)
    return p.convert(p.where(near_start, start, end) + step, dtype)
