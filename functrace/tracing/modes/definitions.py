"""Composite operators in plain torch code, where torch's own definition does not serve a trace.

A definition may return NotImplemented to leave a call to torch's.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from functrace import torch_internals
from functrace.tracing.trace import Trace, current_trace

aten = torch.ops.aten
_NONE, _MEAN = 0, 1  # torch's numbers for the reductions of a loss


def _weight_norm(direction: Tensor, length: Tensor, dim: int = 0) -> Tensor:
    """torch's calls a fused kernel, which would be opaque and whose second derivative lacks a term."""
    return direction * (length / torch.norm_except_dim(direction, 2, dim))


def _ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: list[int],
    target_lengths: list[int],
    blank: int = 0,
    reduction: int = _MEAN,
    zero_infinity: bool = False,
) -> Any:
    """For the mean, torch's copies the lengths into a tensor through raw memory."""
    if reduction != _MEAN:
        return NotImplemented
    losses = torch.ctc_loss(log_probs, targets, input_lengths, target_lengths, blank, _NONE, zero_infinity)
    return (losses / losses.new_tensor(target_lengths).clamp_min(1)).mean()


def _is_pinned_input(trace: Trace, x: Tensor) -> bool:
    storage = trace.alias(x).storage
    if storage.source is None:
        return False
    if trace.parent is not None:
        return _is_pinned_input(trace.parent, storage.source)
    with torch_internals.untraced():
        pinned = storage.source.is_pinned()
    trace.guard_input(storage, "whether an input is pinned", lambda x: x.is_pinned() == pinned)
    return pinned


def _pin_memory(x: Tensor, device: torch.device | None = None) -> Tensor:
    """torch's asks where the tensor's memory is."""
    return x if _is_pinned_input(current_trace(), x) else aten._pin_memory(x)


DEFINITIONS: dict[Any, Callable[..., Any]] = {
    aten._weight_norm.default: _weight_norm,
    aten.ctc_loss.IntList: _ctc_loss,
    aten.pin_memory.default: _pin_memory,
}
