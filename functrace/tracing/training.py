"""What a trace keeps for code that trains as in eager: `.backward()`, `.grad` and an optimizer's step."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from functrace.ir import Atom


class Caller(Protocol):
    """What only `jit` can do for a training step, since it records Python state."""

    def may_defer_read(self) -> bool:
        """Whether `.item()` may give a stand-in. If so, the caller sees to it that none stays behind."""

    def run_unless(self, skips: torch.Tensor, step: Callable[[], Any]) -> Any:
        """`None if skips else step()`, if possible without reading `skips`."""

    def watching_hooks(self) -> AbstractContextManager[None]:
        """Around a backward pass with hooks that the program calls, to refuse those whose work the trace misses."""


@dataclass
class GradSlot:
    """The `.grad` of one tensor."""

    operand: torch.Tensor | None  # the tensor, if it comes from outside the trace
    value: torch.Tensor | None = None
    is_assigned: bool = False
    is_read: bool = False  # as the caller left it
    initial: Atom | None = None  # the input for that, if it was a tensor
    # The hooks that were registered outside, once a backward pass has reached the tensor.
    hooks: tuple[Any, ...] | None = None


@dataclass
class Training:
    caller: Caller | None = None
    reaches_operands: bool = False  # whether the call can read and assign the `.grad` of its operands
    # From the first sign of a training step on. Its numbers change with every call, so a guard would be futile.
    is_on: bool = False
    # By an operand's id, or by the alias of a tensor that the function has made.
    slots: dict[Hashable, GradSlot] = field(default_factory=dict)
    freed: set[Atom] = field(default_factory=set)  # the values whose graph a backward pass has used up
    sparse_use: str | None = None  # a call for which eager would give a sparse gradient
