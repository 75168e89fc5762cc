"""Kernel values as C expressions, for scalars and for vectors.

A primitive's `c` expression uses C's operators, `{0}`, `{1}`, ... for its operands, `k(number)` for a
constant, and calls of helpers (see library.py), which are instantiated for the type of its last operand.
"""

from __future__ import annotations

import math
import struct

import torch

from functrace.backends.c.library import CType, Library
from functrace.compiler.kernel import Apply, Check, Constant, Convert, Value
from functrace.ir.evaluate import scalar_tensor

# For each dtype, its element type in memory and in a register.
_TYPES = {
    torch.bool: ("u8", "flag"),
    torch.uint8: ("u8", "i32"),
    torch.int8: ("i8", "i32"),
    torch.int16: ("i16", "i32"),
    torch.int32: ("i32", "i32"),
    torch.int64: ("i64", "i64"),
    torch.float16: ("u16", "f32"),
    torch.bfloat16: ("u16", "f32"),
    torch.float32: ("f32", "f32"),
    torch.float64: ("f64", "f64"),
}
_HALVES = {torch.float16: "f16", torch.bfloat16: "bf16"}
# What brings a register's value back into a narrower dtype.
_NARROWING = {
    torch.uint8: "(({0}) & 255)",
    torch.int8: "((({0}) << 24) >> 24)",
    torch.int16: "((({0}) << 16) >> 16)",
    torch.float16: "round_f16({0})",
    torch.bfloat16: "round_bf16({0})",
}


def memory_type(dtype: torch.dtype, lanes: int = 1) -> CType:
    return CType(_TYPES[dtype][0], lanes)


def register_type(dtype: torch.dtype, lanes: int = 1) -> CType:
    return CType(_TYPES[dtype][1], lanes)


class Expressions:
    """Each method takes and returns C text. Operands are names, or need no parentheses."""

    def __init__(self, library: Library) -> None:
        self.library = library

    def call(self, template: str, type: CType, *operands: str) -> str:
        return self.library.expand(template, type).format(*operands)

    def splat(self, text: str, type: CType) -> str:
        return text if type.lanes == 1 else self.call("k({0})", type, text)

    def constant(self, constant: Constant) -> str:
        """The constant as a scalar in its register type."""
        type = register_type(constant.dtype)
        number = scalar_tensor(constant.value, constant.dtype).item()
        if isinstance(number, int):
            if number == -(2**63):  # it has no literal of its own
                return f"({number + 1}LL - 1)"
            return f"({number})" if number < 0 else str(int(number))
        if math.isfinite(number):
            return f"({number!r}{'f' * (type.bits == 32)})"
        real, whole = ("f", "i") if type.bits == 32 else ("d", "q")
        (bits,) = struct.unpack(whole, struct.pack(real, number))
        return self.call("from_bits({0})", type, str(bits))

    def narrowed(self, text: str, dtype: torch.dtype, lanes: int) -> str:
        if dtype not in _NARROWING:
            return text
        return self.call(_NARROWING[dtype], register_type(dtype, lanes), text)

    def computed(self, value: Value, operand_dtype: torch.dtype, lanes: int, operands: list[str]) -> str:
        """A value that comes from its operands alone. `operand_dtype` is that of the last."""
        if isinstance(value, Apply):
            return self.apply(value, operand_dtype, lanes, operands)
        if isinstance(value, Convert):
            return self.convert(operands[0], operand_dtype, value.dtype, lanes)
        assert isinstance(value, Check), f"{value} is used before its pass"
        return self.call("select({1}, {0}, k(0))", register_type(value.dtype, lanes), *operands)

    def apply(self, value: Apply, operand_dtype: torch.dtype, lanes: int, operands: list[str]) -> str:
        text = self.call(value.expression, register_type(operand_dtype, lanes), *operands)
        return self.narrowed(text, value.dtype, lanes)

    def between_registers(self, text: str, source: CType, target: CType) -> str:
        if source == target:
            return text
        if target.element == "flag":
            return self.call("ne({0}, k(0))", source, text)
        if source.element == "flag":
            return self.call("select({0}, k(1), k(0))", target, text)
        return self.library.cast(text, target)

    def convert(self, text: str, source: torch.dtype, target: torch.dtype, lanes: int) -> str:
        if source.is_floating_point and target == torch.uint8:  # as torch does, so that more values wrap
            text, source = self.convert(text, source, torch.int64, lanes), torch.int64
        converted = self.between_registers(text, register_type(source, lanes), register_type(target, lanes))
        return self.narrowed(converted, target, lanes)

    def loaded(self, text: str, dtype: torch.dtype, lanes: int) -> str:
        """From the type in memory to the type in a register."""
        memory, register = memory_type(dtype, lanes), register_type(dtype, lanes)
        if dtype in _HALVES:
            return self.call(f"from_{_HALVES[dtype]}({{0}})", register, text)
        if memory.bits >= 32:
            return text
        wide = self.library.cast(self._via_16_bits(text, memory), memory.of("i32"))
        return self.between_registers(wide, memory.of("i32"), register)

    def stored(self, text: str, dtype: torch.dtype, lanes: int) -> str:
        """From the type in a register to the type in memory."""
        memory, register = memory_type(dtype, lanes), register_type(dtype, lanes)
        if dtype in _HALVES:
            return self.call(f"to_{_HALVES[dtype]}({{0}})", register, text)
        if memory.bits >= 32:
            return text
        wide = self.between_registers(text, register, memory.of("i32"))
        return self.library.cast(self._via_16_bits(wide, memory), memory)

    def _via_16_bits(self, text: str, memory: CType) -> str:
        """GCC converts a vector lane by lane unless its width only doubles or halves."""
        return self.library.cast(text, memory.of("i16")) if memory.bits == 8 and memory.lanes > 1 else text
