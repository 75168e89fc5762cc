"""How far the gradient of a large cross entropy raises peak resident memory. Needs Linux."""

import argparse
import re
import subprocess
import sys
from pathlib import Path

import torch

import functrace as ft
from benchmarks import workloads
from benchmarks.timing import machine, print_table

GRADIENTS = {
    "functrace.grad": ft.grad,
    "functrace.jit(grad)": lambda loss: ft.jit(ft.grad(loss)),
    "torch.func.grad": torch.func.grad,
}


def _status_bytes(field):
    return int(re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024


def peak_rise(run):
    """`run()`'s result, and the bytes by which it raised the high-water mark over the present level."""
    Path("/proc/self/clear_refs").write_text("5")
    before = _status_bytes("VmRSS")
    result = run()
    return result, _status_bytes("VmHWM") - before


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=8192)
    parser.add_argument("--only", choices=GRADIENTS, help="measure this one here, and print two byte counts")
    options = parser.parse_args()
    if options.only:
        loss, logits, data = workloads.cross_entropy(rows=options.rows)
        gradient, rise = peak_rise(lambda: GRADIENTS[options.only](loss)(logits, *data))
        print(rise, gradient.nbytes)
        return
    rows = []
    for name in GRADIENTS:  # each in a new process, so that its first call counts, with tracing and compiling
        command = [sys.executable, "-m", "benchmarks.memory", "--rows", str(options.rows), "--only", name]
        rise, size = map(
            int, subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
        )
        rows.append([f"`{name}`", f"{rise / 2**20:.0f}", f"{rise / size:.3f}"])
    print(
        f"{machine()}; cross_entropy at {options.rows} x 32064, whose gradient is {size / 2**20:.0f} MiB.\n"
    )
    print_table(["call", "rise in MiB", "rise / gradient"], rows)


if __name__ == "__main__":
    main()
