"""Factorizations and solves of small real matrices as native steps. stacks.c describes how they work."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from functrace import primitives as p
from functrace.backends.c.arguments import ceil_div, is_symbolic
from functrace.backends.cpu import host
from functrace.backends.cpu.codegen import CpuKernel
from functrace.backends.cpu.routines import Header, Routine, from_template, lanes_of
from functrace.ir import Atom, Equation, Shape, TensorType, Var
from functrace.ir.sizes import is_same, maximum, minimum, value_of
from functrace.ir.strides import Strides

_MOST_ORDER, _MOST_UNROLLED, _MOST_EXPONENTIATED = 32, 4, 16
_WORK_PER_THREAD = 1 << 16
_STACKS = Header("linalg/stacks.c", lambda _: {"MOST_ORDER": _MOST_ORDER})
_HELPERS = ("abs", "at_most", "copysign", "larger", "lt", "maximum", "select", "sqrt")
_PREFIXES = {torch.float32: "s", torch.float64: "d"}
# The kinds of the solver's passes, and when it swaps rows. As in substitute.c.
_SKIPPED, _UNIT, _DIVIDING = range(3)
_NEVER, _BEFORE, _AFTER = range(3)


def _is_small(size: int, most: int) -> bool:
    """A large symbolic size leaves no guard, since torch serves every size."""
    return value_of(size) <= most and size <= most


def _stack(shape: Shape, *strides: Strides) -> list[int]:
    """A rank, and that many of stacks.c's `Dimension`. Those that follow each other in memory are merged."""
    merged: list[list[int]] = []
    for size, *steps in zip(shape, *strides, *[(0,) * len(shape)] * (3 - len(strides)), strict=False):
        if merged and all(is_same(x, size * step) for x, step in zip(merged[-1][1:], steps, strict=True)):
            merged[-1] = [merged[-1][0] * size, *steps]
        elif not is_same(size, 1):
            merged.append([size, *steps])
    return [len(merged), *(number for dimension in merged for number in dimension)]


