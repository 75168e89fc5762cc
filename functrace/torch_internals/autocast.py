"""Autocast: where it is on, and which operators it has a rule for."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

_C: Any = torch._C
_DEVICE_TYPES = tuple(_C._autocast_supported_devices())
_is_any_enabled, _is_excluded = _C._is_any_autocast_enabled, _C._dispatch_tls_is_dispatch_key_excluded
_MPS, _MAIA = map(_C._parse_dispatch_key, ("AutocastMPS", "AutocastMAIA"))
# Autocast is off where its dispatch key is excluded. So this has the device types for each set of excluded keys.
_ENABLED: dict[int, tuple[str, ...]] = {}


def without_autocast() -> Any:
    return _C._DisableAutocast()


def autocast_enabled() -> bool:
    """For any device. torch's own test leaves out two."""
    return _is_any_enabled() or not (_is_excluded(_MPS) and _is_excluded(_MAIA))


def autocast_dtypes() -> dict[str, torch.dtype]:
    """By device type, where it is on."""
    if not autocast_enabled():
        return {}
    excluded = _C._dispatch_tls_local_exclude_set().raw_repr()
    if excluded not in _ENABLED:
        _ENABLED[excluded] = tuple(filter(torch.is_autocast_enabled, _DEVICE_TYPES))
    return {name: torch.get_autocast_dtype(name) for name in _ENABLED[excluded]}


def caller_autocast_dtypes() -> dict[str, torch.dtype]:
    """From inside a handler, where autocast is always off, what `autocast_dtypes` was for the caller."""
    with _C._RestorePythonTLSSnapshot():
        return autocast_dtypes()


def caller_autocast_dtype(device: torch.device) -> torch.dtype | None:
    return caller_autocast_dtypes().get(device.type)


@contextmanager
def autocasting(dtypes: Iterable[tuple[str, torch.dtype]]) -> Iterator[None]:
    """Turn it on for these device types, also for one that is absent."""
    with ExitStack() as undo:
        for name, dtype in dtypes:
            undo.callback(torch.set_autocast_enabled, name, torch.is_autocast_enabled(name))
            undo.callback(torch.set_autocast_dtype, name, torch.get_autocast_dtype(name))
            torch.set_autocast_enabled(name, True)
            torch.set_autocast_dtype(name, dtype)
        undo.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        yield


def has_autocast_rule(name: str, device_type: str) -> bool:
    """`name` is an overload's, as in "aten::pow.Tensor_Scalar". Without a rule, a call passes through."""
    key = _C._dispatch_key_parse(f"Autocast{_C._dispatch_key_for_device(device_type)}")
    has_kernel = _C._dispatch_has_kernel_for_dispatch_key(name, key)
    return has_kernel and not _C._dispatch_kernel_for_dispatch_key_is_fallthrough(name, key)
