"""Forward and `.backward()` of whole models through `ft.jit(model)`, beside eager and torch.compile, in one run."""

import argparse
import copy
import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time

import torch

import functrace as ft
from benchmarks.arithmetic import peak_flops, step_flops
from benchmarks.memory import peak_rise
from benchmarks.models import MODELS, OTHERS
from benchmarks.timing import interleaved, machine, print_table
from functrace import backends

WRAPPERS = {"jit": ft.jit, "eager": lambda model: model, "torch.compile": torch.compile}
PEERS = ("eager", "torch.compile")
# Of a gradient's largest element.
TOLERANCES = {torch.float32: 1e-3, torch.float64: 1e-7}


def build(name):
    torch.manual_seed(0)
    model, batch = (MODELS | OTHERS)[name]()
    return model.train(), batch


def step(model, batch):
    model.zero_grad()
    loss = model(**batch).loss
    loss.backward()
    return loss.detach()


def check_gradients(name, model, batch):
    """Under one seed, so with the same dropout. In float32, a ReLU after a convolution flips by rounding."""
    dtype = torch.float64 if name in ("resnet", "mobilenet") else torch.float32
    batch = {key: x.to(dtype) if x.is_floating_point() else x for key, x in batch.items()}

    def results(wrap):
        twin = copy.deepcopy(model).to(dtype)
        torch.manual_seed(1)
        return {"loss": step(wrap(twin), batch)} | {key: x.grad for key, x in twin.named_parameters()}

    ours, eager = results(ft.jit), results(WRAPPERS["eager"])
    # Some gradients are zero but for rounding, as that of the keys' bias is.
    least = 1e-3 * statistics.median(float(x.abs().max()) for x in eager.values())
    for key, wanted in eager.items():
        error = (ours[key] - wanted).abs().max() / wanted.abs().max().clamp(min=least)
        if not error <= TOLERANCES[dtype]:
            raise SystemExit(f"{name} is wrong in {key}: relative error {error:.1e}")


def print_costs(name, library):
    """The seconds of the first step, and the bytes by which later ones raise resident memory."""
    model, batch = build(name)
    model = WRAPPERS[library](model)
    start = time.perf_counter()
    step(model, batch)
    seconds = time.perf_counter() - start
    model.zero_grad()
    backends.release_memory()
    print(seconds, peak_rise(lambda: [step(model, batch) for _ in range(3)])[1])


def costs(name, library):
    """In a new process with an empty kernel cache, where malloc gives large blocks back at once."""
    with tempfile.TemporaryDirectory() as cache:
        settings = {"FUNCTRACE_CACHE_DIR": cache, "MALLOC_MMAP_THRESHOLD_": "16384"}
        command = [sys.executable, "-m", __spec__.name, name, "--costs-of", library]
        return [float(x) for x in subprocess.check_output(command, env=os.environ | settings).split()]


def print_profile(run):
    """Milliseconds a step for each kind of kernel and call. The profiler adds some to each."""
    with torch.profiler.profile() as profile:
        for _ in range(3):
            run()
    events = [event for event in profile.key_averages() if event.key.startswith("functrace::")]
    events.sort(key=lambda event: -event.cpu_time_total)
    rows = [
        [f"{e.cpu_time_total / 3e3:.2f}", e.count // 3, e.key.removeprefix("functrace::")] for e in events
    ]
    print_table(["ms", "Calls", "Step"], rows[:50])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", metavar="MODEL", help=f"by default {', '.join(MODELS)}; or {', '.join(OTHERS)}"
    )
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--no-check", action="store_true", help="do not compare the gradients with eager's")
    parser.add_argument("--costs", action="store_true", help="add the first step's time, and peak memory")
    parser.add_argument("--profile", action="store_true", help="print where the time of a step goes")
    parser.add_argument("--costs-of", choices=WRAPPERS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.names) - set(MODELS | OTHERS):
        parser.error(f"unknown models: {', '.join(sorted(unknown))}")
    if options.costs_of:
        print_costs(*options.names, options.costs_of)
        return
    libraries, peak, rows, ratios = ("jit", *options.peers), peak_flops(), [], []
    for name in options.names or MODELS:
        print(f"timing {name}", file=sys.stderr)
        model, batch = build(name)
        if not options.no_check:
            check_gradients(name, model, batch)
        steps = {x: functools.partial(step, WRAPPERS[x](copy.deepcopy(model)), batch) for x in libraries}
        seconds = interleaved(steps, options.rounds)
        ratios.append(min(seconds[peer] for peer in options.peers) / seconds["jit"])
        share = step_flops(model, batch) / seconds["jit"] / peak
        times = (f"{seconds[library] * 1e3:.0f}" for library in libraries)
        rows.append([f"`{name}`", *times, f"{ratios[-1]:.2f}x", f"{share:.0%}"])
        if options.costs:
            (first, memory), (_, eager_memory) = costs(name, "jit"), costs(name, "eager")
            rows[-1] += [f"{first:.1f} s", f"{memory / eager_memory:.2f}"]
        if options.profile:
            print_profile(steps["jit"])
    header = ["Model", *libraries, "Over the faster peer", "Of the peak"]
    header += ["First step", "Memory over eager's"] * options.costs
    mean = ["Geometric mean", *[""] * len(libraries), f"{statistics.geometric_mean(ratios):.2f}x"]
    print(f"{machine()}; a peak of {peak / 1e9:.0f} GFLOP/s. Times in ms.\n")
    print_table(header, [*rows, mean + [""] * (len(header) - len(mean))])


if __name__ == "__main__":
    main()
