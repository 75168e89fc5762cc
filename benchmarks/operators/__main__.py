"""Each operator of torch's suite at about a million elements, and its gradient: `jit`'s time over eager's."""

import argparse
import collections
import contextlib
import ctypes
import functools
import gc
import json
import re
import statistics
import time
import warnings
from pathlib import Path

import optree
import torch

import functrace as ft
from benchmarks.operators.cases import cases_of, described, names, operator_and_samples
from benchmarks.operators.scaling import Skip
from benchmarks.timing import machine, print_table
from conformance.comparison import difference, widened

LIMIT = 1.25
# A call that takes eager less than this only makes a view or allocates. `jit`'s own overhead is as much.
MIN_SECONDS = 15e-6
# Each gets this many calls. One that is over the limit gets more, for about this long, in case that was noise.
CALLS, MORE_CALLS, MORE_SECONDS = 2, 20, 0.05


def keep_freed_memory():
    """Otherwise glibc decides which of the two pays for page faults, which take longer than most operators."""
    with contextlib.suppress(OSError, AttributeError):
        trim_threshold, mmap_max = -1, -4
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(mmap_max, 0)


def best_times(functions, tensors):
    """One thread is timed by its own clock, which other work on the machine disturbs less."""
    clock = time.thread_time if torch.get_num_threads() == 1 else time.perf_counter
    best, began = [float("inf")] * 2, clock()
    for call in range(MORE_CALLS):
        if call >= CALLS and (best[0] <= LIMIT * best[1] or clock() - began > MORE_SECONDS):
            break
        for number, function in enumerate(functions):
            start = clock()
            function(*tensors)
            best[number] = min(best[number], clock() - start)
    return best


def seeded(function, tensors):
    torch.manual_seed(1)
    return function(*(x.clone() for x in tensors))


def is_plainly_right(actual, expected):
    """A test that is stricter than the conformance suite's, and takes a tenth of its time."""

    def close(x, y):
        if not (torch.is_tensor(x) and torch.is_tensor(y)) or (x.shape, x.dtype) != (y.shape, y.dtype):
            return False
        if x.dtype in (torch.float32, torch.complex64):
            return x.equal(y) or (x - y).abs().sub_(y.abs(), alpha=1e-6).max() < 1e-5
        return not x.is_complex() and x.equal(y)

    (got, got_tree), (wanted, wanted_tree) = optree.tree_flatten(actual), optree.tree_flatten(expected)
    return got_tree == wanted_tree and all(map(close, got, wanted))


def measured(case):
    try:
        expected = seeded(case.eager, case.tensors)
    except Exception:
        return {"skipped": "eager raises"}
    jitted = ft.jit(case.ours, backend="cpu")
    try:
        actual = seeded(jitted, case.tensors)
    except ft.errors.FunctraceError:
        return {"skipped": "functrace raises"}

    @functools.cache
    def exact():
        with contextlib.suppress(Exception):
            return seeded(case.eager, widened(case.tensors))

    if not is_plainly_right(actual, expected) and (
        problem := difference(actual, expected, exact, case.by_type, case.aspect == "gradient")
    ):
        return {"wrong": problem}
    ours, eager = best_times([jitted, case.eager], case.tensors)
    if max(ours / 5, eager) < MIN_SECONDS:
        return {"skipped": "only makes a view or allocates"}
    return {"ours": ours, "eager": eager}


def rows_of(name, dtype, count):
    try:
        operator, samples = operator_and_samples(name, dtype, count)
    except Skip as skip:
        return [{"skipped": str(skip)}]
    return [
        {"aspect": case.aspect, "sample": described(sample), **measured(case)}
        for sample in samples
        for case in cases_of(operator, sample)
    ]


def ratio(row):
    return row["ours"] / row["eager"]


def report(results, limit):
    rows = [{"name": name, **row} for name, each in results.items() for row in each]
    timed = sorted((row for row in rows if "ours" in row), key=ratio, reverse=True)
    slow = [
        (x["name"], x["aspect"], f"{ratio(x):.2f}x", f"{x['eager'] * 1e3:.2f}", x["sample"][:70])
        for x in timed
        if ratio(x) > limit
    ]
    if slow:
        print_table(("Operator", "Timed", "Of eager's time", "Eager, ms", "Sample"), slow)
    for aspect in ("value", "gradient"):
        if ratios := [ratio(row) for row in timed if row["aspect"] == aspect]:
            within, mean = sum(x <= LIMIT for x in ratios), statistics.geometric_mean(ratios)
            print(f"{aspect}: {within} of {len(ratios)} within {LIMIT}x, geometric mean {mean:.2f}x")
    for reason, count in collections.Counter(
        row["skipped"] for row in rows if "skipped" in row
    ).most_common():
        print(f"skipped, {reason}: {count}")
    wrong = [row for row in rows if "wrong" in row]
    for row in wrong:
        print(f"WRONG {row['name']}, {row['aspect']} of {row['sample']}: {row['wrong']}")
    return bool(wrong)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.operators", description=__doc__)
    parser.add_argument("patterns", nargs="*", help="regular expressions for the names of entries")
    parser.add_argument("--samples", type=int, default=1, help="for each entry")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--above", type=float, default=LIMIT, help="list the ratios above this")
    parser.add_argument(
        "--resume", type=Path, help="a file that keeps results; entries in it are not run again"
    )
    options = parser.parse_args()
    chosen = [x for x in names() if any(re.fullmatch(pattern, x) for pattern in options.patterns or [".*"])]
    if not chosen:
        parser.error("no entry has such a name")
    torch.set_num_threads(options.threads)
    keep_freed_memory()
    gc.freeze()  # the suite's database is many objects, which each full collection would visit
    print(machine())
    kept = options.resume.read_text().splitlines() if options.resume and options.resume.exists() else []
    results = dict(map(json.loads, kept))
    for name in (name for name in chosen if name not in results):
        with warnings.catch_warnings(action="ignore"):
            results[name] = rows_of(name, getattr(torch, options.dtype), options.samples)
        if options.resume:
            with options.resume.open("a") as file:
                print(json.dumps([name, results[name]]), file=file)
    return report({name: results[name] for name in chosen}, options.above)


if __name__ == "__main__":
    raise SystemExit(main())
