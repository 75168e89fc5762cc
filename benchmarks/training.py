"""A whole training step under `jit`, with its optimizer, clipping and a scheduler, beside eager's in one run."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import types

import torch
from torch import nn

import functrace as ft
from benchmarks.memory import peak_rise
from benchmarks.models import MODELS
from benchmarks.timing import check_results, interleaved, machine, print_table
from functrace import backends


class Perceptron(nn.Sequential):
    def __init__(self, width):
        super().__init__(
            nn.Linear(32, width), nn.GELU(), nn.Linear(width, width), nn.GELU(), nn.Linear(width, 10)
        )

    def forward(self, x, labels):
        return types.SimpleNamespace(loss=nn.functional.cross_entropy(super().forward(x), labels))


def perceptron(width):
    return lambda: (Perceptron(width), {"x": torch.randn(64, 32), "labels": torch.randint(10, (64,))})


CASES = {"mlp_64": perceptron(64), "mlp_640": perceptron(640), **MODELS}
# What wraps the step, and the optimizer's options.
LIBRARIES = {"jit": (ft.jit, {}), "eager": (lambda f: f, {}), "eager, fused": (lambda f: f, {"fused": True})}


def trainer(name, library, optimizer_name):
    """A function that takes one step, and the optimizer."""
    torch.manual_seed(0)
    (model, batch), (wrap, options) = CASES[name](), LIBRARIES[library]
    optimizer = getattr(torch.optim, optimizer_name)(model.train().parameters(), lr=1e-4, **options)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 100_000)

    @wrap
    def step(batch):
        optimizer.zero_grad()
        loss = model(**batch).loss
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss

    def run():
        loss = step(batch)
        scheduler.step()
        return loss.detach()

    return run, optimizer


def print_costs(name, library, optimizer_name):
    """The seconds of the first two steps, and the bytes that later ones need beside parameters and state."""
    run, optimizer = trainer(name, library, optimizer_name)
    start = time.perf_counter()
    run(), run()
    seconds = time.perf_counter() - start
    run(), run()
    optimizer.zero_grad()
    run()  # which may be a trace for gradients that are None
    optimizer.zero_grad()
    backends.release_memory()
    print(seconds, peak_rise(lambda: [run() for _ in range(3)])[1])


def costs(name, library, optimizer_name):
    """In a new process with an empty kernel cache, where malloc gives large blocks back at once."""
    with tempfile.TemporaryDirectory() as cache:
        settings = {"FUNCTRACE_CACHE_DIR": cache, "MALLOC_MMAP_THRESHOLD_": "16384"}
        command = [
            sys.executable,
            "-m",
            __spec__.name,
            name,
            "--optimizer",
            optimizer_name,
            "--costs-of",
            library,
        ]
        return [float(x) for x in subprocess.check_output(command, env=os.environ | settings).split()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="MODEL", help=f"of {', '.join(CASES)}")
    parser.add_argument("--optimizer", default="AdamW", help="a class in torch.optim")
    parser.add_argument("--costs", action="store_true", help="add the first steps' time, and peak memory")
    parser.add_argument("--costs-of", choices=LIBRARIES, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.names) - set(CASES):
        parser.error(f"unknown models: {', '.join(sorted(unknown))}")
    if options.costs_of:
        print_costs(*options.names, options.costs_of, options.optimizer)
        return
    has_fused = "fused" in getattr(torch.optim, options.optimizer)([nn.Parameter(torch.ones(1, 1))]).defaults
    libraries, rows = list(LIBRARIES)[: 2 + has_fused], []
    for name in options.names or ("llama", "mlp_64", "mlp_640"):
        runs, losses = {}, {}
        for library in libraries:
            runs[library] = trainer(name, library, options.optimizer)[0]
            losses[library] = torch.stack([runs[library]() for _ in range(5)])
        check_results(name, losses["jit"], losses["eager"], 1e-4)
        seconds = interleaved(runs)
        rows.append([f"`{name}`", f"{seconds['jit'] * 1e3:.3g}"])
        rows[-1] += [f"{seconds[x] / seconds['jit']:.2f}x" for x in libraries[1:]]
        if options.costs:
            (first, memory), (_, eager_memory) = (costs(name, x, options.optimizer) for x in libraries[:2])
            rows[-1] += [f"{first:.1f} s", f"{memory / 2**20:.0f} / {eager_memory / 2**20:.0f}"]
    header = ["Model", "Step in ms", *(f"Over {x}" for x in libraries[1:])]
    print(f"{machine()}; {options.optimizer}.\n")
    print_table(header + ["First two steps", "MiB, ours / eager's"] * options.costs, rows)


if __name__ == "__main__":
    main()
