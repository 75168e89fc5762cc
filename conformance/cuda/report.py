"""The counts of a run for CUDA."""

import collections

from conformance.report import Results
from conformance.verdicts import LISTED, MATCH, RAISES, WRONG

ASPECTS = {
    "types": "Dtypes, shapes, devices and strides",
    "errors": "Calls that eager refuses are refused",
    "values": "Results, and arguments after the call",
    "vjp": "Gradients",
    "absent": "Types of results and gradients from `TensorType` arguments, with no GPU",
    "cpu": "Results and gradients under the CPU's autocast",
}


def summary(results: Results) -> str:
    rows = [
        f"{len(results)} entries",
        "",
        "| Check | Calls | Match | Clear error | Listed | Wrong |",
        "|---|--:|--:|--:|--:|--:|",
    ]
    for aspect, title in ASPECTS.items():
        count = collections.Counter(
            x.kind for verdicts in results.values() for x in verdicts if x.aspect == aspect
        )
        cells = [count.total(), *(count[kind] for kind in (MATCH, RAISES, LISTED, WRONG))]
        rows.append(f"| {title} | {' | '.join(f'{cell:,}' for cell in cells)} |")
    raising = sorted(name for name, verdicts in results.items() if any(x.kind == RAISES for x in verdicts))
    return "\n".join([*rows, "", f"With a clear error: {', '.join(raising) or 'none'}"])
