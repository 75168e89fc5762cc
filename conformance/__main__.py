"""Check functrace against eager torch on the OpInfo database.

A full run on the CPU writes docs/operators.md.
"""

import argparse
import logging
import os
import re
import sys
from pathlib import Path

os.environ["FUNCTRACE_CHECK_IR"] = "1"  # read when functrace is imported

import torch

from conformance import report
from conformance.cuda import report as cuda_report
from conformance.cuda import verdicts as cuda
from conformance.samples import entries
from conformance.sizes import report as sizes_report
from conformance.sizes import verdicts as sizes
from conformance.verdicts import WRONG, Settings, verdicts_of
from conformance.workers import run_entries

PAGE = Path(__file__).parent.parent / "docs" / "operators.md"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m conformance", description=__doc__)
    parser.add_argument("patterns", nargs="*", help="regular expressions for the names of entries")
    for name, default in Settings._field_defaults.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=int, default=default)
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 4))
    parser.add_argument(
        "--cuda", action="store_true", help="CUDA tensors, autocast and modules; needs no GPU"
    )
    parser.add_argument("--sizes", action="store_true", help="symbolic sizes, and calls at other ones")
    options = parser.parse_args()
    settings = Settings(*(getattr(options, name) for name in Settings._fields))
    logging.getLogger("torch._subclasses.fake_tensor").disabled = True  # it logs each call that it refuses
    torch.set_num_threads(1)  # a thread pool does not survive a fork
    known, judge = (cuda.cuda_entries(), cuda.verdicts_of) if options.cuda else (entries(), verdicts_of)
    judge = sizes.verdicts_of if options.sizes else judge
    names = [x for x in known if any(re.fullmatch(pattern, x) for pattern in options.patterns or [".*"])]
    if not names:
        parser.error("no entry has such a name")

    results: report.Results = {}
    for name, verdicts in run_entries(judge, names, settings, options.jobs):
        results[name] = verdicts
        for x in {x.aspect: x for x in reversed(verdicts) if x.kind == WRONG}.values():
            detail = " ".join(x.detail.split())[:200]
            print(f"WRONG {name}: {x.aspect}, {x.backend}, {x.label}: {detail}", flush=True)
    failed = any(verdict.kind == WRONG for verdicts in results.values() for verdict in verdicts)
    if options.cuda or options.sizes:
        print((sizes_report if options.sizes else cuda_report).summary(results))
        return failed
    print(report.summary(results))
    if options.patterns:
        print(f"\n{report.reasons(results)}")
        return failed
    PAGE.parent.mkdir(exist_ok=True)
    PAGE.write_text(report.page(results, settings))
    if missed := report.missed_targets(results):
        print(f"Below the target: {', '.join(missed)}")
    return failed or bool(missed)


if __name__ == "__main__":
    sys.exit(main())
