"""The layout of a generator's state."""

from __future__ import annotations

# The CPU generator's state is a Mersenne Twister: seed (8 bytes), words left (4), a flag (4), position (8),
# and the words. Only the top bit of the first word ever reaches a number that is still to be drawn.
_TWISTER_BYTES, _POSITION, _FIRST_WORD = 5056, slice(16, 24), slice(24, 27)


def is_newly_seeded(state: bytes) -> bool:
    """Whether a CPU generator in `state` has drawn nothing since it was seeded, and bears no stamp."""
    return len(state) == _TWISTER_BYTES and not any(state[_POSITION]) and state[_FIRST_WORD] == state[:3]


def stamped_state(state: bytes, stamp: int) -> bytes:
    """A state that gives the same numbers as `state`, but can be told from it. Only the CPU's has room."""
    if len(state) != _TWISTER_BYTES:
        return state
    word = int.from_bytes(state[_FIRST_WORD], "little") ^ (stamp % 0xFFFFFF + 1)
    return state[: _FIRST_WORD.start] + word.to_bytes(3, "little") + state[_FIRST_WORD.stop :]
