"""Operators whose result's shape depends on values. Each reads one count, which becomes a guard."""

from __future__ import annotations

import torch

from functrace import primitives as p
from functrace.ir import Atom, Literal, TensorType, zeros
from functrace.ir.types import INTEGER, require
from functrace.tracing.lowerings.operands import align
from functrace.tracing.lowerings.registry import Strided, lowers
from functrace.tracing.lowerings.shapes import flattened
from functrace.tracing.trace import current_trace


def _expanded_positions(counts: Atom, size: int | None = None) -> Atom:
    """Each position of the vector `counts`, as many times as it says."""
    if size is None:
        size = current_trace().item(p.sum(p.convert(counts, torch.int64), [0]))
    return p.repeat_positions(counts, size=size)


def _true_positions(mask: Atom) -> Atom:
    return _expanded_positions(flattened(p.convert(mask, torch.bool)))


def true_coordinates(mask: Atom) -> list[Atom]:
    """Where `mask` is not zero: one vector for each of its axes."""
    positions = _true_positions(mask)
    if mask.ndim == 1 or not positions.type.numel:
        return [positions] * mask.ndim
    # Vectors of int32 divide quickly.
    rest, coordinates = p.convert(positions, torch.int32 if mask.type.numel < 2**31 else torch.int64), []
    for size in reversed(mask.shape[1:]):
        quotient = p.trunc_divide(rest, size)
        coordinates.append(rest - quotient * size)
        rest = quotient
    return [p.convert(each, torch.int64) for each in (rest, *reversed(coordinates))]


@lowers("nonzero")
def _nonzero(x: Atom) -> Atom | Strided:
    if not x.shape:
        return zeros(TensorType((*_true_positions(x).shape, 0), torch.int64, x.device))
    rows = [p.reshape(row, (1, *row.shape)) for row in true_coordinates(x)]
    return Strided(p.permute(p.concat(rows, 0), (1, 0)), (1, max(rows[0].shape[1], 1)))


@lowers("masked_select")
def _masked_select(x: Atom, mask: Atom) -> Atom:
    require(mask.dtype == torch.bool, "masked_select: expected BoolTensor for mask")
    x, mask = align(x, mask)
    return p.gather(flattened(x), _true_positions(mask))


@lowers("masked_scatter")
def _masked_scatter(x: Atom, mask: Atom, source: Atom) -> Atom:
    require(mask.dtype == torch.bool, "masked_scatter only supports boolean masks")
    x, mask = align(x, mask)
    positions = _true_positions(mask)
    require(
        positions.type.numel <= source.type.numel, "Number of elements of source < number of ones in mask"
    )
    return p.reshape(
        p.scatter(flattened(x), p.slice(flattened(source), 0, 0, positions.shape[0]), positions), x.shape
    )


@lowers("repeat_interleave.Tensor")
def _repeat_interleave(repeats: Atom, output_size: int | None = None) -> Atom:
    require(repeats.ndim == 1 and repeats.dtype in (torch.int32, torch.int64), "bad repeats {}", repeats.type)
    counts = p.check(repeats, repeats >= 0, RuntimeError, "repeats can not be negative")
    return p.convert(_expanded_positions(counts, output_size), repeats.dtype)


@lowers("bincount")
def _bincount(x: Atom, weights: Atom | None = None, minlength: int = 0) -> Atom:
    require(x.ndim == 1 and x.dtype in INTEGER and minlength >= 0, "cannot count {}", x.type)
    x = p.convert(x, torch.int64)
    if not x.type.numel:
        return zeros(x.type.with_shape([minlength]))
    x = p.check(x, x >= 0, RuntimeError, "bincount only supports 1-d non-negative integral inputs.")
    size = current_trace().item(p.maximum(p.max(x, [0]) + 1, minlength))
    if weights is None:
        weights = Literal(1, x.type)
    elif weights.dtype != torch.float32:
        weights = p.convert(weights, torch.float64)
    return p.add_along(zeros(weights.type.with_shape([size])), weights, x, 0)


def _groups(x: Atom, labels: Atom, return_inverse: bool, return_counts: bool) -> tuple[Atom, Atom, Atom]:
    """Values, inverse and counts, from a group's number for each element of `x`."""
    size = current_trace().item(p.max(labels, [0])) + 1 if x.type.numel else 0
    beyond = Literal(x.type.numel, labels.type.with_shape([size]))
    first = p.scatter_extremum(beyond, p.iota(labels.shape, 0, x.device), labels, largest=False)
    counts = p.add_along(zeros(labels.type.with_shape([size])), Literal(1, labels.type), labels, 0)
    unasked = zeros(labels.type.with_shape([0]))
    return (
        p.gather(flattened(x), first),
        p.reshape(labels, x.shape) if return_inverse else unasked,
        counts if return_counts else unasked,
    )


@lowers("_unique2")
def _unique(
    x: Atom, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False
) -> tuple[Atom, Atom, Atom]:
    return _groups(x, p.group_labels(flattened(x), consecutive=False), return_inverse, return_counts)


@lowers("unique_dim")
def _unique_dim(x: Atom, dim: int, *options: bool) -> tuple[Atom, Atom, Atom]:
    return _unique(x, *options) if x.ndim == 1 and dim in (0, -1) else NotImplemented


@lowers("unique_consecutive")
def _unique_consecutive(
    x: Atom, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> tuple[Atom, Atom, Atom]:
    if dim is not None and (x.ndim != 1 or dim not in (0, -1)):
        return NotImplemented
    return _groups(x, p.group_labels(flattened(x), consecutive=True), return_inverse, return_counts)
