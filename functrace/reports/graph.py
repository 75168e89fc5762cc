"""The geometry of a block's graph.

The forward steps go down one column and the backward steps come up another, so that each saved value crosses
between the two about where its layer is. Other edges bend around the outside of their column.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from functrace.reports.repeats import Run, folded
from functrace.reports.steps import Block, KernelReport, Node, counted, listed_types

_BOX_WIDTH, _BOX_HEIGHT, _PITCH = 340, 46, 64
_MARGIN, _BETWEEN, _TOP = 56, 96, 34
_CHARACTER = 6.7  # the width of one, in the graph's monospaced font
_CHIPS_START, _CHIP_PADDING, _CHIP_GAP = 40, 10, 4
_MOST_BOXES = 120


class Chip(NamedTuple):
    x: int
    width: int
    text: str


class Box(NamedTuple):
    x: int
    y: int
    node: Node
    chips: list[Chip]
    result: str
    line: str


class Frame(NamedTuple):
    """It surrounds the boxes of a layer that repeats."""

    x: int
    y: int
    height: int
    times: int


class Graph(NamedTuple):
    width: int
    height: int
    headings: list[tuple[int, str]]
    boxes: list[Box]
    frames: list[Frame]
    edges: str
    crossings: str
    gap: tuple[int, int, int] | None  # where steps are left out, and how many
    box_width: int = _BOX_WIDTH
    box_height: int = _BOX_HEIGHT


def _clipped(text: str, characters: int) -> str:
    return text if len(text) <= characters else f"{text[: characters - 1]}…"


def _chips(names: Sequence[str]) -> Iterator[Chip]:
    x = _CHIPS_START
    for position, name in enumerate(names):
        width = round(len(name) * _CHARACTER) + _CHIP_PADDING
        if position and x + width > _BOX_WIDTH - (8 if position == len(names) - 1 else 44):
            rest = f"+{len(names) - position}"
            yield Chip(x, round(len(rest) * _CHARACTER) + _CHIP_PADDING, rest)
            return
        yield Chip(x, width, name)
        x += width + _CHIP_GAP


def _box(x: int, y: int, node: Node) -> Box:
    step = node.step
    if isinstance(step, KernelReport):
        names, types, lines = counted(step.primitives), step.writes, step.lines
    else:
        names, types, lines = [step.primitive], step.types, (step.line,) if step.line else ()
    line = _clipped(str(lines[0]), 20) + f" +{len(lines) - 1}" * (len(lines) > 1) if lines else ""
    room = int((_BOX_WIDTH - 16) / _CHARACTER) - len(line) - 1
    result = listed_types(types)
    if len(result) > room and len(types) > 1:
        result = f"{max(types, key=lambda type: type.nbytes)} +{len(types) - 1}"
    return Box(x, y, node, list(_chips(names)), _clipped(result, room), line)


def _links(runs: Sequence[Run]) -> set[tuple[int, int]]:
    """(source, reader) by the numbers of the nodes that are shown. A layer's link to the next one is implied."""
    shown_as = {
        node.number: (run.shown[position % run.period].number, index, position // run.period)
        for index, run in enumerate(runs)
        for position, node in enumerate(run.nodes)
    }
    links = set()
    for node in (node for run in runs for node in run.nodes):
        reader, run, repetition = shown_as[node.number]
        for source, other_run, other_repetition in map(shown_as.__getitem__, node.sources):
            if run != other_run or repetition == other_repetition:
                links.add((source, reader))
    return links


def _rows(down: Sequence[int], up: Sequence[int], links: set[tuple[int, int]]) -> dict[int, int]:
    """Each forward step sits level with its last backward reader, as far as the order allows."""
    count = max(len(down), len(up))
    rows = {number: count - 1 - position for position, number in enumerate(up)}
    wanted: dict[int, int] = {}
    for source, reader in links:
        if reader in rows:
            wanted[source] = min(rows[reader], wanted.get(source, count))
    row = -1
    for position, number in enumerate(down):
        row = rows[number] = max(row + 1, min(wanted.get(number, 0), count - len(down) + position))
    return rows


def _edge(source: Box, reader: Box, is_next: bool) -> str:
    """A path with its arrowhead. SVG's markers need ids, which would clash between a notebook's outputs."""
    start, end = source.y + _BOX_HEIGHT // 2, reader.y + _BOX_HEIGHT // 2
    way = 1 if end > start else -1
    if source.x != reader.x:
        bend = _BETWEEN // 2
        return (
            f"M{source.x + _BOX_WIDTH} {start}c{bend} 0 {bend - 10} {end - start} {_BETWEEN - 1} {end - start}"
            "m-5-4l5 4l-5 4"
        )
    if is_next:
        half = way * _BOX_HEIGHT // 2
        head = f"m-4 {-5 * way}l4 {5 * way}l4 {-5 * way}"
        return f"M{source.x + _BOX_WIDTH // 2} {start + half}V{end - half - way}{head}"
    drop = end - start - 12 * way
    bulge = -way * round(min(_MARGIN * 1.25, 14 + 14 * math.log2(abs(drop) / _PITCH + 1)))
    return (
        f"M{source.x + _BOX_WIDTH * (way < 0)} {start + 6 * way}c{bulge} 0 {bulge} {drop} {-way} {drop}"
        f"m{-5 * way} -4l{5 * way} 4l{-5 * way} 4"
    )


def graph_of(block: Block) -> Graph:
    runs = list(folded(block.nodes))
    nodes = [node for run in runs for node in run.shown]
    turning = (run for run in runs if any(node.phase != "forward" for node in run.shown))
    turn = next((run.nodes[0].number for run in turning), math.inf)
    turn = turn if turn > nodes[0].number else math.inf
    links, gap = _links(runs), None
    if len(nodes) > _MOST_BOXES:
        # The first of those that are left out keeps its place, for a note to stand in.
        half = _MOST_BOXES // 2
        gap, left_out = nodes[half], len(nodes) - 2 * half
        nodes[half + 1 : -half] = []
    order = {node.number: position for position, node in enumerate(nodes)}
    down, up = [n for n in order if n < turn], [n for n in order if n >= turn]
    rows = _rows(down, up, links)
    columns = _MARGIN, _MARGIN + _BOX_WIDTH + _BETWEEN
    top = _TOP if up else _PITCH - _BOX_HEIGHT
    boxes = {n.number: _box(columns[n.number >= turn], top + _PITCH * rows[n.number], n) for n in nodes}
    note = (*boxes.pop(gap.number)[:2], left_out) if gap else None
    frames = []
    for run in runs:
        if run.times > 1 and (inside := [boxes[n.number] for n in run.shown if n.number in boxes]):
            ys = [box.y for box in inside]
            frames.append(Frame(inside[0].x, min(ys), max(ys) - min(ys) + _BOX_HEIGHT, run.times))
    paths = ["", ""]
    for source, reader in sorted(links):
        if source in boxes and reader in boxes:
            is_next = order[reader] == order[source] + 1
            paths[source < turn <= reader] += _edge(boxes[source], boxes[reader], is_next)
    return Graph(
        columns[bool(up)] + _BOX_WIDTH + _MARGIN,
        top + _PITCH * (max(rows.values()) + 1),
        [(columns[0], "forward ↓"), (columns[1], "backward ↑")] if up else [],
        list(boxes.values()),
        frames,
        paths[0],
        paths[1],
        note,
    )
