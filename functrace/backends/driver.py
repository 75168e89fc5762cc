"""A plan as a generated Python function of straight-line calls."""

from __future__ import annotations

import functools
import itertools
import types
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch

from functrace import torch_internals
from functrace.backends import journal
from functrace.compiler.kernel_builder import Launch
from functrace.compiler.plan import Call, Plan, Step
from functrace.errors import FunctraceError
from functrace.ir import Atom, Equation, Literal, Number, Program, TensorType, Var
from functrace.ir.evaluate import CheckFailure, CompiledProgram, literal_tensor
from functrace.ir.origin import located
from functrace.ir.sizes import for_each_binding
from functrace.ir.strides import Strides, same_strides
from functrace.ir.substitution import evaluator, is_symbolic

# (*operands) -> results that share memory with nothing else
Executable = Callable[..., list[torch.Tensor]]
NestedCompiler = Callable[[Program], CompiledProgram]

GENERATED_FILE = "<functrace program>"


def with_strides(tensor: torch.Tensor, strides: Strides) -> torch.Tensor:
    if same_strides(tensor.shape, tensor.stride(), strides):
        return tensor.as_strided(tensor.shape, strides)
    return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def _literal(value: Number, type: TensorType) -> torch.Tensor:
    with torch.inference_mode(False):
        return literal_tensor(Literal(value, type))


def _with_parameters(rule: Callable[..., Any], *params: tuple[str, Any]) -> Callable[..., Any]:
    return functools.partial(rule, **dict(params))


