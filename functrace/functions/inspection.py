"""What `make_ir` and `result_type` make of their arguments."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from functrace import primitives as p
from functrace import torch_internals
from functrace.ir import Atom, Equation, Literal, Program, TensorType, build_program, inline, replay
from functrace.ir.promotion import Operand, promoted_dtype
from functrace.runtime.arrays import from_numpy
from functrace.tracing.trace import is_scalar_operand
from functrace.tracing.tracer import type_of


def with_numbers_inline(program: Program, operands: Sequence[torch.Tensor]) -> Program:
    """`program` with the function's Python numbers, which are inputs when it runs, as literals."""
    with torch_internals.untraced():
        numbers = [Literal(x.item(), type_of(x)) if is_scalar_operand(x) else None for x in operands]

    def emit(equation: Equation, values: list[Atom]) -> Sequence[Atom]:
        if equation.primitive is p.broadcast_p and isinstance(values[0], Literal):
            return [Literal(values[0].value, equation.outputs[0].type)]
        return replay(equation, values)

    def body(*inputs: Atom) -> list[Atom]:
        given = iter(inputs)
        return inline(program, [number or next(given) for number in numbers], emit)

    types = [var.type for var, number in zip(program.inputs, numbers, strict=True) if number is None]
    return build_program(types, body, program.name)


def common_dtype_of(*operands: Any) -> torch.dtype:

    def described(operand: Any) -> Operand:
        if isinstance(operand, torch.dtype):
            return TensorType((1,), operand)
        if isinstance(operand, torch.Tensor):
            return type_of(operand)
        if isinstance(operand, TensorType):
            return operand
        number = operand.item() if isinstance(operand, np.generic) else operand
        for kind in (bool, int, float, complex):
            if isinstance(number, kind):
                return kind
        raise TypeError(
            f"result_type takes tensors, arrays, numbers and dtypes, not {type(operand).__name__}"
        )

    return promoted_dtype(described(from_numpy(x) if isinstance(x, np.ndarray) else x) for x in operands)
