"""An explanation as plain text."""

from __future__ import annotations

import collections
import textwrap
from collections.abc import Iterable, Iterator

from functrace.ir.wording import quantity, size_text
from functrace.reports.repeats import folded
from functrace.reports.report import Report
from functrace.reports.steps import Block, KernelReport, Node
from functrace.reports.timeline import curves

_BARS = "▁▂▃▄▅▆▇█"
_CHART_WIDTH = 60


def _indented(lines: Iterable[str]) -> Iterator[str]:
    return (textwrap.indent(line, "  ") for line in lines)


def _node(node: Node) -> Iterator[str]:
    yield f"{node.number} {'' if isinstance(node.step, KernelReport) else 'torch '}{node.step}"
    for body in node.bodies:
        yield f"  {body.name}{f', {body.runs:,} times' * (body.runs != 1)}:"
        yield from _indented(_indented(_block(body)))


def _block(block: Block) -> Iterator[str]:
    for run in folded(block.nodes):
        lines = (line for node in run.shown for line in _node(node))
        if run.times > 1:
            yield f"{run.times:,} times in a row:"
        yield from _indented(lines) if run.times > 1 else lines


def _tallied(items: Iterable[object]) -> list[str]:
    return [f"{count:,} x " * (count > 1) + str(item) for item, count in collections.Counter(items).items()]


def _charts(report: Report) -> Iterator[str]:
    found = curves(report, _CHART_WIDTH)
    top = max((high for curve in found for high in curve.highs), default=0)
    for name, highs in found:
        bars = "".join(_BARS[high * (len(_BARS) - 1) // top] for high in highs)
        yield f"{bars:<{_CHART_WIDTH}}  up to {size_text(max(highs))} {name}".rstrip()


def as_text(report: Report) -> str:
    summary = (
        f"{report.program.name} on the {report.backend} backend: {quantity(len(report.kernels), 'kernel')}, "
        f"{quantity(len(report.torch_calls), 'torch call')}, "
        f"{size_text(report.peak_bytes)} of temporaries at the peak"
    )
    sections = {
        "sizes": list(report.sizes),
        "steps": list(_block(report._flow)),
        "fallbacks": list(report.fallbacks),
        "saved for the backward pass": _tallied(report.saved),
        "recomputed in the backward pass": _tallied(report.recomputed),
        "arithmetic": [
            f"{report.operations:.3g} operations, {report.extra_operations:.3g} of them recomputation"
        ],
        "memory over time": list(_charts(report)),
    }
    parts = ("\n".join([f"{title}:", *_indented(lines)]) for title, lines in sections.items() if lines)
    return "\n".join([summary, *parts])
