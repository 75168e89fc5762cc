"""Memory against time, at the resolution of a chart."""

from __future__ import annotations

import itertools
from typing import NamedTuple

from functrace.reports.report import Report


class Curve(NamedTuple):
    name: str
    highs: list[int]  # the most bytes in use during each slice of time


def _highs(report: Report, slice_cost: float) -> list[int]:
    ends = list(itertools.accumulate(report._costs))
    highs = [0] * max(1, round(sum(report._costs) / slice_cost))
    for nbytes, start, end in zip(report.memory, [0.0, *ends], ends, strict=False):
        first = min(int(start / slice_cost), len(highs) - 1)
        for position in range(first, max(first + 1, min(round(end / slice_cost), len(highs)))):
            highs[position] = max(highs[position], nbytes)
    return highs


def curves(report: Report, slices: int) -> list[Curve]:
    """The call's curve, then that without `remat`, on one scale of time. There are none if nothing is held."""
    plain = report.without_remat
    reports = {"with remat": report, "without remat": plain} if plain else {"": report}
    if not any(nbytes for each in reports.values() for nbytes in each.memory):
        return []
    longest = max(sum(each._costs) for each in reports.values()) or 1
    return [Curve(name, _highs(each, longest / slices)) for name, each in reports.items()]
