"""The `.grad` of a call's operands: operands where the function reads it, and results where it assigns it."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from functrace import torch_internals
from functrace.ir import Atom
from functrace.ir.types import INEXACT
from functrace.tracing.subclasses import have_attributes
from functrace.tracing.survivors import alive
from functrace.tracing.trace import Trace
from functrace.tracing.tracer import Tracer
from functrace.tracing.wrappers.gradients import grad_of, leaf_of, set_grad

_is_leaf = operator.attrgetter("is_leaf")


class WithGradients(NamedTuple):
    result: Any
    assigned: list[torch.Tensor | None]  # to operands
    of_own: list[tuple[torch.Tensor, torch.Tensor]]  # of the tensors that the function has made


class _Owner(NamedTuple):
    """An operand whose `.grad` the function uses."""

    inputs: list[Atom]  # several, if it is both passed and captured
    initial: Atom | None
    is_read: bool
    is_assigned: bool
    is_replaced: bool  # by a tensor
    hooks: tuple[Any, ...] | None


def _metadata(tensor: torch.Tensor) -> tuple[Any, ...]:
    strides = tensor.layout is torch.strided and tensor.stride()
    return tensor.shape, strides, tensor.dtype, tensor.device, tensor.requires_grad, type(tensor)


class Gradients:
    """Made as the function returns. `place` completes it, once the program has its inputs."""

    def __init__(self, trace: Trace) -> None:
        slots = [slot for slot in trace.training.slots.values() if slot.operand is not None]
        inputs: dict[int, list[Atom]] = {}
        for var, storage in trace.externals.items():
            inputs.setdefault(id(storage.source), []).append(var)
        self._owners = [
            _Owner(inputs[id(x.operand)], x.initial, x.is_read, x.is_assigned, x.value is not None, x.hooks)
            for x in slots
        ]
        self._initial = [trace.sources[x.initial] for x in slots if x.initial is not None]

    @property
    def inputs(self) -> list[Atom]:
        """Those that the program must have, used or not."""
        return [var for owner in self._owners for var in owner.inputs]

    def place(self, index: dict[Atom, int]) -> None:
        owners, initial, self._owners, self._initial = self._owners, self._initial, [], []
        self._metadata, self._match = list(map(_metadata, initial)), torch_internals.tensor_guard(initial)
        first = [index[owner.inputs[0]] for owner in owners]
        self._all = first
        self._twins = [(index[x.inputs[0]], index[var]) for x in owners for var in x.inputs[1:]]
        self._read = [i for i, x in zip(first, owners, strict=True) if x.is_read]
        self._are_set = [x.initial is not None for x in owners if x.is_read]
        self._assigned = [i for i, x in zip(first, owners, strict=True) if x.is_assigned]
        self._leaves = [i for i, x in zip(first, owners, strict=True) if x.hooks is not None]
        self._hooks = [table for x in owners for table in x.hooks or ()]
        self._doomed = [
            i
            for i, x in zip(first, owners, strict=True)
            if x.is_assigned and x.is_replaced and x.initial not in index
        ]
        # The position of each gradient that is an operand, with that of its tensor.
        self.operands = {index[x.initial]: index[x.inputs[0]] for x in owners if x.initial in index}

    def supply(self, operands: list[torch.Tensor]) -> bool:
        """Put this call's gradients among `operands`, unless they or their tensors are unlike those of the trace."""
        leaves = [leaf_of(operands[index]) for index in self._leaves]
        hooks = itertools.chain.from_iterable(map(torch_internals.leaf_hooks, leaves))
        if (
            not (all(map(_is_leaf, leaves)) and all(map(operator.is_, hooks, self._hooks)))
            or len({id(leaf_of(operands[index])) for index in self._all}) < len(self._all)
            or any(operands[a] is not operands[b] for a, b in self._twins)
        ):
            return False
        gradients = [grad_of(operands[index]) for index in self._read]
        given = [x for x in gradients if x is not None]
        if [x is not None for x in gradients] != self._are_set or have_attributes(given):
            return False
        if given and not (self._match(*given) or list(map(_metadata, given)) == self._metadata):
            return False
        for index, owner in self.operands.items():
            operands[index] = grad_of(operands[owner])  # type: ignore[assignment]
        return True

    def release(self, operands: Sequence[torch.Tensor]) -> None:
        """Before the run, drop the gradients that it replaces unseen. Eager's `zero_grad` frees that memory too."""
        for index in self._doomed:
            set_grad(operands[index], None)

    def assign(self, operands: Sequence[torch.Tensor], outcome: WithGradients) -> Any:
        """Returns the function's own result."""
        for index, gradient in zip(self._assigned, outcome.assigned, strict=True):
            set_grad(operands[index], gradient)
        for leaf, gradient in outcome.of_own:
            leaf.grad = gradient
        return outcome.result


def take_gradients(trace: Trace, result: Any) -> tuple[Any, Gradients | None]:
    """The function's result, in a `WithGradients` if it has used any. The trace lets go of them."""
    slots = trace.training.slots
    if not (slots and trace.training.reaches_operands):
        slots.clear()
        return result, None
    assigned = [slot.value for slot in slots.values() if slot.operand is not None and slot.is_assigned]
    found = ((x, slots.get(x._alias)) for x in alive(trace))
    new: list[Any] = [(x, slot.value) for x, slot in found if slot and slot.value is not None]
    gradients = Gradients(trace)
    slots.clear()
    return WithGradients(result, assigned, new), gradients


def detach_freed(trace: Trace, leaves: list[Any]) -> list[int]:
    """Detach the results that depend on a graph which `backward` has freed. Returns their positions.

    With no history to keep, the call can update its parameters in place.
    """
    freed = trace.training.freed
    made = {
        position: x._alias.current()
        for position, x in enumerate(leaves if freed else ())
        if isinstance(x, Tracer) and x.requires_grad and x._alias.storage.source is None
    }
    for equation in trace.builder.equations if made else ():
        if not freed.isdisjoint(equation.differentiable_operands):
            freed.update(y for y in equation.outputs if y.dtype in INEXACT)
    positions = [position for position, value in made.items() if value in freed]
    originals = {position: leaves[position] for position in positions}
    detached = {id(x): x.detach() for x in originals.values()}
    for position, x in originals.items():
        leaves[position] = detached[id(x)]
    return positions
