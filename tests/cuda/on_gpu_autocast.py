"""Checks of autocast for a real GPU, as plain functions of a device. The tests run them on the virtual one."""

import functools

import torch
import torch.nn.functional as F

import functrace as ft

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}

# Each takes scores [6, 8] in a half type, weights [8, 8] in float32, and labels [6].
CALLS = {
    "cross_entropy": lambda x, w, y: F.cross_entropy(x, y),
    "cross_entropy of each row": lambda x, w, y: F.cross_entropy(x, y, reduction="none", ignore_index=2),
    "cross_entropy with weights": lambda x, w, y: F.cross_entropy(x, y, w[0].detach().abs()),
    "cross_entropy with smoothing": lambda x, w, y: F.cross_entropy(x, y, label_smoothing=0.1),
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


CHECKS = {
    f"autocast to {label}: {name}": functools.partial(call, name, dtype)
    for label, dtype in DTYPES.items()
    for name in CALLS
}
