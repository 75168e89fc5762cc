"""Reductions. Each drops the axes that it reduces."""

from __future__ import annotations

import builtins
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from functrace import primitives as p
from functrace.ir import Atom, Equation, Number, Primitive, Shape, TensorType
from functrace.ir.primitive import Combiner, Rule
from functrace.ir.types import BOOL, FLOAT, INEXACT, NUMERIC, ORDERED, require
from functrace.primitives.rules import leading_batch, linear_jvp, next_axes, next_axis
from functrace.primitives.tiling import Factor, tile_kept_dims


def reduced_type(x: TensorType, axes: Shape) -> TensorType:
    require(list(axes) == sorted(set(axes) & set(range(x.ndim))), "cannot reduce axes {} of {}", axes, x)
    return x.with_shape(size for axis, size in enumerate(x.shape) if axis not in axes)


def _elements_read(equation: Equation) -> int:
    return builtins.max(equation.operands[0].type.numel, equation.outputs[0].type.numel)


def reduction(
    name: str,
    run: Rule,
    dtypes: frozenset[torch.dtype],
    jvp: Rule,
    combiner: Combiner | None = None,
    needs_elements: bool = False,
    tiling: Rule = tile_kept_dims,
    **rules: Any,
) -> Primitive:
    """A primitive with one operand and a non-empty tuple `axes`, whose result keeps the dtype."""

    def infer(x: TensorType, axes: Shape) -> TensorType:
        require(x.dtype in dtypes, "{} is not implemented for {}", name, x.dtype)
        result = reduced_type(x, axes)
        require(axes, "{} needs axes", name)
        require(not needs_elements or all(x.shape[axis] for axis in axes), "{} of no elements", name)
        return result

    return Primitive(
        name,
        infer,
        run,
        jvp,
        batch=leading_batch(name, axes=next_axes),
        elements=_elements_read,
        tiling=tiling,
        combiner=combiner,
        **rules,
    )


def _over(primitive: Primitive) -> Callable[[Atom, Iterable[int]], Atom]:
    def reduce(x: Atom, axes: Iterable[int]) -> Atom:
        axes = tuple(sorted(axes))
        return primitive(x, axes=axes) if axes else x

    return reduce


def _tile_sum(equation: Equation) -> list[Factor]:
    return tile_kept_dims(equation) + [Factor((dim,), (None,)) for dim in equation.params["axes"]]


sum_p = reduction(
    "sum",
    lambda x, axes: torch.sum(x, axes, dtype=x.dtype),
    NUMERIC,
    linear_jvp("sum"),
    Combiner("add", lambda _: 0, is_partwise=True),
    tiling=_tile_sum,
    transpose=lambda ct, operands, axes: [p.broadcast_along(ct, operands[0].shape, axes)],
)
sum = _over(sum_p)


def _jvp_extremum(tangents: Sequence[Atom], operands: Sequence[Atom], y: Atom, axes: Shape) -> Atom:
    (x,) = operands
    ties = p.convert(p.eq(x, p.broadcast_along(y, x.shape, axes)), x.dtype)
    return sum(tangents[0] * ties, axes) / sum(ties, axes)


def lowest(dtype: torch.dtype) -> Number:
    return -math.inf if dtype in FLOAT else False if dtype in BOOL else torch.iinfo(dtype).min


def highest(dtype: torch.dtype) -> Number:
    return math.inf if dtype in FLOAT else True if dtype in BOOL else torch.iinfo(dtype).max


max_p = reduction(
    "max", lambda x, axes: x.amax(axes), ORDERED, _jvp_extremum, Combiner("maximum", lowest), True
)
min_p = reduction(
    "min", lambda x, axes: x.amin(axes), ORDERED, _jvp_extremum, Combiner("minimum", highest), True
)
max = _over(max_p)
min = _over(min_p)


def _expand_logsumexp(x: Atom, axes: Shape) -> Atom:
    if builtins.any(x.shape[axis] == 0 for axis in axes):
        return p.log(sum(x, axes))
    peak = max(p.real(x) if x.dtype.is_complex else x, axes)
    shift = p.convert(p.where(p.eq(p.abs(peak), math.inf), 0, peak), x.dtype)
    return p.log(sum(p.exp(x - p.broadcast_along(shift, x.shape, axes)), axes)) + shift


def _jvp_logsumexp(tangents: Sequence[Atom], operands: Sequence[Atom], y: Atom, axes: Shape) -> Atom:
    (x,) = operands
    return sum(tangents[0] * p.exp(x - p.broadcast_along(y, x.shape, axes)), axes)


# A primitive because its expansion's derivative overflows in rows that hold an infinity.
logsumexp_p = reduction(
    "logsumexp", lambda x, axes: x.logsumexp(axes), INEXACT, _jvp_logsumexp, expand=_expand_logsumexp
)
logsumexp = _over(logsumexp_p)


def _arg_extremum(name: str, extremum: Primitive) -> Primitive:
    """The first position of the extremum along `axis`. NaN wins."""

    def infer(x: TensorType, axis: int) -> TensorType:
        return extremum.infer(x, axes=(axis,)).with_dtype(torch.int64)

    def run(x: torch.Tensor, axis: int) -> torch.Tensor:
        return getattr(x.to(torch.uint8) if x.dtype in BOOL else x, name)(axis)

    def expand(x: Atom, axis: int) -> Atom:
        hits = p.eq(x, p.broadcast_along(extremum(x, axes=(axis,)), x.shape, (axis,))) | p.isnan(x)
        positions = p.positions(x.type, axis)
        return p.convert(min(p.where(hits, positions, x.shape[axis] - 1), (axis,)), torch.int64)

    return Primitive(
        name, infer, run, batch=leading_batch(name, axis=next_axis), expand=expand, tiling=tile_kept_dims
    )


argmax = _arg_extremum("argmax", max_p)
argmin = _arg_extremum("argmin", min_p)
