"""NumPy arrays as operands."""

from __future__ import annotations

import contextlib

import numpy as np
import torch

from functrace import torch_internals
from functrace.errors import UnsupportedError
from functrace.ir.origin import located
from functrace.tracing.trace import state

_SHARES_WITH_ARRAY = "_functrace_shares_with_array"


def from_numpy(array: np.ndarray) -> torch.Tensor:
    if hasattr(array, "mask"):
        message = "A tensor cannot hold a masked array."
        raise UnsupportedError(located(message, advice="Pass array.filled(...)."))
    aligned = array.flags.aligned and all(
        stride >= 0 and stride % array.itemsize == 0 for stride in array.strides
    )
    shares_memory = array.flags.writeable and array.dtype.isnative and aligned
    if not shares_memory:
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    with torch_internals.untraced() if state.trace else contextlib.nullcontext():
        tensor = torch.from_numpy(array)
    tensor.__dict__[_SHARES_WITH_ARRAY] = shares_memory
    return tensor


def is_array(tensor: torch.Tensor) -> bool:
    return _SHARES_WITH_ARRAY in tensor.__dict__


def is_copy_of_array(tensor: torch.Tensor) -> bool:
    return tensor.__dict__.get(_SHARES_WITH_ARRAY) is False


def has_no_version(tensor: torch.Tensor) -> bool:
    """Whether a write to `tensor` could go uncounted, so that a backward pass must keep a copy of it."""
    return tensor.is_inference() or tensor.__dict__.get(_SHARES_WITH_ARRAY, False)
