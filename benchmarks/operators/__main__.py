"""Each operator of torch's suite at about a million elements, and its gradient: `jit`'s time over eager's."""

import argparse
import collections
import contextlib
import ctypes
import gc
import json
import re
import statistics
import time
import warnings
from pathlib import Path

import torch

import functrace as ft
from benchmarks.operators.cases import cases_of, described, names, operator_and_samples, shares_memory
from benchmarks.operators.scaling import Skip
from benchmarks.timing import machine, print_table
from conformance.comparison import widened
from conformance.samples import tensors_in

LIMIT = 1.25
# Below this, a call's fixed cost in Python is all that is timed.
MIN_SECONDS = 30e-6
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
    """The results, and whether they are all views of operands. A call may write to those, so it gets copies."""
    torch.manual_seed(1)
    operands = [x.clone() for x in tensors]
    results = tensors_in(function(*operands))
    return results, all(shares_memory(y, operands) for y in results)


def agree(ours, eager, is_gradient):
    """To a thousandth of the largest magnitude, as in the other benchmarks. `make conformance` is stricter."""
    if (ours.shape, ours.dtype) != (eager.shape, eager.dtype):
        return False
    if eager.is_complex():
        return agree(*(torch.view_as_real(x.resolve_conj()) for x in (ours, eager)), is_gradient)
    if (is_equal := ours.equal(eager)) or not eager.is_floating_point():
        return is_equal
    allowed = max(1e-3, 4 * torch.finfo(eager.dtype).eps) * eager.nan_to_num(0, 0, 0).abs_().max() + 1e-6
    if (ours - eager).abs_().max() <= allowed:
        return True
    close = torch.isclose(ours, eager, 0, allowed.item(), equal_nan=True)
    return bool((close | eager.isnan() if is_gradient else close).all())


def all_agree(ours, eager, case):
    return all(agree(x, y, case.aspect == "gradient") for x, y in zip(ours, eager, strict=True))


def measured(case):
    try:
        expected, makes_views = seeded(case.eager, case.tensors)
    except Exception:
        return {"skipped": "eager raises"}
    if makes_views and expected:
        return {"skipped": "only makes views"}
    jitted = ft.jit(case.ours, backend="cpu")
    try:
        actual, _ = seeded(jitted, case.tensors)
    except ft.errors.FunctraceError:
        return {"skipped": "functrace raises"}
    if not all_agree(actual, expected, case):
        exact, _ = seeded(case.eager, widened(case.tensors))
        rounded = [y.to(x.dtype) for x, y in zip(expected, exact, strict=True)]
        return (
            {"wrong": True}
            if all_agree(rounded, expected, case)
            else {"skipped": "is ill-conditioned in eager"}
        )
    ours, eager = best_times([jitted, case.eager], case.tensors)
    if max(ours / 3, eager) < MIN_SECONDS:
        return {"skipped": "touches few elements"}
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
        print(f"WRONG {row['name']}, {row['aspect']} of {row['sample']}")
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
