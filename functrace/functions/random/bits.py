"""Keys, and the bits that they give each element.

A key is a 0-dim int64. An element's counter is its row-major position, as in JAX's partitionable Threefry.
"""

from __future__ import annotations

import math

import torch

from functrace import primitives as p
from functrace.ir import Atom, Literal, Shape, TensorType
from functrace.ir.promotion import compute_dtype

LOW_WORD = 0xFFFFFFFF


def high_word(x: Atom) -> Atom:
    return p.shift_right(x, 32) & LOW_WORD


def _positions(shape: Shape, device: torch.device, dtype: torch.dtype) -> Atom:
    if not shape:
        return Literal(0, TensorType((), dtype, device))
    return p.reshape(p.iota((math.prod(shape),), 0, device, dtype), shape)


def fold_in(key: Atom, data: Atom) -> Atom:
    return p.threefry(key, p.convert(data, torch.int64))


def subkey(key: Atom, number: int) -> Atom:
    return p.threefry(key, number)


def bits(key: Atom, shape: Shape, dtype: torch.dtype) -> Atom:
    """With int64, these are also the keys that `key` splits into."""
    if dtype == torch.int64:
        return p.threefry(p.broadcast_to(key, shape), _positions(shape, key.device, dtype))
    if math.prod(shape) >= 2**31:
        wide = bits(key, shape, torch.int64)
        return p.convert(p.shift_right(wide, 32) ^ wide, dtype)
    words = (p.broadcast_to(p.convert(x, torch.int32), shape) for x in (p.shift_right(key, 32), key))
    return p.convert(p.threefry_xor(*words, 0, _positions(shape, key.device, torch.int32)), dtype)


def fractions(key: Atom, shape: Shape, dtype: torch.dtype) -> Atom:
    """The multiples of `dtype`'s epsilon in [0, 1), all equally likely. For a half type they are in float32."""
    wide = compute_dtype(dtype)
    places, room = (round(-math.log2(torch.finfo(x).eps)) for x in (dtype, wide))
    top = p.shift_right(bits(key, shape, p.SAME_WIDTH[wide]), 8 * wide.itemsize - room)
    one = 0x3F800000 if wide == torch.float32 else 0x3FF0000000000000
    return p.reinterpret(top & (((1 << places) - 1) << (room - places)) | one) - 1
