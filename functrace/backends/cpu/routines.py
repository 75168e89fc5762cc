"""Routines: hand-written C that runs a whole primitive, for any sizes and strides.

A routine's file is plain C that defines

    void NAME(void *const *buffers, i64 begin, i64 end, char *work, Failure *failure)

which runtime.c calls on each thread with a range of trips and that thread's own `work` memory. The buffers are the
equation's operands, its results, and then the routine's settings. These macros are defined:

    S, V, W   the element type, the widest vector of it, and that vector's number of lanes
    I         the signed integer vector with V's lanes
    FMA       FMA(a, b, c) is a * b + c on vectors, rounded once where the processor can
    MIX       MIX(a, b, I, lanes...) picks lanes from two vectors
    LESSER, UNROLLED, INLINE
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from functrace.backends.c.expression import register_type
from functrace.backends.c.library import CType
from functrace.backends.cpu import host
from functrace.backends.cpu.codegen import CpuKernel
from functrace.backends.cpu.library import SHUFFLES, CpuLibrary
from functrace.ir import Atom, Equation
from functrace.ir.strides import Strides

_STATIC_OR_TYPE = re.compile(r"^(?:static|INLINE) [^(=;]*?(\w+)\(|^(?:typedef .*)?\} (\w+);", re.MULTILINE)
_DEFINE = re.compile(r"^#define (?:.*\\\n)*.*\n", re.MULTILINE)


class Routine(NamedTuple):
    """One launch. `work_bytes` in its kernel must be a multiple of 64."""

    kernel: CpuKernel
    settings: tuple[int, ...]
    # If not the operands and results in order. None is a null pointer.
    buffers: Sequence[Atom | None] | None = None
    # The errors that it can report, numbered from 1.
    checks: Sequence[Equation] = ()
    # What its settings point into, which must stay alive.
    tables: object = None


# (equation, its operands' strides) -> the launches that compute it, in order, or none if torch should.
# They write results with the strides of `compiler.layouts.result_strides`. The rule of an update also gets its
# result's strides, last, and its first launch copies the first operand, which an update in place leaves out.
RoutineRule = Callable[[Equation, Sequence[Strides]], Sequence[Routine]]


class Header(NamedTuple):
    """A C file of functions and macros that routines share, and the macros that it needs."""

    file: str
    macros: Callable[[torch.dtype], Mapping[str, object]]


def lanes_of(dtype: torch.dtype) -> int:
    return host.simd().nbytes // dtype.itemsize


def _defines(macros: Mapping[str, object]) -> str:
    return "".join(f"#define {name} {value}\n" for name, value in macros.items())


def _read(file: str, suffix: str) -> str:
    """The file, with `suffix` on the names of its static functions and its structs."""
    text = (Path(__file__).parent / file).read_text()
    names = map("".join, _STATIC_OR_TYPE.findall(text))
    return _defines({name: f"{name}_{suffix}" for name in names}) + text


def _scoped(text: str) -> str:
    """Other kernels may follow in the same file."""
    return text + "".join(f"#undef {name}\n" for name in dict.fromkeys(re.findall(r"#define (\w+)", text)))


@functools.cache
def from_template(
    file: str,
    dtype: torch.dtype,
    headers: tuple[Header, ...] = (),
    helpers: tuple[str, ...] = (),
    lanes: int = 0,
    **macros: int,
) -> CpuKernel:
    """The routine in `file`. The caller fills in its `trips`, `max_threads` and `work_bytes`.

    Each of `helpers` names a vector function of the kernels' library, which the file calls in capitals, as `EXP(x)`.
    With `lanes`, V has that many, and with one it is S.
    """
    library, vector = CpuLibrary(), register_type(dtype, lanes or lanes_of(dtype))
    library.type(CType("i64"))
    library.declarations.setdefault("MIX", SHUFFLES)
    fused = "fma(a, b, c)" if lanes == 1 else "accumulate(a, b, c)"
    fma = fused if "x86" in host.simd().tags else "((a) * (b) + (c))"
    common = _defines(
        {name: library.expand(token, vector) for name, token in zip("SVIW", "STIW", strict=True)}
        | {
            "FMA(a, b, c)": library.expand(fma, vector),
            "LESSER(a, b)": "((a) < (b) ? (a) : (b))",
            "UNROLLED": '_Pragma("GCC unroll 16")',
            "INLINE": library.qualifiers,
        }
    )
    common += _defines({helper.upper(): library.function(helper, vector) for helper in helpers})
    for header in headers:
        text = common + _defines(header.macros(dtype)) + _read(header.file, str(vector))
        library.declarations[f"{header.file} {vector}"] = _scoped(text)
        common = "".join(_DEFINE.findall(text))
    name = "_".join(map(str, [Path(file).stem, vector if lanes else vector.element, *macros.values()]))
    text = _scoped(common + _defines({"NAME": name, **macros}) + _read(file, name))
    return CpuKernel(name, library.declarations, text, library.imports, 0, 0, 0, combines=False)
