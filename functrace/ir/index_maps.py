"""The one description of a view: where, in its operand, each element of its result is.

A view's coordinates in kernels, its strides, and the axes along which it can be tiled all follow from that.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Sequence
from typing import Final, NamedTuple

from functrace.ir.primitive import Fusion
from functrace.ir.program import Equation


class Index(NamedTuple):
    """A position along one dimension of the operand: `start + sum(step * the result's position along dim)`."""

    terms: tuple[tuple[int, int], ...]  # (dim, step)
    start: int = 0

    @property
    def dim(self) -> int | None:
        """The dimension of the result whose position this simply is, if there is one."""
        terms, start = self
        return terms[0][0] if len(terms) == 1 and terms[0][1] == 1 and not start else None


class _Order(enum.Enum):
    ROW_MAJOR = enum.auto()


# The map of a reshape: the elements keep their row-major order.
ROW_MAJOR: Final = _Order.ROW_MAJOR
# An index for each dimension of the operand. The result repeats along a dimension that none of them uses.
IndexMap = Sequence[Index] | _Order


@functools.lru_cache(maxsize=1024)
def along(dim: int, start: int = 0, step: int = 1) -> Index:
    return Index(((dim, step),), start)


def identity_map(ndim: int) -> list[Index]:
    return list(map(along, range(ndim)))


def index_map(view: Equation) -> IndexMap:
    assert view.primitive.view is not None, f"{view} is not a view"
    return view.primitive.view(view.operands[0].type, **view.params)


def is_reshape_or_permutation(equation: Equation) -> bool:
    """Whether it is a view that has each element once, and so is dense exactly when its operand is."""
    if equation.primitive.fusion is not Fusion.VIEW:
        return False
    indices = index_map(equation)
    if indices is ROW_MAJOR:
        return True
    source, result = equation.operands[0].type, equation.outputs[0].type
    permutes = source.ndim == result.ndim and {index.dim for index in indices} == set(range(result.ndim))
    return permutes and source.numel == result.numel and source.device == result.device
