"""Recognising padding: a concatenation of one tensor with blocks that are filled with one number."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from functrace import primitives as p
from functrace.compiler.kinds import through_views
from functrace.ir import Atom, Equation, Literal


class Padding(NamedTuple):
    inner: Atom
    axis: int
    before: int
    after: int
    fill: Atom  # 0-dim


def _number_in(block: Atom, producers: Mapping[Atom, Equation]) -> Atom | None:
    source = through_views(block, producers)[0]
    if isinstance(source, Literal):
        return Literal(source.value, source.type.with_shape(()))
    return None if source.shape else source


def is_same_number(a: Atom, b: Atom) -> bool:
    return a is b or (isinstance(a, Literal) and isinstance(b, Literal) and a.key == b.key)


def padding_of(x: Atom, producers: Mapping[Atom, Equation]) -> Padding | None:
    equation = producers.get(x)
    if equation is None or equation.primitive is not p.concat_p:
        return None
    parts, axis = equation.operands, equation.params["axis"]
    numbers = [_number_in(part, producers) for part in parts]
    fills = [number for number in numbers if number is not None]
    if not fills or len(fills) != len(parts) - 1 or not all(is_same_number(fills[0], fill) for fill in fills):
        return None
    inner = numbers.index(None)
    before, after = (sum(part.shape[axis] for part in side) for side in (parts[:inner], parts[inner + 1 :]))
    return Padding(parts[inner], axis, before, after, fills[0])


def absorbed_paddings(equations: Sequence[Equation], producers: Mapping[Atom, Equation]) -> set[Atom]:
    """The padded values that some reader among `equations` can do without, if it has what they are made from."""
    absorbed = set()
    for equation in equations:
        x = equation.primitive.absorbs_padding and equation.primitive.absorbs_padding(equation)
        while x and (padding := padding_of(x, producers)) and padding.axis >= 2:
            absorbed.add(x)
            x = padding.inner
    return absorbed
