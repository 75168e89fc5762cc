"""Results that share memory with an operand or with each other.

A program's outputs share memory with nothing. So such a result leaves the program as the tensor that it is a
view of, and the view is taken again outside.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from functrace import primitives as p
from functrace import torch_internals
from functrace.ir import Atom
from functrace.ir.program import live_equations
from functrace.ir.strides import is_dense
from functrace.ir.substitution import is_symbolic, settled
from functrace.tracing.aliasing.steps import Detach, Lookup, Permute, Reshape, Select, Slice, Step
from functrace.tracing.trace import Trace
from functrace.tracing.tracer import Alias, Layout, Storage

Tensors = Sequence[torch.Tensor]
# (the parent, the program's outputs) -> the view
_Take = Callable[[torch.Tensor, Tensors], torch.Tensor]


class Shared(NamedTuple):
    """A leaf of the result that is one of the tensors of its `Views`."""

    number: int


class _Operand(NamedTuple):
    position: int


class _Output(NamedTuple):
    position: int
    with_gaps: Layout | None = None  # eager's, where that is not dense as a program's outputs are

    def of(self, outputs: Tensors) -> torch.Tensor:
        tensor, layout = outputs[self.position], settled(self.with_gaps)
        if layout is None or tensor.stride() == layout.strides:
            return tensor
        return tensor.new_empty_strided(layout.shape, layout.strides).copy_(tensor)


class _View(NamedTuple):
    parent: int
    takes: tuple[_Take, ...]
    # If other outputs depend on it, it is an output too, so that autograd has a place to put it.
    output: int | None = None


class Views:
    """The tensors that a call's shared results are made from, each after its parent, and those results."""

    def __init__(self) -> None:
        self._tensors: list[_Operand | _Output | _View] = []
        self.inputs: dict[Atom, int] = {}  # the number of each that is an operand
        self.operands: set[int] = set()
        self.stand_ins: dict[int, int] = {}  # output -> number

    def __bool__(self) -> bool:
        return bool(self._tensors)

    def place_inputs(self, positions: dict[Atom, int]) -> None:
        for var, number in self.inputs.items():
            self._tensors[number] = _Operand(positions[var])
            self.operands.add(positions[var])

    def take(self, operands: Tensors, outputs: Tensors) -> list[torch.Tensor]:
        taken: list[torch.Tensor] = []
        for tensor in self._tensors:
            if not isinstance(tensor, _View):
                taken.append(tensor.of(outputs) if isinstance(tensor, _Output) else operands[tensor.position])
            elif tensor.output is not None and outputs[tensor.output].requires_grad:
                taken.append(outputs[tensor.output])
            else:
                taken.append(_view_of(taken[tensor.parent], tensor, outputs))
        return taken

    def stand_in(self, number: int, operands: Tensors, outputs: Tensors) -> torch.Tensor:
        """One tensor, once autograd has the outputs that it comes from."""
        tensor = self._tensors[number]
        if not isinstance(tensor, _View):
            return tensor.of(outputs) if isinstance(tensor, _Output) else operands[tensor.position]
        parent = self._tensors[tensor.parent]
        if isinstance(parent, _View) and parent.output is not None:
            return _view_of(outputs[parent.output], tensor, outputs)
        return _view_of(self.stand_in(tensor.parent, operands, outputs), tensor, outputs)

    @staticmethod
    def choose(trace: Trace, leaves: list[Any], tracked: set[Alias]) -> dict[int, Alias]:
        """Those of the distinct `leaves` that must share memory, also among their own elements, by position.

        The `tracked` require grad.
        """
        tensors = {
            i: x for i, x in enumerate(leaves) if type(x) is Alias and can_share(trace, x, x in tracked)
        }
        chosen = {}
        for storage, group in _by_storage(tensors).items():
            aliases = list(group.values())
            repeats = not all(_is_distinct(alias.layout) for alias in aliases)
            if (
                storage.source is not None
                or repeats
                or (len(group) > 1 and _overlap(storage.layout, aliases))
            ):
                chosen.update(group)
        return chosen

    def describe(
        self,
        trace: Trace,
        leaves: list[Any],
        chosen: dict[int, Alias],
        tracked: set[Alias],
        others: Sequence[Atom],
        output: Callable[[Atom, Layout], int],
    ) -> None:
        """Replace the `chosen` leaves by `Shared`. The program gives `others`, and `output` adds to them."""
        groups = _by_storage(chosen)
        roots = [*others, *(storage.value for storage in groups)]
        live = live_equations(trace.builder.equations, roots) if tracked.intersection(chosen.values()) else ()
        differentiated = {operand for equation in live for operand in equation.differentiable_operands}
        for storage, group in groups.items():
            members = sorted(group.items(), key=lambda item: len(item[1].steps))
            if storage.source is not None:
                self.inputs[trace.input_of(storage)] = len(self._tensors)
                self._tensors.append(_Operand(-1))
            else:
                is_detached = all(_has(Detach, alias.steps) for alias in group.values())
                value = p.stop_gradient(storage.value) if is_detached else storage.value
                with_gaps = None if is_dense(*storage.layout[:2]) else storage.layout
                index = output(value, storage.layout)
                if with_gaps:  # the views that stand in for outputs must all be of one copy
                    self.stand_ins[index] = len(self._tensors)
                self._tensors.append(_Output(index, with_gaps))
            base = len(self._tensors) - 1
            # By the identities of their steps, which a view inherits from the tensor that it was taken of.
            known: dict[tuple[int, ...], tuple[int, Layout]] = {(): (base, storage.layout)}
            is_base_free = True
            for position, alias in members:
                if not alias.steps and is_base_free:
                    leaves[position], is_base_free = Shared(base), False
                    continue
                path = tuple(map(id, alias.steps))
                # A write makes each view that exists then a view of the base itself.
                longest = len(path) if alias.first_version == storage.version else 0
                depth = next(n for n in range(longest, -1, -1) if path[:n] in known)
                parent, layout = known[path[:depth]]
                view = _View(parent, _takes(layout, alias.steps[depth:], alias.layout, output))
                number = len(self._tensors)
                is_settled = alias.version == storage.version and (
                    storage.source is None or not storage.written
                )
                if alias in tracked and not alias.leaf and is_settled and alias.value in differentiated:
                    index = output(alias.value, alias.layout)
                    view, self.stand_ins[index] = view._replace(output=index), number
                if not alias.leaf and (storage.source is None or not storage.written):
                    known.setdefault(path, (number, alias.layout))
                self._tensors.append(view)
                leaves[position] = Shared(number)


