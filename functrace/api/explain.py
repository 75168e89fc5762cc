"""`explain`: what a compiled call does."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from functrace import backends
from functrace.api.jit import Jitted
from functrace.api.modules import jitted_function
from functrace.api.staging import Function, stage_call
from functrace.compiler.budget.costs import bodies, operations
from functrace.compiler.budget.planner import Planner
from functrace.compiler.budget.refusal import size_text
from functrace.compiler.budget.revolve import revolve_p
from functrace.compiler.budget.tiles import tiled_p
from functrace.compiler.kernel_builder import Launch
from functrace.compiler.kinds import VIEWS, through_views
from functrace.compiler.plan import Plan, equations_of
from functrace.ir import Atom, Equation, Location, Program, TensorType

_BARS = "▁▂▃▄▅▆▇█"
_CHART_WIDTH = 80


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
    """A value, by the primitive and the line that made it. As a step, it is a call of torch.

    `times` is how often a recomputed value is computed again, on average if it is in a loop.
    """

    primitive: str
    types: tuple[TensorType, ...]
    line: Location | None
    times: float = 1
    note: str = ""

    def __str__(self) -> str:
        notes = [self.note, f"{self.times:.3g} times" if self.times != 1 else ""]
        text = ", ".join(filter(None, [f"{self.primitive} -> {_listed(self.types)}", *notes]))
        return text + (f"  # {self.line}" if self.line else "")


@dataclass(frozen=True)
class Explanation:
    """How a call runs. The steps of a loop's or a branch's body follow the step that runs it.

    steps       the kernels and torch calls, in order; views are left out
    fallbacks   the operators that functrace has no rules of its own for
    saved       what the forward half of a gradient stores for its backward half
    recomputed  what that backward half computes again
    operations  the arithmetic of the whole call, of which `extra_operations` is recomputation
    memory      the bytes of temporaries in use at each step, a whole loop being one step
    peak_bytes  the most that temporaries take, beyond the arguments and the results, with unused gaps in pools
    """

    backend: str
    program: Program
    steps: tuple[KernelReport | ValueReport, ...]
    fallbacks: tuple[str, ...]
    saved: tuple[ValueReport, ...]
    recomputed: tuple[ValueReport, ...]
    operations: int
    extra_operations: int
    memory: tuple[int, ...]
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
            "arithmetic": [
                f"{self.operations:.3g} operations, {self.extra_operations:.3g} of them recomputation"
            ],
            "memory over time": [_chart(self.memory)] if any(self.memory) else [],
        }
        parts = (
            f"{title}:\n" + "\n".join(f"  {x}" for x in items) for title, items in sections.items() if items
        )
        return "\n".join([summary, *parts])


def _listed(items: Iterable[object]) -> str:
    return ", ".join(map(str, items)) or "()"


def _chart(memory: Sequence[int]) -> str:
    width, top = -(-len(memory) // _CHART_WIDTH), max(memory)
    highs = (max(memory[start : start + width]) for start in range(0, len(memory), width))
    return "".join(_BARS[high * (len(_BARS) - 1) // top] for high in highs) + f"  up to {size_text(top)}"


def _report(equation: Equation, times: float = 1) -> ValueReport:
    params, note = equation.params, ""
    if equation.primitive is tiled_p:
        note = f"in {-(-params['work'].units // params['units'])} pieces"
    elif equation.primitive is revolve_p:
        note = f"reversing {params['length']} steps from {params['slots']} snapshots"
    types = tuple(x.type for x in equation.outputs)
    return ValueReport(equation.primitive.name, types, equation.origin.location, times, note)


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
                yield from _steps(backends.planner_of(backend).body_plan(plan, step, body), backend)


def _plans(plan: Plan, planner: Planner, runs: int = 1, needed: int = 1) -> Iterable[tuple[Plan, int, int]]:
    """A plan and those nested in it, each with how often it runs, and would with no recomputation."""
    yield plan, runs, needed
    for call in plan.nesting_calls:
        for body, count in bodies(call.equation):
            usual = call.equation.params["length"] if call.equation.primitive is revolve_p else count
            if count:
                yield from _plans(planner.body_plan(plan, call, body), planner, runs * count, needed * usual)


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


def _copies(plan: Plan) -> Iterable[Equation]:
    """Copies that share a kernel with their originals cost nothing, and are left out."""
    for step in plan.steps:
        equations = equations_of(step)
        if all(equation.origin.backward or equation.origin.recomputed for equation in equations):
            yield from (e for e in equations if e.origin.recomputed and e.primitive not in VIEWS)


def _recomputed(plan: Plan, share: float) -> Iterable[ValueReport]:
    counts = collections.Counter(plan.originals.get(copy, copy) for copy in _copies(plan))
    return (_report(equation, count * share) for equation, count in counts.items())


def _extra_operations(plan: Plan, planner: Planner) -> int:
    """All of a loop that is itself a copy is extra."""
    copies = set(_copies(plan))
    total = sum(map(operations, copies))
    for call in plan.nesting_calls:
        within = _operations if call.equation in copies else _extra_operations
        total += sum(
            n * within(planner.body_plan(plan, call, body), planner) for body, n in bodies(call.equation)
        )
    return total


def _operations(plan: Plan, planner: Planner) -> int:
    return sum(runs * sum(map(operations, x.program.equations)) for x, runs, _ in _plans(plan, planner))


def explain(f: Function, *args: Any, backend: str = "auto", **kwargs: Any) -> Explanation:
    """A report on how `jit(f)(*args, **kwargs)` would run. It compiles nothing and runs nothing."""
    staged, operands = stage_call(f, args, kwargs, pass_operands=True)
    jitted = jitted_function(f)
    name = jitted.backend if backend == "auto" and isinstance(jitted, Jitted) else backends.validated(backend)
    backend = backends.choose(staged.program, backends.requested(name, backends.KERNELS))
    program = backends.as_explained(staged.program, backend)
    plan = backends.plan_for(program, [operand.stride() for operand in operands], backend, staged.strides)
    planner = backends.planner_of(backend)
    plans, footprint = list(_plans(plan, planner)), planner.footprint(plan)
    return Explanation(
        backend,
        plan.program,
        tuple(_steps(plan, backend)),
        tuple(dict.fromkeys(_fallbacks(plan.program))),
        tuple(value for nested, _, _ in plans for value in _saved(nested)),
        tuple(value for nested, runs, needed in plans for value in _recomputed(nested, runs / needed)),
        _operations(plan, planner),
        _extra_operations(plan, planner),
        tuple(footprint.in_use),
        footprint.peak,
    )
