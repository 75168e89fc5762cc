"""JAX-style function transforms for plain PyTorch code."""

from functrace.ir.builder import collector_paused as _collector_paused

# A full collection, over all that torch has made, would take nearly as long as these imports do.
with _collector_paused():
    from functrace import cuda, debug, distributed, errors, extend, policies, random, testing, tree
    from functrace.api import moved as _moved
    from functrace.api.caches import clear_caches
    from functrace.api.callbacks import *  # noqa: F403
    from functrace.api.control_flow import *  # noqa: F403
    from functrace.api.control_flow import cond, fori_loop, scan, while_loop
    from functrace.api.custom_rules import custom_jvp, custom_vjp
    from functrace.api.derivatives import (
        grad,
        jvp,
        linear_transpose,
        linearize,
        stop_gradient,
        value_and_grad,
        vjp,
    )
    from functrace.api.explain import explain
    from functrace.api.implicit import *  # noqa: F403
    from functrace.api.inspection import eval_shape, make_ir, result_type
    from functrace.api.jacobians import hessian, jacfwd, jacrev
    from functrace.api.jit import jit
    from functrace.api.laplacian import *  # noqa: F403
    from functrace.api.remat import checkpoint_name, remat
    from functrace.api.saving import *  # noqa: F403
    from functrace.api.vmap import vmap
    from functrace.interop import higher_order as _higher_order
    from functrace.ir import Program, TensorType

# ruff: noqa: F401
__version__ = "0.1.0"

__all__ = [
    "Program",
    "TensorType",
    "checkpoint_name",
    "clear_caches",
    "cond",
    "cuda",
    "custom_jvp",
    "custom_vjp",
    "debug",
    "distributed",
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
    "policies",
    "remat",
    "result_type",
    "scan",
    "stop_gradient",
    "testing",
    "value_and_grad",
    "vjp",
    "vmap",
    "while_loop",
]