class Driver:
    """Writes the function. A backend with kernels overrides `runs_natively` and `write_native`."""

    # Whether consecutive native steps are one call, which then frees no memory until it is over.
    joins_native_steps = True

    def __init__(self, plan: Plan, compile_nested: NestedCompiler) -> None:
        self.plan = plan
        self._compile_nested = compile_nested
        self._namespace: dict[str, Any] = {"with_strides": with_strides, "as_base": torch_internals.as_base}
        self._names: dict[Atom, str] = {}
        self._locals: set[Atom] = set()
        self._lines: list[str] = []
        self._depth = 2
        self._label: Callable[[Step], str] | None = None
        self._equation_at: dict[int, Equation] = {}
        self._read_natively: set[Atom] = set()
        # The ids of the steps that write to the caller's tensors while the call can still fail.
        self.journaled: set[int] = set()
        self._deferred: dict[str, Callable[[], Any]] = {}
        self._shared: dict[Any, str] = {}

    def label_steps(self, label: Callable[[Step], str]) -> None:
        """Makes each step a call of its own, which torch's profiler records under its label."""
        self._label, self.joins_native_steps = label, False

    def runs_natively(self, step: Step) -> bool:
        return isinstance(step, Launch)

    def write_native(self, steps: Sequence[Step]) -> None:
        """Run consecutive native steps."""
        raise NotImplementedError

    def native_reads(self, step: Step) -> Sequence[Atom]:
        """The stored values whose memory a native step reads."""
        return step.reads

    def destination(self, var: Var) -> str | None:
        """The tensor that a torch call should write `var` into, if one is planned."""
        return None

    def constant(self, value: Any) -> str:
        name = f"c{len(self._namespace)}"
        self._namespace[name] = value
        if self.plan.is_symbolic and is_symbolic(value):
            self._deferred[name] = evaluator(value)
        return name

    def made(self, make: Callable[..., Any], *arguments: Any) -> str:
        """A constant for `make(*arguments)`. If those have symbolic sizes, it is made for each set of values."""
        if not (self.plan.is_symbolic and is_symbolic(arguments)):
            return self.constant(make(*arguments))
        key = make, arguments, repr(arguments)  # which tells 0.0 from -0.0 and from False
        if key not in self._shared:
            current = evaluator(arguments)
            self._shared[key] = self.for_each_call_size(lambda: make(*current()))
        return self._shared[key]

    def for_each_call_size(self, make: Callable[[], Any]) -> str:
        name = self.constant(None)
        self._deferred[name] = make
        return name

    def numerals(self, sizes: Sequence[int]) -> str:
        """An expression for a tuple of sizes."""
        return self.made(tuple, tuple(sizes)) if is_symbolic(sizes) else repr(tuple(sizes))

    def name(self, atom: Atom) -> str:
        if atom not in self._names:
            if isinstance(atom, Literal):
                self._names[atom] = self.made(_literal, atom.value, atom.type)
            else:
                self._names[atom] = f"v{len(self._names)}"
                self._locals.add(atom)
        return self._names[atom]

    def line(self, text: str, equation: Equation | None = None) -> None:
        self._lines.append("    " * self._depth + text)
        if equation is not None:
            self._equation_at[len(self._lines) + 2] = equation

    def write_call(self, call: Call) -> None:
        equation, primitive = call.equation, call.equation.primitive
        results = ", ".join(map(self.name, call.writes))
        if primitive.reaches and call.writes[0] in self.plan.overwrites:
            self.line(self._applied(primitive.run_into, call, out=self.name(call.reads[0])), equation)
            if self.is_pooled(call.writes[0]):
                return
            self.line(f"{results} = {self.name(call.reads[0])}")
        elif target := primitive.run_into and self.destination(call.writes[0]):
            self.line(self._applied(primitive.run_into, call, out=target), equation)
            return
        else:
            targets = f"[{results}]" if primitive.multiple else results
            self.line(f"{targets} = {self._applied(primitive.run, call)}", equation)
        for var in self._read_natively.intersection(call.writes):
            self._conform(self.name(var), self.plan.strides_of(var))

    def _applied(self, rule: Any, call: Call, out: str | None = None) -> str:
        """An expression for one of the primitive's rules on the call's operands."""
        items = call.equation.params.items()
        params = [(k, self._compile_nested(v) if isinstance(v, Program) else v) for k, v in items]
        function = self.made(_with_parameters, rule, *params) if params else self.constant(rule)
        return f"{function}({', '.join([*map(self.name, call.reads), *[f'out={out}'] * bool(out)])})"

    def _conform(self, name: str, strides: Strides) -> None:
        if strides:
            wanted = self.numerals(strides)
            self.line(f"if {name}.stride() != {wanted}: {name} = with_strides({name}, {wanted})")

    def is_pooled(self, var: Var) -> bool:
        return False

    def _batches(self, run: list[tuple[Step, list[Var]]]) -> Iterator[list[tuple[Step, list[Var]]]]:
        """A native call holds all its tensors until it ends, so a budget splits it wherever one is freed."""
        batch: list[tuple[Step, list[Var]]] = []
        for step, released in run:
            if batch and id(step) in self.journaled:
                yield batch
                batch = []
            if self.plan.is_budgeted and batch:
                is_loop = isinstance(step, Call) and step.equation.primitive.nests
                if is_loop or any(self.plan.owner(x) is x and not self.is_pooled(x) for x in batch[-1][1]):
                    yield batch
                    batch = []
            batch.append((step, released))
        yield batch

    def _write_steps(self, steps: Sequence[Step], native: bool) -> None:
        first, depth = steps[0], self._depth
        if self._label and not (isinstance(first, Call) and first.equation.primitive.view):
            record = functools.partial(torch.profiler.record_function, self._label(first))
            self.line(f"with {self.constant(record)}():")
            self._depth += 1
        if isinstance(first, Call) and id(first) in self.journaled:
            subscript = self._applied(first.equation.primitive.reaches, first)
            entry = f"{self.constant(journal.entry_for)}({self.name(first.reads[0])}, {subscript})"
            self.line(f"journal.append({entry})", first.equation)
        if native:
            self.write_native(steps)
        elif isinstance(first, Call):
            self.write_call(first)
        self._depth = depth

    def parameters(self) -> list[str]:
        return [*map(self.name, self.plan.program.inputs), "before_writes=None", "journal=()"]

    def reuse(self, var: Var) -> bool:
        """Make the tensor for `var` if it takes the memory of another value. Returns whether it does."""
        if (source := self.plan.overwrites.get(var)) is not None and not self.is_pooled(var):
            tensor, strides = self.name(source), self.plan.places[var].strides
            if (var.shape, strides) != (source.shape, self.plan.places[source].strides):
                tensor = f"as_base({tensor}.as_strided({self.numerals(var.shape)}, {self.numerals(strides)}))"
            self.line(f"{self.name(var)} = {tensor}")
            return True
        source = self.plan.reused.get(var)
        if source is not None and var in self.plan.written_in_place:
            self._names[var] = self.name(source)
        elif source is not None:
            self.line(f"{self.name(var)} = {self.name(source)}.detach()")
        return source is not None

    def _write_run(self, pairs: Sequence[tuple[Step, list[Var]]]) -> None:
        for native, run in itertools.groupby(pairs, key=lambda pair: self.runs_natively(pair[0])):
            together = list(run)
            joined = native and self.joins_native_steps
            for batch in self._batches(together) if joined else ([pair] for pair in together):
                self._write_steps([step for step, _ in batch], native)
                if dead := [var for _, released in batch for var in released if var in self._locals]:
                    self.line(f"del {', '.join(map(self.name, dead))}")

    def finish_results(self, still_read: Collection[Atom]) -> dict[Atom, str]:
        """Give results the caller's strides. Returns new names for those that steps will still read as they are."""
        plan, renamed = self.plan, {}
        written_natively = {var for step in plan.steps if self.runs_natively(step) for var in step.writes}
        for output, strides in zip(plan.program.outputs, plan.result_strides, strict=True):
            if strides is None or (output in written_natively and plan.places[output].strides == strides):
                continue
            if output in plan.written_in_place:
                continue
            name = self.name(output)
            if output in still_read:
                self.line(f"{name}_result = {name}")
                name = renamed[output] = f"{name}_result"
            self._conform(name, strides)
            # Autograd restricts writes to views, and the caller's result is none.
            self.line(f"{name} = as_base({name})")
        return renamed

    def build(self) -> Executable:
        plan = self.plan
        header = f"def run({', '.join(self.parameters())}):"
        self._read_natively = {
            atom for step in plan.steps if self.runs_natively(step) for atom in self.native_reads(step)
        }
        pairs = list(zip(plan.steps, plan.last_uses, strict=True))
        first_write, operands = plan.first_sure_step(self.runs_natively), {}
        self.journaled = {id(step) for step in plan.steps[:first_write] if plan.updates_operand(step)}
        for index, position in plan.updated if plan.undoes else ():
            # Writes to `data` are not counted, and so can be undone for autograd too.
            name = self.name(plan.program.inputs[index])
            self.line(f"{name}_operand, {name}, journal = {name}, {name}.data, []")
            operands[plan.program.outputs[position]] = f"{name}_operand"
        self._write_run(pairs[:first_write])
        renamed = operands | self.finish_results({x for step in plan.steps[first_write:] for x in step.reads})
        if plan.writing_steps or operands:
            self.line("before_writes()")
            self._write_run(pairs[first_write:])
        self.line(f"return [{', '.join(renamed.get(x) or self.name(x) for x in plan.program.outputs)}]")
        # A `try` in the generated function costs nothing per call, unlike a wrapper around it.
        equations = self._equation_at  # in a closure, so that their sizes are not evaluated for each call's
        handle = self.constant(lambda error, entries: _handle(equations, error, entries))
        handler = ["    except BaseException as error:", f"        {handle}(error, journal)", "        raise"]
        source = "\n".join([header, "    try:", *self._lines, *handler])
        exec(compile(source, GENERATED_FILE, "exec"), self._namespace)
        function, namespace, deferred = self._namespace.pop("run"), self._namespace, self._deferred
        if not deferred:
            return function

        def for_these_sizes() -> Executable:
            constants = namespace | {name: make() for name, make in deferred.items()}
            return types.FunctionType(function.__code__, constants, None, function.__defaults__)

        return for_each_binding(for_these_sizes)


def reported_error(check: Equation, whole: int, real: float) -> Exception:
    """The error of a check that failed in a kernel, which reported the bad value as an integer or a float."""
    dtype = check.outputs[0].dtype
    culprit = real if dtype.is_floating_point else bool(whole) if dtype == torch.bool else whole
    return CheckFailure(check.params["error"], check.params["message"].format(culprit)).at(check)


def _handle(equation_at: dict[int, Equation], error: BaseException, entries: list[journal.Entry]) -> None:
    journal.undo(entries)
    equation = equation_at.get(error.__traceback__.tb_lineno) if error.__traceback__ else None
    if equation is not None and isinstance(error, Exception):
        add_line(error, equation)


def add_line(error: Exception, equation: Equation) -> None:
    """Add the user's line to an error from a torch call. An error from a nested program already has its line."""
    if equation.primitive.nests or isinstance(error, FunctraceError):
        return
    if isinstance(error, CheckFailure):
        raise error.at(equation) from None
    if error.args and isinstance(error.args[0], str):
        error.args = (located(error.args[0], equation.origin.location), *error.args[1:])
