"""The names of a plan's steps in torch's profiler."""

from __future__ import annotations

from collections.abc import Callable

from functrace.compiler.kernel_builder import Launch
from functrace.compiler.plan import Step, equations_of
from functrace.ir.printer import routine_last

_MOST_PRIMITIVES = 6


def label_of(step: Step, kernel_name: Callable[[Launch], str]) -> str:
    """Such as "functrace::pointwise_1a2b tanh+mul model.py:12 backward". A kernel's name is that in `explain`."""
    equations = equations_of(step)
    primitives = routine_last({equation.primitive.name: None for equation in equations})
    work = "+".join(primitives[:_MOST_PRIMITIVES]) + "+..." * (len(primitives) > _MOST_PRIMITIVES)
    parts = [
        kernel_name(step) if isinstance(step, Launch) else None,
        work,
        next(filter(None, (equation.origin.location for equation in equations)), None),
        all(equation.origin.backward for equation in equations) and "backward",
    ]
    return "functrace::" + " ".join(str(part) for part in parts if part)
