"""Losses that compare two tensors element by element. l1_loss and kl_div are composites."""

from __future__ import annotations

import torch

from functrace import primitives as p
from functrace.ir import Atom
from functrace.ir.promotion import Kind
from functrace.ir.types import FLOAT, require
from functrace.tracing.lowerings.operands import cast_like, promote, widened
from functrace.tracing.lowerings.registry import like_operands, lowers

# ATen's codes for `reduction=`.
NONE, MEAN, SUM = range(3)


def sum_all(x: Atom) -> Atom:
    return p.sum(x, range(x.ndim))


def _reduced(losses: Atom, reduction: int, dtype: torch.dtype) -> Atom:
    if reduction == MEAN:
        losses = p.mean(losses, tuple(range(losses.ndim)))
    return p.convert(sum_all(losses) if reduction == SUM else losses, dtype)


def _difference(x: Atom, target: Atom) -> tuple[Atom, torch.dtype]:
    (x, target), dtype = promote(Kind.DEFAULT, x, target)
    require(dtype in FLOAT, "this loss is not implemented for {}", dtype)
    return x - target, dtype


@lowers("mse_loss", layout=like_operands)
def _mse_loss(x: Atom, target: Atom, reduction: int = MEAN) -> Atom:
    error, dtype = _difference(x, target)
    return _reduced(p.power(error, 2), reduction, dtype)


def _huber_pieces(error: Atom, width: Atom) -> tuple[Atom, Atom, Atom]:
    """Where `error` is `width` or more, the linear piece for there, and the quadratic one for elsewhere."""
    size = p.abs(error)
    far = size >= width
    return far, size - 0.5 * width, 0.5 * p.power(p.where(far, 0, error), 2)


@lowers("smooth_l1_loss", layout=like_operands)
def _smooth_l1_loss(x: Atom, target: Atom, reduction: int = MEAN, beta: float = 1.0) -> Atom:
    require(beta >= 0, "smooth_l1_loss does not support negative values for beta")
    error, dtype = _difference(x, target)
    width = cast_like(beta, error)
    far, linear, quadratic = _huber_pieces(error, width)
    return _reduced(p.where(far, linear, quadratic / width), reduction, dtype)


@lowers("huber_loss", layout=like_operands, takes_floats=True)
def _huber_loss(x: Atom, target: Atom, reduction: int = MEAN, delta: float = 1.0) -> Atom:
    require(delta > 0, "huber_loss does not support non-positive values for delta")
    require(x.dtype in FLOAT, "huber_loss gives the dtype of its input, which cannot be {}", x.dtype)
    error, _ = _difference(x, target)
    width = cast_like(delta, error)
    far, linear, quadratic = _huber_pieces(error, width)
    return _reduced(p.where(far, linear * width, quadratic), reduction, x.dtype)


def _weighted(losses: Atom, weight: Atom | None) -> Atom:
    return losses if weight is None else losses * cast_like(weight, losses)


def _probability(x: Atom, name: str) -> Atom:
    return p.check(x, (x >= 0) & (x <= 1), RuntimeError, f"all elements of {name} should be between 0 and 1")


@lowers("binary_cross_entropy", layout=lambda shape, operands: like_operands(shape, operands[:1]))
def _binary_cross_entropy(x: Atom, target: Atom, weight: Atom | None = None, reduction: int = MEAN) -> Atom:
    losses = p.binary_cross_entropy(
        _probability(widened(x), "input"), _probability(widened(target), "target")
    )
    require(x.dtype == target.dtype, "input is {} but target is {}", x.dtype, target.dtype)
    return _reduced(_weighted(losses, weight), reduction, x.dtype)


@lowers(
    "binary_cross_entropy_with_logits", layout=lambda shape, operands: like_operands(shape, operands[1:2])
)
def _binary_cross_entropy_with_logits(
    x: Atom, target: Atom, weight: Atom | None = None, pos_weight: Atom | None = None, reduction: int = MEAN
) -> Atom:
    dtype = target.dtype
    require(x.dtype in FLOAT and dtype in FLOAT, "this loss needs floats, got {} and {}", x.dtype, dtype)
    (x, target), _ = promote(Kind.DEFAULT, x, target)
    # Selections, because abs and minimum would lose the curvature at zero.
    negative = x < 0
    tail = p.log1p(p.exp(p.where(negative, x, -x)))
    log_sigmoid = p.where(negative, x, 0) - tail
    if pos_weight is not None:
        log_sigmoid = log_sigmoid * ((cast_like(pos_weight, x) - 1) * target + 1)
    return _reduced(_weighted((1 - target) * x - log_sigmoid, weight), reduction, dtype)


@lowers("_use_cudnn_ctc_loss", "_use_miopen_ctc_loss", takes_tensors=True)
def _use_library_ctc_loss(*_: object) -> bool:
    """`ctc_loss` asks this on a GPU. The answer would depend on the lengths, and torch's own kernel takes all."""
    return False
