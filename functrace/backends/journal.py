"""What a call has overwritten in its caller's tensors, so that it can put that back if it fails later on."""

from __future__ import annotations

import contextlib
from typing import Any, NamedTuple

import torch


class Entry(NamedTuple):
    tensor: torch.Tensor
    subscript: tuple[Any, ...]
    old: torch.Tensor


def entry_for(tensor: torch.Tensor, subscript: tuple[Any, ...]) -> Entry:
    """The indices are copied, since theirs is memory that later steps reuse."""
    indices = [axis for axis, item in enumerate(subscript) if type(item) is not slice]
    if not indices:
        return Entry(tensor, subscript, tensor[subscript].clone())
    subscript = tuple([item if type(item) is slice else item.clone() for item in subscript])
    return Entry(tensor, subscript, tensor[subscript])


def undo(journal: list[Entry]) -> None:
    """Another Ctrl-C does not stop it."""
    while journal:
        with contextlib.suppress(KeyboardInterrupt):
            tensor, subscript, old = journal[-1]
            tensor[subscript] = old
            journal.pop()


def undo_if_raised(flag: torch.Tensor, journal: list[Entry]) -> None:
    """For the tensors on the device of `flag`, without waiting for that."""
    is_raised = flag != 0
    for tensor, subscript, old in reversed(journal):
        if tensor.device == flag.device:
            tensor[subscript] = torch.where(is_raised, old, tensor[subscript])
