"""The steps of a native loop that only torch can run. The loop calls back into Python for them alone."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from functrace.backends.driver import Driver, Executable
from functrace.compiler.plan import Call, Plan
from functrace.ir import Atom, Program, Var
from functrace.ir.evaluate import CompiledProgram


def _no_nested_programs(program: Program) -> CompiledProgram:
    raise AssertionError(f"{program.name} is nested in a step that a native loop leaves to torch")


class _CallsIntoBuffers(Driver):
    def __init__(self, plan: Plan, stored: Sequence[Var]) -> None:
        super().__init__(plan, _no_nested_programs)
        self._buffers = {var: f"buffer{number}" for number, var in enumerate(stored)}

    def parameters(self) -> list[str]:
        return [*map(self.name, self.plan.program.inputs), *self._buffers.values(), "journal=()"]

    def destination(self, var: Var) -> str | None:
        if var not in self._buffers:
            return None
        self.line(f"{self.name(var)} = {self._buffers[var]}")
        return self.name(var)

    def write_call(self, call: Call) -> None:
        super().write_call(call)
        for var in () if call.equation.primitive.run_into else call.writes:
            if var in self._buffers:
                self.line(f"{self._buffers[var]}.copy_({self.name(var)})")


def without_outer_views(calls: Sequence[Call], is_view: Callable[[Call], bool]) -> list[Call]:
    """A view of what other steps have stored needs no call, since its address and strides are known."""
    kept: list[Call] = []
    written: set[Atom] = set()
    for call in calls:
        if not is_view(call) or call.reads[0] in written:
            kept.append(call)
            written.update(call.writes)
    return kept


def as_function(calls: Sequence[Call], needed: Collection[Var]) -> tuple[Executable, list[Var]]:
    """A function that makes `calls`, and the values that it takes: those it reads, then the `needed` ones to fill."""
    written = {var: None for call in calls for var in call.writes}
    read = {x: None for call in calls for x in call.reads if isinstance(x, Var)}
    inputs, stored = [x for x in read if x not in written], [x for x in written if x in needed]
    program = Program(inputs, [call.equation.replace(operands=call.reads) for call in calls], ())
    plan = Plan(program, [*calls], {}, (), None)
    plan.overwrites = {}  # an update that the loop makes in place is given its operand's memory as its buffer
    return _CallsIntoBuffers(plan, stored).build(), inputs + stored
