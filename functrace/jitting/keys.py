"""The parts of the key under which a jitted function keeps a trace."""

from __future__ import annotations

import types
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch

from functrace import torch_internals
from functrace.ir import CPU, Program
from functrace.tracing.supported import check_supported

# (the tree of arguments, the backend, the ambient state, the structure of what is unpacked, *an item for each leaf)
Key = tuple[Any, ...]
_SIMPLE = frozenset({bool, int, str, bytes, type(None), torch.dtype, torch.device, torch.Size})
# The items of `metadata`, in words.
METADATA = ("shape", "strides", "dtype", "device", "requires_grad", "layout", "class")


class Identity:
    """A key for one object, which it keeps alive only if that takes no weak references."""

    __slots__ = ("_id", "get")

    def __init__(self, value: Any) -> None:
        self._id = id(value)
        self.get: Callable[[], Any] = weakref.ref(value) if type(value).__weakrefoffset__ else lambda: value

    def __hash__(self) -> int:
        return self._id

    def __eq__(self, other: object) -> bool:
        return type(other) is Identity and other._id == self._id and other.get() is self.get()


def static_key(value: Any) -> Any:
    """Equal only for values that no function could tell apart, as far as their own `==` can be trusted."""
    kind = type(value)
    if kind in _SIMPLE:
        return kind, value
    if kind is range or issubclass(kind, float | complex | np.generic):
        return kind, repr(value)
    if kind is slice:
        return kind, *map(static_key, (value.start, value.stop, value.step))
    if kind is frozenset or kind is tuple:
        return kind, *map(static_key, value)
    if kind is types.MethodType:
        return kind, Identity(value.__func__), Identity(value.__self__)
    # Equal programs may have captured different tensors.
    if kind.__eq__ is object.__eq__ or issubclass(kind, torch.Tensor | Program):
        return Identity(value)
    try:
        hash(value)
    except TypeError:
        return Identity(value)
    return kind, value


def weakly_held(key: Any) -> list[Any]:
    """The objects in a key that it does not keep alive."""
    if type(key) is tuple:
        return [value for part in key for value in weakly_held(part)]
    return [key.get()] if type(key) is Identity and isinstance(key.get, weakref.ref) else []


def is_float(leaf: Any) -> bool:
    return isinstance(leaf, float | np.floating)


def float_operand(value: Any) -> torch.Tensor:
    return torch.scalar_tensor(value, dtype=torch.float64, device=CPU)


def metadata(tensor: torch.Tensor) -> tuple[Any, ...]:
    try:
        return (
            tensor.shape,
            tensor.stride(),
            tensor.dtype,
            tensor.device,
            tensor.requires_grad,
            tensor.layout,
            type(tensor),
        )
    except RuntimeError:
        check_supported(tensor)
        raise


def ambient_state() -> Hashable:
    autocast = torch_internals.autocast_enabled() and tuple(torch_internals.autocast_dtypes().items())
    grad_mode = torch.is_grad_enabled() or (torch.is_inference_mode_enabled(),)
    gpu = torch.cuda.is_initialized() and torch.cuda.current_device()  # which a bare "cuda" stands for
    return grad_mode, torch.get_default_dtype(), autocast, torch_internals.default_device(), gpu
