"""Losses whose derivative in torch is not that of their formula."""

import torch
import torch.nn.functional as F

from functrace import primitives as p
from functrace.ir import Atom
from functrace.ir.types import FLOAT
from functrace.primitives.rules import elementwise


def _input_tangent(dx: Atom, x: Atom, target: Atom, _: Atom) -> Atom:
    return dx * ((x - target) / p.maximum((1 - x) * x, 1e-12))


# Both operands lie in [0, 1]. The value clamps its logarithms, and the slope clamps its denominator instead.
binary_cross_entropy = elementwise(
    "binary_cross_entropy",
    lambda x, target: F.binary_cross_entropy(*torch.broadcast_tensors(x, target), reduction="none"),
    FLOAT,
    "({1} - k(1)) * maximum(log1p(-{0}), k(-100)) - {1} * maximum(log({0}), k(-100))",
    _input_tangent,
    lambda dtarget, x, target, y: dtarget * (p.log1p(-x) - p.log(x)),
)
