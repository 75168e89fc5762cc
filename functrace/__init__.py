"""JAX-style function transforms for plain PyTorch code."""

from functrace import errors
from functrace.api.derivatives import (
    grad,
    jvp,
    linear_transpose,
    linearize,
    stop_gradient,
    value_and_grad,
    vjp,
)
from functrace.api.execution import clear_caches
from functrace.api.inspection import eval_shape, make_ir, result_type
from functrace.api.jit import jit
from functrace.api.remat import remat
from functrace.ir import Program, TensorType

__version__ = "0.1.0"

__all__ = [
    "Program",
    "TensorType",
    "clear_caches",
    "errors",
    "eval_shape",
    "grad",
    "jit",
    "jvp",
    "linear_transpose",
    "linearize",
    "make_ir",
    "remat",
    "result_type",
    "stop_gradient",
    "value_and_grad",
    "vjp",
]
