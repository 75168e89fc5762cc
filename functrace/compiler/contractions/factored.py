"""Tensors that are known by their factors, and the operations that keep them so.

Each method gives None where the tensor would have to be formed.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from functrace import primitives as p
from functrace.compiler.contractions import modes as m
from functrace.compiler.contractions.modes import Mode, Modes, Role
from functrace.compiler.contractions.norms import squared_norms, squares
from functrace.compiler.contractions.terms import Terms, merged, widest
from functrace.ir import Atom, Literal, Shape, TensorType
from functrace.ir.types import FLOAT


class Factored(NamedTuple):
    """A tensor of `type` with the elements of a batch of matrices, each of which is the sum of `parts`.

    With `is_squared` it has their squares, or the sums of those over the modes that are not among `modes`.
    """

    parts: tuple[Terms, ...]
    modes: Modes
    type: TensorType
    # The dtype in which the program would have formed the matrices.
    rounded_to: torch.dtype
    is_squared: bool = False

    @property
    def _working_dtype(self) -> torch.dtype:
        sides = (side.dtype for terms in self.parts for side in terms.dense)
        return widest([torch.float32, self.type.dtype, *sides])

    def reshaped(self, shape: Shape) -> Factored:
        return self._replace(type=self.type.with_shape(shape))

    def permuted(self, order: Shape) -> Factored | None:
        dims = m.by_dimension(self.modes, self.type.shape)
        if dims is None:
            return None
        modes = tuple(mode for dim in order for mode in dims[dim])
        return self._replace(modes=modes).reshaped(tuple(self.type.shape[dim] for dim in order))

    def converted(self, dtype: torch.dtype) -> Factored | None:
        """Only a rounding that the matrices have had anyway can be left out."""
        if dtype not in FLOAT or widest([dtype, self.rounded_to]) != dtype:
            return None
        return self._replace(type=self.type.with_dtype(dtype))

    def plus(self, other: Factored) -> Factored | None:
        if self.is_squared or other.is_squared:
            return None
        if not m.are_alike(self.modes, other.modes):
            other = other._transposed()
        if not m.are_alike(self.modes, other.modes):
            return None
        rounded_to = widest([self.rounded_to, other.rounded_to])
        return self._replace(parts=self.parts + other.parts, rounded_to=rounded_to)

    def times(self, other: Factored) -> Factored | None:
        """Only if both are the same tensor."""
        is_same = self.parts is other.parts and m.are_alike(self.modes, other.modes)
        return (
            self._replace(is_squared=True) if is_same and not (self.is_squared or other.is_squared) else None
        )

    def scaled(self, operator: Callable[[Atom, Atom], Atom], factor: Atom, axes: Shape) -> Factored | None:
        """Multiplied or divided by `factor`, whose dimensions are `axes` of this tensor."""
        dtype = self._working_dtype
        factors = self._for_each_example(p.convert(factor, dtype), axes)
        if factors is None:
            return None

        def scale(x: Atom) -> Atom:
            return operator(p.convert(x, dtype), p.broadcast_in_dim(factors, x.shape, [0]))

        return self._replace(parts=tuple(terms.scaled(scale) for terms in merged(self.parts)))

    def where(self, condition: Atom, axes: Shape, other: Factored) -> Factored | None:
        """This tensor for the examples that meet `condition`, and for the rest another of the same build."""
        conditions = self._for_each_example(condition, axes)
        ours, theirs = merged(self.parts), merged(other.parts)
        if conditions is None or other.is_squared or not m.are_alike(self.modes, other.modes):
            return None
        if len(ours) != len(theirs) or not all(map(Terms.is_built_like, ours, theirs)):
            return None
        parts = tuple(a.where(conditions, b) for a, b in zip(ours, theirs, strict=True))
        return self._replace(parts=parts, rounded_to=widest([self.rounded_to, other.rounded_to]))

    def zeroed(self) -> Factored:
        return self._replace(parts=tuple(terms.zeroed() for terms in self.parts))

    def filled(self, value: Atom, axes: Shape) -> Factored | None:
        """A tensor like this one that has `value`, a number for each example, in all of its elements."""
        values = self._for_each_example(value, axes)
        if values is None:
            return None
        left, right = (
            (*values.shape, 1, x.shape[2] if isinstance(x, Atom) else x.size) for x in self.parts[0]
        )
        ones = Literal(1, self.type.with_shape(right))
        terms = Terms(p.broadcast_in_dim(values, left, [0]), ones)
        return self._replace(parts=(terms,))

    def summed(self, axes: Shape) -> Factored | Atom | None:
        dims = m.by_dimension(self.modes, self.type.shape)
        if dims is None:
            return None
        kept = [mode for axis, dim in enumerate(dims) if axis not in axes for mode in dim]
        added = m.canonical(mode for axis in axes for mode in dims[axis])
        result = self.reshaped(tuple(size for axis, size in enumerate(self.type.shape) if axis not in axes))
        adds_examples = any(mode.role is Role.BATCH for mode in added)
        if self.is_squared and all(mode.role is Role.BATCH for mode in kept):
            return result._norms(kept, added)
        if self.is_squared and not adds_examples:
            return result._replace(modes=tuple(kept))
        if any(mode.role is not Role.BATCH for mode in added):
            return None
        parts = merged(self.parts)
        if self.is_squared:
            terms = squares(parts, self._working_dtype)
            if terms is None or not self._is_whole(terms):
                return None
            parts = (terms,)
        apart = m.batch_of(kept)

        def regroup(x: Atom) -> Atom:
            x = m.rearranged(x, m.batch_of(kept + added), apart + added, rest := x.shape[1:])
            return p.reshape(x, (m.count(apart), m.count(added), *rest))

        parts = tuple(terms.summed(regroup) for terms in parts)
        return Factored(parts, m.renumbered(kept), result.type, self.rounded_to)

    def formed(self) -> Atom:
        assert not self.is_squared
        if next(mode.role for mode in self.modes if mode.role is not Role.BATCH) is Role.COLUMN:
            return self._transposed().formed()
        dtype = self._working_dtype
        matrices = functools.reduce(p.add, [terms.formed(dtype) for terms in self.parts])
        return self._as_result(m.rearranged(matrices, m.canonical(self.modes), self.modes))

    def _transposed(self) -> Factored:
        parts = tuple(terms.transposed() for terms in self.parts)
        return self._replace(parts=parts, modes=m.transposed(self.modes))

    def _for_each_example(self, x: Atom, axes: Shape) -> Atom | None:
        """`x`, whose dimensions are `axes` of this tensor, as a vector, unless it varies within a matrix."""
        dims = m.by_dimension(self.modes, self.type.shape) if axes else [list(self.modes)]
        if self.is_squared or dims is None:
            return None
        own = [mode for axis in axes for mode in dims[axis]]
        if any(mode.role is not Role.BATCH for mode in own):
            return None
        batch, ordered = m.batch_of(mode for dim in dims for mode in dim), m.canonical(own)
        x = m.rearranged(x, own, ordered)
        x = p.broadcast_in_dim(x, m.sizes(batch), m.positions_in(batch, ordered), self.type.device)
        return p.reshape(x, [m.count(batch)])

    def _is_whole(self, terms: Terms) -> bool:
        """Whether nothing has been summed within the matrices."""
        left, right = terms.dense
        return m.count(self.modes) == left.type.numel * right.shape[2]

    def _norms(self, kept: Sequence[Mode], added: Sequence[Mode]) -> Atom | None:
        norms = squared_norms(merged(self.parts), self.rounded_to, self._working_dtype)
        if norms is None:
            return None
        batch = m.batch_of([*kept, *added])
        norms = m.rearranged(norms, batch, [*kept, *m.batch_of(added)])
        return self._as_result(p.sum(norms, range(len(kept), len(batch))))

    def _as_result(self, x: Atom) -> Atom:
        return p.convert(p.reshape(x, self.type.shape), self.type.dtype)
