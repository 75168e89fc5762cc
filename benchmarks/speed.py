"""Steady-state time of each workload beside eager, torch.func, torch.compile and JAX, in one run."""

import argparse
import json
import sys
from pathlib import Path

import optree
import torch

import functrace as ft
from benchmarks.contenders import NAMES, OURS, PEERS, contender, functrace_function
from benchmarks.timing import check_results, interleaved, machine, print_table


def machine_rates():
    """Bytes per second of a copy, counting both directions, and flops of a large float32 torch.mm."""
    source, target = torch.ones(1 << 26), torch.empty(1 << 26)
    a, product = torch.randn(2048, 2048), torch.empty(2048, 2048)
    seconds = interleaved(
        {"copy": lambda: target.copy_(source), "mm": lambda: torch.mm(a, a, out=product)}, 3
    )
    return 2 * source.nbytes / seconds["copy"], 2 * 2048**3 / seconds["mm"]


def share_of_machine(name, results, seconds, bandwidth, flops):
    """The larger of two floors on the time: moving the arguments and results once, and the matrix products."""
    function, args = functrace_function(name)
    moved = sum(leaf.nbytes for leaf in optree.tree_leaves((args, results)))
    products = [e for e in ft.explain(function, *args).program.equations if e.primitive.name == "matmul"]
    arithmetic = sum(2 * e.outputs[0].type.numel * e.operands[0].shape[-1] for e in products)
    floor, kind = max((moved / bandwidth, "copy"), (arithmetic / flops, "matmul"))
    return f"{floor / seconds:.0%} of {kind}"


def measure(name, peers):
    functions = {library: run for library in (*OURS, *peers) if (run := contender(name, library))}
    reference = contender(name, "torch.func")()
    for library, run in functions.items():
        check_results(f"{name} on {library}", run(), reference)
    return interleaved(functions), reference


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"any of {', '.join(NAMES)}")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    parser.add_argument("--json", type=Path, help="also write the seconds to this file")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(NAMES):
        parser.error(f"unknown workloads: {', '.join(sorted(unknown))}")
    bandwidth, flops = machine_rates()
    print(f"{machine()}; copy {bandwidth / 1e9:.0f} GB/s, torch.mm {flops / 1e9:.0f} GFLOP/s. Times in ms.\n")
    rows, measured = [], {}
    for name in options.workloads or NAMES:
        print(f"timing {name}", file=sys.stderr)
        seconds, results = measure(name, options.peers)
        measured[name] = seconds
        best = min((seconds[peer] for peer in options.peers if peer in seconds), default=float("nan"))
        times = [f"{seconds[x] * 1e3:.3g}" if x in seconds else "-" for x in (*OURS, *options.peers)]
        share = share_of_machine(name, results, seconds[OURS[0]], bandwidth, flops)
        rows.append([f"`{name}`", *times, *(f"{best / seconds[ours]:.2f}x" for ours in OURS), share])
    print_table(
        ["workload", "jit", "no jit", *options.peers, "jit vs best", "no jit vs best", "jit reaches"], rows
    )
    if options.json:
        options.json.write_text(json.dumps(measured, indent=1))


if __name__ == "__main__":
    main()
