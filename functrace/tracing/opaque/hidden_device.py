"""Autograd's engine needs a device's streams. So where one is absent, the engine is shown "meta" instead."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import optree
import torch

from functrace.ir.types import is_absent
from functrace.tracing.tracer import Tracer, type_of

_META = torch.device("meta")


def shown(value: Any, requires_grad: bool = False) -> Any:
    if isinstance(value, Tracer) and is_absent(type_of(value).device):
        return Tracer.over(value._alias, requires_grad, device=_META)
    return value


class HidingDevice:
    """A dispatch mode that gives `mode` each call as it would be on `device`."""

    def __init__(self, mode: Any, device: torch.device) -> None:
        self._mode, self._device = mode, device

    def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        originals: dict[int, Tracer] = {}

        def revealed(value: Any) -> Any:
            if isinstance(value, Tracer):
                twin = Tracer.over(value._alias, value.requires_grad)
                originals[id(twin)] = value
                return twin
            return self._device if isinstance(value, torch.device) and value == _META else value

        def hidden(value: Any) -> Any:
            original = originals.get(id(value))
            if original is not None and original._alias is not value._alias:  # its metadata was changed
                original.rebind(shown(value))
            return shown(value) if original is None else original

        call: Any = optree.tree_map(revealed, (tuple(args), kwargs or {}))  # type: ignore[arg-type]
        return optree.tree_map(hidden, self._mode.__torch_dispatch__(op, types, *call))
