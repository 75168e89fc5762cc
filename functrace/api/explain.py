"""`explain`: what a compiled call does."""

from __future__ import annotations

from typing import Any

from functrace import backends
from functrace.functions.explaining import explain_call
from functrace.jitting.function import Jitted
from functrace.jitting.module import jitted_function
from functrace.reports.explanation import Explanation
from functrace.staging.tracebacks import user_facing
from functrace.staging.wrappers import Function


@user_facing
def explain(f: Function, *args: Any, backend: str = "auto", **kwargs: Any) -> Explanation:
    """A report on how `jit(f)(*args, **kwargs)` would run. It compiles nothing and runs nothing.

    The report prints as text, and a notebook shows it as a page. If `f` uses `remat`, it is traced a second
    time without, for comparison. A `TensorType` will do for a tensor. With `backend="cuda"`, tensors on the CPU or
    on "meta" stand for ones on a GPU, and none is needed.
    """
    jitted = jitted_function(f)
    name = jitted.backend if backend == "auto" and isinstance(jitted, Jitted) else backends.validated(backend)
    if isinstance(jitted, Jitted):
        return explain_call(f, args, kwargs, name, jitted._donated.leaves_in, jitted._symbols_for)
    return explain_call(f, args, kwargs, name)