def _lanes(count: int, dtype: torch.dtype) -> int:
    """Enough for `count` in one vector, as far as the processor has them."""
    if is_symbolic(count):
        return lanes_of(dtype)
    return 1 if count == 1 else min(lanes_of(dtype), max(16 // dtype.itemsize, 1 << (count - 1).bit_length()))


def _kernel(file: str, dtype: torch.dtype, lanes: int, order: int = 1) -> CpuKernel:
    unrolled = order if not is_symbolic(order) and order <= _MOST_UNROLLED else 1
    return from_template(f"linalg/{file}", dtype, (_STACKS,), _HELPERS, lanes=lanes, ORDER=unrolled)


def _sized(kernel: CpuKernel, trips: int, work_per_trip: int, work_bytes: int) -> CpuKernel:
    threads = maximum(1, minimum(trips, trips * work_per_trip // _WORK_PER_THREAD))
    return kernel._replace(trips=trips, max_threads=threads, work_bytes=ceil_div(work_bytes, 64) * 64)


class _Status(NamedTuple):
    """Stands for the message of a check, which gets the number from stacks.c's `report`."""

    api: str
    is_matrix: bool

    def format(self, report: int) -> str:
        info = torch.zeros((report >> 32) + 1, dtype=torch.int32, device="cpu")
        info[-1] = torch.tensor(report, device="cpu").int()
        try:
            p.check_info.run(info[0] if self.is_matrix else info, self.api)  # type: ignore[misc]
        except RuntimeError as error:
            return str(error)
        return f"{self.api} failed with status {int(info[-1])}."


def _status_check(equation: Equation, api: str, stack: Shape) -> list[Equation]:
    error = RuntimeError if "lu_factor" in api else torch.linalg.LinAlgError
    refusal = {"error": error, "message": _Status(api, not stack)}
    return [Equation(p.check_p, (), (Var(TensorType((), torch.int64)),), refusal, equation.origin)]


def check_info(equation: Equation, strides: Sequence[Strides]) -> list[Routine]:
    (info,) = equation.operands
    kernel = _kernel("check_info.c", torch.float64, 1)._replace(trips=info.type.numel, max_threads=1)
    checks = _status_check(equation, equation.params["api"], info.shape)
    return [Routine(kernel, tuple(_stack(info.shape, *strides)), checks=checks)]


def _factoring(
    file: str,
    equation: Equation,
    strides: Strides,
    lapack: Sequence[str] = (),
    option: int = 0,
    results: Sequence[Atom | None] = (),
    vectors: int = 0,
    scalars: int = 0,
    unrolls: bool = True,
) -> list[Routine]:
    """Its work takes `vectors` or `scalars`, whichever is more. With no vectors, it takes a matrix at a time."""
    (a,) = equation.operands
    *stack, m, n = a.shape
    matrices = (x for x in (a, *equation.outputs) if x.ndim == a.ndim)
    if a.dtype not in _PREFIXES or not all(
        _is_small(x.shape[-2] * x.shape[-1], _MOST_ORDER**2) for x in matrices
    ):
        return []
    functions = [host.torch_symbol(f"{_PREFIXES[a.dtype]}{name}_") or 0 for name in lapack]
    if not all(functions):
        return []
    count = math.prod(stack)
    lanes = _lanes(count, a.dtype) if value_of(vectors) else 1
    work = m * n * (n + 8 * lanes if value_of(vectors) else 16 * n + 256)
    kernel = _kernel(file, a.dtype, lanes, n if unrolls else 1)
    kernel = _sized(
        kernel, ceil_div(count, lanes), work, maximum(vectors * lanes, scalars) * a.dtype.itemsize
    )
    settings = (
        *[*functions, 0, 0][:2],
        m,
        n,
        *strides[-2:],
        int(option),
        count,
        *_stack(a.shape[:-2], strides),
    )
    return [Routine(kernel, settings, [a, *(results or equation.outputs), None, None][:4])]


def cholesky(equation: Equation, strides: Sequence[Strides]) -> list[Routine]:
    n, upper = equation.operands[0].shape[-1], equation.params["upper"]
    return _factoring("cholesky.c", equation, strides[0], ["potrf"], upper, vectors=n * n)


def factorize(equation: Equation, strides: Sequence[Strides]) -> list[Routine]:
    n, (*stack, row, column) = equation.operands[0].shape[-1], strides[0]
    steps = (*stack, column, row) if equation.params["transposed"] else strides[0]
    return _factoring("lu.c", equation, steps, ["getrf"], vectors=n * n)


def qr(equation: Equation, strides: Sequence[Strides]) -> list[Routine]:
    (m, n), inner = equation.operands[0].shape[-2:], equation.outputs[-1].shape[-2]
    results = [None, *equation.outputs][-2:]
    vectors, scalars = m * n + m + n, m * (n + inner) + 65 * (m + n)
    return _factoring(
        "qr.c", equation, strides[0], ["geqrf", "orgqr"], inner, results, vectors, scalars, False
    )


def eigh(equation: Equation, strides: Sequence[Strides]) -> list[Routine]:
    n, upper = equation.operands[0].shape[-1], equation.params["upper"]
    found = _factoring(
        "eigh.c", equation, strides[0], ["syevd"], upper, scalars=3 * n * n + 72 * n, unrolls=False
    )
    checks = _status_check(equation, "linalg.eigh", equation.operands[0].shape[:-2])
    return [routine._replace(checks=checks) for routine in found]


def svd(equation: Equation, strides: Sequence[Strides]) -> list[Routine]:
    (a,), outputs, full = equation.operands, equation.outputs, equation.params["full"]
    *stack, m, n = a.shape
    results = outputs if len(outputs) > 1 else [None, *outputs]
    scalars = 7 * m * n + (m * m + n * n) * full + 72 * (m + n)
    found = _factoring(
        "svd.c", equation, strides[0], ["gesdd"], full, results, scalars=scalars, unrolls=False
    )
    return [routine._replace(checks=_status_check(equation, "linalg.svd", tuple(stack))) for routine in found]


def matrix_exp(equation: Equation, strides: Sequence[Strides]) -> list[Routine]:
    n = equation.operands[0].shape[-1]
    if not _is_small(n, _MOST_EXPONENTIATED):
        return []
    return _factoring("matrix_exp.c", equation, strides[0], vectors=6 * n * n)


def _solving(
    a: Atom, pivots: Atom | None, b: Atom, x: Atom, strides: Sequence[Strides], passes: Sequence[int]
) -> list[Routine]:
    *stack, n, columns = b.shape
    if a.dtype not in _PREFIXES or not _is_small(n, _MOST_ORDER):
        return []
    lanes = _lanes(columns, a.dtype)
    groups = ceil_div(columns, lanes)
    kernel = _kernel("substitute.c", a.dtype, lanes, n)
    kernel = _sized(kernel, math.prod(stack) * groups, n * (n + 4 * lanes) + 64, n * lanes * a.dtype.itemsize)
    steps = (*strides[0][-2:], strides[1][-1], *strides[2][-2:])
    return [
        Routine(
            kernel, (n, columns, groups, *steps, *passes, *_stack(b.shape[:-2], *strides)), (a, pivots, b, x)
        )
    ]


def triangular_solve(equation: Equation, strides: Sequence[Strides]) -> list[Routine]:
    (a, b), (x,), kind = equation.operands, equation.outputs, _UNIT if equation.params["unit"] else _DIVIDING
    passes = (_SKIPPED, kind, _NEVER) if equation.params["upper"] else (kind, _SKIPPED, _NEVER)
    return _solving(a, None, b, x, [strides[0], (0,) * a.ndim, strides[1]], passes)


def lu_solve(equation: Equation, strides: Sequence[Strides]) -> list[Routine]:
    (lu, pivots, b), (x,), (*stack, row, column) = equation.operands, equation.outputs, strides[0]
    if equation.params["transposed"]:
        return _solving(lu, pivots, b, x, [(*stack, column, row), *strides[1:]], (_DIVIDING, _UNIT, _AFTER))
    return _solving(lu, pivots, b, x, strides, (_UNIT, _DIVIDING, _BEFORE))
