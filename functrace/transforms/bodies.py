"""Building the programs that loops and branches hold, and keeping what has been derived from each."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from functrace.ir import (
    Atom,
    Builder,
    Equation,
    Location,
    Origin,
    Program,
    TensorType,
    build_program,
    building,
    current_builder,
    inline,
    replay,
)
from functrace.ir.builder import outside_regions
from functrace.transforms.flags import Flags, parts

T = TypeVar("T")


def types_of(atoms: Iterable[Atom]) -> list[TensorType]:
    return [atom.type for atom in atoms]


def build_body(
    groups: Sequence[Sequence[TensorType]],
    body: Callable[..., Iterable[Atom]],
    name: str = "body",
    location: Location | None = None,
) -> Program:
    """The program that `body` emits from a list of inputs per group, outside any remat region."""
    sizes = [len(group) for group in groups[:-1]]
    with building(Builder(Origin(location))):
        return build_program(itertools.chain(*groups), lambda *inputs: body(*parts(inputs, *sizes)), name)


def inline_here(program: Program, operands: Sequence[Atom]) -> list[Atom]:
    """`inline`, inside the remat regions and the pass of the equation that is being rewritten."""
    builder = current_builder()
    location, regions, backward, _ = builder.origin

    def emit(equation: Equation, values: list[Atom]) -> Sequence[Atom]:
        own = equation.origin
        builder.origin = Origin(own.location or location, regions + own.regions, backward, own.recomputed)
        return replay(equation, values)

    return inline(program, operands, emit)


def memoized(transform: Callable[..., T]) -> Callable[..., T]:
    """`transform(body, *settings)`, kept for as long as the body lives.

    A loop's rule transforms its body until the carries settle. Without this, each level of nesting would
    multiply that work.
    """

    @functools.wraps(transform)
    def lookup(body: Program, *settings: Any) -> T:
        results, key = vars(body).setdefault("_transformed", {}), (transform, settings)
        if key not in results:
            with outside_regions():
                results[key] = transform(body, *settings)
        return results[key]

    return lookup


class Flagged(NamedTuple):
    """A transformed body, and which of its results are batched, or are not symbolic zeros."""

    program: Program
    flags: Flags
