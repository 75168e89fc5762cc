"""`jit` of a module whose blocks were given to `fully_shard`.

Their hooks gather and free parameters, which no trace can do. So `jit` moves inside them, to each block's `forward`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from functrace.errors import UnsupportedError
from functrace.ir.origin import located
from functrace.jitting.function import Jitted
from functrace.torch_internals import distributed


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The innermost sharded modules below `module`."""
    for child in module.children():
        inner = list(_blocks(child))
        yield from inner or [child] * (distributed.fsdp_state(child) is not None)


def jit_blocks(module: nn.Module, compile_part: Callable[[Any], Any]) -> bool:
    """Returns whether there are any. They change in place, since a checkpoint calls them again after the root."""
    blocks = list(_blocks(module))
    for block in blocks:
        if not isinstance(block.forward, Jitted):
            block.forward = compile_part(block.forward)
    return bool(blocks)


def share_sharding(module: nn.Module, twin: nn.Module) -> None:
    """FSDP2 finds a module's state by its identity."""
    if (state := distributed.fsdp_state(module)) is None:
        return
    if distributed.is_fsdp_group(state):
        message = (
            "functrace cannot transform one of a list of modules that were given to fully_shard together."
        )
        advice = "Transform them first, as in fully_shard([functrace.jit(a), functrace.jit(b)]), or jit their parent."
        raise UnsupportedError(located(message, advice=advice))
    distributed.set_fsdp_state(twin, state)
