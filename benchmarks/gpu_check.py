"""Tests the cuda backend on a GPU, and times it beside eager and torch.compile: python -m benchmarks.gpu_check

The exit status is 0 if every check passes and every target is met, 1 if not, and 2 if there is no GPU.
"""

import functools
import statistics
import sys
import time
import traceback
from typing import NamedTuple

import optree
import torch
import torch.nn.functional as F

import functrace as ft
from benchmarks import workloads
from benchmarks.contenders import by_autograd
from functrace.backends.cuda.device import require_cuda
from functrace.errors import BackendError
from tests.cuda.on_gpu import CHECKS, moved

MEMORY_BOUND = ("cross_entropy", "narrow_nll", "norm_gelu")
NLL_ROWS, NLL_CLASSES = (1_000_000, 500_000, 100_000), 30
SHARE_OF_COPY, MEAN_OVER_NONE = 0.85, 1.5
# Starting no torch.compile after this many seconds leaves the last one time to end within eight minutes.
LAST_COMPILE = 330
COPY_BYTES = 1 << 29
ROUNDS, CALLS = 5, 20


class Case(NamedTuple):
    """`ours` and `eager` are functions of `args`. `compiled` makes the one that uses torch.compile."""

    name: str
    ours: object
    eager: object
    compiled: object
    args: tuple
    nbytes: int  # to read each input and write each output once


class Timing(NamedTuple):
    """Seconds per call. `compiled` is None if torch.compile could not be run."""

    name: str
    nbytes: int
    ours: float
    eager: float
    compiled: float | None
    replayed: float | None = None  # ours as a CUDA graph, which leaves Python's share out


def seconds(function, device):
    """The median time of a call among many that are queued back to back, Python's share included."""
    wait = functools.partial(torch.cuda.synchronize, device) if device.type == "cuda" else lambda: None
    samples = []
    for _ in range(ROUNDS + 1):
        wait()
        start = time.perf_counter()
        for _ in range(CALLS):
            function()
        wait()
        samples.append((time.perf_counter() - start) / CALLS)
    return statistics.median(samples[1:])


def replay_seconds(function, device):
    if device.type != "cuda":
        return None
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function()
    return seconds(graph.replay, device)


def workload_case(name, *sizes):
    loss, params, data = workloads.WORKLOADS[name](*sizes)
    nbytes = sum(x.nbytes for x in optree.tree_leaves((params, params, data)))
    ours = ft.jit(ft.value_and_grad(loss), backend="cuda")
    return Case(
        name, ours, by_autograd(loss), lambda: by_autograd(torch.compile(loss)), (params, *data), nbytes
    )


def nll_name(rows, reduction):
    return f"nll_loss {rows:,} {reduction}"


def nll_case(rows, reduction):
    def loss(x, y):
        return F.nll_loss(x, y, reduction=reduction)

    args = torch.randn(rows, NLL_CLASSES), torch.randint(NLL_CLASSES, (rows,))
    nbytes = rows * (8 + 4 + 4 * (reduction == "none"))  # only one score in each row is read
    return Case(
        nll_name(rows, reduction),
        ft.jit(loss, backend="cuda"),
        loss,
        lambda: torch.compile(loss),
        args,
        nbytes,
    )


def cases():
    """The slowest for torch.compile comes last."""
    yield from map(workload_case, MEMORY_BOUND)
    yield from (nll_case(rows, reduction) for rows in NLL_ROWS for reduction in ("none", "sum", "mean"))
    yield from (workload_case(name) for name in workloads.WORKLOADS if name not in MEMORY_BOUND)


def measure(case, device, may_compile):
    args = moved(case.args, device)
    for got, wanted in zip(*(optree.tree_leaves(f(*args)) for f in (case.ours, case.eager)), strict=True):
        torch.testing.assert_close(got, wanted, rtol=0, atol=1e-3 * float(wanted.abs().max()))
    ours, eager = (seconds(functools.partial(f, *args), device) for f in (case.ours, case.eager))
    compiled = None
    if may_compile:
        try:
            torch.compiler.reset()  # or it would make one kernel for all sizes
            compiled = seconds(functools.partial(case.compiled(), *args), device)
        except Exception as error:
            print(f"torch.compile failed on {case.name}: {type(error).__name__}: {error}")
    replayed = replay_seconds(functools.partial(case.ours, *args), device)
    return Timing(case.name, case.nbytes, ours, eager, compiled, replayed)


def missed_targets(timings, copy_rate):
    by_name = {timing.name: timing for timing in timings}
    for name, nbytes, ours, _, compiled, _ in timings:
        if name in MEMORY_BOUND and nbytes / ours < SHARE_OF_COPY * copy_rate:
            yield f"{name} reaches {nbytes / ours / copy_rate:.0%} of copy bandwidth, under {SHARE_OF_COPY:.0%}"
        if compiled is None:
            yield f"{name} was not compared with torch.compile"
        elif ours > compiled:
            yield f"{name} takes {ours / compiled:.2f}x as long as torch.compile"
    for rows in NLL_ROWS:
        mean, none = (by_name.get(nll_name(rows, reduction)) for reduction in ("mean", "none"))
        if mean and none and mean.ours > MEAN_OVER_NONE * none.ours:
            yield f"{mean.name} takes {mean.ours / none.ours:.2f}x as long as none, over {MEAN_OVER_NONE}x"


def _row(timing, copy_rate):
    rate = timing.nbytes / timing.ours
    times = [
        "-" if each is None else f"{each * 1e3:.3f}"
        for each in (timing.ours, timing.replayed, timing.eager, timing.compiled)
    ]
    return f"| {timing.name} | {' | '.join(times)} | {rate / 1e9:.0f} | {rate / copy_rate:.0%} |"


def check(device, checks, cases):
    """Run the checks, time the cases, and return the exit status."""
    start, problems, timings = time.monotonic(), [], []

    def attempt(name, function, *args):
        try:
            torch.manual_seed(0)
            return function(*args)
        except Exception:
            problems.append(f"{name} failed")
            print(f"{name} failed:\n{traceback.format_exc()}")

    for name, function in checks.items():
        attempt(name, function, device)
    print(f"{len(checks) - len(problems)} of {len(checks)} checks pass.")
    source = torch.zeros(COPY_BYTES // 4, device=device)
    copy_rate = 2 * COPY_BYTES / seconds(functools.partial(torch.empty_like(source).copy_, source), device)
    print(f"A copy on the device reads and writes {copy_rate / 1e9:.0f} GB/s.\n")
    print(
        "| Workload | functrace, ms | as a graph, ms | eager, ms | torch.compile, ms | GB/s | Of a copy |\n"
        + "|---" * 7
        + "|"
    )
    for case in cases:
        if timing := attempt(case.name, measure, case, device, time.monotonic() - start < LAST_COMPILE):
            timings.append(timing)
            print(_row(timing, copy_rate), flush=True)
    problems += missed_targets(timings, copy_rate)
    print("", *(problems or ["Every check passes and every target is met."]), sep="\n")
    return int(bool(problems))


def main():
    try:
        if not torch.cuda.is_available():
            raise BackendError("torch finds no GPU.")
        require_cuda()
    except BackendError as error:
        print(f"Nothing was checked: {error}", file=sys.stderr)
        return 2
    device = torch.device("cuda", 0)
    print(f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}. The targets are for an H100.")
    return check(device, CHECKS, cases())


if __name__ == "__main__":
    sys.exit(main())
