"""The long run: python -m fuzz. It goes on where an interrupted one stopped, and repeats the shards that failed."""

import argparse
import collections
import json
import sys
from pathlib import Path

from fuzz import shards


def _summary(records):
    by_property, by_verdict = collections.defaultdict(collections.Counter), collections.Counter()
    totals, programs = collections.Counter(), []
    for record in records:
        totals.update(record["totals"])
        programs += record["programs"]
        for key, count in record["verdicts"].items():
            name, kind, verdict = key.split("/")
            column = "not judged" if verdict.startswith("skipped") else kind
            by_property[name][column] += count
            by_verdict[verdict] += count
    columns = (*shards.KINDS, "not judged")
    rows = [(f"`{name}`", counts) for name, counts in sorted(by_property.items())]
    yield f"| Property | {' | '.join(columns)} |"
    yield "|---" * (1 + len(columns)) + "|"
    for name, counts in [*rows, ("All", sum(by_property.values(), collections.Counter()))]:
        yield f"| {name} | {' | '.join(f'{counts[column]:,}' for column in columns)} |"
    yield from (f"{count:9,} {verdict}" for verdict, count in by_verdict.most_common())
    yield f"{totals['elements']:,} elements, of which {totals['unjudged']:,} differ and cannot be judged"
    yield f"{totals['threaded']:,} programs overwrite a donated argument on two threads"
    yield f"{totals['calls']:,} calls at varying sizes, of which {totals['reused']:,} reuse a symbolic trace"
    yield f"{len(programs):,} programs, {len(set(programs)):,} distinct, of {totals['lines']:,} lines"
    yield f"{totals['seconds']:,.0f} s of CPU"


def main():
    parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__)
    parser.add_argument(
        "--shards", type=int, default=42, help=f"how many to run, of {shards.SIZE} programs each"
    )
    parser.add_argument("--first", type=int, default=0, help="the number of the first shard")
    parser.add_argument("--records", type=Path, default=Path("build/fuzz"), help="delete it to start again")
    parser.add_argument("--shrink", type=int, metavar="SEED", help="simplify a program that fails")
    options = parser.parse_args()
    if options.shrink is not None:
        return shards.run_in_process(options.shrink // shards.SIZE, "shrink", options.shrink)
    options.records.mkdir(parents=True, exist_ok=True)
    records, failed = [], False
    for shard in range(options.first, options.first + options.shards):
        file = options.records / f"{shard}.json"
        if not file.exists() or json.loads(file.read_text())["failures"]:
            print(f"Shard {shard}: {shards.kind_of(shard)}", flush=True)
            if status := shards.run_in_process(shard, "check", shard, str(file)):
                running = file.with_suffix(".running")
                where = f" at seed {running.read_text()}" if running.exists() else ""
                print(f"Shard {shard} ended with status {status}{where}.", flush=True)
                failed = True
                continue
        records.append(json.loads(file.read_text()))
        for seed, report in records[-1]["failures"].items():
            print(f'{report}To simplify it: make fuzz ARGS="--shrink {seed}"', flush=True)
            failed = True
    print("\n".join(_summary(records)))
    return failed


sys.exit(main())
