"""The pieces that primitives' rules are made of."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from functrace import primitives as p
from functrace.ir import Atom, Primitive, TensorType, zeros
from functrace.ir.atoms import PRIMITIVES
from functrace.ir.primitive import Rule
from functrace.ir.types import require

Tangent = Atom | None


class Linear(Atom):
    """In a transpose rule, an operand that the equation is linear in. Only its type is known."""

    __slots__ = ()

    def __init__(self, type: TensorType) -> None:
        self.type = type


class NotLinear(Exception):
    """Raised by a transpose rule whose equation is not linear in the operands marked `Linear`."""


class Batching(NamedTuple):
    """The `vmap` that a batching rule works for."""

    size: int
    randomness: str = "error"

    def lift(self, x: Atom, batched: bool) -> Atom:
        """`x` with a batch dimension, whether it had one or not."""
        return x if batched else p.broadcast_in_dim(x, (self.size, *x.shape), range(1, x.ndim + 1))

    def lift_all(self, operands: Sequence[Atom], batched: Sequence[bool]) -> list[Atom]:
        return [self.lift(x, flag) for x, flag in zip(operands, batched, strict=True)]

    def lift_wanted(
        self, values: Iterable[Atom], batched: Iterable[bool], wanted: Iterable[bool]
    ) -> list[Atom]:
        """`values`, of which the `wanted` gain a batch dimension if they lack one."""
        triples = zip(values, batched, wanted, strict=True)
        return [self.lift(x, has) if needs else x for x, has, needs in triples]


def shifted(axes: Iterable[int]) -> tuple[int, ...]:
    """`axes` as they are numbered once a batch dimension stands in front."""
    return tuple(axis + 1 for axis in axes)


def total(terms: Iterable[Tangent]) -> Tangent:
    """The sum of the terms that are not symbolic zeros."""
    present = [term for term in terms if term is not None]
    return functools.reduce(p.add, present) if present else None


def dense(tangent: Tangent, like: Atom) -> Atom:
    """`tangent`, with a symbolic zero spelled out."""
    return zeros(like.type) if tangent is None else tangent


def linear_jvp(name: str, count: int | None = None) -> Rule:
    """The JVP of a primitive that is jointly linear in its first `count` operands (by default, all)."""

    def jvp(tangents: Sequence[Tangent], operands: Sequence[Atom], _: Any, **params: Any) -> Any:
        primitive = PRIMITIVES[name]
        linear = [dense(tangent, x) for tangent, x in zip(tangents[:count], operands, strict=False)]
        results = primitive.bind([*linear, *operands[len(linear) :]], params)
        return primitive.unlisted(results)

    return jvp


def product_transpose(name: str) -> Rule:
    """The transpose of an elementwise product, which is linear in either factor but not in both."""

    def transpose(ct: Atom, operands: Sequence[Atom]) -> list[Tangent]:
        times, (x, y) = PRIMITIVES[name], operands
        if isinstance(x, Linear) and isinstance(y, Linear):
            raise NotLinear
        return [times(ct, y), None] if isinstance(x, Linear) else [None, times(x, ct)]

    return transpose


def leading_batch(name: str, **adjust: Callable[[Any, int], Any]) -> Rule:
    """Batch every operand, and pass each named parameter through `(value, batch size) -> value`."""

    def batch(batching: Batching, operands: Sequence[Atom], batched: Sequence[bool], **params: Any) -> Any:
        primitive = PRIMITIVES[name]
        params.update({key: change(params[key], batching.size) for key, change in adjust.items()})
        results = primitive.bind(batching.lift_all(operands, batched), params)
        return primitive.unlisted(results)

    return batch


def next_axis(axis: int, _: int) -> int:
    return axis + 1


def next_axes(axes: Iterable[int], _: int) -> tuple[int, ...]:
    return shifted(axes)


class Elementwise(Primitive):
    """A primitive that maps each element alone. A Python number stands for a literal like the operands."""

    __slots__ = ()

    def __call__(self, *operands: Any, **params: Any) -> Atom:
        for operand in operands:
            if not isinstance(operand, Atom):
                if like := next((x.type for x in reversed(operands) if isinstance(x, Atom)), None):
                    operands = tuple(x if isinstance(x, Atom) else p.constant_like(x, like) for x in operands)
                break
        return self.bind(operands, params)[0]


def elementwise(
    name: str,
    run: Rule,
    dtypes: Collection[torch.dtype] | None,
    c: str | Rule | None,
    *partials: Rule | None,
    result: Callable[[torch.dtype], torch.dtype] | None = None,
    **rules: Any,
) -> Primitive:
    """A primitive whose operands share one type, with a dtype among `dtypes`, or with any for None.

    Each of `partials` is `(tangent, *operands, result) -> that operand's share of the result's tangent`.
    Without any, the derivative is zero.
    """

    def infer(x: TensorType, *others: TensorType, **_: Any) -> TensorType:
        for other in others:
            require(other == x, "{} needs operands of one type, got {} and {}", name, x, other)
        require(dtypes is None or x.dtype in dtypes, "{} is not implemented for {}", name, x.dtype)
        return x if result is None else x.with_dtype(result(x.dtype))

    def jvp(tangents: Sequence[Tangent], operands: Sequence[Atom], y: Atom, **params: Any) -> Tangent:
        pairs = zip(partials, tangents, strict=False)
        return total(rule(dx, *operands, y, **params) for rule, dx in pairs if rule and dx is not None)

    return Elementwise(name, infer, run, jvp, batch=leading_batch(name), c=c, elementwise=True, **rules)
