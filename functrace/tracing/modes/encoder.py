"""`nn.TransformerEncoder` in inference with a padding mask.

Eager packs the batch into a nested tensor, and unpacks it with zeros at the padded positions. A trace takes the
ordinary path, and then writes those zeros.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


class _WithoutNorm:
    norm = None

    def __init__(self, encoder: nn.TransformerEncoder) -> None:
        self._encoder = encoder

    def __getattr__(self, name: str) -> Any:
        return getattr(self._encoder, name)


def _may_pack(encoder: nn.TransformerEncoder, src: Tensor) -> bool:
    first = encoder.layers[0]
    if first.training or src.ndim != 3 or not getattr(encoder, "use_nested_tensor", False):
        return False
    if not torch.backends.mha.get_fastpath_enabled() or torch.is_autocast_enabled():
        return False
    return not (torch.is_grad_enabled() and any(x.requires_grad for x in (src, *first.parameters())))


def patch_encoder(applies: Callable[[], bool]) -> Callable[[], None]:
    """Returns the undo."""
    owner: Any = nn.TransformerEncoder
    original = owner.forward

    @functools.wraps(original)
    def forward(
        self: Any, src: Tensor, mask: Any = None, src_key_padding_mask: Any = None, is_causal: Any = None
    ) -> Tensor:
        if mask is not None or src_key_padding_mask is None or not (applies() and _may_pack(self, src)):
            return original(self, src, mask, src_key_padding_mask, is_causal)
        padded = src_key_padding_mask != 0
        dropped = padded & (padded[:, :-1] <= padded[:, 1:]).all()  # only if every row is padded at its end
        if src_key_padding_mask.is_floating_point():
            src_key_padding_mask = src_key_padding_mask.masked_fill(dropped, -torch.inf)
        output = original(_WithoutNorm(self), src, None, src_key_padding_mask, is_causal)
        output = output.masked_fill(dropped[..., None], 0)
        return output if self.norm is None else self.norm(output)

    owner.forward = forward
    return lambda: setattr(owner, "forward", original)
