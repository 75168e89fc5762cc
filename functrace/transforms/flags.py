"""Taking lists of operands, results and tangents apart by a flag for each, and putting them together again."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

Flags = tuple[bool, ...]
T = TypeVar("T")


def select(values: Iterable[T], flags: Iterable[bool]) -> list[T]:
    return list(itertools.compress(values, flags))


def reject(values: Iterable[T], flags: Iterable[bool]) -> list[T]:
    return select(values, (not flag for flag in flags))


def place(values: Iterable[T], flags: Iterable[bool]) -> list[T | None]:
    """The inverse of `select`, with None in the gaps."""
    given = iter(values)
    return [next(given) if flag else None for flag in flags]


def merged(chosen: Iterable[T], others: Iterable[T], flags: Iterable[bool]) -> list[T]:
    """The inverse of `select` and `reject` together."""
    sources = iter(others), iter(chosen)
    return [next(sources[flag]) for flag in flags]


def present(values: Iterable[object]) -> Flags:
    return tuple(value is not None for value in values)


def either(left: Iterable[bool], right: Iterable[bool]) -> Flags:
    return tuple(a or b for a, b in zip(left, right, strict=True))


def parts(values: Sequence[T], *sizes: int) -> list[list[T]]:
    """`values` cut into runs of `sizes`, and the rest."""
    bounds = [0, *itertools.accumulate(sizes), len(values)]
    return [list(values[start:end]) for start, end in itertools.pairwise(bounds)]


def fixed_point(flags: Sequence[bool], start: int, step: Callable[[Flags], Sequence[bool]]) -> Flags:
    """The least `flags` that include `step(flags)`, which gives those of the carries from `start` on."""
    flags = tuple(flags)
    while True:
        carried = step(flags)
        end = start + len(carried)
        grown = (*flags[:start], *either(flags[start:end], carried), *flags[end:])
        if grown == flags:
            return flags
        flags = grown
