"""Choosing a backend, and turning programs into callables with it."""

from __future__ import annotations

import dataclasses
import functools
import os
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from functrace.backends import progress
from functrace.backends.cpu import arena, recycling, toolchain
from functrace.backends.cpu.codegen import generate
from functrace.backends.cpu.driver import CpuDriver
from functrace.backends.cuda.device import properties_of, require_cuda
from functrace.backends.cuda.driver import CudaDriver, stages_of
from functrace.backends.cuda.failures import unless_failed as unless_failed
from functrace.backends.cuda.placement import as_if_on_gpu
from functrace.backends.driver import Driver
from functrace.backends.driver import Executable as Executable
from functrace.backends.labels import label_of
from functrace.compiler.budget import has_budget, plan_within_budgets, planner_for
from functrace.compiler.budget.planner import Planner
from functrace.compiler.kernel_builder import Launch
from functrace.compiler.plan import Plan
from functrace.errors import BackendError
from functrace.ir import Effect, Program
from functrace.ir.builder import collector_paused
from functrace.ir.evaluate import CompiledProgram
from functrace.ir.strides import Strides, contiguous_strides

# The strides to give each result, or None for any. None for the whole makes them all contiguous.
ResultStrides = tuple[Strides | None, ...] | None

NAMES = ("auto", "torch", "cpu", "cuda")
# What `jit` makes of "auto": kernels wherever they can run, however small the program.
KERNELS = "kernels"
# Each backend's driver, and the type of device that its kernels run on.
_BACKENDS: dict[str, tuple[type[Driver], str | None]] = {
    "torch": (Driver, None),
    "cpu": (CpuDriver, "cpu"),
    "cuda": (CudaDriver, "cuda"),
}
# Work is counted in elements, and a torch call's overhead is about that of this many.
_CALL_COST = 2000
_WORTH_COMPILING = 1 << 21


class Compiled(NamedTuple):
    run: Executable
    # Gives one with the same results, whose steps have names in torch's profiler.
    labelled: Callable[[], Executable]


def validated(name: str) -> str:
    if name not in NAMES:
        raise ValueError(f"Unknown backend {name!r}: choose among {', '.join(NAMES)}.")
    return name


def requested(name: str, default: str = "auto") -> str:
    """`name`. For "auto", that is FUNCTRACE_BACKEND if it is set, and otherwise `default`."""
    if name == "auto":
        name = validated(os.environ.get("FUNCTRACE_BACKEND") or name)
    return default if name == "auto" else name


def _work(program: Program) -> int:
    total = 0
    for equation in program.equations:
        if not equation.primitive.aliases:
            total += _CALL_COST + sum(output.type.numel for output in equation.outputs)
        total += sum(map(_work, equation.subprograms)) * equation.params.get("length", 1)
    return total


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(
        f"{reason} functrace will use torch ops, without fused kernels.", RuntimeWarning, stacklevel=2
    )


def choose(program: Program, name: str) -> str:
    """The backend that runs `program`. It depends on nothing but the program and the machine."""
    if name not in ("auto", KERNELS):
        return name
    atoms = [*program.inputs, *(output for equation in program.equations for output in equation.outputs)]
    devices = {atom.device.type for atom in atoms}
    # torch's ops can only check an index on a GPU by waiting for it.
    needs_kernels = "cuda" in devices and Effect.CHECK in program.effects
    if devices - {"cpu", "cuda"} or (
        name == "auto" and not needs_kernels and _work(program) < _WORTH_COMPILING
    ):
        return "torch"
    try:
        if "cuda" in devices:
            require_cuda()
            return "cuda"
        toolchain.current()
    except BackendError as error:
        _warn_once(str(error))
        return "torch"
    return "cpu"


def plan_for(
    program: Program, strides: Sequence[Strides], backend: str, results: ResultStrides = None
) -> Plan:
    if results is None:
        results = tuple(contiguous_strides(output.shape) for output in program.outputs)
    planning = progress.doing("planning", len(program.equations), "equation")
    with progress.compiling(program.name), planning, collector_paused():
        return plan_within_budgets(program, tuple(strides), results, _BACKENDS[backend][1])


def planner_of(backend: str) -> Planner:
    return planner_for(_BACKENDS[backend][1])


def _with_pools_shrunk(executable: Executable, pools: Sequence[int]) -> Executable:
    """A budget counts the pooled memory that a call holds, so it must not borrow a larger pool than it needs."""

    def execute(*operands: torch.Tensor) -> list[torch.Tensor]:
        arena.shrink_to(pools)
        recycling.release()
        return executable(*operands)

    return execute


def _build(plan: Plan, has_budgets: bool, backend: str, is_labelled: bool) -> Executable:
    def compile_nested(body: Program) -> CompiledProgram:
        @functools.lru_cache(maxsize=8)
        def compiled(strides: tuple[Strides, ...]) -> Executable:
            with progress.compiling(f"a body in {plan.program.name}"):
                return _build(plan_for(body, strides, backend), bool(body.budgets), backend, is_labelled)

        def run(operands: Sequence[torch.Tensor]) -> list[torch.Tensor]:
            return compiled(tuple([operand.stride() for operand in operands]))(*operands)

        return CompiledProgram(body, run)

    with progress.doing("generating", len(plan.steps), "step"):
        driver = _BACKENDS[backend][0](plan, compile_nested)
        if is_labelled:
            driver.label_steps(lambda step: label_of(step, lambda launch: kernel_source(launch, backend)[0]))
        executable = driver.build()
    pools = planner_of(backend).footprint(plan).pools if has_budgets else ()
    return _with_pools_shrunk(executable, pools) if pools else executable


def compile_program(
    program: Program,
    strides: Sequence[Strides],
    backend: str,
    results: ResultStrides = None,
    donated: tuple[int, ...] = (),
) -> Compiled:
    """`program`, for operands with exactly these `strides`. It may overwrite the `donated`."""
    with progress.compiling(program.name):
        backend = choose(program, backend)
        if backend == "cuda":
            require_cuda()
        plan = plan_for(program, strides, backend, results)
        # Memory that waits to be recycled would count against a budget, here or around a nested program.
        plan = dataclasses.replace(plan, donated=donated, recycles=not has_budget(program))
        build = functools.partial(_build, plan, bool(program.budgets), backend)
        return Compiled(build(is_labelled=False), functools.cache(lambda: build(is_labelled=True)))


def as_explained(program: Program, backend: str) -> Program:
    """To explain the cuda backend, examples on the CPU stand for tensors on a GPU."""
    return as_if_on_gpu(program) if backend == "cuda" else program


def kernel_source(launch: Launch, backend: str) -> tuple[str, str]:
    """The name and the complete source that `backend` gives a launch's kernel."""
    if backend == "cuda":
        stages = stages_of(launch, properties_of(launch.device))
        return stages.kernels[0].name, stages.source
    generated = generate(launch.kernel)
    return generated.name, generated.source


def release_memory() -> None:
    arena.release()
    recycling.release()
