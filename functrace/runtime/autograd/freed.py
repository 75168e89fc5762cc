"""The history of a result that the function itself has called `backward` on."""

from __future__ import annotations

from typing import Any

import torch

from functrace import torch_internals


class _Freed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, hidden: list[torch.Tensor]) -> torch.Tensor:
        """A tensor that came in as an argument would go out as a view."""
        return hidden[0].detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> None:
        raise RuntimeError(
            "Trying to backward through the graph a second time: the traced function has freed it. "
            "Pass retain_graph=True to its backward()."
        )


def with_freed_graph(value: torch.Tensor) -> torch.Tensor:
    """As in eager, it requires grad, and a backward pass through it raises."""
    return torch_internals.direct_apply(_Freed)(torch.empty((), device="cpu", requires_grad=True), [value])
