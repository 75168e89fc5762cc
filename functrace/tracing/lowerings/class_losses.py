"""Losses on class labels. Each fuses with its gradient into one kernel over the rows of scores."""

from __future__ import annotations

from typing import Any

import torch

from functrace import primitives as p
from functrace.ir import Atom
from functrace.ir.types import FLOAT, require
from functrace.tracing.lowerings.losses import MEAN, NONE, sum_all
from functrace.tracing.lowerings.operands import cast_like, widened
from functrace.tracing.lowerings.registry import lowers
from functrace.tracing.lowerings.shapes import flattened

_OUT_OF_BOUNDS = "Target {} is out of bounds."
_LOSSES = ("nll_loss", "nll_loss2d")


class _Labels:
    """The checked labels for the scores `x`, and what each row counts for."""

    def __init__(self, x: Atom, target: Atom, weight: Atom | None, ignore_index: int) -> None:
        require(x.ndim and x.dtype in FLOAT, "cannot take {} for class scores", x.type)
        self.dtype, self.axis = x.dtype, min(x.ndim - 1, 1)
        self.classes, rows = x.shape[self.axis], p.reduced_type(x.type, (self.axis,))
        if x.ndim == 1 and target.shape == (1,):
            target = p.reshape(target, ())
        integral = target.dtype == torch.int64 or (target.dtype == torch.uint8 and x.ndim <= 2)
        fits = integral and target.type == rows.with_dtype(target.dtype)
        require(fits, "{} are not labels for {}", target.type, x.type)
        labels = p.convert(target, torch.int64)
        self.ignored = p.eq(labels, cast_like(ignore_index, labels))
        if self.classes:
            labels = p.where(self.ignored, 0, labels)
            self.index = p.check_index(labels, self.classes, False, IndexError, _OUT_OF_BOUNDS)
        else:
            self.index = p.check(labels, self.ignored, IndexError, _OUT_OF_BOUNDS)
        # The weight of each class, and of each row.
        self.class_weights = self.weights = None
        if weight is not None:
            if x.ndim > 2:
                weight = flattened(weight)
            require(weight.type == x.type.with_shape((self.classes,)), "bad class weights {}", weight.type)
            self.class_weights = widened(weight)
            self.weights = p.gather(self.class_weights, self.index) if self.classes else None

    def pick(self, x: Atom) -> Atom:
        """Each row's element at its label."""
        return p.pick(x, self.index, axis=self.axis) if self.classes else p.sum(x, (self.axis,))

    def weigh(self, losses: Atom) -> Atom:
        return losses if self.weights is None else losses * self.weights

    def reduce(self, losses: Atom, reduction: int) -> Atom:
        # Selecting last keeps the gradient of an ignored row zero, even under a total weight of zero.
        result = p.where(self.ignored, 0, losses)
        if reduction != NONE:
            result = sum_all(result)
        if reduction == MEAN:
            counted = p.convert(~self.ignored, result.dtype)
            result = result / sum_all(
                counted if self.weights is None else p.where(self.ignored, 0, self.weights)
            )
        return p.convert(result, self.dtype)


@lowers("nll_loss_nd", calls=_LOSSES)
def _nll_loss(
    x: Atom, target: Atom, weight: Atom | None = None, reduction: int = MEAN, ignore_index: int = -100
) -> Atom:
    labels = _Labels(x, target, weight, ignore_index)
    return labels.reduce(labels.weigh(-labels.pick(widened(x))), reduction)


@lowers("nll_loss")
def _nll_loss_of_rows(x: Atom, *args: Any) -> Atom:
    require(x.ndim <= 2, "input tensor should be 1D or 2D")
    return _nll_loss(x, *args)


@lowers("nll_loss2d")
def _nll_loss_of_images(x: Atom, *args: Any) -> Atom:
    require(x.ndim == 4, "only batches of spatial inputs supported (4D tensors)")
    return _nll_loss(x, *args)


@lowers("cross_entropy_loss", calls=("log_softmax.int", *_LOSSES))
def _cross_entropy(
    x: Atom,
    target: Atom,
    weight: Atom | None = None,
    reduction: int = MEAN,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Any:
    if x.shape == target.shape:
        return NotImplemented  # class probabilities, for which torch's definition fuses as it is
    labels = _Labels(x, target, weight, ignore_index)
    axes, shifted = (labels.axis,), p.minus_peak(widened(x), labels.axis)
    log_total = p.log(p.sum(p.exp(shifted), axes))
    losses = labels.weigh(log_total - labels.pick(shifted))
    if label_smoothing > 0:
        require(label_smoothing <= 1, "label_smoothing must be between 0 and 1, got {}", label_smoothing)
        surprises = p.broadcast_along(log_total, x.shape, axes) - shifted
        if labels.class_weights is not None:
            surprises = surprises * p.broadcast_in_dim(labels.class_weights, x.shape, axes)
        smoothing = cast_like(label_smoothing, losses)
        losses = (1 - smoothing) * losses + smoothing * p.mean(surprises, axes)
    return labels.reduce(losses, reduction)
