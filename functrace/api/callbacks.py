"""Python code inside a program."""

from __future__ import annotations

from typing import Any

from functrace.functions.callbacks import call_pure_callback
from functrace.staging.tracebacks import user_facing
from functrace.staging.wrappers import Function


@user_facing
def pure_callback(
    callback: Function, result_shape_dtypes: Any, *args: Any, vmap_method: str | None = None, **kwargs: Any
) -> Any:
    """`callback(*args, **kwargs)`, called as the program runs, with a NumPy copy of each tensor.

    `result_shape_dtypes` is a pytree with a `TensorType`, or a tensor, like each array that it returns. For
    a derivative, wrap this in a `custom_jvp` or a `custom_vjp`. Under `vmap` it is called for each example,
    unless `vmap_method` is "broadcast_all", which gives every tensor the batch dimension, or "expand_dims",
    which gives those outside the batch one of size 1.
    """
    return call_pure_callback(callback, result_shape_dtypes, args, kwargs, vmap_method)
