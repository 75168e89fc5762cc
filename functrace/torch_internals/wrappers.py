"""Tensor subclasses that hold their elements in other tensors."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from functrace.torch_internals.dispatch import untraced, with_autograd

_C: Any = torch._C


def is_wrapper_class(cls: type) -> bool:
    """Whether it has the protocol by which torch.compile takes a subclass apart."""
    return (
        issubclass(cls, torch.Tensor)
        and hasattr(cls, "__tensor_flatten__")
        and hasattr(cls, "__tensor_unflatten__")
    )


@contextmanager
def outside_traces() -> Iterator[None]:
    """Torch calls run for real and autograd records them. A subclass does not get them."""
    with untraced(), torch.inference_mode(False), with_autograd(), torch.enable_grad():
        yield


def counting_writes_with(wrapper: torch.Tensor, part: torch.Tensor) -> torch.Tensor:
    """The memory of `part`, with the count of writes of `wrapper`. A write to a wrapper counts for no part."""
    if wrapper.is_inference() or part.is_inference() or wrapper.device != part.device:
        return part.detach()
    with _C._DisableTorchDispatch(), _C.DisableTorchFunction():
        alias = wrapper.detach()
        alias.data = part
    return alias


def identity_of(tensor: torch.Tensor) -> int:
    """It changes when `swap_tensors` gives the object other contents."""
    return tensor._cdata


def run_first(node: Any) -> None:
    """Autograd is to run `node` as soon as it can, as it does the one that accumulates a leaf's gradient."""
    node._set_sequence_nr(2**64 - 1)


def has_fake_mode() -> bool:
    return _C._get_dispatch_mode(_C._TorchDispatchModeKey.FAKE) is not None


def is_implicit_composite(op: Any) -> bool:
    """Whether eager takes it apart before any subclass sees it."""
    key = _C.DispatchKey.CompositeImplicitAutograd
    return op.namespace != "prim" and _C._dispatch_has_kernel_for_dispatch_key(op.name(), key)
