"""`laplacian`."""

from __future__ import annotations

from typing import Any

from functrace.functions.differentiated import Argnums
from functrace.functions.jacobians import call_laplacian
from functrace.staging.wrappers import Function, stands_for


def laplacian(f: Function, argnums: Argnums = 0, *, has_aux: bool = False) -> Function:
    """A function that returns `(value, gradient, laplacian)` of `f`, from one forward pass.

    The gradient is laid out as `jacfwd`'s result, so for a scalar it mirrors the argument at `argnums`. The
    Laplacian mirrors the value: it sums the second derivatives in all elements of those arguments, which must be
    real. With `has_aux`, `f` returns `(output, aux)` and the result is `((value, gradient, laplacian), aux)`.
    """

    @stands_for(laplacian, f, argnums=argnums, has_aux=has_aux)
    def with_laplacian(*args: Any, **kwargs: Any) -> Any:
        return call_laplacian(f, args, kwargs, argnums, has_aux)

    return with_laplacian
