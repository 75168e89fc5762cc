"""A batch of matrices as sums of outer products: `matrix[b] = sum(outer(left[b, t], right[b, t]) for t)`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from functrace import primitives as p
from functrace.ir import Atom, zeros
from functrace.ir.sizes import are_same, value_of


class OneHot(NamedTuple):
    """Vectors of `size` elements, each with a one at its position, as in the gradient of an embedding."""

    positions: Atom  # [batch, terms]
    size: int
    # [batch]: what scaling has made of the zeros where nothing is added. That is NaN after a factor that is not finite.
    background: Atom


Side = Atom | OneHot  # an atom is [batch, terms, elements]


class Terms(NamedTuple):
    """At most one of the sides is `OneHot`."""

    left: Side
    right: Side

    @property
    def dense(self) -> list[Atom]:
        return [side for side in self if isinstance(side, Atom)]

    @property
    def kind(self) -> tuple[bool, ...]:
        return tuple(isinstance(side, OneHot) for side in self)

    @property
    def length(self) -> int:
        return self.dense[0].shape[1]

    def transposed(self) -> Terms:
        return Terms(self.right, self.left)

    def scaled(self, scale: Callable[[Atom], Atom]) -> Terms:
        """`scale` multiplies or divides each example, and is given the smaller side."""
        smaller = min(self.dense, key=lambda side: value_of(side.shape[2]))
        if smaller is not self.left:
            return self.transposed().scaled(scale).transposed()
        right = self.right
        if isinstance(right, OneHot):
            right = right._replace(background=scale(right.background))
        return Terms(scale(smaller), right)

    def zeroed(self) -> Terms:
        def of_side(side: Side) -> Side:
            return (
                zeros(side.type)
                if isinstance(side, Atom)
                else side._replace(background=zeros(side.background.type))
            )

        return Terms(*map(of_side, self))

    def is_built_like(self, other: Terms) -> bool:
        return self.kind == other.kind and are_same([self.length], [other.length])

    def where(self, condition: Atom, other: Terms) -> Terms:
        """For each example, these terms or the other's."""

        def chosen(x: Atom, y: Atom) -> Atom:
            dtype = widest([x.dtype, y.dtype])
            return p.where(
                p.broadcast_in_dim(condition, x.shape, [0]), p.convert(x, dtype), p.convert(y, dtype)
            )

        def of_sides(x: Any, y: Any) -> Side:
            if isinstance(x, Atom):
                return chosen(x, y)
            return OneHot(chosen(x.positions, y.positions), x.size, chosen(x.background, y.background))

        return Terms(*map(of_sides, self, other))

    def summed(self, regroup: Callable[[Atom], Atom]) -> Terms:
        """`regroup` splits the batch into the examples that stay apart and those that are added."""

        def longer(x: Atom) -> Atom:
            batch, added, length, *rest = (x := regroup(x)).shape
            return p.reshape(x, (batch, added * length, *rest))

        def of_side(side: Side) -> Side:
            if isinstance(side, Atom):
                return longer(side)
            return OneHot(longer(side.positions), side.size, p.sum(regroup(side.background), [1]))

        return Terms(*map(of_side, self))

    def formed(self, dtype: torch.dtype) -> Atom:
        """The matrices, [batch, rows, columns]."""
        left, right = self
        if isinstance(right, OneHot):
            return p.transposed(self.transposed().formed(dtype))
        right = p.convert(right, dtype)
        if isinstance(left, Atom):
            return p.transposed(p.convert(left, dtype)) @ right
        shape = (right.shape[0], left.size, right.shape[2])
        table = p.broadcast_in_dim(p.convert(left.background, dtype), shape, [0])
        return p.scatter_add(table, right, p.iota(left.positions.shape, 0, right.device), left.positions)


def widest(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    return functools.reduce(torch.promote_types, dtypes)


def _end_to_end(sides: Sequence[Side]) -> Side:
    hot = [side for side in sides if isinstance(side, OneHot)]
    dense = [side.background if isinstance(side, OneHot) else side for side in sides]
    dense = [p.convert(x, widest(x.dtype for x in dense)) for x in dense]
    if not hot:
        return p.concat(dense, 1)
    return OneHot(p.concat([side.positions for side in hot], 1), hot[0].size, functools.reduce(p.add, dense))


def merged(parts: Sequence[Terms]) -> tuple[Terms, ...]:
    """The same sum in at most three parts, however often a weight was used."""
    kinds: dict[tuple[bool, ...], list[Terms]] = {}
    for terms in parts:
        kinds.setdefault(terms.kind, []).append(terms)
    return tuple(Terms(*map(_end_to_end, zip(*same, strict=True))) for same in kinds.values())
