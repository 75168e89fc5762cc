"""The helpers that depend on the vector width: horizontal reductions, transposition and the math library."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from functrace.backends.c.library import ARITY, PORTABLE, CType, Library
from functrace.backends.cpu import host, transposition

# The SLEEF functions that are accurate over their whole range, with their error bound in tenths of an ulp.
_WITHIN_AN_ULP = "exp exp2 log log2 log10 sin cos tan asin acos atan atan2 erf pow lgamma"
_SLEEF = {"erfc": "_u15", "hypot": "_u05", "nextafter": ""} | dict.fromkeys(_WITHIN_AN_ULP.split(), "_u10")
# MIX picks lanes from two vectors, by positions of the integer `type`. CONCAT gives a `type` twice as wide.
SHUFFLES = """#if defined(__clang__) || __GNUC__ >= 12
#define CONCAT(a, b, type, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#define MIX(a, b, type, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define CONCAT(a, b, type, ...) ({ union { __typeof__(a) halves[2]; type whole; } u = {{a, b}}; u.whole; })
#define MIX(a, b, type, ...) __builtin_shuffle(a, b, (type){__VA_ARGS__})
#endif"""


class CpuLibrary(Library):
    files = (Path(__file__).with_name("simd.inc"), Path(__file__).with_name("elementary.inc"), PORTABLE)
    qualifiers = "static inline __attribute__((always_inline))"

    def __init__(self) -> None:
        super().__init__()
        # The function pointers that the loader must fill in, each with its address.
        self.imports: dict[str, int] = {}

    def tags(self, type: CType) -> Iterable[str]:
        sizes = {"wide": type.lanes >= 8, "oversized": type.nbytes > host.simd().nbytes}
        return (*super().tags(type), *host.simd().tags, *filter(sizes.get, sizes))

    def undefined(self, name: str, type: CType) -> str:
        if name.startswith("across_"):
            return self._horizontal(name, type)
        if name in transposition.TEMPLATES:
            self.declarations.setdefault("MIX", SHUFFLES)
            for part in transposition.vector_types(type):
                self.type(part)
            return transposition.TEMPLATES[name](type)
        operands = "abc"[: ARITY.get(name, 1)]
        signature = f"T {name}({', '.join(f'T {x}' for x in operands)})"
        native = CType(type.element, host.simd().nbytes * 8 // type.bits)
        pointer = self._sleef(name, native, len(operands))
        if pointer is None and type.lanes == 1:
            return f"{signature} {{ return __builtin_{name}$f({', '.join(operands)}); }}"
        if pointer is None:
            lanes = ", ".join(f"{x}[l]" for x in operands)
            return f"{signature} {{ T r; for (int l = 0; l < W; l++) r[l] = {name}<S>({lanes}); return r; }}"
        if type == native:
            return f"{signature} {{ return {pointer}({', '.join(operands)}); }}"
        # Narrower values go through the same function, and so get the same bits.
        lane = "{}" if type.lanes == 1 else "{}[{}]"
        padded = (", ".join(lane.format(x, i % type.lanes) for i in range(native.lanes)) for x in operands)
        call = f"{pointer}({', '.join(f'({native}){{{lanes}}}' for lanes in padded)})"
        return f"{signature} {{ {native} wide = {call}; T r; __builtin_memcpy(&r, &wide, {type.nbytes}); return r; }}"

    def _sleef(self, name: str, native: CType, arity: int) -> str | None:
        if name not in _SLEEF or native.element not in ("f32", "f64"):
            return None
        symbol = f"Sleef_{name}{'f' if native.bits == 32 else 'd'}{native.lanes}{_SLEEF[name]}"
        address = host.torch_symbol(symbol)
        if address is None:
            return None
        pointer, vector = f"Import_{symbol}", self.type(native)
        self.imports[pointer] = address
        self.declarations.setdefault(pointer, f"{vector} (*{pointer})({', '.join([vector] * arity)});")
        return pointer

    def _horizontal(self, name: str, type: CType) -> str:
        """`across_add` and its like combine a vector's lanes pairwise."""
        self.declarations.setdefault("MIX", SHUFFLES)
        combiner, steps = name.removeprefix("across_"), []
        for bit in reversed(range(type.lanes.bit_length() - 1)):
            partners = ", ".join(str(lane ^ (1 << bit)) for lane in range(type.lanes))
            steps.append(f"  x = {combiner}(x, MIX(x, x, I, {partners}));\n")
        return f"S {name}(T x) {{\n{''.join(steps)}  return x[0];\n}}"
