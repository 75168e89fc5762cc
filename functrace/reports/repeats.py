"""Finding the layers in a long list of steps, so that each is shown once."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from functrace.reports.steps import Node

# A list this short is shown as it is.
_SHORT = 24
_FEWEST_HIDDEN = 4
# How many of a step's next occurrences are tried as the start of the next layer.
_CANDIDATES = 32


class Run(NamedTuple):
    """Consecutive nodes, whose first `period` are repeated to the end."""

    nodes: Sequence[Node]
    period: int

    @property
    def times(self) -> int:
        return len(self.nodes) // self.period

    @property
    def shown(self) -> Sequence[Node]:
        return self.nodes[: self.period]


def folded(nodes: Sequence[Node]) -> Iterator[Run]:
    """`nodes` as runs. One that is in no repetition is a run of its own."""
    numbers: dict[Node, int] = {}
    kinds = [numbers.setdefault(node, len(numbers)) for node in nodes]
    following: dict[int, int] = {}
    last: dict[int, int] = {}
    for position, kind in enumerate(kinds if len(kinds) > _SHORT else ()):
        if kind in last:
            following[last[kind]] = position
        last[kind] = position

    def periods(start: int) -> Iterator[int]:
        position = start
        while position in following:
            position = following[position]
            yield position - start

    def hidden(start: int, period: int) -> int:
        end = start + period
        while end < len(kinds) and kinds[end] == kinds[end - period]:
            end += 1
        return (end - start) // period * period - period

    start = 0
    while start < len(nodes):
        options = ((hidden(start, n), n) for n in itertools.islice(periods(start), _CANDIDATES))
        extra, period = max(options, default=(0, 1))
        if extra < _FEWEST_HIDDEN:
            extra, period = 0, 1
        yield Run(nodes[start : start + period + extra], period)
        start += period + extra
