"""An explanation as a piece of HTML, which needs no script and no network."""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterator
from typing import NamedTuple

import jinja2

from functrace.ir.highlight import as_ascii, listing_html
from functrace.ir.wording import quantity, size_text
from functrace.reports.graph import Graph, graph_of
from functrace.reports.plot import memory_plot
from functrace.reports.report import Report
from functrace.reports.steps import Block, KernelReport, Node, counted, listed

# These keep a page to some hundreds of kilobytes, however large the program.
_MOST_BOXES = 240
_MOST_ROWS = 60
_MOST_SOURCE = 150_000
_MOST_PROGRAM_LINES = 200


class _Kernel(NamedTuple):
    """A kernel with all of its launches. `launch` is the first, and `lines` are those of all."""

    launch: KernelReport
    numbers: list[int]
    lines: list[object]
    shows_source: bool


def _magnitude(count: int) -> str:
    for word, scale in (("trillion", 1e12), ("billion", 1e9), ("million", 1e6)):
        if count >= scale:
            return f"{count / scale:,.1f} {word}"
    return f"{count:,}"


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters.update(size=size_text, listed=listed, counted=counted, quantity=quantity)
    environment.filters["magnitude"] = _magnitude
    environment.filters["tallied"] = lambda items: list(collections.Counter(items).items())
    environment.tests["kernel"] = lambda step: isinstance(step, KernelReport)
    return environment.get_template("page.html")


def _graphs(block: Block, owner: Node | None = None) -> Iterator[tuple[Node | None, Block, Graph]]:
    """The graph of `block`, then those of the bodies of the steps that it shows."""
    if block.nodes:
        graph = graph_of(block)
        yield owner, block, graph
        for box in graph.boxes:
            for body in box.node.bodies:
                yield from _graphs(body, box.node)


def _first_graphs(block: Block) -> Iterator[tuple[Node | None, Block, Graph] | None]:
    """None stands for those that there is no room for."""
    room = _MOST_BOXES
    for item in _graphs(block):
        room -= len(item[2].boxes)
        yield item if room >= 0 else None
        if room < 0:
            return


def _kernels(report: Report) -> Iterator[_Kernel]:
    launches: dict[str, dict[int, KernelReport]] = collections.defaultdict(dict)
    for number, step in enumerate(report.steps):
        if isinstance(step, KernelReport):
            launches[step.name][number] = step
    room = _MOST_SOURCE
    for group in launches.values():
        first = next(iter(group.values()))
        room -= len(first.source)
        lines = dict.fromkeys(line for launch in group.values() for line in launch.lines)
        yield _Kernel(first, list(group), list(lines), room >= 0)


def as_page(report: Report) -> str:
    page = _template().render(
        report=report,
        plot=memory_plot(report),
        graphs=list(_first_graphs(report._flow)),
        kernels=list(_kernels(report)),
        listing=listing_html(repr(report.program), _MOST_PROGRAM_LINES),
        most_rows=_MOST_ROWS,
    )
    return as_ascii(page)
