"""Where the elements of a batch of matrices are in a tensor that reshapes and permutations have made of it."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from functrace import primitives as p
from functrace.ir import Atom, Shape
from functrace.ir.sizes import are_same, exact_quotient, value_of


class Role(enum.IntEnum):
    BATCH = 0
    ROW = 1
    COLUMN = 2


class Mode(NamedTuple):
    """`size` positions, `stride` apart, along the batch, the rows or the columns."""

    role: Role
    size: int
    stride: int = 1


# A tensor's modes, from the slowest to the fastest. A reshape does not change them. None has size 1.
Modes = tuple[Mode, ...]


def in_order(parts: Iterable[tuple[Role, int]]) -> Modes:
    """The modes of dimensions with these roles and sizes, where those of each role are in row-major order."""
    strides = dict.fromkeys(Role, 1)
    modes = []
    for role, size in reversed(list(parts)):
        if size != 1:
            modes.append(Mode(role, size, strides[role]))
            strides[role] *= size
    return tuple(reversed(modes))


def canonical(modes: Iterable[Mode]) -> list[Mode]:
    """In the order of [batch, rows, columns]."""
    return sorted(modes, key=lambda mode: (mode.role, -value_of(mode.stride)))


def sizes(modes: Iterable[Mode]) -> Shape:
    return tuple(mode.size for mode in modes)


def count(modes: Iterable[Mode]) -> int:
    return math.prod(sizes(modes))


def batch_of(modes: Iterable[Mode]) -> list[Mode]:
    return canonical(mode for mode in modes if mode.role is Role.BATCH)


def transposed(modes: Modes) -> Modes:
    """The same tensor, as one that is made of the transposed matrices."""
    other = {Role.BATCH: Role.BATCH, Role.ROW: Role.COLUMN, Role.COLUMN: Role.ROW}
    return tuple(mode._replace(role=other[mode.role]) for mode in modes)


def _coalesced(modes: Iterable[Mode]) -> list[Mode]:
    result: list[Mode] = []
    for mode in modes:
        last = result[-1] if result else None
        if last and last.role is mode.role and are_same([last.stride], [mode.stride * mode.size]):
            result[-1] = mode._replace(size=last.size * mode.size)
        else:
            result.append(mode)
    return result


def are_alike(first: Modes, second: Modes) -> bool:
    a, b = _coalesced(first), _coalesced(second)
    return len(a) == len(b) and all(
        x.role is y.role and are_same(x[1:], y[1:]) for x, y in zip(a, b, strict=True)
    )


def by_dimension(modes: Modes, shape: Shape) -> list[list[Mode]] | None:
    """The modes that make up each dimension, split where one ends, or None if they cannot be split there."""
    pending = _coalesced(modes)[::-1]
    result: list[list[Mode]] = []
    for size in shape:
        result.append([])
        while size != 1:
            mode = pending.pop()
            if (rest := exact_quotient(size, mode.size)) is not None:
                result[-1].append(mode)
                size = rest
            elif (rest := exact_quotient(mode.size, size)) is not None:
                result[-1].append(Mode(mode.role, size, mode.stride * rest))
                pending.append(mode._replace(size=rest))
                size = 1
            else:
                return None
    return result


def positions_in(modes: Sequence[Mode], wanted: Iterable[Mode]) -> list[int]:
    """By identity, since comparing symbolic sizes would leave guards."""
    position = {id(mode): at for at, mode in enumerate(modes)}
    return [position[id(mode)] for mode in wanted]


def rearranged(x: Atom, given: Sequence[Mode], wanted: Sequence[Mode], rest: Shape = ()) -> Atom:
    """`x`, whose elements are in the order of `given` and then of `rest`, with a dimension for each of `wanted`."""
    order = [*positions_in(given, wanted), *range(len(given), len(given) + len(rest))]
    return p.permute(p.reshape(x, (*sizes(given), *rest)), order)


def renumbered(modes: Sequence[Mode]) -> Modes:
    """`modes` with strides that leave no gaps, after some others were summed over."""
    ordered = canonical(modes)
    dense = in_order((mode.role, mode.size) for mode in ordered)
    return tuple(dense[at] for at in positions_in(ordered, modes))
