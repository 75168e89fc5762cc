"""Running one training script in eager and under jit."""

import torch
from torch import nn

from tests.support.traces import counting_traces


def network(bias=True, dtype=torch.float32):
    return nn.Sequential(nn.Linear(4, 8, bias=bias), nn.Tanh(), nn.Linear(8, 3, bias=bias)).to(dtype)


def batch(rows=16):
    return torch.randn(rows, 4), torch.randn(rows, 3)


def state_of(model, optimizer):
    saved = optimizer.state_dict()
    groups = [
        {key: x for key, x in group.items() if not isinstance(x, str)} for group in saved["param_groups"]
    ]
    return model.state_dict(), saved["state"], groups, [p.grad for p in model.parameters()]


def assert_trains_like_eager(script, traces=3, backend="torch", **tolerances):
    """`script(wrap)` calls `wrap` on its step, and returns all that must agree."""
    logs = []

    def jit(step):
        jitted, log = counting_traces(step, backend=backend)
        logs.append(log)
        return jitted

    results = []
    for wrap in (jit, lambda step: step):
        torch.manual_seed(0)
        results.append(script(wrap))
    torch.testing.assert_close(*results, check_stride=True, **tolerances)
    assert 0 < max(map(len, logs)) <= traces
