"""Timing and checking, shared by the benchmarks."""

import platform
import statistics
import time
from pathlib import Path

import numpy as np
import optree
import torch

ROUNDS = 7
ROUND_SECONDS = 0.1


def interleaved(functions, rounds=ROUNDS):
    """The median seconds per call of each function. Taking turns spreads any drift of the machine over all."""
    samples = {name: [] for name in functions}
    for _ in range(rounds):
        for name, function in functions.items():
            function()  # wakes this library's threads, while the last one's stop spinning
            calls, start = 0, time.perf_counter()
            while not calls or time.perf_counter() - start < ROUND_SECONDS:
                function()
                calls += 1
            samples[name].append((time.perf_counter() - start) / calls)
    return {name: statistics.median(seconds) for name, seconds in samples.items()}


def check_results(label, actual, expected, tolerance=1e-3):
    """Each leaf is within `tolerance` of the reference, relative to that leaf's largest magnitude."""
    for got, wanted in zip(optree.tree_leaves(actual), optree.tree_leaves(expected), strict=True):
        got, wanted = np.asarray(got), np.asarray(wanted)
        error = np.abs(got - wanted).max() / np.abs(wanted).max()
        if got.shape != wanted.shape or not error <= tolerance:
            raise SystemExit(
                f"{label} is wrong: shape {got.shape} for {wanted.shape}, relative error {error:.1e}"
            )


def machine():
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    model = next(
        (line.split(":")[1].strip() for line in lines if line.startswith("model name")), platform.machine()
    )
    capability = torch.backends.cpu.get_cpu_capability()
    return f"{model}, {torch.get_num_threads()} threads, {capability}, torch {torch.__version__}"


def print_table(header, rows):
    """A Markdown table."""
    widths = [max(len(str(row[column])) for row in (header, *rows)) for column in range(len(header))]
    for row in (header, ["-" * width for width in widths], *rows):
        print(
            "| " + " | ".join(str(cell).ljust(width) for cell, width in zip(row, widths, strict=True)) + " |"
        )
