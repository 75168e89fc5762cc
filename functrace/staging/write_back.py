"""Carrying out a function's writes to its operands: all of them, or none."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from functrace import torch_internals
from functrace.errors import UnsupportedError
from functrace.ir.origin import located
from functrace.runtime.arrays import is_copy_of_array
from functrace.tracing.interrupts import Uninterrupted
from functrace.tracing.trace import state


class Write(NamedTuple):
    """The function wrote to an operand. `tracked` says whether autograd would have seen that."""

    operand: int
    tracked: bool


def write_back(
    writes: Sequence[Write], operands: Sequence[torch.Tensor], values: Sequence[torch.Tensor]
) -> None:
    check_writes(writes, operands, values)
    # Holding Ctrl-C back takes two system calls, and it cannot cut one plain copy short.
    if len(writes) == 1:
        target, value = operands[writes[0].operand], values[0]
        is_plain = writes[0].tracked or not (target.requires_grad or value.requires_grad)
        if is_plain and state.trace is None and target.shape == value.shape:
            target.copy_(value)
            return
    records = torch.is_grad_enabled()
    copies: tuple[list[tuple[torch.Tensor, torch.Tensor]], ...] = [], []
    for (index, tracked), value in zip(writes, values, strict=True):
        copies[tracked and records].append((operands[index], value))
    with Uninterrupted():
        if copies[False]:
            with torch.set_grad_enabled(False):
                _copy(copies[False])
        _copy(copies[True])


def _copy(pairs: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
    for target, value in pairs:
        (target if target.shape == value.shape else target.resize_(value.shape)).copy_(value)


def check_writes(
    writes: Sequence[Write], operands: Sequence[torch.Tensor], values: Sequence[torch.Tensor]
) -> None:
    """Raise what `copy_` would, before anything is written."""
    records = torch.is_grad_enabled()
    for (index, tracked), value in zip(writes, values, strict=True):
        _check_writable(operands[index], value, tracked and records)


def _check_writable(target: torch.Tensor, value: torch.Tensor, is_seen: bool) -> None:
    if is_copy_of_array(target):
        message = "The function writes to a NumPy array that is read-only, or that torch cannot share."
        raise UnsupportedError(located(message, advice="Pass array.copy()."))
    if state.trace is not None:
        return
    if target.is_inference() and not torch.is_inference_mode_enabled():
        raise RuntimeError(
            located("Inplace update to inference tensor outside InferenceMode is not allowed.")
        )
    if is_seen and target.requires_grad and torch_internals.base_of(target).is_leaf:
        message = "A leaf Variable that requires grad is being used in an in-place operation."
        raise RuntimeError(located(message))
    if is_seen and (target.requires_grad or value.requires_grad) and torch_internals.is_frozen_view(target):
        message = "A view that autograd cannot rewrite the history of is being modified inplace."
        raise RuntimeError(located(message, advice="Pass a clone of it."))
