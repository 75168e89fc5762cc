"""Threefry-2x32 with 20 rounds (Salmon et al., 2011): a keyed bijection of counters, whose results look random.

It is a pure function, so a draw from a key has no effect, and may be fused, merged and computed again.
"""

from __future__ import annotations

import torch

from functrace.primitives.rules import elementwise

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = 0x1BD11BDA


def _encrypted(*words: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Two int32 words of a key and two of a counter give two more."""
    key_high, key_low, high, low = torch.broadcast_tensors(*words)
    schedule = key_high, key_low, key_high ^ key_low ^ _PARITY
    high, low = high + key_high, low + key_low
    for group in range(1, 6):
        for distance in _ROTATIONS[(group - 1) % 2]:
            high += low
            wrapped = (low >> 32 - distance).bitwise_and_((1 << distance) - 1)  # torch shifts the sign in
            low.bitwise_left_shift_(distance).bitwise_or_(wrapped).bitwise_xor_(high)
        high += schedule[group % 3]
        low.add_(schedule[(group + 1) % 3]).add_(group)
    return high, low


def _run_threefry(key: torch.Tensor, counter: torch.Tensor) -> torch.Tensor:
    high, low = _encrypted((key >> 32).int(), key.int(), (counter >> 32).int(), counter.int())
    return (high.long() << 32) | (low.long() & 0xFFFFFFFF)


# (key, counter) -> 64 bits. The high half of each is its first word.
threefry = elementwise("threefry", _run_threefry, {torch.int64}, "threefry({0}, {1})")
# The same in four words -> the xor of the result's two. No value is wider than a float32, so vectors are as full.
threefry_xor = elementwise(
    "threefry_xor",
    lambda *words: torch.bitwise_xor(*_encrypted(*words)),
    {torch.int32},
    "threefry_xor({0}, {1}, {2}, {3})",
)
