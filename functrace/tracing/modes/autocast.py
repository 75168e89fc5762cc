"""How far autocast reaches into an operator.

An operator's rule casts its arguments and turns autocast off for all that it calls. Without a rule, autocast
stays on, and applies to the operators inside. A handler gets the call after the rule has run.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from functrace import torch_internals
from functrace.torch_internals import Op
from functrace.tracing.tracer import type_of


def autocast_inside(op: Op, args: Sequence[Any]) -> dict[str, torch.dtype]:
    """In the handler of `op`: the dtype that autocast has inside it, by device type."""
    dtypes = torch_internals.caller_autocast_dtypes()
    if not dtypes:
        return dtypes
    # A rule runs only if one of the tensors is on its device.
    ruled = {
        kind for kind in _device_types(args) & {*dtypes} if torch_internals.has_autocast_rule(op.name(), kind)
    }
    return {kind: dtype for kind, dtype in dtypes.items() if kind not in ruled}


def casts_inside(op: Op, args: Sequence[Any], inner: Sequence[str]) -> bool:
    """Whether autocast would apply to any of the ATen operators `inner`, which `op` calls."""
    kinds = _device_types(args) & {*autocast_inside(op, args)}
    return any(torch_internals.has_autocast_rule(f"aten::{name}", kind) for name in inner for kind in kinds)


def limit_autocast(inside: dict[str, torch.dtype]) -> None:
    """Under `redispatching_to`, which restores the caller's autocast, leave only `autocast_inside` on."""
    for kind in torch_internals.autocast_dtypes().keys() - inside.keys():
        torch.set_autocast_enabled(kind, False)


def _device_types(args: Sequence[Any]) -> set[str]:
    items = (x for arg in args for x in (arg if type(arg) is list else [arg]))
    return {type_of(x).device.type for x in items if isinstance(x, torch.Tensor)}
