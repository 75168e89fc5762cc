"""The axes along which an equation can be done a piece at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from functrace import primitives as p
from functrace.ir import Equation, Primitive

Dims = tuple[int | None, ...]


class Factor(NamedTuple):
    """Cut each operand along its dimension, or leave it whole for None, and the results are cut along theirs.

    For a result, None means that the pieces' results add up to it.
    """

    operands: Dims
    results: Dims


def _alike(equation: Equation, dims: Iterable[int]) -> list[Factor]:
    return [Factor((dim,) * len(equation.operands), (dim,) * len(equation.outputs)) for dim in dims]


def _others(equation: Equation, ndim: int) -> list[int]:
    """The dimensions that the equation does not work along."""
    params = equation.params
    along = params.get("axes", (params.get("axis"),))
    return [dim for dim in range(ndim) if dim not in along]


def _same_rank(equation: Equation) -> list[Factor]:
    return _alike(equation, _others(equation, equation.outputs[0].ndim))


def _reduction(equation: Equation) -> list[Factor]:
    """Also `pick`, whose index is shaped like its result."""
    x, *indices = equation.operands
    kept = [Factor((dim, *[at] * len(indices)), (at,)) for at, dim in enumerate(_others(equation, x.ndim))]
    summed = equation.params["axes"] if equation.primitive is p.sum_p else ()
    return kept + [Factor((dim,), (None,)) for dim in summed]


def _place(equation: Equation) -> list[Factor]:
    return [Factor((at, at), (dim,)) for at, dim in enumerate(_others(equation, equation.outputs[0].ndim))]


def _broadcast(equation: Equation) -> list[Factor]:
    own = {dim: at for at, dim in enumerate(equation.params["dims"])}
    return [Factor((own.get(dim),), (dim,)) for dim in range(equation.outputs[0].ndim)]


def _permute(equation: Equation) -> list[Factor]:
    return [Factor((dim,), (at,)) for at, dim in enumerate(equation.params["order"])]


def _reshape(equation: Equation) -> list[Factor]:
    """Two dimensions with as many elements before them are cut alike, into any count that divides both."""
    before, after = (
        {math.prod(x.shape[:dim]): dim for dim, size in enumerate(x.shape) if size > 1}
        for x in (*equation.operands, *equation.outputs)
    )
    return [Factor((dim,), (after[count],)) for count, dim in before.items() if count in after]


def _matmul(equation: Equation) -> list[Factor]:
    columns = equation.outputs[0].ndim - 1
    rows, addend = columns - 1, len(equation.operands) - 2
    return [
        *_alike(equation, range(rows)),
        Factor((*[rows] * addend, rows, None), (rows,)),
        Factor((*[columns] * addend, None, columns), (columns,)),
        *[Factor((columns, rows), (None,))] * (not addend),
    ]


def _attention(equation: Equation) -> list[Factor]:
    """Examples and heads. A mask may be shared along either."""
    count = 3 if equation.primitive is p.attention else 6
    masks = equation.operands[count:]
    return [
        Factor((*[dim] * count, *[dim if m.shape[dim] > 1 else None for m in masks]), factor.results)
        for dim, factor in enumerate(_alike(equation, range(2)))
    ]


def _gather(equation: Equation) -> list[Factor]:
    _, *indices = equation.operands
    return [Factor((None, *[dim] * len(indices)), (dim,)) for dim in range(indices[0].ndim)]


def _planes(equation: Equation) -> list[Factor]:
    params = equation.params
    return _alike(equation, range(equation.outputs[0].ndim - (params.get("rank") or len(params["size"]))))


_RULES: dict[Primitive, Callable[[Equation], list[Factor]]] = {
    **dict.fromkeys(
        (p.check_p, p.optimization_barrier, p.softmax, p.cumsum, p.cumprod, p.flip_p), _same_rank
    ),
    **dict.fromkeys((p.slice_p, p.update_slice_p, p.concat_p, p.argsort, p.argtopk), _same_rank),
    **dict.fromkeys((*p.COMBINERS, p.logsumexp_p, p.argmax, p.argmin, p.pick), _reduction),
    **dict.fromkeys((p.resample, p.resample_back, p.max_pool, p.pool_at, p.unpool), _planes),
    **dict.fromkeys((p.matmul_p, p.add_matmul), _matmul),
    **dict.fromkeys((p.attention, p.attention_backward), _attention),
    p.place: _place,
    p.gather: _gather,
    p.broadcast_p: _broadcast,
    p.permute_p: _permute,
    p.reshape_p: _reshape,
    p.convolution: lambda _: [Factor((0, None), (0,))],
    p.convolution_input: lambda _: [Factor((None, 0), (0,))],
    p.convolution_weight: lambda _: [Factor((0, 0), (None,))],
}


def factors_of(equation: Equation) -> list[Factor]:
    """Empty for a draw, whose numbers depend on its whole shape, and for any primitive not known here."""
    rule = _same_rank if equation.primitive.elementwise else _RULES.get(equation.primitive)
    return rule(equation) if rule else []


def units_of(equation: Equation, factor: Factor) -> int:
    """The most equal pieces that `factor` can cut the equation into."""
    pairs = zip((*equation.operands, *equation.outputs), factor.operands + factor.results, strict=True)
    return math.gcd(*(x.shape[dim] for x, dim in pairs if dim is not None))
