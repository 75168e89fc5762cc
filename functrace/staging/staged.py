"""One call of a user's function as a program, with what it takes to rebuild the call's results."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch

from functrace import backends, torch_internals
from functrace.ir import Atom, Effect, Program, TensorType
from functrace.ir.sizes import Symbols
from functrace.ir.strides import Strides, preserved_strides
from functrace.ir.substitution import settled, simplified
from functrace.runtime.apply import apply
from functrace.runtime.autograd.nodes import History
from functrace.runtime.operands import needs_grad_fn
from functrace.staging.attributes import Appearance, result_with_attributes
from functrace.staging.autograd.hooks import (
    ResultHooks,
    bind_hooks,
    close_with_hooks,
    noting_copies,
    take_result_hooks,
)
from functrace.staging.escapes import Escaped, Escapes
from functrace.staging.gradients import Gradients, detach_freed, take_gradients
from functrace.staging.new_leaves import give_leaves_a_source
from functrace.staging.objects import flatten_result
from functrace.staging.pytrees import Tree, with_sizes_fixed
from functrace.staging.views import Shared, Views, can_share
from functrace.staging.wrapped import Outline, read_results, through_wrapper
from functrace.staging.write_back import Write, check_writes, write_back
from functrace.tracing.aliasing.overlap import storage_start
from functrace.tracing.counts import STAND_INS, stand_in_for
from functrace.tracing.interrupts import Uninterrupted
from functrace.tracing.reads import Guard
from functrace.tracing.scope import nested_trace
from functrace.tracing.symbolic import tidy
from functrace.tracing.trace import Trace, state
from functrace.tracing.tracer import Alias, Layout, Tracer


class Computed(NamedTuple):
    """A leaf of the result that is the program's next output: a tensor, or else a Python float."""

    type: TensorType
    is_tensor: bool = True


class Passed(NamedTuple):
    """A leaf of the result that is one of the call's own operands."""

    operand: int


class Given(NamedTuple):
    """A leaf of the result that is one of the objects which the call has unpacked."""

    node: int


