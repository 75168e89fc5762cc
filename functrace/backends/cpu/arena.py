"""Memory for temporaries, kept between calls: faulting in fresh pages costs as much as a kernel's work."""

from __future__ import annotations

import ctypes
import mmap
import weakref
from collections.abc import Sequence

import torch

from functrace.ir import TensorType
from functrace.ir.strides import Strides

_HUGE_PAGE = 2 << 20
_HUGE_PAGES_FROM = 2 * _HUGE_PAGE
_MADV_HUGEPAGE = getattr(mmap, "MADV_HUGEPAGE", None)
_madvise = None if _MADV_HUGEPAGE is None else ctypes.CDLL(None).madvise


def with_huge_pages(tensor: torch.Tensor) -> torch.Tensor:
    """Ask that the whole huge pages inside a new, dense tensor be faulted in as such."""
    start = -(-tensor.data_ptr() // _HUGE_PAGE) * _HUGE_PAGE
    length = (tensor.data_ptr() + tensor.nbytes - start) // _HUGE_PAGE * _HUGE_PAGE
    if _madvise is not None and length > 0:
        _madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), _MADV_HUGEPAGE)
    return tensor


def wants_huge_pages(nbytes: int) -> bool:
    return nbytes >= _HUGE_PAGES_FROM


class ArenaLayout:
    """What one program needs of an arena: its size, and the (type, strides, offset) of each tensor that torch uses."""

    def __init__(self, size: int, tensors: Sequence[tuple[TensorType, Strides, int]]) -> None:
        self.size = size
        self.tensors = tensors


class Arena:
    def __init__(self, size: int) -> None:
        with torch.inference_mode(False):
            self._memory = with_huge_pages(torch.empty(size, dtype=torch.uint8, device="cpu"))
        self.size = size
        self.address = self._memory.data_ptr()
        self._tensors: weakref.WeakKeyDictionary[ArenaLayout, list[torch.Tensor]] = (
            weakref.WeakKeyDictionary()
        )

    def tensors(self, layout: ArenaLayout) -> list[torch.Tensor]:
        if layout not in self._tensors:
            with torch.inference_mode(False):
                whole = {dtype: self._memory.view(dtype) for dtype in {x.dtype for x, _, _ in layout.tensors}}
                self._tensors[layout] = [
                    whole[type.dtype].as_strided(type.shape, strides, offset // type.dtype.itemsize)
                    for type, strides, offset in layout.tensors
                ]
        return self._tensors[layout]


# Arenas that no call is using. Every program shares them, so there are as many as calls have overlapped.
idle: list[Arena] = []


def acquire(size: int) -> Arena:
    """An arena for one call, which appends it to `idle` afterwards."""
    try:
        arena = idle.pop()
    except IndexError:
        return Arena(size)
    if arena.size >= size:
        return arena
    del arena
    return Arena(size)


def shrink_to(sizes: Sequence[int]) -> None:
    """Free the idle arenas if a call that needs `sizes`, outermost first, would keep larger ones in use."""
    if any(arena.size > size for arena, size in zip(idle[::-1], sizes, strict=False)):
        idle.clear()


def release() -> None:
    idle.clear()
