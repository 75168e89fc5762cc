"""The steps from a storage's value to a view of it, and back again when the view is written.

Those with an `of_tensor` can also take the view of a real tensor.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch

from functrace import primitives as p
from functrace.errors import UnsupportedError
from functrace.ir import Atom, Shape
from functrace.ir.origin import located
from functrace.ir.substitution import settled


class Step(Protocol):
    def apply(self, parent: Atom) -> Atom:
        """The view's value."""

    def update(self, parent: Atom, new: Atom) -> Atom:
        """The parent's value once the view holds `new`."""


class Reshape(NamedTuple):
    shape: Shape

    def apply(self, parent: Atom) -> Atom:
        return p.reshape(parent, self.shape)

    def update(self, parent: Atom, new: Atom) -> Atom:
        return p.reshape(new, parent.shape)

    def of_tensor(self, parent: torch.Tensor) -> torch.Tensor:
        return parent.reshape(settled(self.shape))


class Permute(NamedTuple):
    order: Shape

    def apply(self, parent: Atom) -> Atom:
        return p.permute(parent, self.order)

    def update(self, parent: Atom, new: Atom) -> Atom:
        return p.permute(new, p.inverse_order(self.order))

    def of_tensor(self, parent: torch.Tensor) -> torch.Tensor:
        return parent.permute(self.order)


class Slice(NamedTuple):
    axis: int
    start: int
    size: int
    step: int = 1

    def apply(self, parent: Atom) -> Atom:
        return p.slice(parent, *self)

    def update(self, parent: Atom, new: Atom) -> Atom:
        return p.update_slice(parent, new, self.axis, self.start, self.step)

    def of_tensor(self, parent: torch.Tensor) -> torch.Tensor:
        axis, start, size, step = settled(self)
        return torch.ops.aten.slice(parent, axis, start, start + size * step, step)


class Lookup(NamedTuple):
    """A position along `axis`, known only at run time. The view's layout is that of position 0."""

    axis: int
    position: Atom
    length: int | None = None  # of a slice that starts there; without one, the axis is dropped

    def _positions(self) -> Atom:
        if self.length is None:
            return self.position
        return p.iota((self.length,), 0, self.position.device) + p.broadcast_to(self.position, (self.length,))

    def apply(self, parent: Atom) -> Atom:
        rows = p.gather(p.move_axis(parent, self.axis, 0), self._positions())
        return rows if self.length is None else p.move_axis(rows, 0, self.axis)

    def update(self, parent: Atom, new: Atom) -> Atom:
        rows = new if self.length is None else p.move_axis(new, self.axis, 0)
        return p.move_axis(
            p.scatter(p.move_axis(parent, self.axis, 0), rows, self._positions()), 0, self.axis
        )


class Detach(NamedTuple):
    """`detach()`, or with `reverse_only` a view made under `torch.no_grad()`."""

    reverse_only: bool = False

    def apply(self, parent: Atom) -> Atom:
        return p.stop_gradient(parent, self.reverse_only)

    def update(self, parent: Atom, new: Atom) -> Atom:
        return p.reroute(new, parent, self.reverse_only)

    def of_tensor(self, parent: torch.Tensor) -> torch.Tensor:
        if not self.reverse_only:
            return parent.detach()
        with torch.no_grad():
            return parent.view_as(parent)


class Select(NamedTuple):
    """Any view that picks elements by position alone, such as `expand`, `diagonal` or `unfold`.

    A write finds its way back by applying `view` to the positions themselves.
    """

    view: Callable[[Atom], Atom]
    repeats: bool = True  # whether it may pick an element more than once
    # Its own operator, where that is not `as_strided`: the two differ in the gradient of a parent that repeats.
    operator: Callable[[torch.Tensor], torch.Tensor] | None = None
    window: tuple[Shape, Shape, int] | None = None  # its shape, its strides, and its offset from its parent

    def apply(self, parent: Atom) -> Atom:
        return self.view(parent)

    def update(self, parent: Atom, new: Atom) -> Atom:
        flat = (parent.type.numel,)
        positions = self.view(p.reshape(p.iota(flat, 0, parent.device), parent.shape))
        return p.reshape(p.scatter(p.reshape(parent, flat), new, positions), parent.shape)

    def of_tensor(self, parent: torch.Tensor) -> torch.Tensor:
        if self.operator:
            return self.operator(parent)
        assert self.window is not None, "Trace.view places each Select"
        shape, strides, offset = settled(self.window)
        return parent.as_strided(shape, strides, parent.storage_offset() + offset)


class Reinterpret(NamedTuple):
    """A view that changes values, such as `conj`, given as a function and its way back."""

    forward: Callable[[Atom], Atom]
    backward: Callable[[Atom], Atom]
    of_tensor: Callable[[torch.Tensor], torch.Tensor]

    def apply(self, parent: Atom) -> Atom:
        return self.forward(parent)

    def update(self, parent: Atom, new: Atom) -> Atom:
        return self.backward(new)


def steps_for_writing(steps: tuple[Step, ...]) -> tuple[Step, ...]:
    """`steps`, with a view that repeats elements and all those after it as a single `Select`.

    Taken one at a time, the repeats that a write leaves alone would put their old values back.
    """
    first = next((i for i, step in enumerate(steps) if isinstance(step, Select) and step.repeats), len(steps))
    moves = [step for step in steps[first:] if not isinstance(step, Detach)]
    if len(moves) < 2:
        return steps
    if not all(isinstance(step, Reshape | Permute | Slice | Lookup | Select) for step in moves):
        message = "functrace cannot write through a reinterpreting view of a view that repeats elements."
        raise UnsupportedError(located(message, advice="Reinterpret first, or write to the original tensor."))

    def view(value: Atom) -> Atom:
        for step in moves:
            value = step.apply(value)
        return value

    return (*steps[:first], Select(view), *(step for step in steps[first:] if isinstance(step, Detach)))
