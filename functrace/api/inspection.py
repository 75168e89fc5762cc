"""Looking at a function without running it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from functrace.functions.inspection import common_dtype_of, trace_program
from functrace.ir import Program
from functrace.jitting.function import Jitted
from functrace.jitting.module import jitted_function
from functrace.staging.stage import stage_types
from functrace.staging.tracebacks import user_facing
from functrace.staging.wrappers import Function, wraps


def make_ir(f: Function) -> Callable[..., Program]:
    """A function that takes `f`'s arguments and returns the `Program` that they trace to.

    Its inputs are the tensor arguments, then the captured tensors. Its outputs are the tensor results, then
    the new contents of any input that `f` writes to. A `TensorType` will do for a tensor, on any device, even
    one that this machine lacks. If `f` is jitted, the sizes that it takes to vary are symbols.

    The program can be called like `f`, on tensors of the same types. Any other argument must stay as it was.
    """

    @wraps(f)
    @user_facing
    def traced(*args: Any, **kwargs: Any) -> Program:
        jitted = jitted_function(f)
        vary = jitted._symbols_for if isinstance(jitted, Jitted) else None
        return trace_program(f, args, kwargs, vary)

    return traced


@user_facing
def eval_shape(f: Function, *args: Any, **kwargs: Any) -> Any:
    """`f`'s result with a `TensorType` (shape, dtype, device) for each tensor, found without running it.

    The arguments may be `TensorType`s too.
    """
    staged, operands = stage_types(f, args, kwargs)
    return staged.results(operands, staged.program.output_types)


def result_type(*operands: Any) -> torch.dtype:
    """The dtype that torch promotes `operands` to: tensors, arrays, Python numbers, or dtypes.

    A dtype counts as a tensor with dimensions.
    """
    return common_dtype_of(*operands)
