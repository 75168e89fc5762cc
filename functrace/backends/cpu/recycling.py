"""Memory for large results: that of earlier ones which the caller has dropped, or else new.

The system's allocator hands large blocks back to the kernel, and faulting them in again takes as long as
filling them. So we keep a reference to each large result's storage, and reuse one that nothing else refers to.
"""

from __future__ import annotations

import collections
import functools
import os
import sys
import threading
from typing import NamedTuple

import torch

from functrace.backends.cpu.arena import with_huge_pages
from functrace.ir import CPU, TensorType
from functrace.ir.strides import Strides
from functrace.torch_internals import storage_use_count

# The most memory that the references can keep from being freed.
_CAPACITY = (
    min(1 << 30, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 16)
    if hasattr(os, "sysconf")
    else 0
)


class _Block(NamedTuple):
    storage: torch.UntypedStorage
    address: int
    nbytes: int

    @staticmethod
    def of(tensor: torch.Tensor) -> _Block:
        return _Block(tensor.untyped_storage(), tensor.data_ptr(), tensor.nbytes)

    def is_dropped(self) -> bool:
        """Python's count is then 2: this tuple's reference, and the argument of `getrefcount`."""
        return storage_use_count(self.storage) == 1 and sys.getrefcount(self.storage) == 2

    def fits(self, nbytes: int) -> bool:
        """Not if the caller resized the storage, shared it with other processes, or let NumPy fix its size."""
        storage = self.storage
        is_in_place = storage.nbytes() == self.nbytes == nbytes and storage.data_ptr() == self.address
        return is_in_place and storage.resizable()


@functools.cache
def _can_count_references() -> bool:
    """The counts are private to torch and to Python, so they are tried before they are trusted."""
    try:
        tensor = torch.empty(1, device=CPU)
        block, storage = _Block.of(tensor), None
        seen = [block.is_dropped()]
        storage = tensor.untyped_storage()
        del tensor
        seen.append(block.is_dropped())
        del storage
        return [*seen, block.is_dropped()] == [False, False, True]
    except AttributeError:
        return False


class _Recycler:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._blocks: collections.deque[_Block] = collections.deque()
        self._lock = threading.RLock()

    def release(self) -> None:
        with self._lock:
            self._blocks = collections.deque()

    def empty(self, type: TensorType, strides: Strides) -> torch.Tensor:
        """A dense tensor whose memory nothing else can reach."""
        with self._lock:
            spare = next((x for x in self._blocks if x.is_dropped() and x.fits(type.nbytes)), None)
            if spare:
                tensor = torch.empty(0, dtype=type.dtype, device=CPU)
                return tensor.set_(spare.storage, 0, type.shape, strides)
            # Free the dropped blocks first, so that the new one does not raise the peak.
            self._blocks = collections.deque([block for block in self._blocks if not block.is_dropped()])
            tensor = with_huge_pages(torch.empty_strided(type.shape, strides, dtype=type.dtype, device=CPU))
            if type.nbytes <= _CAPACITY and _can_count_references():
                self._blocks.append(_Block.of(tensor))
                held = sum(block.nbytes for block in self._blocks)
                while held > _CAPACITY:
                    held -= self._blocks.popleft().nbytes
            return tensor


_RECYCLER = _Recycler()
empty, release = _RECYCLER.empty, _RECYCLER.release
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_RECYCLER.reset)
