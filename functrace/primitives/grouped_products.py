"""Products of groups of rows whose sizes come from data, as in a mixture of experts.

    x     [..., rows, k]
    w     [..., groups, k, n]
    y     [..., rows, n]
    ends  [..., groups]: int64, from 0 to `rows`. Each group starts after those before it, and may be empty.

Rows after the last group belong to none, and are never read.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import torch

from functrace import primitives as p
from functrace.ir import Atom, Equation, Primitive, TensorType
from functrace.ir.primitive import Rule
from functrace.ir.types import FLOAT, require
from functrace.primitives.rules import Linear, NotLinear, Tangent, leading_batch, total


def _require_groups(x: TensorType, other: TensorType, ends: TensorType) -> None:
    fits = x.ndim >= 2 and x[1:] == other[1:] and x.dtype in FLOAT and ends.ndim == x.ndim - 1
    fits = fits and ends[1:] == (torch.int64, x.device) and ends.shape[:-1] == x.shape[:-2]
    require(fits, "cannot multiply {} and {} in groups that end at {}", x, other, ends)


def _infer_grouped_matmul(x: TensorType, w: TensorType, ends: TensorType) -> TensorType:
    _require_groups(x, w, ends)
    require(w.shape[:-1] == (*ends.shape, x.shape[-1]), "cannot multiply the groups of {} by {}", x, w)
    return x.with_shape((*x.shape[:-1], w.shape[-1]))


def _infer_grouped_outer(x: TensorType, y: TensorType, ends: TensorType) -> TensorType:
    _require_groups(x, y, ends)
    require(x.shape[:-1] == y.shape[:-1], "{} and {} have different rows", x, y)
    return x.with_shape((*ends.shape, x.shape[-1], y.shape[-1]))


def _stack(ends: torch.Tensor, rows: int) -> Iterator[tuple[tuple[int, ...], list[int]]]:
    """Each position in the leading dimensions, with the sizes of its groups and then of the rest."""
    for at in () if ends.is_meta else itertools.product(*map(range, ends.shape[:-1])):
        bounds = itertools.accumulate([0, *ends[at].tolist(), rows], max)
        yield at, [end - start for start, end in itertools.pairwise(bounds)]


def _matmul_into(x: torch.Tensor, w: torch.Tensor, ends: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    for at, sizes in _stack(ends, x.shape[-2]):
        *results, rest = out[at].split(sizes)
        for size, rows, matrix, result in zip(sizes, x[at].split(sizes), w[at], results, strict=False):
            if size:
                torch.mm(rows, matrix, out=result)
        rest.zero_()
    return out


def _outer_into(x: torch.Tensor, y: torch.Tensor, ends: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    for at, sizes in _stack(ends, x.shape[-2]):
        for left, right, result in zip(x[at].T.split(sizes, 1), y[at].split(sizes), out[at], strict=False):
            torch.mm(left, right, out=result)
    return out


def _flops(equation: Equation) -> int:
    x, other, _ = equation.operands
    return 2 * x.type.numel * other.shape[-1]


def _bilinear(name: str, infer: Rule, run_into: Rule, transposes: tuple[Rule, Rule]) -> Primitive:
    """Each of `transposes` is (cotangent, the other operand, ends) -> that operand's cotangent."""

    def run(*operands: torch.Tensor) -> torch.Tensor:
        return run_into(*operands, out=operands[0].new_empty(infer(*map(TensorType.of, operands)).shape))

    def jvp(tangents: Sequence[Tangent], operands: Sequence[Atom], _: Atom) -> Tangent:
        (da, db), (a, b, ends) = tangents[:2], operands
        return total([da and primitive(da, b, ends), db and primitive(a, db, ends)])

    def transpose(ct: Atom, operands: Sequence[Atom]) -> list[Tangent]:
        a, b, ends = operands
        if not isinstance(a, Linear):
            return [None, transposes[1](ct, a, ends), None]
        if isinstance(b, Linear):
            raise NotLinear
        return [transposes[0](ct, b, ends), None, None]

    primitive = Primitive(
        name,
        infer,
        run,
        jvp,
        transpose=transpose,
        batch=leading_batch(name),
        run_into=run_into,
        flops=_flops,
        is_dot=True,
    )
    return primitive


# (x, w, ends) -> y: each group of rows times its own matrix, and zeros after the last.
grouped_matmul: Primitive = _bilinear(
    "grouped_matmul",
    _infer_grouped_matmul,
    _matmul_into,
    (
        lambda ct, w, ends: grouped_matmul(ct, p.transposed(w), ends),
        lambda ct, x, ends: grouped_outer(x, ct, ends),
    ),
)
# (x, y, ends) -> w: for each group, the sum of the outer products of its rows.
grouped_outer: Primitive = _bilinear(
    "grouped_outer",
    _infer_grouped_outer,
    _outer_into,
    (
        lambda ct, y, ends: grouped_matmul(y, p.transposed(ct), ends),
        lambda ct, x, ends: grouped_matmul(x, ct, ends),
    ),
)
