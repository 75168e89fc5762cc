"""`explain`: what a compiled call does."""

from __future__ import annotations

import collections
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from functrace import backends
from functrace.api.jit import Jitted
from functrace.api.modules import jitted_function
from functrace.api.staging import Function, stage_call
from functrace.compiler.buffers import memory_profile
from functrace.compiler.kernel_builder import Launch
from functrace.compiler.kinds import VIEWS, through_views
from functrace.compiler.plan import Call, Plan
from functrace.ir import Atom, Equation, Location, Program, TensorType
from functrace.ir.strides import contiguous_strides


@dataclass(frozen=True)
class KernelReport:
    """One launch of a generated kernel. `source` compiles on its own."""

    name: str
    schedule: str
    source: str
    primitives: tuple[str, ...]
    reads: tuple[TensorType, ...]
    writes: tuple[TensorType, ...]
    lines: tuple[Location, ...]

    def __str__(self) -> str:
        counts = collections.Counter(self.primitives)
        work = " ".join(name + f"*{count}" * (count > 1) for name, count in counts.items())
        return (
            f"kernel {self.name}: {_listed(self.reads)} -> {_listed(self.writes)}\n"
            f"    {work}  # {_listed(self.lines)}"
        )


@dataclass(frozen=True)
class ValueReport:
    """A value, by the primitive and the line that made it. As a step, it is a call of torch."""

    primitive: str
    types: tuple[TensorType, ...]
    line: Location | None

    def __str__(self) -> str:
        return f"{self.primitive} -> {_listed(self.types)}" + (f"  # {self.line}" if self.line else "")


@dataclass(frozen=True)
class Explanation:
    """How a call runs. The steps of a loop's or a branch's body follow the step that runs it.

    steps       the kernels and torch calls, in order; views are left out
    fallbacks   the operators that functrace has no rules of its own for
    saved       what the forward half of a gradient stores for its backward half
    recomputed  what that backward half computes again
    peak_bytes  the most that temporaries take at one time, beyond the arguments and the results
    """

    backend: str
    program: Program
    steps: tuple[KernelReport | ValueReport, ...]
    fallbacks: tuple[str, ...]
    saved: tuple[ValueReport, ...]
    recomputed: tuple[ValueReport, ...]
    peak_bytes: int

    @property
    def kernels(self) -> list[KernelReport]:
        return [step for step in self.steps if isinstance(step, KernelReport)]

    @property
    def torch_calls(self) -> list[ValueReport]:
        return [step for step in self.steps if isinstance(step, ValueReport)]

    def __repr__(self) -> str:
        summary = (
            f"{self.program.name} on the {self.backend} backend: {len(self.kernels)} kernels, "
            f"{len(self.torch_calls)} torch calls, {self.peak_bytes / 2**20:.2f} MiB of temporaries at the peak"
        )
        sections: dict[str, Iterable[object]] = {
            "steps": [step if isinstance(step, KernelReport) else f"torch {step}" for step in self.steps],
            "fallbacks": self.fallbacks,
            "saved for the backward pass": self.saved,
            "recomputed in the backward pass": self.recomputed,
        }
        parts = (
            f"{title}:\n" + "\n".join(f"  {x}" for x in items) for title, items in sections.items() if items
        )
        return "\n".join([summary, *parts])


def _listed(items: Iterable[object]) -> str:
    return ", ".join(map(str, items)) or "()"


def _report(equation: Equation) -> ValueReport:
    return ValueReport(
        equation.primitive.name, tuple(x.type for x in equation.outputs), equation.origin.location
    )


def _kernel_report(launch: Launch, backend: str) -> KernelReport:
    name, source = backends.kernel_source(launch, backend)
    lines = {equation.origin.location: None for equation in launch.equations}
    return KernelReport(
        name,
        launch.kernel.schedule,
        source,
        tuple(equation.primitive.name for equation in launch.equations),
        tuple(var.type for var in launch.reads),
        tuple(var.type for var in launch.writes),
        tuple(line for line in lines if line),
    )


def _steps(plan: Plan, backend: str) -> Iterable[KernelReport | ValueReport]:
    for step in plan.steps:
        if isinstance(step, Launch):
            yield _kernel_report(step, backend)
        elif step.equation.primitive not in VIEWS:
            yield _report(step.equation)
            for body in step.equation.subprograms:
                strides = [contiguous_strides(var.shape) for var in body.inputs]
                yield from _steps(backends.plan_for(body, strides, backend), backend)


def _fallbacks(program: Program) -> Iterable[str]:
    for equation in program.equations:
        if equation.primitive.name == "opaque":
            yield str(equation.params["op"])
        for body in equation.subprograms:
            yield from _fallbacks(body)


def _saved(plan: Plan) -> Iterable[ValueReport]:
    producers = plan.program.producers()
    stored = {var for step in plan.steps for var in step.writes}
    in_backward = [equation for equation in plan.program.equations if equation.origin.backward]
    sources: dict[Atom, None] = {
        through_views(x, producers)[0]: None for e in in_backward for x in e.operands
    }
    for source in sources:
        if source in stored and not producers[source].origin.backward:
            yield ValueReport(
                producers[source].primitive.name, (source.type,), producers[source].origin.location
            )


def _recomputed(plan: Plan) -> Iterable[ValueReport]:
    """Copies that share a kernel with their originals cost nothing, and are left out."""
    for step in plan.steps:
        equations = [step.equation] if isinstance(step, Call) else step.equations
        if all(equation.origin.backward for equation in equations):
            yield from (_report(e) for e in equations if e.origin.recomputed and e.primitive not in VIEWS)


def explain(f: Function, *args: Any, backend: str = "auto", **kwargs: Any) -> Explanation:
    """A report on how `jit(f)(*args, **kwargs)` would run. It compiles nothing and runs nothing."""
    staged, operands = stage_call(f, args, kwargs, pass_operands=True)
    jitted = jitted_function(f)
    name = jitted.backend if backend == "auto" and isinstance(jitted, Jitted) else backends.validated(backend)
    backend = backends.choose(staged.program, backends.requested(name, backends.KERNELS))
    program = backends.as_explained(staged.program, backend)
    plan = backends.plan_for(program, [operand.stride() for operand in operands], backend, staged.strides)
    return Explanation(
        backend,
        plan.program,
        tuple(_steps(plan, backend)),
        tuple(dict.fromkeys(_fallbacks(plan.program))),
        tuple(_saved(plan)),
        tuple(_recomputed(plan)),
        max(memory_profile(plan), default=0),
    )