def can_share(trace: Trace, alias: Alias, requires_grad: bool) -> bool:
    """Whether a view of a real tensor can be what `alias` is in eager."""
    storage, steps = alias.storage, alias.steps
    if requires_grad and not alias.leaf and (_has(Detach, steps) or storage in trace.made_leaves):
        return False  # its history is not its base's
    if steps and alias.value in trace.hooks.registered:
        return False
    source = storage.source
    if source is None:
        return _is_distinct(storage.layout)
    if trace.input_of(storage).shape != storage.layout.shape:
        return not steps  # it has been resized
    if storage.written or trace.is_argument(storage) or isinstance(source, torch.nn.Parameter):
        return True
    # The function may have made it from a NumPy array of its own, and then each call must give a new one.
    with torch_internals.without_torch_function():
        return source.untyped_storage().resizable()


def _by_storage(aliases: dict[int, Alias]) -> dict[Storage, dict[int, Alias]]:
    groups: dict[Storage, dict[int, Alias]] = {}
    for position, alias in aliases.items():
        groups.setdefault(alias.storage, {})[position] = alias
    return groups


def _has(kind: type, steps: Sequence[Step]) -> bool:
    return any(isinstance(step, kind) for step in steps)


def _is_strided(steps: Sequence[Step]) -> bool:
    return all(isinstance(step, Reshape | Permute | Slice | Select | Detach) for step in steps)


def _is_distinct(layout: Layout) -> bool:
    """Whether no two elements can have one address."""
    reach = 0
    for stride, size in sorted(zip(layout.strides, layout.shape, strict=True)):
        if size > 1 and stride <= reach:
            return False
        reach += stride * (size - 1)
    return True


def _overlap(whole: Layout, aliases: Sequence[Alias]) -> bool:
    """Whether a write to one could show in another. The pieces of a `chunk` are better off apart."""
    if not all(alias.steps and _is_strided(alias.steps) for alias in aliases):
        return True
    if is_symbolic([whole, *(alias.layout for alias in aliases)]):
        return True
    extent = 1 + sum(stride * (size - 1) for size, stride in zip(*whole[:2], strict=True) if size)
    is_taken = np.zeros(extent, dtype=bool)
    for alias in aliases:
        shape, strides, offset = alias.layout
        window = np.lib.stride_tricks.as_strided(is_taken[offset - whole.offset :], shape, strides)
        if window.any():
            return True
        window[...] = True
    return False


def _takes(
    parent: Layout, steps: Sequence[Step], layout: Layout, output: Callable[[Atom, Layout], int]
) -> tuple[_Take, ...]:
    # One call is quicker than several, but where a parent repeats elements, its gradient would be spread over them.
    # And the gradient of an empty window has no history.
    if _is_strided(steps) and _is_distinct(parent) and (all(layout.shape) or not steps):
        detaches = [step for step in steps if isinstance(step, Detach)]
        window = functools.partial(_window, layout.shape, layout.strides, layout.offset - parent.offset)
        is_moved = len(detaches) < len(steps) or not steps
        return *[window] * is_moved, *(_by(step.of_tensor) for step in detaches)
    return tuple(
        functools.partial(_select, step.axis, step.length, output(step.position, Layout((), ())))
        if isinstance(step, Lookup)
        else _by(step.of_tensor)  # type: ignore[attr-defined]
        for step in steps
    )


def _by(function: Callable[[torch.Tensor], torch.Tensor]) -> _Take:
    return lambda parent, _: function(parent)


def _window(shape: Any, strides: Any, offset: int, parent: torch.Tensor, _: Tensors) -> torch.Tensor:
    shape, strides, offset = settled((shape, strides, offset))
    return parent.as_strided(shape, strides, parent.storage_offset() + offset)


def _select(
    axis: int, length: int | None, position: int, parent: torch.Tensor, outputs: Tensors
) -> torch.Tensor:
    start = int(outputs[position])
    return parent.select(axis, start) if length is None else parent.narrow(axis, start, settled(length))


def _view_of(parent: torch.Tensor, view: _View, outputs: Tensors) -> torch.Tensor:
    for take in view.takes:
        parent = take(parent, outputs)
    return parent
