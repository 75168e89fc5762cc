"""Primitives as a user would define them."""

import numpy as np
import torch

from functrace.extend import Primitive


def _softplus(x, sharpness=1.0):
    return torch.logaddexp(x * sharpness, torch.zeros_like(x)) / sharpness


softplus = Primitive(
    "softplus",
    lambda x, sharpness=1.0: x,
    _softplus,
    lambda tangents, operands, y, sharpness=1.0: tangents[0] * torch.sigmoid(operands[0] * sharpness),
    scalar=lambda x, sharpness=1.0: x.clamp(min=0) + (-(x * sharpness).abs()).exp().log1p() / sharpness,
)

# Linear, and out of torch's sight.
running_sum = Primitive(
    "running_sum",
    lambda x: x,
    lambda x: torch.from_numpy(np.cumsum(x.cpu().numpy(), -1)).to(x),
    lambda tangents, operands, y: running_sum(*tangents),
    transpose=lambda ct, operands: [running_sum(ct.flip(-1)).flip(-1)],
    batch=lambda operands, batched: running_sum(*operands),
)


def _polar_jvp(tangents, operands, results):
    (dx, dy), (x, y), (radius, _) = tangents, operands, results
    return (x * dx + y * dy) / radius, (x * dy - y * dx) / radius**2


# With several results, and no batching rule.
polar = Primitive(
    "polar",
    lambda x, y: (x, x),
    lambda x, y: (x.hypot(y), y.atan2(x)),
    _polar_jvp,
    multiple_results=True,
)

DEFINED = {"softplus": softplus, "running_sum": running_sum, "polar": polar}
# The same functions in torch. A primitive's results are contiguous, and dropout's draws follow the layout.
PLAIN = {
    "softplus": lambda *args, **params: _softplus(*args, **params).contiguous(),
    "running_sum": lambda x: x.cumsum(-1),
    "polar": lambda x, y: (x.hypot(y).contiguous(), y.atan2(x).contiguous()),
}
