"""Compiled programs that run another way while `debug.nans` or torch's profiler is on."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from functrace import backends
from functrace.backends.nans import run_watching_nans
from functrace.errors import UnsupportedError
from functrace.ir import Program
from functrace.ir.origin import located
from functrace.ir.strides import Strides
from functrace.tracing import torch_internals
from functrace.tracing.trace import state

# A setting for each `nans` that is open. They hold for every thread, since autograd has threads of its own.
_nan_settings: list[bool] = []


@contextmanager
def nans(enabled: bool = True) -> Iterator[None]:
    """A context in which a call whose results hold a NaN raises FloatingPointError at the line that made it.

    That covers forward and backward passes, and functions that are already compiled. Programs run as torch
    ops meanwhile, one at a time and outside any memory budget. The setting holds for all threads.
    """
    if not isinstance(enabled, bool):
        raise TypeError(located("debug.nans takes a bool.", advice="As a decorator, write @debug.nans()."))
    if state.trace is not None:
        message = "debug.nans watches programs run, and this function is only being traced."
        raise UnsupportedError(located(message, advice="Put it around the call of the outermost transform."))
    _nan_settings.append(enabled)
    try:
        yield
    finally:
        _nan_settings.pop()


def compile_observed(
    program: Program,
    strides: Sequence[Strides],
    backend: str,
    results: backends.ResultStrides = None,
    donated: tuple[int, ...] = (),
) -> backends.Executable:
    """`backends.compile_program`, which looks at both switches on each call."""
    plain, labelled = backends.compile_program(program, strides, backend, results, donated)
    is_profiling = torch_internals.is_profiling

    def execute(*operands: torch.Tensor) -> list[torch.Tensor]:
        if _nan_settings and _nan_settings[-1]:
            return run_watching_nans(program, operands, results)
        if is_profiling():
            run = labelled()
            with torch.profiler.record_function(f"functrace::{program.name}"):
                return run(*operands)
        return plain(*operands)

    return execute
