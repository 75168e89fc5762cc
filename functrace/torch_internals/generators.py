"""Where torch keeps each device's default generator, and the layout of a generator's state."""

from __future__ import annotations

import ctypes
import functools
import struct
import sys
from typing import Any

import torch

from functrace.errors import UnsupportedError

# The state of a CUDA or XPU generator is Philox's: a seed and an offset, which is a multiple of 4.
PHILOX_BYTES = 16
# The CPU generator's state is a Mersenne Twister: seed (8 bytes), words left (4), a flag (4), position (8),
# and the words. Only the top bit of the first word ever reaches a number that is still to be drawn.
_TWISTER_BYTES, _POSITION, _FIRST_WORD = 5056, slice(16, 24), slice(24, 27)
# Where a CPU generator's C++ object has its mutex, its Mersenne Twister and a spare normal number, on 64-bit Linux.
_LOCK, _TWISTER, _TWISTER_WORDS, _SPARE_NORMAL = 16, 80, 100, 2608


def _address(generator: Any) -> int:
    return generator._cdata


def has_default_generator(device: torch.device) -> bool:
    module = getattr(torch, device.type, None)
    return device.type in ("cpu", "meta", "mps") or hasattr(module, "default_generators")


def default_generator(device: torch.device) -> torch.Generator:
    """What a draw on `device`, which must be present, uses if it is given no generator."""
    if device.type in ("cpu", "meta"):
        return torch.default_generator
    if device.type == "mps":
        return torch.mps._get_default_mps_generator()
    if not has_default_generator(device):
        raise UnsupportedError(
            f"functrace cannot repeat a draw on {device}, since it has no torch.Generator."
        )
    module = getattr(torch, device.type)
    module.init()
    return module.default_generators[device.index]


@functools.cache
def _has_known_layout() -> bool:
    """Whether a new generator has room for an open mutex, and keeps its numbers where they are expected."""
    seed = 0x0123_4567_89AB_CDEF
    generator = torch.Generator().manual_seed(seed)
    memory = ctypes.string_at(_address(generator), _TWISTER_WORDS + 4)
    return (
        sys.platform == "linux"
        and not any(memory[_LOCK : _LOCK + 40])
        and memory[_TWISTER : _TWISTER + 12] == seed.to_bytes(8, "little") + (1).to_bytes(4, "little")
        and memory[_TWISTER_WORDS:] == seed.to_bytes(8, "little")[:4]
        and _keeps_spare_normal(generator)
    )


def _keeps_spare_normal(generator: torch.Generator) -> bool:
    def normal() -> float:
        return torch.randn((), generator=generator, dtype=torch.float64, device="cpu").item()

    normal()
    return struct.unpack("d?", ctypes.string_at(_address(generator) + _SPARE_NORMAL, 9)) == (normal(), True)


def twister_addresses(generator: torch.Generator) -> tuple[int, int] | None:
    """Those of the mutex and of the Mersenne Twister of a CPU generator, for as long as it lives."""
    if generator.device.type != "cpu" or not _has_known_layout():
        return None
    return _address(generator) + _LOCK, _address(generator) + _TWISTER


def is_newly_seeded(state: bytes) -> bool:
    """Whether a generator in `state` has drawn nothing since it was seeded, and bears no stamp."""
    if len(state) == PHILOX_BYTES:
        return not any(state[8:])
    return len(state) == _TWISTER_BYTES and not any(state[_POSITION]) and state[_FIRST_WORD] == state[:3]


def stamped_state(state: bytes, stamp: int) -> bytes:
    """A state that can be told from `state`, if its layout is known. Only the CPU's gives the same numbers."""
    if len(state) == PHILOX_BYTES:
        return state[:8] + ((int.from_bytes(state[8:], "little") + 4 * stamp) % 2**64).to_bytes(8, "little")
    if len(state) != _TWISTER_BYTES:
        return state
    word = int.from_bytes(state[_FIRST_WORD], "little") ^ (stamp % 0xFFFFFF + 1)
    return state[: _FIRST_WORD.start] + word.to_bytes(3, "little") + state[_FIRST_WORD.stop :]


def seed_and_offset(state: torch.Tensor) -> tuple[int, int]:
    """Of a Philox generator, as signed numbers."""
    seed, offset = state.clone(memory_format=torch.contiguous_format).view(torch.int64).tolist()
    return seed, offset


def philox_state(seed: int, offset: int) -> torch.Tensor:
    return torch.tensor([seed, offset], dtype=torch.int64, device="cpu").view(torch.uint8)
