"""The `.grad` of a program's operands. That of a wrapper's part is the part of the wrapper's own."""

from __future__ import annotations

from typing import Any

import torch

from functrace import torch_internals
from functrace.errors import UnsupportedError
from functrace.ir.origin import located
from functrace.tracing.wrappers.kinds import kind_of
from functrace.tracing.wrappers.links import linked_parts, owner_of, put_together
from functrace.tracing.wrappers.protocol import Kind


def leaf_of(operand: torch.Tensor) -> torch.Tensor:
    """The caller's tensor, which has the `.grad` and the hooks."""
    owner = owner_of(operand)
    return operand if owner is None else owner


def _kind(wrapper: torch.Tensor) -> Kind:
    kind: Any = kind_of(wrapper)
    return kind


def require_alike(wrapper: torch.Tensor, gradient: Any) -> None:
    if type(gradient) is not type(wrapper) or not _kind(wrapper).is_like(wrapper, gradient):
        message = f"functrace cannot trace the .grad of a {type(wrapper).__name__} that is placed unlike it."
        advice = (
            "Clear it first, or redistribute it. A backward pass through jit leaves none that is Partial."
        )
        raise UnsupportedError(located(message, advice=advice))


def grad_of(operand: torch.Tensor) -> torch.Tensor | None:
    if (owner := owner_of(operand)) is None:
        return operand.grad
    with torch_internals.without_torch_function():
        if (gradient := owner.grad) is None:
            return None
        require_alike(owner, gradient)
        return linked_parts(_kind(owner), gradient)[0]


def set_grad(operand: torch.Tensor, gradient: torch.Tensor | None) -> None:
    if (owner := owner_of(operand)) is None:
        operand.grad = gradient
    else:
        kind = _kind(owner)
        owner.grad = None if gradient is None else put_together(kind, kind.parts(owner)[1], [gradient])
