"""Programs, transformed and compiled once for all calls of one structure."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from functrace import backends, torch_internals
from functrace.backends import NOTHING, Executable, Overwritten, ResultStrides
from functrace.backends.nans import run_watching_nans
from functrace.ir import Program
from functrace.ir.builder import collector_paused, outside_regions
from functrace.ir.sizes import bound, cached
from functrace.ir.strides import Strides
from functrace.ir.symbols import Binding
from functrace.runtime.operands import resolved
from functrace.tracing.monitoring import unobserved

# A setting for each `nans` that is open. They hold for every thread, since autograd has threads of its own.
_nan_settings: list[bool] = []
_CACHE_SIZE = 256


@cached(_CACHE_SIZE)
@unobserved
def derived(transform: Callable[..., Any], program: Program, *settings: Any) -> Any:
    """`transform(program, *settings)`, computed once for all programs of one structure."""
    with collector_paused(), outside_regions():
        return transform(program, *settings)


def is_watching_nans() -> bool:
    return any(_nan_settings[-1:])


@contextmanager
def watching_nans(enabled: bool) -> Iterator[None]:
    _nan_settings.append(enabled)
    try:
        yield
    finally:
        _nan_settings.pop()


@cached(_CACHE_SIZE)
def compiled(
    program: Program,
    strides: Sequence[Strides],
    backend: str,
    results: ResultStrides,
    overwritten: Overwritten,
) -> Executable:
    plain, labelled = backends.compile_program(program, strides, backend, results, overwritten)
    is_profiling, autocast_enabled = torch_internals.is_profiling, torch_internals.autocast_enabled

    def observed(*operands: torch.Tensor) -> list[torch.Tensor]:
        if _nan_settings and _nan_settings[-1]:
            return run_watching_nans(program, operands[: len(program.inputs)], results)
        if is_profiling():
            run = labelled()
            with torch.profiler.record_function(f"functrace::{program.name}"):
                return run(*operands)
        return plain(*operands)

    def executable(*operands: torch.Tensor) -> list[torch.Tensor]:
        if not (_nan_settings or is_profiling() or autocast_enabled()):
            return plain(*operands)
        with torch_internals.without_autocast():  # its casts are already in the program
            return observed(*operands)

    return executable


def executable_for(
    program: Program,
    operands: Sequence[torch.Tensor],
    backend: str,
    results: ResultStrides = None,
    overwritten: Overwritten = NOTHING,
) -> Executable:
    """`program` as a function of `resolved` tensors with the strides of `operands`. Its results have no `grad_fn`."""
    strides = tuple([operand.stride() for operand in operands])
    if (symbols := backends.symbols_for(program)) is None:
        return compiled(program, strides, backend, results, overwritten)
    binding, key = symbols.current, (program, strides, backend, results, overwritten)
    if key not in binding.memo:
        executable = compiled(program, backends.strides_of(operands, program), backend, results, overwritten)
        # What runs a program with no symbols may be kept beyond this call.
        binding.memo[key] = executable if program.symbols else functools.partial(_run_in, binding, executable)
    return binding.memo[key]


def _run_in(binding: Binding, executable: Executable, *operands: torch.Tensor) -> list[torch.Tensor]:
    with bound(binding):
        return executable(*operands)


def without_gaps(x: torch.Tensor) -> torch.Tensor:
    """A stride that does not follow from the shape may be another in each call, and each would need a plan."""
    strides = x.stride()
    following = {0, 1, *[size * stride for size, stride in zip(x.shape, strides, strict=True) if size > 1]}
    return x if following.issuperset(strides) else x.clone(memory_format=torch.contiguous_format)


class LastExecutable:
    """Runs one program on any operands. For those of the same kind as the last, it has nothing to look up."""

    def __init__(self, program: Program, backend: str, results: ResultStrides = None) -> None:
        self._program, self._backend, self._results = program, backend, results
        self._last: tuple[Callable[..., bool], Executable] | None = None

    def __call__(self, operands: Sequence[torch.Tensor], start: int) -> list[torch.Tensor]:
        """The operands before `start` are `resolved`."""
        last = self._last
        is_observed = torch_internals.inside_dual_level() or torch_internals.is_being_recorded()
        if last and not is_observed and last[0](*operands):
            return last[1](*operands)
        operands = resolved(operands, start)
        if self._program.symbols and not self._program.budgets:
            operands[start:] = map(without_gaps, operands[start:])
        executable = executable_for(self._program, operands, self._backend, self._results)
        if self._program.symbols is None:
            self._last = torch_internals.tensor_guard(operands), executable
        return executable(*operands)
