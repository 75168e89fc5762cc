"""A shard: the trials of a run of seeds, on one backend, in a process of its own, with its record in a file."""

import collections
import faulthandler
import gc
import hashlib
import json
import os
import shlex
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path
from typing import NamedTuple

SIZE = 500
_BATCH = 125


class Kind(NamedTuple):
    backend: str
    # The weights of the properties that have programs of their own, beside those of all the others.
    shares: dict[str, int]


KINDS = {
    "sanitized": Kind("cpu", {"results": 1, "donation": 1, "sizes": 1}),
    "optimized": Kind("cpu", {"state": 2, "results": 3, "donation": 7, "sizes": 1}),
    "emulated": Kind("cuda", {"results": 1, "sizes": 1}),
    "torch": Kind("torch", {"state": 20, "results": 8, "sizes": 2}),
}
# Shards take these in turn: a kind, and the vector instructions that its kernels and eager are limited to.
_KINDS = ("sanitized", "torch", "optimized", "emulated", "sanitized", "torch", "optimized", "torch")
_INSTRUCTIONS = (None, "avx2", None, "default", "avx2")
_ASAN_OPTIONS = "detect_leaks=0:malloc_context_size=0:quarantine_size_mb=4:replace_str=0:intercept_memcmp=0"


def kind_of(shard):
    return _KINDS[shard % len(_KINDS)]


def _library(name):
    return subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()


def run_in_process(shard, function, *arguments):
    """Call this module's `function` where the shard's sanitizers are loaded. Returns the exit status."""
    kind, instructions = kind_of(shard), _INSTRUCTIONS[shard % len(_INSTRUCTIONS)]
    environment = os.environ | {"FUNCTRACE_CHECK_IR": "1"}
    environment.pop("FUNCTRACE_BACKEND", None)
    if instructions:
        environment["ATEN_CPU_CAPABILITY"] = instructions
    if kind == "sanitized":
        # A trap compiles faster than a report does. Shrinking gives the report.
        flags = ["-fsanitize-undefined-trap-on-error"] * (function == "check")
        environment |= {
            "CC": shlex.join([str(Path(__file__).with_name("sanitized-cc")), *flags]),
            "LD_PRELOAD": f"{_library('libasan.so')} {_library('libstdc++.so')}",
            "ASAN_OPTIONS": _ASAN_OPTIONS,
        }
    # The compiler, which that process starts, needs no sanitizer.
    script = (
        f"import os; os.environ.pop('LD_PRELOAD', 0); import fuzz.shards as s; s.{function}(*{arguments})"
    )
    with tempfile.TemporaryDirectory(prefix="functrace-fuzz-") as cache:
        environment["FUNCTRACE_CACHE_DIR"] = cache
        return subprocess.run([sys.executable, "-c", script], env=environment).returncode


def check(shard, file):
    """Write the shard's record to `file`. Until then, the file beside it has the seed that is running."""
    from fuzz.batches import check_trials
    from fuzz.sampling import trial_of
    from fuzz.trials import SHARES

    faulthandler.enable()
    gc.freeze()
    gc.set_threshold(100_000)
    kind, progress = kind_of(shard), Path(file).with_suffix(".running")
    backend, shares = KINDS[kind]
    verdicts, totals, programs, failures = collections.Counter(), collections.Counter(), [], {}
    for first in range(shard * SIZE, (shard + 1) * SIZE, _BATCH):
        seeds = range(first, first + _BATCH)
        trials = [trial_of(seed, SHARES | shares) for seed in seeds]
        outcomes = check_trials(
            trials, backend, starting=lambda i, seeds=seeds: progress.write_text(str(seeds[i]))
        )
        for seed, trial, outcome in zip(seeds, trials, outcomes, strict=True):
            programs.append(hashlib.sha256(trial.source.encode()).hexdigest()[:12])
            totals.update(lines=trial.source.count("\n") - 1)
            if isinstance(outcome, Exception):
                failures[seed] = f"{trial}\n\n{''.join(traceback.format_exception(outcome))}"
                verdicts[f"{trial.property}/{kind}/FAILED"] += 1
            else:
                verdicts[f"{trial.property}/{kind}/{outcome.verdict}"] += 1
                totals.update(
                    elements=outcome.elements, unjudged=outcome.unjudged, threaded=outcome.is_threaded
                )
                totals.update(calls=outcome.calls, reused=outcome.reused)
    totals.update(seconds=sum(os.times()[:4]))
    progress.write_text(
        json.dumps({"programs": programs, "verdicts": verdicts, "totals": totals, "failures": failures})
    )
    progress.replace(file)


def shrink(seed):
    from fuzz import sampling
    from fuzz.trials import SHARES

    faulthandler.enable()
    backend, shares = KINDS[kind_of(seed // SIZE)]
    print(sampling.trial_of(seed, SHARES | shares), flush=True)
    sampling.shrink(seed, SHARES | shares, backend)
    print("The trial passes.")
