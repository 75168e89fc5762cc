"""Sparse products as native steps."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from functrace import primitives as p
from functrace.backends.cpu.routines import Routine, from_template
from functrace.ir import Equation, Var
from functrace.ir.sizes import is_same, maximum, value_of
from functrace.ir.strides import Strides, contiguous_strides, reshaped_strides
from functrace.primitives.sparse import BAD_INDEX, BAD_START, has_dense_rows, sampled_matmul, sparse_matmul

_LAYOUTS = ("coo", "csr", "csc")  # as sparse.c numbers them
# In multiplications, of which finding an entry takes as long as some more.
_WORK_PER_THREAD, _ENTRY_COST = 1 << 16, 8


def _routines(equation: Equation, strides: Sequence[Strides]) -> list[Routine]:
    (result,), layout = equation.outputs, equation.params["layout"]
    samples = equation.primitive is sampled_matmul
    given = [*zip(equation.operands, strides, strict=True), (result, contiguous_strides(result.shape))]
    tensors = [given[i] for i in (4, 0, 1, 3, 2)] if samples else given
    values, rows, _, x, y = buffers = [atom for atom, _ in tensors]
    if x.dtype not in (torch.float32, torch.float64) or not all(
        has_dense_rows(*pair) for pair in tensors[3:]
    ):
        return []
    *stack, entries = values.shape
    count, length, rank = math.prod(stack), x.shape[-1], len(stack)
    settings = [count, entries, y.shape[-2], x.shape[-2], length]
    for _, own in tensors:
        steps = reshaped_strides(tuple(stack), own[:rank], (count,)) if rank > 1 else own[:rank] or (0,)
        if steps is None:
            return []
        settings += (*steps, own[rank])
    kernel = from_template(
        "sparse.c",
        x.dtype,
        helpers=("across_add",),
        SAMPLES=int(samples),
        LAYOUT=_LAYOUTS.index(layout),
        INDEX_BITS=8 * rows.dtype.itemsize,
        IS_VECTOR=int(is_same(length, 1)),
    )
    # Threads that scatter all read every entry, which is most of the work for short rows.
    is_shared_out = samples or layout == "csr" or value_of(length) >= 2 * _ENTRY_COST or value_of(count) > 1
    work = count * entries * (length + _ENTRY_COST) if is_shared_out else 0
    checks = [
        Equation(p.check_p, (), (Var(rows.type),), {"error": RuntimeError, "message": text}, equation.origin)
        for text in (BAD_INDEX, BAD_START)
    ]
    kernel = kernel._replace(trips=-1, max_threads=maximum(1, work // _WORK_PER_THREAD))
    return [Routine(kernel, tuple(settings), buffers, checks)]


ROUTINES = dict.fromkeys((sparse_matmul, sampled_matmul), _routines)
