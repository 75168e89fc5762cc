"""Looking at a function without running it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from functrace import primitives as p
from functrace.api import pytrees
from functrace.api.staging import Function, stage_call, wraps
from functrace.api.tracebacks import user_facing
from functrace.ir import Atom, Equation, Literal, Program, TensorType, build_program, inline, replay
from functrace.ir.promotion import Operand, promoted_dtype
from functrace.tracing import torch_internals
from functrace.tracing.trace import is_scalar_operand
from functrace.tracing.tracer import type_of


def _with_numbers_inline(program: Program, operands: Sequence[torch.Tensor]) -> Program:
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


def make_ir(f: Function) -> Callable[..., Program]:
    """A function that takes `f`'s arguments and returns the `Program` that they trace to.

    Its inputs are the tensor arguments, then the captured tensors. Its outputs are the tensor results, then
    the new contents of any input that `f` writes to.
    """

    @wraps(f)
    @user_facing
    def traced(*args: Any, **kwargs: Any) -> Program:
        staged, operands = stage_call(f, args, kwargs)
        return _with_numbers_inline(staged.program, operands)

    return traced


@user_facing
def eval_shape(f: Function, *args: Any, **kwargs: Any) -> Any:
    """`f`'s result with a `TensorType` (shape, dtype, device) for each tensor, found without running it."""
    staged, operands = stage_call(f, args, kwargs)
    return staged.results(operands, staged.program.output_types)


def result_type(*operands: Any) -> torch.dtype:
    """The dtype that torch promotes `operands` to: tensors, arrays, Python numbers, or dtypes.

    A dtype counts as a tensor with dimensions.
    """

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

    return promoted_dtype(
        described(pytrees.from_numpy(x) if isinstance(x, np.ndarray) else x) for x in operands
    )
