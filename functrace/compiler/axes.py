"""Loop axes, and positions as affine functions of them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from functrace.ir import Equation, Shape
from functrace.ir.index_maps import ROW_MAJOR, Index, index_map
from functrace.ir.sizes import exact_quotient, value_of
from functrace.ir.strides import contiguous_strides

# The most times that unrolling may repeat an equation in a kernel.
MAX_UNROLLED = 8


class Axis:
    """A loop variable. It can later be split in two or identified with another: `parts` then stand for it.

    An unrolled axis has no loop. The kernel's body has a value for each position on it, so that different
    positions can be computed in different ways, and from each other.
    """

    __slots__ = ("is_unrolled", "parts", "size")

    def __init__(self, size: int, is_unrolled: bool = False) -> None:
        self.size = size
        self.is_unrolled = is_unrolled
        self.parts: Sequence[Axis] = ()

    def split(self, inner: int) -> None:
        self.parts = (Axis(self.size // inner, self.is_unrolled), Axis(inner, self.is_unrolled))


def leaves(axes: Iterable[Axis]) -> list[Axis]:
    """The axes that now stand for `axes`, outermost first."""
    result: list[Axis] = []
    for axis in axes:
        if axis.parts:
            axis.parts = leaves(axis.parts)
            result += axis.parts
        else:
            result.append(axis)
    return result


def looped(axes: Iterable[Axis]) -> list[Axis]:
    return [axis for axis in leaves(axes) if not axis.is_unrolled]


def unrolled(axes: Iterable[Axis]) -> list[Axis]:
    return [axis for axis in leaves(axes) if axis.is_unrolled]


def positions_on(axes: Sequence[Axis]) -> Iterator[dict[Axis, Affine]]:
    """Each way to choose a position on every one of `axes`."""
    for positions in itertools.product(*[range(axis.size) for axis in axes]):
        yield {axis: Affine({}, position) for axis, position in zip(axes, positions, strict=True)}


def extent(axes: Iterable[Axis]) -> int:
    return math.prod(axis.size for axis in axes)


def likely_extent(axes: Iterable[Axis]) -> int:
    """For choosing among ways that are all right: it assumes nothing of symbolic sizes."""
    return math.prod(value_of(axis.size) for axis in axes)


def paired(left: Sequence[Axis], right: Sequence[Axis]) -> list[tuple[Axis, Axis]] | None:
    """Two loop nests over the same elements, matched axis for axis by splitting them, if they can be."""
    ours, theirs, pairs = list(left), list(right), []
    while ours and theirs:
        a, b = ours.pop(), theirs.pop()
        if not a.parts and not b.parts:
            if a.size == b.size:
                pairs.append((a, b))
                continue
            larger, smaller = (a, b) if exact_quotient(a.size, b.size) is not None else (b, a)
            if exact_quotient(larger.size, smaller.size) is None:
                return None
            larger.split(smaller.size)
        ours += leaves([a])
        theirs += leaves([b])
    return None if ours or theirs else pairs


class Affine(NamedTuple):
    """`offset + sum(coefficient * term)`. A term is an Axis, or in a kernel the number of an integer value."""

    terms: dict[Hashable, int]
    offset: int = 0

    @staticmethod
    def over(axes: Iterable[Axis]) -> Affine:
        """The row-major position within a nest of loops."""
        nest = list(axes)
        return Affine(dict(zip(nest, contiguous_strides(tuple(axis.size for axis in nest)), strict=True)))

    @property
    def key(self) -> Hashable:
        terms, offset = self.resolved()
        return frozenset(terms.items()), offset

    @property
    def axis_terms(self) -> list[tuple[Axis, int]]:
        return [(term, coefficient) for term, coefficient in self.terms.items() if isinstance(term, Axis)]

    def resolved(self) -> Affine:
        """The same function, of axes that have no parts."""
        terms: dict[Hashable, int] = {}
        for term, coefficient in self.terms.items():
            inner = Affine.over(leaves([term])).terms if isinstance(term, Axis) and term.parts else {term: 1}
            for leaf, step in inner.items():
                terms[leaf] = terms.get(leaf, 0) + coefficient * step
        return Affine({term: coefficient for term, coefficient in terms.items() if coefficient}, self.offset)

    def substituted(self, positions: Mapping[Axis, Affine]) -> Affine:
        """The same function, with a position in place of each of some axes that have no parts."""
        if not positions:
            return self
        terms, offset = self.resolved()
        steps = [terms.pop(axis, 0) for axis in positions]
        return combined([Affine(terms, offset), *positions.values()], [1, *steps])

    def as_nest(self, count: int) -> list[Axis] | None:
        """The axes whose row-major position this is among `count` elements, if it visits none twice.

        If it visits only one of a few equal parts, such as a half of each row, a new unrolled axis chooses that.
        """
        terms = self.resolved().terms
        axes = sorted(
            (term for term in terms if isinstance(term, Axis)), key=lambda axis: value_of(terms[axis])
        )
        nest: list[Axis] = []
        covered, unexplained = 1, self.offset
        for axis in (*axes, None):
            parts = exact_quotient(terms[axis] if axis else count, covered)
            if type(parts) is not int or parts < 1:
                return None
            if parts > 1:
                nest.append(Axis(parts, is_unrolled=True))
                unexplained -= self.offset // covered % parts * covered
                covered *= parts
            if axis:
                nest.append(axis)
                covered *= axis.size
        return None if unexplained or count > MAX_UNROLLED * extent(axes) else nest[::-1]


# A position in a tensor: one coordinate for each dimension.
Coordinates = list[Affine]
ZERO = Affine({})


def combined(coordinates: Sequence[Affine], strides: Sequence[int], offset: int = 0) -> Affine:
    terms: dict[Hashable, int] = {}
    for coordinate, stride in zip(coordinates, strides, strict=True):
        offset += coordinate.offset * stride
        for term, coefficient in coordinate.terms.items():
            terms[term] = terms.get(term, 0) + coefficient * stride
    return Affine(terms, offset).resolved()


def flattened(coordinates: Coordinates, shape: Shape) -> Affine:
    return combined(coordinates, contiguous_strides(shape))


def unflattened(position: Affine, shape: Shape) -> Coordinates | None:
    """The coordinates of a row-major position, splitting axes as needed. None if that takes a division."""
    strides = contiguous_strides(shape)
    terms: list[dict[Hashable, int]] = [{} for _ in shape]
    offsets = [position.offset // stride % size for size, stride in zip(shape, strides, strict=True)]
    low, high = list(offsets), list(offsets)
    pending = list(position.resolved().terms.items())
    while pending:
        axis, coefficient = pending.pop()
        dim = next(
            (dim for dim, stride in enumerate(strides) if stride <= abs(coefficient) and shape[dim] > 1), None
        )
        if (
            not isinstance(axis, Axis)
            or dim is None
            or (step := exact_quotient(coefficient, strides[dim])) is None
        ):
            return None
        if abs(step) * (axis.size - 1) >= shape[dim]:
            inner = exact_quotient(shape[dim], abs(step))
            if inner is None or inner < 2 or exact_quotient(axis.size, inner) is None:
                return None
            axis.split(inner)
            pending += Affine({axis: coefficient}).resolved().terms.items()
            continue
        terms[dim][axis] = step
        (high if step > 0 else low)[dim] += step * (axis.size - 1)
    if any(least < 0 or most >= size for least, most, size in zip(low, high, shape, strict=True)):
        return None
    return [Affine(*coordinate) for coordinate in zip(terms, offsets, strict=True)]


def coordinates_in_operand(view: Equation, coordinates: Coordinates) -> Coordinates | None:
    """Where, in the operand of `view`, its result's element at `coordinates` is. None if that takes a division."""
    indices = index_map(view)
    if indices is ROW_MAJOR:
        return unflattened(flattened(coordinates, view.outputs[0].shape), view.operands[0].shape)
    return [_position(index, coordinates) for index in indices]


def _position(index: Index, coordinates: Coordinates) -> Affine:
    if (same := index.dim) is not None:
        return coordinates[same]
    terms, start = index
    return combined([coordinates[dim] for dim, _ in terms], [step for _, step in terms], start)
