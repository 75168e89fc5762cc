"""The axes along which an equation can be done a piece at a time."""

from __future__ import annotations

import math

from functrace.ir import Equation
from functrace.ir.index_maps import ROW_MAJOR, index_map
from functrace.ir.sizes import gcd
from functrace.primitives.tiling import Factor, shared_dims


def _reshape_factors(equation: Equation) -> list[Factor]:
    """Two dimensions with as many elements before them are cut alike, into any count that divides both."""
    before, after = (
        {math.prod(x.shape[:dim]): dim for dim, size in enumerate(x.shape) if size > 1}
        for x in (*equation.operands, *equation.outputs)
    )
    return [Factor((dim,), (after[count],)) for count, dim in before.items() if count in after]


def _view_factors(view: Equation) -> list[Factor]:
    """The dimensions along which a view repeats its operand, or has all of one of its dimensions in order."""
    indices = index_map(view)
    if indices is ROW_MAJOR:
        return _reshape_factors(view)
    factors = []
    for dim, size in enumerate(view.outputs[0].shape):
        match [at for at, index in enumerate(indices) if dim in dict(index.terms)]:
            case []:
                factors.append(Factor((None,), (dim,)))
            case [at] if indices[at].dim == dim and view.operands[0].shape[at] == size:
                factors.append(Factor((at,), (dim,)))
    return factors


def factors_of(equation: Equation) -> list[Factor]:
    """Empty for a primitive that has no rule, such as a draw, whose numbers depend on its whole shape."""
    primitive = equation.primitive
    if primitive.tiling:
        return primitive.tiling(equation)
    if primitive.view:
        return _view_factors(equation)
    return shared_dims(equation, range(equation.outputs[0].ndim)) if primitive.elementwise else []


def units_of(equation: Equation, factor: Factor) -> int:
    """The most equal pieces that `factor` can cut the equation into."""
    pairs = zip((*equation.operands, *equation.outputs), factor.operands + factor.results, strict=True)
    return gcd(*(x.shape[dim] for x, dim in pairs if dim is not None))
