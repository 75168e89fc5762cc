"""Turning a program into a callable."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import torch

from functrace.backends import progress
from functrace.backends.cuda.backend import CudaBackend
from functrace.backends.cuda.graphs.executable import graph_executable, warn_uncaptured
from functrace.backends.cuda.graphs.obstacles import Obstacle
from functrace.backends.driver import Executable
from functrace.backends.interface import NOTHING, Backend, Overwritten, ResultStrides
from functrace.backends.labels import label_of
from functrace.backends.selection import WITH_GRAPHS, choose, named
from functrace.compiler.budget import has_budget
from functrace.compiler.plan import Given, Plan
from functrace.ir import Program
from functrace.ir.builder import collector_paused
from functrace.ir.evaluate import CompiledProgram
from functrace.ir.sizes import Symbols, bound, cached, for_each_binding
from functrace.ir.strides import Strides
from functrace.ir.substitution import evaluator
from functrace.ir.symbols import state


class Compiled(NamedTuple):
    run: Executable
    # Gives one with the same results, whose steps have names in torch's profiler.
    labelled: Callable[[], Executable]


def _with_pools_shrunk(executable: Executable, backend: Backend, pools: Sequence[int]) -> Executable:
    """A budget counts the pooled memory that a call holds, so it must not borrow a larger pool than it needs."""

    def execute(*operands: torch.Tensor) -> list[torch.Tensor]:
        backend.shrink_pools(pools)
        return executable(*operands)

    return execute


def symbols_for(program: Program) -> Symbols | None:
    """Its own, or else the call's: the strides of a tensor can vary while its shape does not."""
    return program.symbols or cast("Symbols | None", state.binding and state.binding.symbols)


def strides_of(operands: Sequence[torch.Tensor], program: Program) -> tuple[Strides, ...]:
    """Those of a program's operands, in terms of the call's symbols."""
    real = tuple([operand.stride() for operand in operands])
    if (symbols := symbols_for(program)) is None:
        return real
    if (last := symbols.memo.get((strides_of, program))) and last[1]() == real:
        return last[0]
    strides = tuple([symbols.strides_for(x.shape, own) for x, own in zip(program.inputs, real, strict=True)])
    symbols.memo[strides_of, program] = strides, evaluator(strides)
    return strides


def _build(plan: Plan, has_budgets: bool, backend: Backend, is_labelled: bool) -> Executable:
    def compile_nested(body: Program) -> CompiledProgram:
        @cached(8)
        def compiled(strides: tuple[Strides, ...], given: Given) -> Executable:
            with progress.compiling(f"a body in {plan.program.name}"):
                return _build(
                    backend.plan(body, strides, None, given), bool(body.budgets), backend, is_labelled
                )

        def run(operands: Sequence[torch.Tensor], given: Given = ()) -> list[torch.Tensor]:
            return compiled(strides_of(operands, body), given)(*operands)

        return CompiledProgram(body, run, overwrites=not has_budget(body))

    with progress.doing("generating", len(plan.steps), "step"):
        driver = backend.driver(plan, compile_nested)
        if is_labelled:
            driver.label_steps(lambda step: label_of(step, lambda launch: backend.kernel_source(launch)[0]))
        executable = driver.build()
    if not has_budgets:
        return executable

    def within_pools() -> Executable:
        with bound(state.binding, guards={}):
            pools = backend.planner.footprint(plan).pools
        return _with_pools_shrunk(executable, backend, pools) if pools else executable

    return for_each_binding(within_pools) if plan.is_symbolic else within_pools()


def compile_program(
    program: Program,
    strides: Sequence[Strides],
    backend: str,
    results: ResultStrides = None,
    overwritten: Overwritten = NOTHING,
) -> Compiled:
    """`program`, for operands with exactly these `strides`."""
    if backend.endswith(WITH_GRAPHS):
        name = choose(program, backend.removesuffix(WITH_GRAPHS))
        return _with_graphs(program, strides, name, results, overwritten)
    with progress.compiling(program.name):
        chosen = named(choose(program, backend))
        chosen.require()
        if program.symbols and chosen.target:
            program.symbols.assume_scale()
        plan = chosen.plan_call(program, strides, results, overwritten)
        # Memory that waits to be recycled would count against a budget, here or around a nested program.
        plan = dataclasses.replace(plan, recycles=not has_budget(program))
        build = functools.partial(_build, plan, bool(program.budgets), chosen)
        return Compiled(build(is_labelled=False), cached(1)(lambda: build(is_labelled=True)))


def _with_graphs(
    program: Program,
    strides: Sequence[Strides],
    backend: str,
    results: ResultStrides,
    overwritten: Overwritten,
) -> Compiled:
    """The profiler sees the steps of a call that uses no graph."""

    def compile(
        part: Program, strides: Sequence[Strides], results: ResultStrides, overwritten: Overwritten
    ) -> Executable:
        return compile_program(part, strides, backend, results, overwritten).run

    plain = functools.cache(lambda: compile_program(program, strides, backend, results, overwritten))
    made: Executable | Obstacle = Obstacle(f"it runs on the {backend} backend")
    if isinstance(chosen := named(backend), CudaBackend):
        with collector_paused():
            made = graph_executable(program, strides, results, overwritten, chosen, compile)
    if isinstance(made, Obstacle):
        warn_uncaptured(program, made)
        return plain()
    return Compiled(made, lambda: plain().labelled())
