"""The helpers and scalar expressions of CUDA C++."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable
from pathlib import Path

import torch

from functrace.backends.c.expression import Expressions, register_type
from functrace.backends.c.library import ARITY, PORTABLE, CType, Library
from functrace.compiler.kernel import Apply

_NEEDS = {"read": "Pack", "write": "Pack", "block_reduce": "warp_reduce"}
_ONLY_ARITHMETIC = re.compile(r"[-+*{}\d ]+")


@functools.cache
def _prelude() -> dict[str, str]:
    sections = Path(__file__).with_name("prelude.inc").read_text().split("\n//: ")[1:]
    return {name: text.strip() for name, _, text in (section.partition("\n") for section in sections)}


class CudaLibrary(Library):
    files = (Path(__file__).with_name("device.inc"), PORTABLE)
    qualifiers = "static __device__ __forceinline__"

    def __init__(self, architecture: int) -> None:
        super().__init__()
        self._architecture = architecture

    def tags(self, type: CType) -> Iterable[str]:
        return (*super().tags(type), *["sm_80"] * (self._architecture >= 80))

    def undefined(self, name: str, type: CType) -> str:
        """A function of CUDA's math library."""
        operands = "abc"[: ARITY.get(name, 1)]
        signature = f"T {name}({', '.join(f'T {x}' for x in operands)})"
        return f"{signature} {{ return {name}$f ({', '.join(operands)}); }}"

    def template(self, name: str) -> str:
        """Declare a C++ template from prelude.inc."""
        if name in _NEEDS:
            self.template(_NEEDS[name])
        self.declarations.setdefault(name, _prelude()[name])
        return name


class CudaExpressions(Expressions):
    def apply(self, value: Apply, operand_dtype: torch.dtype, lanes: int, operands: list[str]) -> str:
        type = register_type(operand_dtype)
        if type.element not in ("i32", "i64") or not _ONLY_ARITHMETIC.fullmatch(value.expression):
            return super().apply(value, operand_dtype, lanes, operands)
        # Only unsigned arithmetic is sure to wrap.
        unsigned = [self.library.cast(operand, type.of(f"u{type.bits}")) for operand in operands]
        return self.narrowed(self.library.cast(value.expression.format(*unsigned), type), value.dtype, lanes)
