"""Checks of autocast for a real GPU, as plain functions of a device. The tests run them on the virtual one."""

import copy
import functools
import importlib.util

import torch
import torch.nn.functional as F
from torch import nn

import functrace as ft

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}

# Each takes scores [6, 8] in a half type, weights [8, 8] in float32, and labels [6].
CALLS = {
    "cross_entropy": lambda x, w, y: F.cross_entropy(x, y),
    "cross_entropy of each row": lambda x, w, y: F.cross_entropy(x, y, reduction="none", ignore_index=2),
    "cross_entropy with weights": lambda x, w, y: F.cross_entropy(x, y, w[0].detach().abs()),
    "cross_entropy with smoothing": lambda x, w, y: F.cross_entropy(
        x, y, ignore_index=2, label_smoothing=0.1
    ),
    "cross_entropy of sequences": lambda x, w, y: F.cross_entropy(x.view(2, 3, 8).mT, y.view(2, 3)),
    "cross_entropy of probabilities": lambda x, w, y: F.cross_entropy(x, w[:6].softmax(1)),
    "nll_loss": lambda x, w, y: F.nll_loss(x, y, w[0].detach().abs()),
    "square": lambda x, w, y: (x.square(), x.clone().square_()),
    "tensordot": lambda x, w, y: torch.tensordot(x, w.to(x.dtype), 1),
    "tensordot of float32": lambda x, w, y: torch.tensordot(w, w, 1),
    "inner": lambda x, w, y: torch.inner(w, w),
    "vecdot": lambda x, w, y: torch.linalg.vecdot(x, w[:6]),
    "summing einsum": lambda x, w, y: torch.einsum("ij->i", x),
    "linear and gelu": lambda x, w, y: F.gelu(F.linear(x, w, w[0])),
    "softmax": lambda x, w, y: (x.softmax(1), x.log_softmax(0), x.softmax(1, dtype=x.dtype)),
    "layer_norm": lambda x, w, y: F.layer_norm(x, (8,), w[0], w[1]),
    "sums": lambda x, w, y: (x.sum(0), x.mean(1), x.cumsum(1), x.norm(dim=1)),
}
# Each with the shape of its input.
MODULES = {
    "perceptron": (
        lambda: nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8), nn.RMSNorm(8)),
        (6, 8),
    ),
    "convolution and batch norm": (
        lambda: nn.Sequential(nn.Conv2d(2, 4, 3, bias=False), nn.BatchNorm2d(4), nn.SiLU(), nn.AvgPool2d(2)),
        (3, 2, 6, 6),
    ),
    "group norm": (lambda: nn.Sequential(nn.Conv1d(2, 4, 1), nn.GroupNorm(2, 4)), (3, 2, 8)),
}
# Where CUDA's kernels differ from the CPU's, so that only a GPU can confirm what the lowerings assume.
ENTRIES = [
    ("abs", "trace", "roll", "add", "div.trunc_rounding"),
    tuple(f"nn.functional.{name}" for name in ("batch_norm", "group_norm", "layer_norm", "rms_norm")),
    tuple(
        f"nn.functional.{name}" for name in ("pixel_shuffle", "pixel_unshuffle", "pad.reflect", "threshold")
    ),
    ("nn.functional.avg_pool3d", "nn.functional.interpolate.bilinear", "native_layer_norm", "linalg.svd"),
]


def assert_close(ours, eager, dtype):
    """Dtypes and shapes are equal, and values within two roundings to `dtype` of the largest."""
    for x, y in zip(ours, eager, strict=True):
        torch.testing.assert_close(x, y, rtol=0, atol=2 * torch.finfo(dtype).eps * y.abs().max().item())


def results_and_gradients(f, arguments, leaves, device, dtype):
    with torch.autocast(device.type, dtype):
        results = f(*arguments)
    results = results if isinstance(results, tuple) else (results,)
    directions = [torch.linspace(-1, 2, y.numel()).view(y.shape).to(y) for y in results]
    return [*results, *torch.autograd.grad(results, leaves, directions, materialize_grads=True)]


def call(name, dtype, device):
    device, generator = torch.device(device), torch.Generator().manual_seed(0)
    x, w = (torch.randn(rows, 8, generator=generator).to(device) for rows in (6, 8))
    leaves = [x.to(dtype).requires_grad_(), w.requires_grad_()]
    arguments = *leaves, torch.tensor([0, 2, 7, 3, 3, 1], device=device)
    ours, eager = (
        results_and_gradients(f, arguments, leaves, device, dtype)
        for f in (ft.jit(CALLS[name], backend=device.type), CALLS[name])
    )
    assert_close(ours, eager, dtype)


def module(name, dtype, device):
    """Results, gradients and buffers."""
    device = torch.device(device)
    torch.manual_seed(0)
    make, shape = MODULES[name]
    layer, x = make().to(device), torch.randn(shape).to(device).requires_grad_()
    outcomes = []
    for wrap in (functools.partial(ft.jit, backend=device.type), lambda f: f):
        own = copy.deepcopy(layer)
        found = results_and_gradients(wrap(own.forward), [x], [x, *own.parameters()], device, dtype)
        outcomes.append([*found, *filter(torch.is_floating_point, own.buffers())])
    assert_close(*outcomes, dtype)


def host_scalars(device):
    """Bit for bit, since each is a single operation."""

    def f(x, half, on_host, on_device):
        quotients = x / 41, x / on_host, x.div(41, rounding_mode="trunc"), x.long() / 41, half / 0.3
        sums = half + 0.3, 0.3 - half, half - on_host, torch.zeros_like(half).add_(half, alpha=0.3)
        return *quotients, *sums, on_host * half, half * on_device, half / on_device

    x, scalar = torch.arange(1.0, 257, device=device) * 41, torch.tensor(3.3, device="cpu")
    arguments = x, (x / 4096).bfloat16(), scalar, scalar.to(device)
    ours, eager = ft.jit(f, backend="cuda")(*arguments), f(*arguments)
    # Newer versions of torch take the reciprocal in float64, which a divisor such as 3.3 can tell.
    torch.testing.assert_close(ours[1], eager[1], rtol=2**-22, atol=0)
    torch.testing.assert_close(ours[:1] + ours[2:], eager[:1] + eager[2:], rtol=0, atol=0)


def operators(names, device):
    """A slice of `make conformance-cuda`, with eager on this GPU as the only oracle."""
    from conformance.cuda.verdicts import verdicts_on_gpu
    from conformance.verdicts import WRONG, Settings

    with torch.cuda.device(device):
        wrong = [(name, x) for name in names for x in verdicts_on_gpu(name, Settings(1)) if x.kind == WRONG]
    assert not wrong, wrong


CHECKS = {
    **{
        f"autocast to {label}: {name}": functools.partial(check, name, dtype)
        for label, dtype in DTYPES.items()
        for check, table in ((call, CALLS), (module, MODULES))
        for name in table
    },
    "arithmetic with scalars on the host": host_scalars,
}
if importlib.util.find_spec("expecttest"):  # torch's database of operators imports it
    CHECKS |= {f"OpInfo: {' '.join(names)}": functools.partial(operators, names) for names in ENTRIES}
