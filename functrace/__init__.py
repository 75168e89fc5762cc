"""JAX-style function transforms for plain PyTorch code."""

from functrace.ir.builder import collector_paused as _collector_paused

# A full collection, over all that torch has made, would take nearly as long as these imports do.
with _collector_paused():
    from functrace import cuda, debug, distributed, errors, extend, policies, random, testing, tree
    from functrace.api import moved as _moved  # noqa: F401
    from functrace.api.caches import clear_caches
    from functrace.api.callbacks import pure_callback
    from functrace.api.control_flow import associative_scan, cond, fori_loop, scan, switch, while_loop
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
    from functrace.api.implicit import custom_linear_solve, custom_root
    from functrace.api.inspection import eval_shape, make_ir, result_type
    from functrace.api.jacobians import hessian, jacfwd, jacrev
    from functrace.api.jit import jit
    from functrace.api.laplacian import laplacian
    from functrace.api.remat import checkpoint_name, remat
    from functrace.api.saving import load, save
    from functrace.api.vmap import vmap
    from functrace.interop import higher_order as _higher_order  # noqa: F401
    from functrace.ir import Program, TensorType

__version__ = "0.1.0"

__all__ = [
    "Program",
    "TensorType",
    "associative_scan",
    "checkpoint_name",
    "clear_caches",
    "cond",
    "cuda",
    "custom_jvp",
    "custom_linear_solve",
    "custom_root",
    "custom_vjp",
    "debug",
    "distributed",
    "errors",
    "eval_shape",
    "explain",
    "extend",
    "fori_loop",
    "grad",
    "hessian",
    "jacfwd",
    "jacrev",
    "jit",
    "jvp",
    "laplacian",
    "linear_transpose",
    "linearize",
    "load",
    "make_ir",
    "policies",
    "pure_callback",
    "random",
    "remat",
    "result_type",
    "save",
    "scan",
    "stop_gradient",
    "switch",
    "testing",
    "tree",
    "value_and_grad",
    "vjp",
    "vmap",
    "while_loop",
]
