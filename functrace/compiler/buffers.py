"""The buffer plan: where each temporary lies in an arena."""

from __future__ import annotations

import bisect
from collections.abc import Callable
from typing import NamedTuple

from functrace.compiler.plan import Call, Plan, Step
from functrace.ir import CPU, Var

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


def _padded(var: Var) -> int:
    size = -(-var.type.nbytes // _ALIGNMENT) * _ALIGNMENT
    return size + _STAGGER * (size >= _STAGGER_FROM)


def lay_out_arena(plan: Plan, eligible: Callable[[Step, Var], bool]) -> Arena:
    """Give each eligible temporary the smallest gap that holds it, and reuse that after its last use."""
    temporaries = {var for released in plan.last_uses for var in released}
    offsets: dict[Var, int] = {}
    gaps: list[tuple[int, int]] = []  # (start, end), in order
    size = 0
    for step, released in zip(plan.steps, plan.last_uses, strict=True):
        for var in step.writes:
            if var not in temporaries or not eligible(step, var):
                continue
            need = _padded(var)
            fitting = [gap for gap in gaps if gap[1] - gap[0] >= need] or [
                gap for gap in gaps[-1:] if gap[1] == size
            ]
            start, end = min(fitting, key=lambda gap: gap[1] - gap[0], default=(size, size))
            if fitting:
                gaps.remove((start, end))
            if start + need < end:
                bisect.insort(gaps, (start + need, end))
            offsets[var], size = start, max(size, start + need)
        for var in released:
            if var in offsets:
                _release(gaps, offsets[var], offsets[var] + _padded(var))
    return Arena(offsets, size)


def _release(gaps: list[tuple[int, int]], start: int, end: int) -> None:
    position = bisect.bisect(gaps, (start, end))
    if position < len(gaps) and gaps[position][0] == end:
        end = gaps.pop(position)[1]
    if position and gaps[position - 1][1] == start:
        position -= 1
        start = gaps.pop(position)[0]
    gaps.insert(position, (start, end))
