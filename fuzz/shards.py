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

SIZE = 500
_BATCH = 125
# Shards take these in turn: a backend, and the vector instructions that it and eager are limited to.
_BACKENDS = ("cpu", "torch", "cpu", "cuda", "cpu", "torch", "cpu", "torch")
_INSTRUCTIONS = (None, "avx2", None, "default", "avx2")
_ASAN_OPTIONS = "detect_leaks=0:malloc_context_size=0:quarantine_size_mb=4:replace_str=0:intercept_memcmp=0"


def backend_of(shard):
    return _BACKENDS[shard % len(_BACKENDS)]


def _library(name):
    return subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()


def run_in_process(shard, function, *arguments):
    """Call this module's `function` where the shard's sanitizers are loaded. Returns the exit status."""
    backend, instructions = backend_of(shard), _INSTRUCTIONS[shard % len(_INSTRUCTIONS)]
    environment = os.environ | {"FUNCTRACE_CHECK_IR": "1"}
    environment.pop("FUNCTRACE_BACKEND", None)
    if instructions:
        environment["ATEN_CPU_CAPABILITY"] = instructions
    if backend == "cpu":  # the emulator checks accesses and overflow by itself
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

    faulthandler.enable()
    gc.freeze()
    gc.set_threshold(100_000)
    backend, progress = backend_of(shard), Path(file).with_suffix(".running")
    verdicts, totals, programs, failures = collections.Counter(), collections.Counter(), [], {}
    for first in range(shard * SIZE, (shard + 1) * SIZE, _BATCH):
        seeds = range(first, first + _BATCH)
        trials = list(map(trial_of, seeds))
        outcomes = check_trials(
            trials, backend, starting=lambda i, seeds=seeds: progress.write_text(str(seeds[i]))
        )
        for seed, trial, outcome in zip(seeds, trials, outcomes, strict=True):
            programs.append(hashlib.sha256(trial.source.encode()).hexdigest()[:12])
            totals.update(lines=trial.source.count("\n") - 1)
            if isinstance(outcome, Exception):
                failures[seed] = f"{trial}\n\n{''.join(traceback.format_exception(outcome))}"
                verdicts[f"{trial.property}/{backend}/FAILED"] += 1
            else:
                verdicts[f"{trial.property}/{backend}/{outcome.verdict}"] += 1
                totals.update(elements=outcome.elements, unjudged=outcome.unjudged)
    totals.update(seconds=sum(os.times()[:4]))
    progress.write_text(
        json.dumps({"programs": programs, "verdicts": verdicts, "totals": totals, "failures": failures})
    )
    progress.replace(file)


def shrink(seed):
    from fuzz import sampling

    faulthandler.enable()
    print(sampling.trial_of(seed), flush=True)
    sampling.shrink(seed, backend_of(seed // SIZE))
    print("The trial passes.")
