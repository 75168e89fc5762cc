"""Reading values while tracing, and the guards that the reads leave behind."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple, Protocol

import torch

from functrace import primitives as p
from functrace import torch_internals
from functrace.errors import ConcretizationError
from functrace.ir import CPU, Atom, Builder, Effect, Equation, Literal, Origin, Var, building, replay
from functrace.ir.evaluate import literal_tensor, run_equations
from functrace.ir.origin import located, user_location
from functrace.ir.substitution import substituted
from functrace.ir.types import INEXACT
from functrace.tracing.devices import StandIns, equations_on_host
from functrace.tracing.seeding import Seeding

_ADVICE = "Use torch.where(condition, a, b), or functrace.cond."


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    plain = tensor.resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format)
    return plain.view(-1).view(torch.uint8)


def digest(tensor: torch.Tensor) -> int:
    return hash(_bytes(tensor).cpu().numpy().tobytes())


class Guard(NamedTuple):
    """What must hold again for a trace to be reused. A read adds `equations` to those already run."""

    subject: str
    test: Callable[[dict[Atom, torch.Tensor]], bool]
    equations: Sequence[Equation] = ()
    atom: Atom | None = None  # what a read has read
    seen: torch.Tensor | None = None  # and the bytes that it found

    def holds(self, values: dict[Atom, torch.Tensor]) -> bool:
        run_equations(self.equations, values)
        return self.test(values)


_NEVER = Guard("the state of a generator that it seeds or makes", lambda _: False)
# A guard that failed after it had communicated could not take that back.
_COMMUNICATED = Guard("the result of a collective that it reads", lambda _: False)


def _must_be_reused(equation: Equation) -> bool:
    """Effects happen once, and a predicate computed again by a kernel could round the other way."""
    decides = not any(output.dtype in INEXACT for output in equation.outputs)
    if equation.effects:
        # A check may be repeated, and must be where a derivative flows through it.
        return decides or equation.effects != {Effect.CHECK}
    return decides and any(operand.dtype in INEXACT for operand in equation.operands)


class Readable(Protocol):
    """What a reader needs of its trace."""

    builder: Builder
    reader: Reader
    sources: dict[Atom, torch.Tensor]
    externals: dict[Any, Any]
    unreadable: dict[Atom, str]
    unreadable_draws: str | None
    stand_ins: StandIns | None

    @property
    def parent(self) -> Readable | None: ...

    def enclose(self, origin: Origin) -> Origin: ...

    def read(self, tensor: torch.Tensor) -> Atom: ...


class Reader:
    """Evaluates a trace's values on its real inputs, running each equation at most once.

    A nested trace has no real inputs: it hands the equations to the trace around it, and reads there.
    """

    def __init__(self, trace: Readable) -> None:
        self._trace = trace
        self._seen = 0
        self._positions: dict[Equation, int] = {}
        self._producers: dict[Atom, Equation] = {}
        self._unrun: dict[Effect, list[Equation]] = {Effect.RANDOM: [], Effect.COLLECTIVE: []}
        # Real tensors in an outermost trace; the enclosing trace's atoms in a nested one.
        self.values: dict[Atom, Any] = {}
        # Equations that the program must not run again: their results become its inputs.
        self.pinned: list[Equation] = []
        self.guards: list[Guard] = []
        self.seeding: Seeding = trace.parent.reader.seeding if trace.parent else Seeding(self._forbid_reuse)

    def _forbid_reuse(self, guard: Guard = _NEVER) -> None:
        if not self.guards or self.guards[0] is not guard:
            self.guards.insert(0, guard)

    def require(self, subject: str, test: Callable[..., bool], inputs: Sequence[Atom] = ()) -> None:
        """Reuse the trace only while `test` passes. It gets the tensors for `inputs` of an outermost trace."""
        if self._trace.parent is not None:
            return self._trace.parent.reader.require(subject, test, inputs)
        if self._trace.unreadable:  # only `jit` reuses a trace, and its inputs all have values
            return None
        self.values.update({var: self._trace.sources[var] for var in inputs})
        self.guards.append(Guard(subject, lambda values: test(*map(values.__getitem__, inputs))))

    def read(self, atom: Atom) -> torch.Tensor:
        substituted(atom.shape, int)  # the reader sees that too
        if isinstance(atom, Literal):
            with torch_internals.untraced():
                return literal_tensor(
                    Literal(atom.value, atom.type._replace(device=CPU)) if self._on_host else atom
                )
        parent = self._trace.parent
        equations = self._pending(atom)
        if parent is not None:
            with building(parent.builder):
                self._bind_inputs(atom, equations)
                for equation in equations:
                    parent.builder.origin = parent.enclose(equation.origin)
                    results = replay(equation, [self.values.get(x, x) for x in equation.operands])
                    self.values.update(zip(equation.outputs, results, strict=True))
                self._pin(equations)
                return parent.reader.read(self.values[atom])
        self._bind_inputs(atom, equations)
        if any(Effect.COLLECTIVE in equation.effects for equation in equations):
            self._forbid_reuse(_COMMUNICATED)
        draws = any(Effect.RANDOM in equation.effects for equation in equations)
        with self.seeding.drawing() if draws else nullcontext(), torch_internals.untraced(), torch.no_grad():
            run_equations(equations_on_host(equations) if self._on_host else equations, self.values)
            self._pin(equations)
            seen, subject = _bytes(self.values[atom]), f"the value that it reads at {user_location()}"
            self.guards.append(
                Guard(subject, lambda now: torch.equal(_bytes(now[atom]), seen), equations, atom, seen)
            )
            return self.values[atom].detach().resolve_conj().resolve_neg().clone()

    def producer(self, atom: Atom) -> Equation | None:
        self._catch_up()
        return self._producers.get(atom)

    def replace(self, old: Equation, new: Equation) -> None:
        """Put `new` in the trace in the place of `old`. It has no effects, and gives the same results and more."""
        self._catch_up()
        position = self._positions[new] = self._positions[old]
        self._trace.builder.equations[position] = new
        self._producers.update(dict.fromkeys(new.outputs, new))

    def varies(self, atom: Atom) -> bool:
        """Whether it is known to differ among the examples of a batch or the steps of a loop. This reads nothing."""
        trace, pending, seen = self._trace, [atom], {atom}
        while pending:
            if (value := pending.pop()) in trace.unreadable:
                return True
            if equation := self.producer(value):
                if trace.unreadable_draws and Effect.RANDOM in equation.effects:
                    return True
                pending += (x for x in equation.variables if x not in seen)
                seen.update(equation.variables)
            elif trace.parent and (storage := trace.externals.get(value)):
                if storage.written and trace.unreadable_draws:  # as the counter of `fori_loop` is
                    return True
                with building(trace.parent.builder):
                    if trace.parent.reader.varies(trace.parent.read(trace.sources[value])):
                        return True
        return False

    def _pin(self, equations: Iterable[Equation]) -> None:
        written = self._trace.builder.equations
        for equation in filter(_must_be_reused, equations):
            self.pinned.append(equation)
            position = self._positions[equation]
            if (loud := written[position]) is not equation:  # it stays in the program, only to print
                unused = tuple([Var(output.type) for output in loud.outputs])
                written[position] = loud.replace(outputs=unused)

    def _bind_inputs(self, atom: Atom, equations: Iterable[Equation]) -> None:
        trace = self._trace
        for var in (atom, *(operand for equation in equations for operand in equation.operands)):
            if var in trace.sources and var not in self.values:
                source = trace.sources[var]
                self.values[var] = trace.parent.read(source) if trace.parent else self._real(source)

    @property
    def _on_host(self) -> bool:
        return self._trace.stand_ins is not None and self._trace.stand_ins.reads_on_host

    def _real(self, source: torch.Tensor) -> torch.Tensor:
        if self._trace.stand_ins is None:
            return source
        with torch_internals.untraced():
            if source.is_meta:
                message = "This needs a value while tracing, but it depends on a tensor that has only a type."
                raise ConcretizationError(located(message, advice="Give a real tensor for that one."))
            return source.cpu() if self._on_host else source

    def _pending(self, atom: Atom) -> list[Equation]:
        """The equations still to run for `atom`, in order. A draw or a collective brings every earlier one."""
        self._catch_up()
        found: set[Equation] = set()
        stack, brought = [atom], dict.fromkeys(self._unrun, 0)
        while stack:
            value = stack.pop()
            if value in self._trace.unreadable:
                raise self._no_single_value(self._trace.unreadable[value])
            equation = None if value in self.values else self._producers.get(value)
            if equation is None or equation in found:
                continue
            found.add(equation)
            stack += equation.operands
            self._require_runnable(equation)
            for effect in equation.effects.intersection(self._unrun):
                unrun = self._unrun[effect]
                end = bisect_right(
                    unrun, self._positions[equation], brought[effect], key=self._positions.__getitem__
                )
                for earlier in unrun[brought[effect] : end]:
                    self._require_runnable(earlier)
                    stack += earlier.outputs
                brought[effect] = end
        for effect, count in brought.items():
            del self._unrun[effect][:count]
        return sorted(found, key=self._positions.__getitem__)

    def _require_runnable(self, equation: Equation) -> None:
        """Results that become inputs lose their derivatives. A draw and a collective have none of their own."""
        effects, nests = equation.effects - {Effect.CHECK}, equation.primitive.nests
        is_ordered = not effects.isdisjoint(self._unrun)
        is_inexact = any(output.dtype in INEXACT for output in equation.outputs)
        if (effects and is_inexact and (nests or not is_ordered)) or (nests and Effect.COLLECTIVE in effects):
            source = equation.params.get("op", equation.primitive.name)
            raise self._no_single_value(f"it comes from {source}, whose effects run only once")
        if is_ordered and self._trace.unreadable_draws:
            raise self._no_single_value(self._trace.unreadable_draws)

    def _catch_up(self) -> None:
        equations = self._trace.builder.equations
        for position in range(self._seen, len(equations)):
            equation = equations[position]
            if (silent := p.without_nested_prints(equation)) is not equation and silent.effects <= {
                Effect.CHECK
            }:
                equation = silent
            self._positions[equation] = position
            self._producers.update(dict.fromkeys(equation.outputs, equation))
            for effect in equation.effects.intersection(self._unrun):
                self._unrun[effect].append(equation)
        self._seen = len(equations)

    @staticmethod
    def _no_single_value(reason: str) -> ConcretizationError:
        return ConcretizationError(
            located(f"This needs one value while tracing, but {reason}.", advice=_ADVICE)
        )
