"""The geometry of the plot of memory over time."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

from functrace.ir.wording import size_text
from functrace.reports.report import Report
from functrace.reports.timeline import Curve, curves

WIDTH, HEIGHT = 800, 150
_SLICE_WIDTH = 2
_MOST_TICKS = 5


class Plot(NamedTuple):
    """Heights are measured down from the top, as in SVG."""

    outlines: list[tuple[Curve, str]]
    ticks: list[tuple[int, str]]
    budget: tuple[int, str] | None
    width: int = WIDTH
    height: int = HEIGHT


def _outline(heights: list[int]) -> str:
    levels = (f"V{y}h{len(list(run)) * _SLICE_WIDTH}" for y, run in itertools.groupby(heights))
    return f"M0 {HEIGHT}{''.join(levels)}V{HEIGHT}"


def _round_size(nbytes: int) -> str:
    return size_text(nbytes).replace(".00", "")


def memory_plot(report: Report) -> Plot | None:
    found = curves(report, WIDTH // _SLICE_WIDTH)
    if not found:
        return None
    highest = max(high for curve in found for high in curve.highs)
    budgets = {region.budget or 0 for region in report.program.budgets}
    # One that is far from being reached would flatten the curves.
    budget = min(budgets) if len(budgets) == 1 and min(budgets) <= 2 * highest else 0
    highest = max(highest, budget)
    spacing = 2 ** max(0, math.ceil(math.log2(highest / _MOST_TICKS)))
    top = -(-highest // spacing) * spacing

    def height(nbytes: int) -> int:
        return round(HEIGHT * (1 - nbytes / top))

    return Plot(
        [(curve, _outline(list(map(height, curve.highs)))) for curve in found],
        [(height(n), _round_size(n) if n else "0") for n in range(0, top + 1, spacing)],
        (height(budget), _round_size(budget)) if budget else None,
    )
