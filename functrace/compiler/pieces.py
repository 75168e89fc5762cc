"""Equations that only put their operands side by side: concatenation, padding and slice updates.

Where the pieces line up with a few equal parts of the result, the choice of a part is an unrolled axis. A kernel
then computes an element of every part in one iteration, and stores each in its own place. Otherwise it loads
each piece within that piece's bounds, and selects by position.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

from functrace.compiler.axes import MAX_UNROLLED
from functrace.ir import Atom, Equation, Var
from functrace.ir.substitution import evaluated, is_symbolic

# Unrolling may leave runs of neighbouring elements as short as this, which still fill vectors.
MIN_RUN = 16
# Up to this many elements, a kernel costs more to start than to run, and its vectors do not matter.
SMALL = 1 << 12
# Each piece that is selected by position costs work at every element of the result.
_MAX_SELECTED = 4
# Where pieces meet within a row, a vector is read by lanes. Two loaded pieces need rows this long to repay that.
_MIN_SHARED_ROW = 64


class Pieces(NamedTuple):
    """Each operand fills a span of the result's dimension `dim`, over those before it."""

    dim: int
    spans: list[range]
    parts: int  # how many equal parts are unrolled, or 0 if the pieces are selected by position

    @property
    def is_interleaved(self) -> bool:
        """Whether the parts take turns, as the even and the odd positions do."""
        return self.spans[-1].step > 1


def pieces_of(equation: Equation) -> Pieces | None:
    """None for any other kind of equation, or if a kernel that reads the result is better served by a copy."""
    if equation.primitive.copies is None:
        return None
    operands, shape = equation.operands, equation.outputs[0].shape
    blocks = equation.primitive.copies(*[x.type for x in operands], **equation.params)
    dim, step = blocks[-1].axis, blocks[-1].step
    if is_symbolic([blocks, [x.shape[dim] for x in operands], shape[dim]]):
        return None
    shape = evaluated(shape)  # the other sizes only choose among ways that are all right
    spans = [
        range(block.start, block.start + x.shape[dim] * block.step, block.step)
        for x, block in zip(operands, blocks, strict=True)
    ]
    if 0 in shape:
        return None
    if step > 1:
        is_regular = len(spans[-1]) * step == shape[dim] and step <= MAX_UNROLLED
        return Pieces(dim, spans, step) if is_regular else None
    unit = math.gcd(*(bound for span in spans for bound in (span.start, span.stop)))
    parts = shape[dim] // unit
    keeps_vectors = unit * math.prod(shape[dim + 1 :]) >= MIN_RUN or math.prod(shape) <= SMALL
    if parts <= MAX_UNROLLED and (keeps_vectors or all(len(span) in (unit, shape[dim]) for span in spans)):
        return Pieces(dim, spans, parts)
    # A small update of a large tensor is cheapest on its own, where it may be made in place.
    is_update = len(spans[0]) == shape[dim] and isinstance(operands[0], Var)
    is_small_update = is_update and MAX_UNROLLED * len(spans[-1]) < shape[dim]
    # A copy moves four times as many bytes at a time as a kernel, which widens them.
    is_bytes = equation.outputs[0].dtype.itemsize == 1 and math.prod(shape) > SMALL
    return None if len(spans) > _MAX_SELECTED or is_small_update or is_bytes else Pieces(dim, spans, 0)


def crowds_rows(equation: Equation, sources: Iterable[Atom]) -> bool:
    """Whether too many of its vectors would lie across the ends of pieces. Its operands are views of `sources`."""
    pieces, shape = pieces_of(equation), evaluated(equation.outputs[0].shape)
    if pieces is None or pieces.parts or math.prod(shape[pieces.dim + 1 :]) >= MIN_RUN:
        return False
    loaded = sum(isinstance(source, Var) and source.type.numel > 1 for source in sources)
    return math.prod(shape) > SMALL and loaded > (2 if shape[pieces.dim] >= _MIN_SHARED_ROW else 1)
