"""Running plans. interface.py says what a backend is; the layers above refer to one by its name."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from functrace.backends.compilation import compile_program, strides_of, symbols_for
from functrace.backends.driver import Executable
from functrace.backends.interface import NOTHING, Overwritten, ResultStrides
from functrace.backends.selection import (
    BACKENDS,
    KERNELS,
    WITH_GRAPHS,
    choose,
    named,
    requested,
    validated,
    work,
)
from functrace.compiler.budget.planner import Planner
from functrace.compiler.kernel_builder import Launch
from functrace.compiler.plan import Plan
from functrace.ir import Program
from functrace.ir.strides import Strides

__all__ = [
    "BACKENDS",
    "KERNELS",
    "NOTHING",
    "WITH_GRAPHS",
    "Executable",
    "Overwritten",
    "ResultStrides",
    "accelerator_of",
    "choose",
    "compile_program",
    "kernel_source",
    "plan_for",
    "planner_of",
    "release_memory",
    "requested",
    "strides_of",
    "symbols_for",
    "unless_failed",
    "validated",
    "work",
]


def plan_for(
    program: Program,
    strides: Sequence[Strides],
    backend: str,
    results: ResultStrides = None,
    overwritten: Overwritten = NOTHING,
) -> Plan:
    return named(backend).plan_call(program, strides, results, overwritten)


def planner_of(backend: str) -> Planner:
    return named(backend).planner


def accelerator_of(backend: str) -> torch.device | None:
    """The first device that its kernels run on, unless that is the CPU."""
    target = BACKENDS[backend].target if backend in BACKENDS else None
    return torch.device(target.device_type, 0) if target and target.device_type != "cpu" else None


def kernel_source(launch: Launch, backend: str) -> tuple[str, str]:
    return BACKENDS[backend].kernel_source(launch)


def unless_failed(values: Sequence[torch.Tensor], targets: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """What a call with checks should write to `targets`, so that it changes nothing if one has failed."""
    for backend in BACKENDS.values():
        values = backend.unless_failed(values, targets)
    return list(values)


def release_memory() -> None:
    for backend in BACKENDS.values():
        backend.release_memory()
