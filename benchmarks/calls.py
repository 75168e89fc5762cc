"""What a kernel launch and a cached call cost on the host, with a GPU that does nothing (see `stubs`).

A call is `(a * b + c).sum()` on tensors of 4 elements, from the user's line to its return: plain, inside an open
autocast region, and with `.backward()` to all three, on the calling thread. A launch is what one more kernel adds to a
call: allocating its result, reading the addresses of that and of three inputs, checking their alignment, packing them,
CuPy's call of `cuLaunchKernel`, and freeing an input. The driver's own time is in neither, and `malloc` stands in for
torch's caching allocator. Each figure is the best of many short rounds.
"""

import argparse
import contextlib
import ctypes
import json
import os
import subprocess
import sys
import timeit
from pathlib import Path

import torch

import functrace as ft
from benchmarks import stubs
from benchmarks.timing import machine, print_table

PROCESSES, ROUNDS, REPEATS = 3, 60, 8
# So that even the slowest case has samples that no other process interrupts.
SAMPLE_SECONDS = 3e-4
FEW, MANY = 4, 20


def total(a, b, c):
    return (a * b + c).sum()


def calls(f, device):
    """For each kind of call, a function to time and a context for it."""
    plain = [torch.ones(4, device=device) for _ in range(3)]
    a, b, c = leaves = [torch.ones(4, device=device, requires_grad=True) for _ in range(3)]

    def backward():
        a.grad = b.grad = c.grad = None
        f(*leaves).backward()

    return {
        "cached call": (lambda: f(*plain), contextlib.nullcontext()),
        "under autocast": (lambda: f(*plain), torch.autocast(device, torch.bfloat16)),
        "with .backward()": (backward, contextlib.nullcontext()),
    }


def chain(length, launches):
    """A call of `length` kernels, none of which can be fused with the next."""

    def f(x, b, c):
        for _ in range(length):
            x = (x * b + c).softmax(1).flip(1)
        return x

    jitted, args = ft.jit(f), [torch.ones(256, 256, device="cuda") for _ in range(3)]
    before = launches.value
    jitted(*args)
    return (lambda: jitted(*args), contextlib.nullcontext()), launches.value - before


def measure(rounds):
    """Seconds by name. It stubs the GPU, so it needs a process of its own."""
    launches = ctypes.c_longlong.in_dll(stubs.stub_cupy(), "launches")
    stubs.stub_torch()
    torch.autograd.set_multithreading_enabled(False)
    cases = {
        f"{device} {library} {kind}": case
        for device in ("cuda", "cpu")
        for library, f in (("jit", ft.jit(total)), ("eager", total))
        for kind, case in calls(f, device).items()
    }
    (cases["few"], few), (cases["many"], many) = chain(FEW, launches), chain(MANY, launches)
    best = dict.fromkeys(cases, float("inf"))
    for _ in range(rounds):
        for name, (function, context) in cases.items():
            with context:
                number = max(1, int(SAMPLE_SECONDS / best[name]))
                best[name] = min(
                    best[name], min(timeit.repeat(function, number=number, repeat=REPEATS)) / number
                )
    assert many - few == MANY - FEW, "each step must be one launch"
    return best | {"launch": (best["many"] - best["few"]) / (many - few)}


def measured(checkout, rounds):
    """In a new process, with this benchmark and the functrace of `checkout`."""
    script = (
        "import functrace, json, os, sys; sys.path.insert(0, sys.argv[1]); import benchmarks.calls as calls; "
    )
    script += f"print(json.dumps(calls.measure({rounds})), flush=True); os._exit(0)"
    command = [sys.executable, "-c", script, Path(__file__).resolve().parents[1]]
    return json.loads(subprocess.check_output(command, cwd=checkout, env=os.environ | {"PYTHONSAFEPATH": ""}))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path, help="another checkout, to measure in turn with this one")
    parser.add_argument("--processes", type=int, default=PROCESSES)
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    options = parser.parse_args()
    checkouts = [Path(__file__).parents[1], *filter(None, [options.against])]
    runs = [[measured(checkout, options.rounds) for checkout in checkouts] for _ in range(options.processes)]

    def row(label, name, eager):
        ours, *other = (min(run[i][name] for run in runs) * 1e6 for i in range(len(checkouts)))
        eagers = f"{min(run[0][eager] for run in runs) * 1e6:.1f}" if eager else "-"
        return [
            label,
            f"{ours:.1f}",
            eagers,
            *(text for x in other for text in (f"{x:.1f}", f"{ours / x:.2f}")),
        ]

    rows = [row("stubbed GPU, a launch", "launch", None)]
    for device, label in (("cuda", "stubbed GPU"), ("cpu", "CPU")):
        for kind in calls(total, "cpu"):
            rows.append(row(f"{label}, {kind}", f"{device} jit {kind}", f"{device} eager {kind}"))
    print(f"{machine()}. Microseconds.\n")
    print_table(["", "jit", "eager", *(["other jit", "ratio"] if options.against else [])], rows)


if __name__ == "__main__":
    main()
