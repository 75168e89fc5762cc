"""Tensors that are kept in case a backward pass is to be differentiated, and that may be written meanwhile."""

from __future__ import annotations

import torch

from functrace import torch_internals
from functrace.ir.origin import located


class Watch:
    """Tells whether a tensor has been written since, without keeping its memory or its history alive."""

    __slots__ = ("_counter", "_version")

    def __init__(self, tensor: torch.Tensor) -> None:
        self._counter = torch_internals.version_counter_of(tensor)
        self._version = torch_internals.version_of(tensor)

    def is_unchanged(self) -> bool:
        return torch_internals.version_of(self._counter) == self._version


def overwritten(tensor: torch.Tensor) -> RuntimeError:
    message = (
        f"A backward pass with create_graph=True needs an input of shape {tuple(tensor.shape)}, "
        "which has been modified by an inplace operation since the forward pass."
    )
    return RuntimeError(located(message, advice="Pass a clone of it, or write out of place."))
