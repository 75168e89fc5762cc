"""JAX-style function transforms for plain PyTorch code."""

from functrace import errors
from functrace.api.control_flow import cond, fori_loop, scan, while_loop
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
from functrace.api.explain import explain
from functrace.api.inspection import eval_shape, make_ir, result_type
from functrace.api.jacobians import hessian, jacfwd, jacrev
from functrace.api.jit import jit
from functrace.api.remat import remat
from functrace.api.vmap import vmap
from functrace.ir import Program, TensorType

__version__ = "0.1.0"

__all__ = [
    "Program",
    "TensorType",
    "clear_caches",
    "cond",
    "errors",
    "eval_shape",
    "explain",
    "fori_loop",
    "grad",
    "hessian",
    "jacfwd",
    "jacrev",
    "jit",
    "jvp",
    "linear_transpose",
    "linearize",
    "make_ir",
    "remat",
    "result_type",
    "scan",
    "stop_gradient",
    "value_and_grad",
    "vjp",
    "vmap",
    "while_loop",
]
