"""torch's own batching rules, without the checks and pytrees of `torch.vmap`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from functrace.torch_internals.operators import Op

_C: Any = torch._C


def has_batching_rule(op: Op, draws: bool) -> bool:
    """One of torch's, or one from `torch.library.register_vmap`."""
    keys = ("FuncTorchBatched", "FuncTorchVmapMode") if draws else ("FuncTorchBatched",)
    return any(_C._dispatch_has_kernel_for_dispatch_key(op.name(), key) for key in keys)


def run_batched(
    function: Callable[[Sequence[torch.Tensor]], Sequence[torch.Tensor]],
    size: int,
    batched: Sequence[bool],
    operands: Sequence[torch.Tensor],
    randomness: str,
) -> list[torch.Tensor]:
    """The `batched` operands, and all results, have the batch in dimension 0."""
    functorch = _C._functorch
    level = functorch._vmap_increment_nesting(size, randomness)
    try:
        pairs = zip(operands, batched, strict=True)
        results = function([functorch._add_batch_dim(x, 0, level) if flag else x for x, flag in pairs])
        return [functorch._remove_batch_dim(y, level, size, 0) for y in results]
    finally:
        functorch._vmap_decrement_nesting()
