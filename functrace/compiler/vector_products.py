"""Products of a vector and a matrix that has only a few rows or columns, as sums in kernels.

Such a product would not fill a routine's vectors. In a kernel it also joins its neighbours, so the loss of a
linear model and its gradient read the data once.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from functrace import primitives as p
from functrace.ir import CPU, Atom, Equation, Program, replay
from functrace.ir.builder import rewrite
from functrace.ir.sizes import is_same, value_of

# In elements of the matrix. The smallest have a routine that needs no kernel compiled.
_TINY = 1 << 9
_NARROW = 8


def _suits_a_kernel(equation: Equation) -> bool:
    if equation.primitive is not p.matmul_p:
        return False
    a, b = equation.operands
    if a.ndim != 2 or a.device != CPU or a.dtype not in (torch.float32, torch.float64):
        return False
    if not (is_same(a.shape[0], 1) or is_same(b.shape[1], 1)):
        return False
    sides = value_of(a.shape[1]), value_of(a.shape[0] * b.shape[1])
    return min(sides) < _NARROW and sides[0] * sides[1] > _TINY


def _emit(equation: Equation, operands: list[Atom]) -> Sequence[Atom]:
    if not _suits_a_kernel(equation):
        return replay(equation, operands)
    a, b = operands
    matrix, vector, axis = (a, b, 1) if is_same(b.shape[1], 1) else (b, a, 0)
    terms = matrix * p.broadcast_in_dim(p.reshape(vector, (a.shape[1],)), matrix.shape, (axis,))
    return [p.reshape(p.sum(terms, [axis]), equation.outputs[0].shape)]


def with_vector_products_as_sums(program: Program, _: object) -> Program:
    return rewrite(program, _emit) if any(map(_suits_a_kernel, program.equations)) else program
