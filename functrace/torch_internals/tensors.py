"""A tensor's storage, its base and its count of writes."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch

_C: Any = torch._C
# (shape, strides, dtype), with plain tuples. It skips the dispatcher, so no mode sees it.
empty_on_cpu = _C._dynamo.guards._empty_strided_cpu
# (tensor, dims, 0, 1 or 2 to divide by nothing, the root of the size or the size, and then one option of its own)
fft_c2c, fft_r2c, fft_c2r = torch._fft_c2c, torch._fft_r2c, torch._fft_c2r
# (info, the name of the function, is_matrix=...) raises the error for what LAPACK has reported.
linalg_check_errors = torch.ops.aten._linalg_check_errors


def swap_contents(a: torch.Tensor, b: torch.Tensor) -> None:
    """Exchange all but their identities, classes and attributes. `swap_tensors` refuses weakly held ones."""
    _C._swap_tensor_impl(a, b)


def is_lazy(tensor: torch.Tensor) -> bool:
    """Whether its memory does not hold its values. Some of autograd's zero gradients have none at all."""
    return tensor.is_neg() or tensor.is_conj() or tensor._is_zerotensor()


# The count of writes that autograd checks.
VERSION_ATTRIBUTE = "_version"
version_of: Callable[[torch.Tensor], int] = operator.attrgetter(VERSION_ATTRIBUTE)


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that autograd takes `tensor` for a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def is_frozen_view(tensor: torch.Tensor) -> bool:
    """Whether it is a view that autograd allows no write to, such as a piece of a `chunk`."""
    kinds = _C._autograd.CreationMeta
    return tensor._base is not None and _C._autograd._get_creation_meta(tensor) != kinds.DEFAULT


def negated_view(tensor: torch.Tensor) -> torch.Tensor:
    return torch._neg_view(tensor)


def as_base(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor`, which has no history, as one that autograd does not take for a view."""
    return tensor if tensor._base is None else tensor.detach()


def unchecked_alias(tensor: torch.Tensor) -> torch.Tensor:
    """The memory and the present history of `tensor`, with a count of writes of its own."""
    return torch.ops.aten._unsafe_view.default(tensor, tensor.shape) if tensor.requires_grad else tensor.data


def version_counter_of(tensor: torch.Tensor) -> torch.Tensor:
    """An empty tensor that shares the count of writes of `tensor`."""
    counter = tensor.detach()
    counter.data = _empty_on(tensor.device)
    return counter


@functools.cache
def _empty_on(device: torch.device) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.empty(0, device=device)


def storage_identity(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def storage_use_count(storage: torch.UntypedStorage) -> int:
    """The references to the storage in C++. It is not in REQUIRED, so callers must allow for an AttributeError."""
    return _C._storage_Use_Count(storage._cdata)


# What makes `isinstance` take a tensor of any class for a Parameter.
PARAMETER_FLAG = "_is_param"
