"""Letting torch handle tensors that have no memory, on a kind of device that this machine lacks."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from functrace.errors import BackendError

_C: Any = torch._C
_GUARDS = "_ZN3c104impl26device_guard_impl_registryE"
_SET_REQUIRES_INIT = "_ZN5torch5utils24set_requires_device_initEN3c1010DeviceTypeEb"


def _number(device_type: str) -> int:
    numbers = {name.lower(): kind.value for name, kind in _C._autograd.DeviceType.__members__.items()}
    if device_type not in numbers:
        raise BackendError(f"functrace can only trace for {device_type} where it is present.")
    return numbers[device_type]


@functools.cache
def _symbol(name: str) -> Any:
    """torch exports these from C++, and has no binding for them."""
    try:
        return ctypes.PyDLL(_C.__file__)[name]
    except AttributeError:
        raise BackendError(
            "With this build of torch, functrace can only trace for devices that are present."
        ) from None


@contextmanager
def as_if_initialized(device_type: str) -> Iterator[None]:
    """A factory would start the device's driver before it dispatches."""
    _symbol(_SET_REQUIRES_INIT)(_number(device_type), False)
    try:
        yield
    finally:
        _symbol(_SET_REQUIRES_INIT)(_number(device_type), True)


@contextmanager
def _with_idle_guard(device_type: str) -> Iterator[None]:
    """Indexing makes a tensor's device the current one. The CPU's way of doing that does nothing."""
    guards, number = ctypes.cast(_symbol(_GUARDS), ctypes.POINTER(ctypes.c_void_p)), _number(device_type)
    original, guards[number] = guards[number], guards[_number("cpu")]
    try:
        yield
    finally:
        guards[number] = original


@contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextmanager
def moving_data_by_operator() -> Iterator[None]:
    """On this thread, `torch.tensor(data, device=...)` shows a dispatch mode its transfer."""
    original = _C._only_lift_cpu_tensors()
    _C._set_only_lift_cpu_tensors(True)
    try:
        yield
    finally:
        _C._set_only_lift_cpu_tensors(original)


@contextmanager
def as_if_present(device_type: str) -> Iterator[None]:
    """For all threads, so it is only for a device that none of them can be using."""
    with ExitStack() as undo:
        undo.enter_context(as_if_initialized(device_type))
        undo.enter_context(_with_idle_guard(device_type))
        if device_type == "cuda":  # or `torch.autocast` turns itself off
            undo.enter_context(
                _replaced(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False)
            )
            undo.enter_context(_replaced(torch.cuda, "is_bf16_supported", lambda *_, **__: True))
            undo.enter_context(_replaced(torch.cuda, "current_device", lambda: 0))
            undo.enter_context(_replaced(torch.cuda, "synchronize", lambda device=None: None))
        yield
