"""Functions with one size that varies, which cover each way of scheduling a kernel."""

import torch
import torch.nn.functional as F

import functrace as ft
from functrace.backends.driver import Driver
from tests.support.eager import assert_same


def builds_for(monkeypatch, case, lengths, backend):
    """Checks the case at each length. Gives the lengths at which its plan was built, after the first two."""
    f, shapes = CASES[case]
    jitted, builds, build = ft.jit(lambda *args: f(*args), backend=backend), [], Driver.build
    monkeypatch.setattr(Driver, "build", lambda self: builds.append(length) or build(self))
    for length in lengths:
        args = [torch.randn(shape) for shape in shapes(length)]
        assert_same(jitted(*args), f(*args), rtol=1e-4, atol=1e-4)
    assert builds[:2] == lengths[:2]  # concrete, and then symbolic
    return builds[2:]


def _softmax(x, gain):
    y = (x * gain).softmax(-1)
    return y, y.amax(-1)


def _normalized(x, gain):
    y = x * (x.square().sum(-1, keepdim=True) + 1).rsqrt() * gain
    return y, (x * y).sum(0), y.sum()


def _rotated(x, turn):
    return x * turn + torch.cat([-x[..., 8:], x[..., :8]], -1)


def _masked(x):
    positions = torch.arange(x.shape[-1], device=x.device)
    return torch.where(positions[:, None] >= positions, x, -9.0).logsumexp(-1)


# Each function, with the shapes of its arguments for a size.
CASES = {
    "pointwise": (lambda x, y: (x * 0.3 + y).tanh(), lambda n: [(n,), (n,)]),
    "total": (lambda x: x.abs().sum(), lambda n: [(n,)]),
    "softmax": (_softmax, lambda n: [(40, n), (n,)]),
    "rows_and_columns": (_normalized, lambda n: [(n, 24), (24,)]),
    "long_columns": (lambda x: (x.square().sum(0), x.amax(1)), lambda n: [(20, n)]),
    "short_rows": (_softmax, lambda n: [(n, 5), (5,)]),
    "transpose": (lambda x, y: x.transpose(1, 2) * y, lambda n: [(2, 40, n), (2, n, 40)]),
    "pieces": (_rotated, lambda n: [(2, n, 16), (n, 16)]),
    "bounds": (lambda x, y: F.pad(x, (3, 0)) * y, lambda n: [(5, n), (5, n + 3)]),
    "positions": (_masked, lambda n: [(n, n)]),
    "gather": (lambda x, at: x[(at > 0).long()].exp(), lambda n: [(2, n), (7,)]),
}
