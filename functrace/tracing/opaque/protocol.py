"""What an opaque operator asks of torch.autograd. Answering takes a trace of its own, so a trace is given this."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, Protocol

from functrace.transforms.flags import Flags
from functrace.transforms.opaque import Formula


class Formulas(Protocol):
    """`operator` is a `TorchOperator`, and `active` marks its differentiated operands."""

    def differentiable(self, operator: Any, active: Flags) -> Flags:
        """Which results have a derivative."""

    def formula(self, operator: Any, active: Flags, present: Flags) -> Formula:
        """The gradients of the active operands, from cotangents of the `present` results."""

    def revision(self, operator: Any, active: Flags) -> Hashable:
        """Changes when a derivative that is written in Python does."""
