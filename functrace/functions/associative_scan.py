"""A parallel prefix scan, written in torch's operators so that every transform applies as it is."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from functrace.errors import StructureError
from functrace.functions.bodies import Leaves
from functrace.ir.origin import located
from functrace.staging.wrappers import Function

Combine = Callable[[list[Tensor], list[Tensor]], list[Tensor]]


def _axes(elements: Leaves, dim: int) -> list[int]:
    """`dim` for each tensor, counted from the front."""
    lengths: dict[int, str] = {}
    for path, type in zip(elements.paths("elems"), elements.types, strict=True):
        if not -len(type.shape) <= dim < len(type.shape):
            message = f"associative_scan cannot run along dimension {dim} of {path}, which is {type}."
            raise StructureError(located(message))
        lengths.setdefault(int(type.shape[dim]), f"{path} is {type}")
    if len(lengths) != 1:
        found = "; ".join(lengths.values()) or "elems has no tensor"
        raise StructureError(
            located(f"associative_scan needs one length along dimension {dim}, but {found}.")
        )
    return [dim % len(type.shape) for type in elements.types]


def _prefixes(combine: Combine, xs: list[Tensor], axes: list[int]) -> list[Tensor]:
    """Combining neighbours halves the problem, and its solution is every other result."""

    def taken(tensors: list[Tensor], start: int, stop: int | None, step: int = 1) -> list[Tensor]:
        return [
            x[(slice(None),) * axis + (slice(start, stop, step),)]
            for x, axis in zip(tensors, axes, strict=True)
        ]

    length = int(xs[0].shape[axes[0]])
    if length < 2:
        return xs
    odd = _prefixes(combine, combine(taken(xs, 0, length - 1, 2), taken(xs, 1, None, 2)), axes)
    # Each odd result is followed by an even one, except the last of an even length.
    pairs = (length - 1) // 2
    pieces = [taken(xs, 0, 1)]
    if pairs:
        before = taken(odd, 0, pairs)
        triples = zip(before, combine(before, taken(xs, 2, None, 2)), axes, strict=True)
        pieces.append([torch.stack([x, y], axis + 1).flatten(axis, axis + 1) for x, y, axis in triples])
    if length % 2 == 0:
        pieces.append(taken(odd, pairs, None))
    return [torch.cat(own, axis) for *own, axis in zip(*pieces, axes, strict=True)]


def call_associative_scan(fn: Function, elems: Any, reverse: bool, dim: int) -> Any:
    elements = Leaves.of(elems)
    axes = _axes(elements, operator.index(dim))

    def combine(left: list[Tensor], right: list[Tensor]) -> list[Tensor]:
        model = Leaves.of(elements.build(left))
        # The function may write to its arguments, which are views of what is still needed.
        result = fn(*(elements.build([x.clone() for x in side]) for side in (left, right)))
        advice = "Return the structure, shapes and dtypes of either argument."
        return model.match(result, "fn(...)", "its arguments", advice)

    def flipped(tensors: list[Tensor]) -> list[Tensor]:
        return [x.flip(axis) for x, axis in zip(tensors, axes, strict=True)] if reverse else tensors

    results = flipped(_prefixes(combine, flipped(elements.tensors), axes))
    return elements.build(
        [y.clone() if y is x else y for x, y in zip(elements.tensors, results, strict=True)]
    )
