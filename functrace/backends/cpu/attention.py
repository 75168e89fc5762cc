"""Attention and its gradients as native steps, in blocks that stay in cache. attention.c describes them."""

from __future__ import annotations

import struct
from collections.abc import Sequence

import torch

from functrace.backends.c.arguments import ceil_div, is_small
from functrace.backends.cpu import host
from functrace.backends.cpu.gemm import GEMM, panel_width
from functrace.backends.cpu.routines import Header, Routine, from_template, lanes_of
from functrace.compiler.layouts import result_strides
from functrace.ir import Atom, Equation
from functrace.ir.sizes import at_least, maximum, minimum, value_of
from functrace.ir.strides import Strides
from functrace.primitives.attention_formulas import bias_and_keep
from functrace.primitives.attention_kernels import Options

_KEYS, _HEIGHT = 256, 48
# Up to this many queries read keys and values in place.
_FEW_QUERIES = 8
# For gradients, packing this many keys for fewer queries than this is slower than torch's kernel.
_MANY_KEYS, _ENOUGH_QUERIES = 256, 32
# In multiplications: what is worth another thread, and what is too little for torch's BLAS to matter.
_WORK_PER_THREAD, _SMALL, _LEEWAY = 1 << 17, 1 << 20, 32
# The order of the buffers in attention.c.
_ROLES = ("q", "k", "v", "bias", "keep", "out", "saved", "ct", "dq", "dk", "dv", "dscores")
_HELPERS = ("exp_of_negative", "log", "larger", "from_bytes", "across_add", "across_larger", "across_maximum")


def _macros(dtype: torch.dtype) -> dict[str, object]:
    return {"KEYS": _KEYS, "HEIGHT": _HEIGHT, "LANES": ", ".join(map(str, range(lanes_of(dtype))))}


_SHARED = Header("attention.c", _macros)


def _rounded_up(count: int, unit: int) -> int:
    return ceil_div(count, unit) * unit


def _bits(number: float) -> int:
    return int(struct.unpack("q", struct.pack("d", number))[0])


class _Problem:
    """An equation's buffers by their roles, each with four steps, of which those along a size of 1 are 0."""

    def __init__(self, equation: Equation, strides: Sequence[Strides], before: str, results: str) -> None:
        """`before` names the operands that come before the queries."""
        self.options = Options(**equation.params)
        names = [*before.split(), "q", "k", "v"]
        masks = bias_and_keep(equation.operands[len(names) :])
        names += [name for name, mask in zip(("bias", "keep"), masks, strict=True) if mask is not None]
        names += results.split()[: len(equation.outputs)]
        self.atoms: dict[str, Atom] = dict(zip(names, (*equation.operands, *equation.outputs), strict=True))
        self.steps = {
            name: [0 if size == 1 else step for size, step in zip(x.shape, own, strict=True)]
            + [0] * (4 - x.ndim)
            for (name, x), own in zip(self.atoms.items(), (*strides, *result_strides(equation)), strict=True)
        }
        q, k, v = (self.atoms[name] for name in "qkv")
        self.dtype, self.width = q.dtype, panel_width(q.dtype)
        self.batch, heads, self.queries, self.features = q.shape
        _, self.key_heads, self.keys, self.values = v.shape
        self.group = heads // self.key_heads
        self.work = self.batch * heads * self.queries * self.keys * (self.features + self.values)
        self.is_supported = (
            q.dtype in (torch.float32, torch.float64)
            and k.shape[1] == v.shape[1]
            and ("x86" in host.simd().tags or is_small(self.work, _SMALL, _LEEWAY))
        )

    def group_as_queries(self) -> None:
        """The heads that share keys have one query each, and can then share a pass over them too."""
        for name, steps in self.steps.items():
            if name not in ("k", "v"):
                steps[1:3] = steps[1] * self.group, steps[1]
        self.queries, self.group = self.group, 1

    def routine(self, file: str, height: int, elements: int, in_place: int = 0, cost: int = 1) -> Routine:
        """Each thread has `elements` of work memory, and takes `height` queries at a time."""
        trips = self.batch * self.key_heads * self.group * ceil_div(self.queries, height)
        kernel = from_template(file, self.dtype, (GEMM, _SHARED), _HELPERS)._replace(
            trips=trips,
            max_threads=maximum(1, minimum(trips, cost * self.work // _WORK_PER_THREAD)),
            work_bytes=_rounded_up(elements * self.dtype.itemsize, 64),
            combines="dk" in self.atoms,
        )
        options = self.options
        settings = (
            *(step for role in _ROLES for step in self.steps.get(role, [0] * 4)),
            *(self.batch, self.key_heads, self.group, self.queries, self.keys, self.features, self.values),
            *(height, int(options.causal), int(options.kernel == "cpu"), in_place),
            *map(_bits, (options.scale, options.kept)),
        )
        return Routine(kernel, settings, [self.atoms.get(role) for role in _ROLES])


def forward(equation: Equation, strides: Sequence[Strides]) -> list[Routine]:
    problem = _Problem(equation, strides, "", "out saved")
    if not problem.is_supported:
        return []
    lanes, width = lanes_of(problem.dtype), problem.width
    features, values, keys = problem.features, problem.values, problem.keys
    in_rows = all(problem.steps[name][3] == 1 for name in "qkv") and not features % lanes + values % lanes
    in_place = at_least(_FEW_QUERIES, problem.queries) if in_rows and not problem.options.causal else 0
    height = _HEIGHT
    if in_rows and not problem.options.causal and problem.queries == 1:
        problem.group_as_queries()
        wanted = ceil_div(torch.get_num_threads(), value_of(problem.batch * problem.key_heads))
        height = min(_HEIGHT, ceil_div(value_of(problem.queries), wanted))
        in_place = int(height <= _FEW_QUERIES)
    packed = _rounded_up(keys, width) * features + keys * _rounded_up(values, width)
    elements = height * (_KEYS + lanes + _rounded_up(values, width)) + (1 - in_place) * packed
    return [problem.routine("attention_forward.c", height, elements, in_place, 1 + 3 * in_place)]


def backward(equation: Equation, strides: Sequence[Strides]) -> list[Routine]:
    problem = _Problem(equation, strides, "ct out saved", "dq dk dv dscores")
    is_flat = value_of(problem.queries) < _ENOUGH_QUERIES and value_of(problem.keys) >= _MANY_KEYS
    if not problem.is_supported or (is_flat and problem.group == 1 and problem.options.kernel == "cpu"):
        return []
    width, sizes, keys = problem.width, (problem.features, problem.values), problem.keys
    padded = [_rounded_up(size, width) for size in sizes]
    blocks = _HEIGHT * (2 * (_KEYS + lanes_of(problem.dtype)) + sum(padded))
    packed = _rounded_up(keys, width) * sum(sizes) + keys * padded[0]
    sums = 2 * keys * sum(_rounded_up(size, width // 2) for size in sizes)
    return [problem.routine("attention_backward.c", _HEIGHT, blocks + packed + sums, cost=2)]
