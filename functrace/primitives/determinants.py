"""Determinants, and their derivatives, which hold at singular matrices too.

The operands `(a, lu, pivots)` are a matrix and `factorize`'s results for it, or for its transpose if `transposed`.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from functrace import primitives as p
from functrace.ir import Atom, Literal, Primitive, TensorType, build_program
from functrace.ir.evaluate import evaluate
from functrace.ir.promotion import REAL_PART
from functrace.primitives.matrices import diagonal_of, matrix_axes, on_diagonal, tile_stack
from functrace.primitives.rules import Linear, NotLinear, Tangent, leading_batch, total

# How many times a rounding error of double precision may grow in a formula that uses the inverse.
_MOST_CANCELLATION = 1e5


def _signed_product(factors: Atom, pivots: Atom) -> Atom:
    """Each swap of two rows changes the sign."""
    axis = pivots.ndim - 1
    stays = p.eq(pivots, p.iota(pivots.shape, axis, pivots.device, pivots.dtype) + 1)
    return p.prod(p.where(stays, factors, -factors), axes=(axis,))


def _inner(x: Atom, y: Atom) -> Atom:
    return p.sum(x * y, matrix_axes(x))


det = Primitive(
    "det",
    lambda a, *_, **__: a.with_shape(a.shape[:-2]),
    jvp=lambda tangents, operands, _, **params: (
        tangents[0] and _inner(tangents[0], cofactors(*operands, **params))
    ),
    batch=leading_batch("det"),
    expand=lambda _, lu, pivots, transposed: _signed_product(diagonal_of(lu), pivots),
)


def _infer_slogdet(a: TensorType, *_: TensorType, transposed: bool) -> list[TensorType]:
    sign = a.with_shape(a.shape[:-2])
    return [sign, sign.with_dtype(REAL_PART.get(a.dtype, a.dtype))]


def _jvp_slogdet(
    tangents: Sequence[Tangent], operands: Sequence[Atom], results: Sequence[Atom], transposed: bool
) -> list[Tangent]:
    if tangents[0] is None:
        return [None, None]
    trace = _inner(tangents[0], p.transposed(p.inverse(*operands, transposed=transposed)))
    if not trace.dtype.is_complex:
        return [None, trace]
    return [p.make_complex(0, p.imag(trace)) * results[0], p.real(trace)]


def _expand_slogdet(_: Atom, lu: Atom, pivots: Atom, transposed: bool) -> list[Atom]:
    diagonal = diagonal_of(lu)
    return [_signed_product(p.sign(diagonal), pivots), p.sum(p.log(p.abs(diagonal)), (lu.ndim - 2,))]


slogdet = Primitive(
    "slogdet",
    _infer_slogdet,
    jvp=_jvp_slogdet,
    batch=leading_batch("slogdet"),
    expand=_expand_slogdet,
    multiple=True,
)


def _expand_cofactors(a: Atom, lu: Atom, pivots: Atom, transposed: bool) -> Atom:
    """A zero pivot becomes one rounding error, which then cancels between the determinant and the inverse."""
    if not a.type.numel:
        return Literal(0, a.type)
    epsilon, largest = torch.finfo(lu.dtype).eps, p.max(p.abs(lu), matrix_axes(lu))
    tiny = p.convert(p.where(largest > 0, largest, epsilon) * epsilon, lu.dtype)
    lu = p.where(on_diagonal(lu.type) & p.eq(lu, 0), p.broadcast_along(tiny, lu.shape, matrix_axes(lu)), lu)
    scale = p.broadcast_along(det(a, lu, pivots, transposed=transposed), a.shape, matrix_axes(a))
    return scale * p.transposed(p.inverse(a, lu, pivots, transposed=transposed))


# The gradient of the determinant.
cofactors: Primitive = Primitive(
    "cofactors",
    lambda a, *_, **__: a,
    jvp=lambda tangents, operands, _, transposed: tangents[0] and cofactors_along(operands[0], tangents[0]),
    batch=leading_batch("cofactors"),
    expand=_expand_cofactors,
)


def _by_traces(steps: Sequence[Tensor], identity: Tensor) -> Tensor:
    """A derivative of the adjugate at the identity, by the recurrence of Faddeev and LeVerrier."""
    terms = [step @ _by_traces([*steps[:i], *steps[i + 1 :]], identity) for i, step in enumerate(steps)]
    return (
        terms[0].diagonal(0, -2, -1).sum(-1)[..., None, None] * identity - sum(terms) if steps else identity
    )


def _by_rows(a: Tensor, directions: Sequence[Tensor]) -> Tensor:
    """The cofactors of one row are linear in each of the others. This takes n factorizations for each direction."""
    if not directions:
        program = build_program(
            [TensorType.of(a)],
            lambda x: [cofactors(x, *p.factorize.many(x, transposed=False)[:2], transposed=False)],
        )
        return evaluate(program, [a])[0]
    is_replaced = torch.eye(a.shape[-1], dtype=torch.bool, device=a.device)[:, :, None]
    first, *others = (x.unsqueeze(-3) for x in directions)
    replaced = torch.where(is_replaced, first, a.unsqueeze(-3))
    shares = _by_rows(replaced, [torch.where(is_replaced, 0, x) for x in others])
    return torch.where(is_replaced, 0, shares).sum(-3)


def _run_cofactors_along(*operands: Tensor) -> Tensor:
    dtype = operands[0].dtype
    a, *directions = (x.to(torch.promote_types(dtype, torch.float64)) for x in operands)
    inverse = torch.linalg.inv_ex(a).inverse
    identity = torch.eye(a.shape[-1], dtype=a.dtype, device=a.device)
    adjugate = _by_traces([inverse @ x for x in directions], identity) @ inverse
    result = (torch.linalg.det(a)[..., None, None] * adjugate.mT).contiguous()
    condition = (inverse.abs() * a.abs().mT).sum((-2, -1))
    cancels = ~(condition ** len(directions) < _MOST_CANCELLATION)
    if not a.is_meta and cancels.any():
        result[cancels] = _by_rows(a[cancels], [x[cancels] for x in directions])
    return result.to(dtype)


def _jvp_cofactors_along(tangents: Sequence[Tangent], operands: Sequence[Atom], _: Atom) -> Tangent:
    return total(
        tangent and cofactors_along(*operands[: i or 1], tangent, *operands[i + 1 :])
        for i, tangent in enumerate(tangents)
    )


def _transpose_cofactors_along(ct: Atom, operands: Sequence[Atom]) -> list[Tangent]:
    """The derivatives of a number are symmetric."""
    linear = [isinstance(x, Linear) for x in operands]
    if linear[0] or sum(linear) > 1:
        raise NotLinear
    share = cofactors_along(*(ct if flag else x for x, flag in zip(operands, linear, strict=True)))
    return [share if flag else None for flag in linear]


# (a, *directions): the derivative of `cofactors` along each of the directions in turn
cofactors_along: Primitive = Primitive(
    "cofactors_along",
    lambda a, *_: a,
    _run_cofactors_along,
    _jvp_cofactors_along,
    transpose=_transpose_cofactors_along,
    batch=leading_batch("cofactors_along"),
    needs_host=lambda: "a higher derivative of a determinant waits for the GPU",
    scratch=lambda equation, _: 16 * sum(x.type.nbytes for x in equation.operands),
    tiling=tile_stack,
)
