"""The counts of a run with symbolic sizes."""

import collections

from conformance.report import Results
from conformance.sizes.verdicts import RETRACES
from conformance.verdicts import MATCH, RAISES, WRONG, Verdict

ASPECTS = {
    "values": "Results, and gradients by `backward`",
    "vjp": "`vjp` inside the trace",
    "vmap": "`vmap` over a batch of another size",
    "ints": "With int arguments as symbols too",
    "small": "Sizes 0 and 1, in a new trace",
    "errors": "Inputs that eager refuses are refused",
}


def _reuse(verdicts: list[Verdict]) -> str | None:
    """Of the other sizes that eager accepts, how many the first trace serves."""
    kinds = {x.kind for x in verdicts if x.aspect == "values"} & {MATCH, RETRACES}
    return None if not kinds else "some" if len(kinds) == 2 else "all" if MATCH in kinds else "none"


def summary(results: Results) -> str:
    rows = ["| Check | Calls | Match | Another trace | Clear error | Wrong |", "|---|--:|--:|--:|--:|--:|"]
    for aspect, title in ASPECTS.items():
        count = collections.Counter(
            x.kind for verdicts in results.values() for x in verdicts if x.aspect == aspect
        )
        cells = [count.total(), *(count[kind] for kind in (MATCH, RETRACES, RAISES, WRONG))]
        rows.append(f"| {title} | {' | '.join(f'{cell:,}' for cell in cells)} |")
    for reuse in ("all", "some", "none"):
        names = sorted(name for name, verdicts in results.items() if _reuse(verdicts) == reuse)
        rows.append(
            f"\nOne trace serves {reuse} of the other sizes for {len(names)} entries: {', '.join(names)}"
        )
    return "\n".join(rows)
