"""Calls from native steps to Python functions of tensors."""

from __future__ import annotations

import operator
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from functrace.ir import CPU, TensorType
from functrace.ir.strides import Strides, span

# A carry has two addresses. A row has a new one on each trip.
_KEPT_ADDRESSES = 2


class Callback(NamedTuple):
    """A function, and how each of its tensors lies behind the address that the step passes."""

    function: Callable[..., object]
    layouts: Sequence[tuple[TensorType, Strides]]


class _Tensors(dict[int, torch.Tensor]):
    """One argument, by its address. Each is a view of its owner, so a traceback that keeps it keeps the memory."""

    def __init__(self, type: TensorType, strides: Strides, owners: Sequence[torch.UntypedStorage]) -> None:
        self._shape, self._dtype, self._strides, self._owners = type.shape, type.dtype, strides, owners
        self._nbytes = span(type.shape, strides) * type.dtype.itemsize if type.numel else 0
        self._first, self._last = 0, -1

    def __missing__(self, address: int) -> torch.Tensor:
        if not self._nbytes:
            return torch.empty_strided(self._shape, self._strides, dtype=self._dtype, device=CPU)
        if not self._first <= address <= self._last:
            self._find_owner(address)
        offset = (address - self._first) // self._dtype.itemsize
        tensor = self._whole.as_strided(self._shape, self._strides, offset)
        if len(self) < _KEPT_ADDRESSES:
            self[address] = tensor
        return tensor

    def _find_owner(self, address: int) -> None:
        owner = next(x for x in self._owners if 0 <= address - x.data_ptr() <= x.nbytes() - self._nbytes)
        self._first, self._last = owner.data_ptr(), owner.data_ptr() + owner.nbytes() - self._nbytes
        self._whole = torch.empty(0, dtype=self._dtype, device=CPU).set_(owner)


def dispatcher(callbacks: Sequence[Callback], owners: Sequence[torch.Tensor]) -> Callable[[int, bytes], None]:
    """What runtime.c's `ft_call_back` calls, for one run. Every address lies in the memory of one of `owners`."""
    memories = [owner.untyped_storage() for owner in owners]
    ready = [
        (
            function,
            [_Tensors(*layout, memories) for layout in layouts],
            struct.Struct(f"{len(layouts)}Q").unpack,
        )
        for function, layouts in callbacks
    ]

    def dispatch(number: int, addresses: bytes) -> None:
        function, tensors, unpack = ready[number]
        function(*map(operator.getitem, tensors, unpack(addresses)))

    return dispatch
