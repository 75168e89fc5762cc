"""One call of a user's function as a program, with what it takes to rebuild the call's results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from functrace import backends, torch_internals
from functrace.errors import UnsupportedError
from functrace.ir import Atom, Effect, Program, TensorType
from functrace.ir.origin import located
from functrace.ir.strides import Strides, preserved_strides
from functrace.runtime.apply import apply
from functrace.runtime.arrays import is_copy_of_array
from functrace.runtime.autograd.nodes import History
from functrace.runtime.operands import needs_grad_fn
from functrace.staging.attributes import Appearance, result_with_attributes
from functrace.staging.autograd.hooks import bind_hooks, close_with_hooks, noting_copies
from functrace.staging.escapes import Escaped, Escapes
from functrace.staging.objects import flatten_result
from functrace.staging.pytrees import Tree
from functrace.tracing.aliasing.overlap import footprint
from functrace.tracing.floats import FloatTracer
from functrace.tracing.reads import Guard
from functrace.tracing.scope import nested_trace
from functrace.tracing.trace import Trace, state
from functrace.tracing.tracer import Alias, Layout, Tracer


class Computed(NamedTuple):
    """A leaf of the result that is the program's next output: a tensor, or else a Python float."""

    type: TensorType
    is_tensor: bool = True


class Passed(NamedTuple):
    """A leaf of the result that is one of the call's own operands."""

    operand: int


class Write(NamedTuple):
    """The function wrote to an operand. `tracked` says whether autograd would have seen that."""

    operand: int
    tracked: bool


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

    @property
    def result_count(self) -> int:
        return len(self.program.outputs) - len(self.escaped.outputs) - len(self.writes)

    @cached_property
    def history(self) -> History:
        written = enumerate(self.writes, len(self.program.outputs) - len(self.writes))
        return History(tuple(index for index, write in written if not write.tracked))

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
        )

    def apply(
        self, operands: Sequence[torch.Tensor], backend: str = "auto", donated: Sequence[int] = ()
    ) -> list[torch.Tensor]:
        """The program's outputs, once the function's writes are carried out."""
        for index, flag in self.flags:
            operands[index].requires_grad_(flag)
        inputs = self.before_writes(operands) if self.writes and needs_grad_fn(operands) else operands
        outputs = apply(
            self.program, inputs, backend, self.has_derivatives, self.strides, donated, self.history
        )
        self.commit(operands, outputs)
        return outputs

    def before_writes(self, operands: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """`operands` to keep for a backward pass, with copies of those whose storage is about to change."""
        if not self.writes:
            return list(operands)
        with torch_internals.without_torch_function():
            spaces = [footprint(operand).space for operand in operands]
        written = {spaces[write.operand] for write in self.writes}
        return [x.clone() if space in written else x for x, space in zip(operands, spaces, strict=True)]

    def commit(self, operands: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> None:
        """Apply the function's writes, whose values are the last of `outputs`."""
        if self.escaped.outputs:
            self.escaped.settle(outputs[len(outputs) - len(self.writes) - len(self.escaped.outputs) :])
        if not self.writes:
            return
        for index, tracked in self.writes:
            _check_writable(operands[index], tracked)
        values = outputs[-len(self.writes) :]
        if state.trace is None and Effect.CHECK in self.program.effects:
            values = backends.unless_failed(values, [operands[index] for index, _ in self.writes])
        for (index, tracked), value in zip(self.writes, values, strict=True):
            target = operands[index]
            with torch.set_grad_enabled(tracked and torch.is_grad_enabled()):
                (target if target.shape == value.shape else target.resize_(value.shape)).copy_(value)

    def results(self, operands: Sequence[torch.Tensor], outputs: Sequence[Any]) -> Any:
        """What the function returned, given the values of the `Computed` leaves."""
        values = iter(outputs)

        def build(leaf: Any) -> Any:
            if type(leaf) is Computed:
                return next(values) if leaf.is_tensor else _as_float(next(values))
            if type(leaf) is Passed:
                return operands[leaf.operand]
            if type(leaf) is Escaped:
                return leaf.tensor
            return leaf.copy() if type(leaf) is np.ndarray else leaf  # each call's result is its own

        leaves = list(map(build, self.result_leaves))
        for position, appearance in self.appearances.items():
            leaves[position] = appearance.given_to(leaves[position])
        return self.result_tree.unflatten(leaves)


def _as_float(value: Any) -> Any:
    if isinstance(value, Tracer):
        return FloatTracer(value)
    return value.item() if isinstance(value, torch.Tensor) else value


def _check_writable(target: torch.Tensor, tracked: bool) -> None:
    if is_copy_of_array(target):
        message = "The function writes to a NumPy array that is read-only, or that torch cannot share."
        raise UnsupportedError(located(message, advice="Pass array.copy()."))
    records = state.trace is None and tracked and torch.is_grad_enabled() and target.requires_grad
    if records and torch_internals.base_of(target).is_leaf:
        raise RuntimeError(
            located("A leaf Variable that requires grad is being used in an in-place operation.")
        )


def stage_nested(name: str, body: Callable[[Trace], Any], runs: bool = False) -> Staged:
    """`stage.stage`, for code that runs only inside a trace."""
    return stage_in(nested_trace(), name, body, runs=runs)


def stage_in(
    scope: AbstractContextManager[Trace],
    name: str,
    body: Callable[[Trace], Any],
    pass_operands: bool = False,
    runs: bool = False,
) -> Staged:
    escaped = Escapes(runs)
    with escaped.around(scope) as trace:
        leaves, tree = flatten_result(noting_copies(trace, body(trace)))
        trace.mark()
        if pass_operands:
            leaves, tree = result_with_attributes(leaves, tree)
        appearances = Appearance.of_each(leaves, with_attributes=not pass_operands)
        hooks = bind_hooks(trace)
        escaped.release(trace, leaves, keep_identity=pass_operands)
        outputs: list[Atom] = []
        layouts: list[Layout] = []
        arguments = set(trace.arguments) if pass_operands else ()
        inputs = {
            storage: var for var, storage in trace.externals.items() if var in arguments or storage.written
        }
        returned: dict[int, Atom] = {}
        for position, leaf in enumerate(leaves):
            if type(leaf) is FloatTracer:
                outputs.append(leaf.atom())
                layouts.append(Layout((), ()))
                leaves[position] = Computed(outputs[-1].type, is_tensor=False)
            elif type(alias := leaf) is Alias:
                if pass_operands and alias.storage in inputs and not alias.steps:
                    returned[position] = inputs[alias.storage]
                else:
                    outputs.append(alias.current())
                    layouts.append(alias.layout)
                    leaves[position] = Computed(outputs[-1].type)
        written = {var: storage for var, storage in trace.externals.items() if storage.written}
        program = close_with_hooks(
            trace, hooks, outputs + escaped.outputs + [storage.value for storage in written.values()], name
        )
    index: dict[Atom, int] = (
        {var: position for position, var in enumerate(program.inputs)} if written or returned else {}
    )
    for position, var in returned.items():
        leaves[position] = Passed(index[var])
    writes = [Write(index[var], storage.tracked) for var, storage in written.items()]
    appearances = {i: x for i, x in appearances.items() if type(leaves[i]) is Computed}
    flags = trace.changed_flags() if pass_operands else ()
    captured = [trace.operand(var) for var in program.inputs[len(trace.arguments) :]]
    layouts += escaped.layouts
    layouts += (storage.layout for storage in written.values())
    strides = tuple(preserved_strides(shape, strides) for shape, strides, _ in layouts)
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
    )
    trace.discard()
    return staged
