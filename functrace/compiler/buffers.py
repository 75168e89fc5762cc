"""The buffer plan: where each temporary lies in an arena."""

from __future__ import annotations

import bisect
from collections.abc import Callable
from typing import NamedTuple

from functrace.compiler.plan import Call, Plan, Step
from functrace.ir import CPU, Var
from functrace.ir.sizes import for_each_binding
from functrace.ir.substitution import evaluator, is_symbolic

_ALIGNMENT = 64
# Buffers whose sizes are powers of two would otherwise all start in the same cache set.
_STAGGER, _STAGGER_FROM = 5 * 64, 1 << 14


class Arena(NamedTuple):
    """Byte offsets into one block. Temporaries that are alive together never overlap."""

    offsets: dict[Var, int]
    size: int


def in_cpu_arena(step: Step, var: Var) -> bool:
    """Whether the step writes `var` into memory that it is given, and does not allocate its own."""
    return var.device == CPU and (not isinstance(step, Call) or step.equation.primitive.run_into is not None)


def padded(nbytes: int) -> int:
    size = -(-nbytes // _ALIGNMENT) * _ALIGNMENT
    return size + _STAGGER * (size >= _STAGGER_FROM)


def lay_out_arena(plan: Plan, eligible: Callable[[Step, Var], bool]) -> Arena:
    """With symbolic sizes the offsets are symbolic too: the layout is made anew for each set of values."""
    temporaries = {var for released in plan.freed for var in released}.difference(plan.reused.values())
    numbers: dict[Var, int] = {}
    events: list[int] = []
    for step, released in zip(plan.steps, plan.freed, strict=True):
        events += [
            numbers.setdefault(x, len(numbers)) for x in step.writes if x in temporaries and eligible(step, x)
        ]
        events += [~numbers[var] for var in released if var in numbers]
    needs, symbols = [var.type.nbytes for var in numbers], plan.program.symbols
    if symbols is None or not is_symbolic(needs):
        *offsets, size = _offsets(events, needs)
    else:
        current = evaluator(needs)
        offset = for_each_binding(lambda: _offsets(events, current()).__getitem__)
        *offsets, size = (symbols.apply(offset, "offset", 0, number) for number in range(len(needs) + 1))
    placed = dict(zip(numbers, offsets, strict=True))
    placed.update((var, placed[source]) for var, source in plan.overwrites.items() if source in placed)
    return Arena(placed, size)


def _offsets(events: list[int], nbytes: list[int]) -> list[int]:
    """Give each temporary the smallest gap that holds it. Returns their offsets, and then the size of the whole.

    An event is the number of a temporary that is written, or the complement of one that has had its last use.
    """
    needs, offsets = list(map(padded, nbytes)), [0] * len(nbytes)
    gaps: list[tuple[int, int]] = []  # (start, end), in order
    size = 0
    for number in events:
        if number < 0:
            _release(gaps, offsets[~number], offsets[~number] + needs[~number])
            continue
        need = needs[number]
        fitting = [gap for gap in gaps if gap[1] - gap[0] >= need] or [
            gap for gap in gaps[-1:] if gap[1] == size
        ]
        start, end = min(fitting, key=lambda gap: gap[1] - gap[0], default=(size, size))
        if fitting:
            gaps.remove((start, end))
        if start + need < end:
            bisect.insort(gaps, (start + need, end))
        offsets[number], size = start, max(size, start + need)
    return [*offsets, size]


def _release(gaps: list[tuple[int, int]], start: int, end: int) -> None:
    position = bisect.bisect(gaps, (start, end))
    if position < len(gaps) and gaps[position][0] == end:
        end = gaps.pop(position)[1]
    if position and gaps[position - 1][1] == start:
        position -= 1
        start = gaps.pop(position)[0]
    gaps.insert(position, (start, end))
