"""A tracer that outlives its trace becomes, in place, the tensor that eager would have left there.

So a cache, a lazy property or an attribute that was filled while tracing stays usable, whoever holds it.
Under another trace it becomes a tracer of that one. One that has no single value is left to raise.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from functrace import primitives as p
from functrace import torch_internals
from functrace.errors import ConcretizationError
from functrace.ir import Atom, Effect, Equation, Origin, Program, Var
from functrace.ir.program import dependents
from functrace.ir.strides import preserved_strides
from functrace.runtime.apply import apply
from functrace.staging.sharing import Memory, memories_of, put_back
from functrace.tracing.counts import STAND_INS
from functrace.tracing.devices import program_on_host
from functrace.tracing.survivors import survivors, survivors_of_error
from functrace.tracing.symbolic import fix_all_sizes, tidy
from functrace.tracing.trace import Trace
from functrace.tracing.tracer import Layout, Tracer, untracked
from functrace.tracing.wrappers.links import give_history, outliving


class Escaped(NamedTuple):
    """A leaf of the result that the function has also stored. It is real by the time it is returned."""

    tensor: torch.Tensor


class Escapes:
    """The tracers that outlive one trace. It is true if there were any.

    If the program `runs` once, they are among its outputs. Those that need no run, and all that can be had
    when there will be none, are computed as the trace closes.
    """

    def __init__(self, runs: bool = False) -> None:
        self._runs = runs
        self._found = False
        self._of_inputs: list[tuple[Memory, torch.Tensor]] = []
        self._early: list[Memory] = []
        self._carried: list[Memory] = []
        self._wrappers: list[torch.Tensor] = []  # around tracers that have escaped
        self.outputs: list[Atom] = []  # they come after the results, and before the written values
        self.layouts: list[Layout] = []

    def __bool__(self) -> bool:
        return self._found

    @contextlib.contextmanager
    def around(self, scope: contextlib.AbstractContextManager[Trace]) -> Iterator[Trace]:
        """Open the trace. However it ends, what can be made real without the run is."""
        try:
            with scope as trace:
                try:
                    yield trace
                except BaseException as error:
                    self._runs = False
                    self._sort(trace, survivors_of_error(trace, error), may_draw=False)
                    raise
        finally:
            if self._found:
                self._settle_early(trace)
                self._wrappers = outliving(trace)
                if not self._carried:
                    self.settle(())

    def release(self, trace: Trace, leaves: list[Any], keep_identity: bool) -> None:
        """Find what has escaped, given the result's `leaves`, which must be the caller's only tracers.

        Each tensor there is replaced by its alias, or with `keep_identity`, if it has escaped, by an `Escaped`.
        """
        returned = {i: weakref.ref(x) for i, x in enumerate(leaves) if isinstance(x, Tracer)}
        kept = _leaves_in_use(trace, leaves) if keep_identity and self._runs else []
        leaves[:] = [_released(trace, leaf) for leaf in leaves]
        self._sort(trace, survivors(trace), may_draw=True)
        if self._found and keep_identity and self._runs:
            of_inputs = {id(x) for memory, _ in self._of_inputs for x in memory.tracers} - set(map(id, kept))
            for position, reference in returned.items():
                if (tracer := reference()) is not None and id(tracer) not in of_inputs:
                    leaves[position] = Escaped(tracer)

    def settle(self, values: Sequence[torch.Tensor]) -> None:
        """Hand over the values of `outputs`."""
        carried, self._carried = self._carried, []
        for memory, value in zip(carried, values, strict=False):
            memory.fill(value, is_new=True)
        wrappers, self._wrappers = self._wrappers, []
        give_history(wrappers)

    def _sort(self, trace: Trace, tracers: list[Tracer], may_draw: bool) -> None:
        self._found = trace.has_left_tensors
        if not tracers:
            return
        self._found = True
        if trace.parent is None:
            fix_all_sizes(trace, tracers)
            tidy(trace)
        self._of_inputs, self._early = [], []
        needs = _Needs.of(trace, self._runs)
        with torch_internals.without_torch_function():
            memories = [memory for memory in memories_of(tracers) if memory.value not in needs.many_values]
        read: list[Memory] = []
        for memory in memories:
            if memory.source is not None:
                self._of_inputs.append((memory, memory.source))
            elif memory.leaves:
                read += [memory] * (may_draw or memory.value not in needs.effects)
            elif self._runs and memory.value in needs.run:
                self._carried.append(memory)
            elif memory.value not in needs.effects:
                self._early.append(memory)
            elif may_draw and memory.value not in needs.other_effects:
                read.append(memory)
        _make_real_now(trace, read, [memory for memory, _ in self._of_inputs])
        self._of_inputs = [(memory, source) for memory, source in self._of_inputs if memory.tracers]
        self.outputs = [memory.value for memory in self._carried]
        self.layouts = [memory.layout for memory in self._carried]

    def _settle_early(self, trace: Trace) -> None:
        of_inputs, early, self._of_inputs, self._early = self._of_inputs, self._early, [], []
        put_back(tracer for memory, _ in of_inputs for tracer in memory.tracers)
        for memory, source in of_inputs:
            memory.fill(source, is_new=False)
        if not early:
            return
        program = _slice(trace, [memory.value for memory in early])
        # Its error would hide the function's own, or come from a branch that is not taken.
        with contextlib.suppress(Exception):
            operands = list(map(trace.operand, program.inputs))
            if trace.parent is None and trace.stand_ins and trace.stand_ins.reads_on_host:
                program = program_on_host(program)
            strides = tuple(preserved_strides(*memory.layout[:2]) for memory in early)
            values = apply(program, operands, "torch", trace.has_derivatives, strides)
            for memory, value in zip(early, values, strict=True):
                memory.fill(value, is_new=True)


def _leaves_in_use(trace: Trace, results: list[Any]) -> list[Tracer]:
    """The results that the function made leaves of autograd, if another result has a gradient for them."""
    tracers = [x for x in results if isinstance(x, Tracer) and x._alias.storage.trace is trace]
    leaves = {x._alias.leaf: x for x in tracers if x._alias.leaf and not x.is_argument()}
    if not leaves:
        return []
    reached = dependents(trace.builder.equations, leaves)
    others = (x for x in tracers if x.requires_grad and not x._alias.leaf)
    return list(leaves.values()) if any(x._alias.current() in reached for x in others) else []


def _released(trace: Trace, leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return trace.alias(leaf)
    return type(leaf)(untracked(leaf.tensor)) if type(leaf) in STAND_INS else leaf


class _Needs(NamedTuple):
    """The values of a trace, by what they depend on."""

    many_values: set[Atom]  # an example, a step, or what a loop changes
    effects: set[Atom]  # something that may happen only once
    other_effects: set[Atom]  # such a thing other than a draw
    run: set[Atom]  # an effect, an argument, or a tensor that autograd follows

    @staticmethod
    def of(trace: Trace, runs: bool) -> _Needs:
        equations, pinned = trace.builder.equations, set(trace.reader.pinned)
        once = [e for e in equations if e.effects - {Effect.CHECK} and e not in pinned]
        draws = [x for e in once if Effect.RANDOM in e.effects for x in e.outputs]
        others = [x for e in once if e.effects - {Effect.CHECK, Effect.RANDOM} for x in e.outputs]
        many: list[Atom] = list(trace.unreadable)
        if trace.unreadable_draws:
            many += draws
        if trace.unreadable_draws and not runs:  # the body of a loop
            many += (var for var, storage in trace.externals.items() if storage.written)
        with torch_internals.without_torch_function():
            followed = [var for var, source in trace.sources.items() if source.requires_grad]
        roots = many, draws + others, others, [*draws, *others, *trace.arguments, *followed]
        return _Needs(*(dependents(equations, sources) for sources in roots))


def _slice(trace: Trace, outputs: list[Atom]) -> Program:
    """The program for just `outputs`, with none of the trace's other effects, and outside its regions."""
    pinned, needed, kept = set(trace.reader.pinned), dict.fromkeys(outputs), []
    for equation in reversed(trace.builder.equations):
        if equation not in pinned and any(x in needed for x in equation.outputs):
            kept.append(equation.replace(origin=Origin(equation.origin.location)))
            needed.update(dict.fromkeys(equation.operands))
    computed = {x for equation in kept for x in equation.outputs}
    inputs = [x for x in needed if isinstance(x, Var) and x not in computed]
    return Program(inputs, reversed(kept), outputs, "stored")


def _make_real_now(trace: Trace, read: list[Memory], of_inputs: list[Memory]) -> None:
    """A new leaf of autograd, such as a Parameter, must be real before the run, which gives it a gradient."""
    values = []
    for memory in read:
        with contextlib.suppress(ConcretizationError):  # it has none under an enclosing batch or loop
            values.append((memory, trace.concrete(memory.value)))
    values += [
        (memory, memory.source)
        for memory in of_inputs
        if memory.leaves and memory.source is not None and not isinstance(memory.source, Tracer)
    ]
    leaves: dict[Atom, torch.Tensor] = {}
    for memory, value in values:
        leaves.update(memory.leaves)
        with torch_internals.untraced(), torch_internals.with_autograd():
            memory.fill(value, is_new=memory.source is None)
    enclosing = trace.parent
    while values and enclosing is not None:
        enclosing.has_left_tensors, enclosing = True, enclosing.parent
    equations = trace.builder.equations
    for position, equation in enumerate(equations if leaves else ()):
        if equation.outputs and (leaf := leaves.get(equation.outputs[0])) is not None:
            operands = equation.operands[0], trace.constant(leaf)
            params = {"reverse_only": False}
            equations[position] = Equation(p.reroute_p, operands, equation.outputs, params, equation.origin)