@dataclass
class Staged:
    """The program maps the arguments and `captured` to the `Computed` leaves, `escaped`, and the written values."""

    program: Program
    captured: list[torch.Tensor]
    result_tree: Tree
    result_leaves: list[Any]
    writes: list[Write]
    guards: list[Guard]
    has_derivatives: bool
    strides: tuple[Strides, ...] | None = None  # eager's, for each output
    escaped: Escapes = field(default_factory=Escapes)  # if true, the trace is good for this call alone
    appearances: dict[int, Appearance] = field(default_factory=dict)  # by position among the result's leaves
    flags: Sequence[tuple[int, bool]] = ()  # the operands whose `requires_grad` the function changes
    views: Views | None = None  # its outputs follow the `Computed` leaves
    repeats: Sequence[tuple[int, int]] = ()  # a leaf that is the same tensor as an earlier one, and that one
    enables_grad: bool = False  # the caller is under no_grad, and the function records history all the same
    hooks: Sequence[ResultHooks] = ()
    gradients: Gradients | None = None  # with these, the result is a `WithGradients`
    wrappers: dict[int, Outline] = field(default_factory=dict)  # of the outputs that others are computed from
    symbols: Symbols | None = None  # for a report, which also lists those that have been fixed

    @property
    def result_count(self) -> int:
        return len(self.program.outputs) - len(self.escaped.outputs) - len(self.writes)

    @cached_property
    def _writes_by_output(self) -> dict[int, Write]:
        return dict(enumerate(self.writes, len(self.program.outputs) - len(self.writes)))

    @cached_property
    def _read_back(self) -> list[int]:
        """The written values that autograd follows, and that other outputs are computed from."""
        tracked = [index for index, write in self._writes_by_output.items() if write.tracked]
        equations = self.program.equations if tracked else ()
        read = {operand for equation in equations for operand in equation.differentiable_operands}
        return [index for index in tracked if self.program.outputs[index] in read]

    @cached_property
    def history(self) -> History:
        writes = self._writes_by_output
        untracked = tuple(index for index, write in writes.items() if not write.tracked)
        return History(untracked, private=tuple(writes.keys() - self._read_back))

    def unneeded(self, offered: Iterable[int]) -> list[int]:
        """Those of the operands that can be donated: no result shares their memory, and the call writes to none."""
        kept = {leaf.operand for leaf in self.result_leaves if type(leaf) is Passed}
        kept.update(self.views.operands if self.views is not None else ())
        return [] if self.writes or self.gradients else [index for index in offered if index not in kept]

    def transformed(
        self, program: Program, strides: tuple[Strides, ...] | None = None, is_derivative: bool = False
    ) -> Staged:
        """The same call with a `program` derived from its own, which must also return the written values last."""
        derives = is_derivative or self.has_derivatives
        return Staged(
            program,
            self.captured,
            self.result_tree,
            self.result_leaves,
            self.writes,
            self.guards,
            derives,
            strides,
            self.escaped,
            self.appearances,
            enables_grad=self.enables_grad and not is_derivative,
        )

    def apply(
        self,
        operands: Sequence[torch.Tensor],
        backend: str = "auto",
        donated: Sequence[int] = (),
        also_write: Callable[[list[torch.Tensor]], None] | None = None,
    ) -> list[torch.Tensor]:
        """The program's outputs, once the function's writes are carried out. With them goes `also_write`."""
        run_writes = (
            self._read_back and state.trace is None and (self.enables_grad or needs_grad_fn(operands))
        )
        if not (run_writes or also_write):
            outputs = self.run(operands, backend, donated)
            self.commit(operands, outputs)
            return outputs
        outputs = [] if run_writes else self.run(operands, backend, donated)
        with Uninterrupted():
            outputs = self.run(operands, backend, donated) if run_writes else outputs
            self.commit(operands, outputs)
            if also_write:
                also_write(outputs)
        return outputs

    def run(
        self, operands: Sequence[torch.Tensor], backend: str = "auto", donated: Sequence[int] = ()
    ) -> list[torch.Tensor]:
        """The program's outputs. They are to be given to `commit`."""
        if self.enables_grad and not torch.is_grad_enabled():
            with torch.enable_grad():
                return self.run(operands, backend, donated)
        for index, flag in self.flags:
            operands[index].requires_grad_(flag)
        inputs = self.before_writes(operands) if self.writes and needs_grad_fn(operands) else operands
        history, views = self.history, self.views
        stand_ins: dict[int, Any] = {}
        if inputs is not operands:
            stand_ins.update({i: partial(self._write_early, i, operands) for i in self._read_back})
        stand_ins.update({i: partial(through_wrapper, x, i) for i, x in self.wrappers.items()})
        if views is not None:
            stand_ins.update({i: partial(views.stand_in, n, operands) for i, n in views.stand_ins.items()})
        history = history._replace(stand_ins=stand_ins) if stand_ins else history
        outputs = apply(self.program, inputs, backend, self.has_derivatives, self.strides, donated, history)
        for hooks in self.hooks:
            hooks.register(outputs)
        return outputs

    def _write_early(
        self, index: int, operands: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]
    ) -> torch.Tensor:
        """What is computed from a written value must descend, for autograd, from the caller's tensor."""
        write = self._writes_by_output[index]
        check_writes(self.writes, operands, outputs[-len(self.writes) :])
        self._write_back([write], operands, [outputs[index]])
        return operands[write.operand]

    def before_writes(self, operands: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """`operands` to keep for a backward pass, with copies of those whose storage is about to change."""
        if not self.writes:
            return list(operands)
        with torch_internals.without_torch_function():
            spaces = [storage_start(operand)[0] for operand in operands]
        written = {spaces[write.operand] for write in self.writes}
        return [x.clone() if space in written else x for x, space in zip(operands, spaces, strict=True)]

    def commit(self, operands: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> None:
        """Apply the function's writes, whose values are the last of `outputs`."""
        if self.escaped.outputs:
            self.escaped.settle(outputs[len(outputs) - len(self.writes) - len(self.escaped.outputs) :])
        if self.writes:
            self._write_back(self.writes, operands, outputs[-len(self.writes) :])

    def _write_back(
        self, writes: Sequence[Write], operands: Sequence[torch.Tensor], values: Sequence[torch.Tensor]
    ) -> None:
        pending = [
            (write, x) for write, x in zip(writes, values, strict=True) if x is not operands[write.operand]
        ]
        if not pending:
            return
        writes, values = [write for write, _ in pending], [x for _, x in pending]
        if state.trace is None and Effect.CHECK in self.program.effects:
            values = backends.unless_failed(values, [operands[index] for index, _ in writes])
        if self.enables_grad:
            with torch.enable_grad():
                return write_back(writes, operands, values)
        write_back(writes, operands, values)

    def results(
        self, operands: Sequence[torch.Tensor], outputs: Sequence[Any], nodes: Sequence[Any] = ()
    ) -> Any:
        """What the function returned, given the values of the `Computed` leaves."""
        values, shared = iter(outputs), []
        if self.views is not None:
            with torch.enable_grad() if self.enables_grad else nullcontext():
                shared = self.views.take(operands, outputs)

        def build(leaf: Any) -> Any:
            if type(leaf) is Computed:
                return next(values) if leaf.is_tensor else _as_float(next(values))
            if type(leaf) is Passed:
                return operands[leaf.operand]
            if type(leaf) is Given:
                return nodes[leaf.node]
            if type(leaf) is Shared:
                return shared[leaf.number]
            if type(leaf) is Escaped:
                return leaf.tensor
            return leaf.copy() if type(leaf) is np.ndarray else settled(leaf)  # each call's result is its own

        leaves = list(map(build, self.result_leaves))
        for position, appearance in self.appearances.items():
            leaves[position] = appearance.given_to(leaves[position])
        for position, first in self.repeats:
            leaves[position] = leaves[first]
        result = self.result_tree.unflatten(leaves)
        return self.gradients.assign(operands, result) if self.gradients else result


def _as_float(value: Any) -> Any:
    if isinstance(value, Tracer):
        return stand_in_for(value)
    return value.item() if isinstance(value, torch.Tensor) else value


def stage_nested(name: str, body: Callable[[Trace], Any], runs: bool = False) -> Staged:
    """`stage.stage`, for code that runs only inside a trace. A Function's history is its rule's alone."""
    return replace(stage_in(nested_trace(), name, body, runs=runs), enables_grad=False)


def stage_in(
    scope: AbstractContextManager[Trace],
    name: str,
    body: Callable[[Trace], Any],
    pass_operands: bool = False,
    runs: bool = False,
) -> Staged:
    escaped, views = Escapes(runs), Views()
    with escaped.around(scope) as trace:
        trace.training.reaches_operands = pass_operands and trace.parent is None
        result, gradients = take_gradients(trace, noting_copies(trace, body(trace)))
        leaves, tree = flatten_result(result)
        del result  # or its tracers would count as having escaped
        trace.mark()
        if pass_operands:
            leaves, tree = result_with_attributes(leaves, tree)
        tree = with_sizes_fixed(tree) if trace.symbols else tree
        appearances = Appearance.of_each(leaves, with_attributes=not pass_operands)
        for position in detach_freed(trace, leaves) if pass_operands else ():
            plain = Appearance(torch.Tensor, {}, is_new_leaf=False)
            appearances[position] = appearances.get(position, plain)._replace(is_freed=True)
        hooks = bind_hooks(trace)
        tracked = {trace.alias(x) for x in leaves if isinstance(x, Tracer) and x.requires_grad}
        enables_grad = _enables_grad(trace, tracked)
        escaped.release(trace, leaves, keep_identity=pass_operands)
        repeats = _take_repeats(leaves) if pass_operands else []
        returned = _take_operands(trace, leaves, tracked) if pass_operands else {}
        shared = views.choose(trace, leaves, tracked) if pass_operands else {}
        outputs: list[Atom] = []
        layouts: list[Layout] = []

        def output(value: Atom, layout: Layout) -> int:
            outputs.append(value)
            layouts.append(layout)
            return len(outputs) - 1

        for position, leaf in enumerate(leaves):
            if type(leaf) in STAND_INS:
                output(leaf.atom(), Layout((), ()))
                leaves[position] = Computed(outputs[-1].type, is_tensor=False)
            elif type(leaf) is Alias and position not in shared:
                output(leaf.current(), leaf.layout)
                leaves[position] = Computed(outputs[-1].type)
        written = {var: storage for var, storage in trace.externals.items() if storage.written}
        last = escaped.outputs + [storage.value for storage in written.values()]
        views.describe(trace, leaves, shared, tracked, outputs + last, output)
        on_results = take_result_hooks(trace, hooks, outputs, last, output) if pass_operands else ()
        if trace.made_leaves and pass_operands:
            give_leaves_a_source(trace, [alias.value for alias in tracked if not alias.leaf])
        tidy(trace)
        new_flags = {trace.input_of(x): flag for x, flag in trace.new_flags.items() if pass_operands}
        also = [*returned.values(), *new_flags, *views.inputs, *(gradients.inputs if gradients else ())]
        program = close_with_hooks(trace, hooks, outputs + last, name, also)
    inputs = program.inputs if written or also or views else ()
    index: dict[Atom, int] = {var: position for position, var in enumerate(inputs)}
    if gradients:
        gradients.place(index)
    for position, var in returned.items():
        leaves[position] = Passed(index[var])
    views.place_inputs(index)
    writes = [Write(index[var], storage.tracked) for var, storage in written.items()]
    appearances = {i: x for i, x in appearances.items() if type(leaves[i]) in (Computed, Shared)}
    flags = [(index[var], flag) for var, flag in new_flags.items()]
    captured = [trace.operand(var) for var in program.inputs[len(trace.arguments) :]]
    layouts += escaped.layouts
    layouts += (storage.layout for storage in written.values())
    strides = tuple(preserved_strides(shape, strides) for shape, strides, _ in simplified(layouts))
    staged = Staged(
        program,
        captured,
        tree,
        leaves,
        writes,
        trace.reader.guards,
        trace.has_derivatives,
        strides,
        escaped,
        appearances,
        flags,
        views or None,
        repeats,
        enables_grad,
        on_results,
        gradients,
    )
    if pass_operands:
        computed = [position for position, leaf in enumerate(leaves) if type(leaf) is Computed]
        staged.wrappers = read_results(program, tree, computed)
    trace.discard()
    return staged


def _enables_grad(trace: Trace, tracked: set[Alias]) -> bool:
    if trace.heeds_no_grad or torch.is_inference_mode_enabled():
        return False
    is_made = (alias.steps or alias.storage.source is None for alias in tracked)
    return any(is_made) or any(storage.tracked for storage in trace.externals.values())


def _take_repeats(leaves: list[Any]) -> list[tuple[int, int]]:
    """Blank each tensor that has occurred before. Returns its position, and that of the first."""
    firsts: dict[Alias, int] = {}
    repeats = []
    for position, leaf in enumerate(leaves):
        if type(leaf) is Alias and (first := firsts.setdefault(leaf, position)) < position:
            repeats.append((position, first))
            leaves[position] = None
    return repeats


def _take_operands(trace: Trace, leaves: list[Any], tracked: set[Alias]) -> dict[int, Atom]:
    """Blank each tensor that is an operand. Returns the inputs by position."""
    returned: dict[int, Atom] = {}
    for position, leaf in enumerate(leaves):
        is_operand = type(leaf) is Alias and leaf.storage.source is not None and not leaf.steps
        if is_operand and can_share(trace, leaf, leaf in tracked):
            returned[position], leaves[position] = trace.input_of(leaf.storage), None
    return returned
