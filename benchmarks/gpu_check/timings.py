"""Timing workloads and whole models beside eager and torch.compile. Each gives the fields of a `Timing`."""

import functools
import statistics
import time

import optree
import torch
import torch.nn.functional as F

import functrace as ft
from benchmarks import gpu_models, workloads
from benchmarks.contenders import by_autograd
from benchmarks.gpu_check import report
from tests.cuda.on_gpu import moved
from tests.cuda.on_gpu_models import assert_near

NLL_CLASSES = 30
COPY_BYTES = 1 << 29
ROUNDS, CALLS, STEPS = 5, 20, 2


def seconds(function, calls):
    """The median time of a call among `calls` that are queued back to back, Python's share included."""
    samples = []
    for _ in range(ROUNDS + 1):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            function()
        torch.cuda.synchronize()
        samples.append((time.perf_counter() - start) / calls)
    return statistics.median(samples[1:])


def _if_possible(what, measure):
    """A peer's failure should not lose our own figure."""
    try:
        return measure()
    except Exception as error:
        print(f"{what} failed: {type(error).__name__}: {error}")


def _compiled_seconds(make_function, calls):
    torch.compiler.reset()  # or it would make one kernel for all sizes
    return _if_possible("torch.compile", lambda: seconds(make_function(), calls))


def _replay_seconds(function):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function()
    return seconds(graph.replay, CALLS)


def _copy_seconds(nbytes, device):
    source = torch.zeros(COPY_BYTES // 4, device=device)
    return (
        seconds(functools.partial(torch.empty_like(source).copy_, source), CALLS) * nbytes / (2 * COPY_BYTES)
    )


def _measure(ours, eager, make_compiled, args, nbytes, device):
    args = moved(args, device)
    for got, wanted in zip(*(optree.tree_leaves(f(*args)) for f in (ours, eager)), strict=True):
        torch.testing.assert_close(got, wanted, rtol=0, atol=1e-3 * float(wanted.abs().max()))
    return {
        "ours": seconds(functools.partial(ours, *args), CALLS),
        "eager": seconds(functools.partial(eager, *args), CALLS),
        "compiled": _compiled_seconds(lambda: functools.partial(make_compiled(), *args), CALLS),
        "copy": _copy_seconds(nbytes, device),
        "replayed": _if_possible("Capture", lambda: _replay_seconds(functools.partial(ours, *args))),
    }


def workload(name, device, sizes=()):
    loss, params, data = workloads.WORKLOADS[name](*sizes)
    nbytes = sum(x.nbytes for x in optree.tree_leaves((params, params, data)))
    ours = ft.jit(ft.value_and_grad(loss), backend="cuda")
    return _measure(
        ours, by_autograd(loss), lambda: by_autograd(torch.compile(loss)), (params, *data), nbytes, device
    )


def nll(rows, reduction, device):
    def loss(x, y):
        return F.nll_loss(x, y, reduction=reduction)

    args = torch.randn(rows, NLL_CLASSES), torch.randint(NLL_CLASSES, (rows,))
    nbytes = rows * (8 + 4 + 4 * (reduction == "none"))  # only one score in each row is read
    return _measure(ft.jit(loss, backend="cuda"), loss, lambda: torch.compile(loss), args, nbytes, device)


def _on_host(loss, model):
    return {"loss": loss.cpu()} | {name: x.grad.cpu() for name, x in model.named_parameters()}


def _checked_step(model, batch):
    """The loss and the gradients, and the peak of memory."""
    model.zero_grad()
    torch.cuda.reset_peak_memory_stats()
    return _on_host(gpu_models.training_step(model, batch), model), torch.cuda.max_memory_allocated()


def float32_step(model, batch):
    """The loss and the gradients, a row at a time unless a batch norm joins the rows.

    No fused kernel has grouped heads in float32, and with all of the Llama's scores it would not fit an H100.
    """
    is_joined = any(isinstance(module, torch.nn.BatchNorm2d) for module in model.modules())
    count, total = 1 if is_joined else len(batch["labels"]), 0
    model.zero_grad()
    for piece in range(count):
        loss = model(**{name: x.chunk(count)[piece] for name, x in batch.items()}).loss / count
        loss.backward()
        total += loss.detach()
    return _on_host(total, model)


def model(name, device, **sizes):
    with device:
        plain, batch = getattr(gpu_models, name)(**sizes)
    jitted = ft.jit(plain, backend="cuda")
    (expected, eager_peak), (results, peak) = (_checked_step(each, batch) for each in (plain, jitted))
    assert_near(results, expected, torch.bfloat16, exact=float32_step(plain, batch))

    def step(model):
        return functools.partial(gpu_models.training_step, model, batch)

    return {
        "ours": seconds(step(jitted), STEPS),
        "eager": seconds(step(plain), STEPS),
        "compiled": _compiled_seconds(lambda: step(torch.compile(plain)), STEPS),
        "memory": peak / eager_peak,
    }


MODELS = {name: functools.partial(model, name) for name in report.MODELS}
KERNELS = {
    **{name: functools.partial(workload, name) for name in report.MEMORY_BOUND},
    **{
        report.nll_name(rows, reduction): functools.partial(nll, rows, reduction)
        for rows in report.NLL_ROWS
        for reduction in ("none", "sum", "mean")
    },
    **{name: functools.partial(workload, name) for name in workloads.WORKLOADS},
}
