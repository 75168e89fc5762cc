"""Losses whose derivative in torch is not that of their formula."""

import torch
import torch.nn.functional as F

from functrace import primitives as p
from functrace.ir import Atom
from functrace.ir.types import FLOAT
from functrace.primitives.rules import elementwise


def _run(x: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    x, target = torch.broadcast_tensors(x, target)  # a plan hands on a broadcast scalar as it is
    return F.binary_cross_entropy(x, target, reduction="none")


def _input_tangent(dx: Atom, x: Atom, target: Atom, _: Atom) -> Atom:
    return dx * ((x - target) / p.maximum((1 - x) * x, 1e-12))


# Both operands lie in [0, 1]. The value clamps its logarithms, and the slope clamps its denominator instead.
binary_cross_entropy = elementwise(
    "binary_cross_entropy",
    _run,
    FLOAT,
    "({1} - k(1)) * maximum(log1p(-{0}), k(-100)) - {1} * maximum(log({0}), k(-100))",
    _input_tangent,
    lambda dtarget, x, target, y: dtarget * (p.log1p(-x) - p.log(x)),
)
