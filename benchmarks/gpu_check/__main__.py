"""Tests the cuda backend on a GPU, and times it beside eager and torch.compile: python -m benchmarks.gpu_check

The exit status is 0 if every check passes and every target is met, 1 if not, 2 if there is no GPU, and 3 if the
time ran out with no failure.
"""

import argparse
import json
import re
import sys
from pathlib import Path

import torch

from benchmarks.gpu_check import report, runner, suite
from functrace.backends.cuda.device import require_cuda
from functrace.errors import BackendError

SMOKE_SECONDS = 60


def options_from(arguments):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--smoke", action="store_true", help="only the first checks, for at most a minute")
    parser.add_argument(
        "--only", default="", metavar="REGEX", help="only the checks and times whose names match"
    )
    parser.add_argument("--time-limit", type=float, default=540, metavar="SECONDS")
    parser.add_argument("--patience", type=float, default=300, metavar="SECONDS", help="for one check")
    parser.add_argument("--record", type=Path, default=Path("gpu_check.json"), help="where outcomes are kept")
    parser.add_argument("--resume", action="store_true", help="skip what the record has")
    parser.add_argument("--retry", action="store_true", help="resume, and run again what has failed")
    return parser.parse_args(arguments)


def check(open_suite, options):
    kept = json.loads(options.record.read_text()) if options.record.exists() else {}
    if options.retry:
        kept = {name: outcome for name, outcome in kept.items() if "error" not in outcome}
    options.record.write_text(json.dumps(kept if options.resume or options.retry else {}))

    def is_wanted(name):
        return re.search(options.only, name) and (name in suite.SMOKE or not options.smoke)

    limit = min(options.time_limit, SMOKE_SECONDS) if options.smoke else options.time_limit
    outcomes, left = runner.run_suite(open_suite, options.record, is_wanted, limit, options.patience)
    failed = [f"{name} failed" for name, outcome in outcomes.items() if "error" in outcome]
    times = {
        name.removeprefix(suite.TIME): report.Timing(**outcome["result"])
        for name, outcome in outcomes.items()
        if name.startswith(suite.TIME) and "result" in outcome
    }
    problems = [*failed, *report.missed_targets(times)]
    print(
        "",
        *report.table(times),
        f"{len(outcomes) - len(failed)} of {len(outcomes)} pass.",
        *problems,
        sep="\n",
    )
    if left:
        print(f"The time ran out with {len(left)} to go. Continue with --resume.")
    return 1 if problems else 3 if left else 0


def main(arguments=None):
    options = options_from(arguments)
    try:
        if not torch.cuda.is_available():
            raise BackendError("torch finds no GPU.")
        require_cuda()
    except BackendError as error:
        print(f"Nothing was checked: {error}", file=sys.stderr)
        return 2
    print(f"{torch.cuda.get_device_name(0)}, torch {torch.__version__}. The targets are for an H100.")
    return check(suite.open_suite, options)


if __name__ == "__main__":
    sys.exit(main())
