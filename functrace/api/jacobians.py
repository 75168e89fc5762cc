"""`jacrev`, `jacfwd` and `hessian`."""

from __future__ import annotations

from typing import Any

from functrace.functions.batching import require_chunk_size
from functrace.functions.differentiated import Argnums
from functrace.functions.jacobians import call_jacobian
from functrace.staging.wrappers import Function, stands_for


# Pickles name this function and its parameters.
def _jacobian(
    f: Function, argnums: Argnums, has_aux: bool, chunk_size: int | None, reverse: bool
) -> Function:
    require_chunk_size(chunk_size)

    @stands_for(_jacobian, f, argnums=argnums, has_aux=has_aux, chunk_size=chunk_size, reverse=reverse)
    def jacobian(*args: Any, **kwargs: Any) -> Any:
        return call_jacobian(f, args, kwargs, argnums, has_aux, chunk_size, reverse)

    return jacobian


def jacrev(
    f: Function, argnums: Argnums = 0, *, has_aux: bool = False, chunk_size: int | None = None
) -> Function:
    """The Jacobian of `f`, a row at a time: the cheaper way when there are fewer outputs than inputs.

    The result mirrors the output, with a tree that mirrors the argument at `argnums` in place of each leaf.
    A block's shape is its output's followed by its input's. `chunk_size` bounds the rows computed at once.
    With `has_aux`, `f` returns `(output, aux)` and the result is `(jacobian, aux)`.
    """
    return _jacobian(f, argnums, has_aux, chunk_size, reverse=True)


def jacfwd(
    f: Function, argnums: Argnums = 0, *, has_aux: bool = False, chunk_size: int | None = None
) -> Function:
    """Like `jacrev`, a column at a time: the cheaper way when there are fewer inputs than outputs."""
    return _jacobian(f, argnums, has_aux, chunk_size, reverse=False)


def hessian(
    f: Function, argnums: Argnums = 0, *, has_aux: bool = False, chunk_size: int | None = None
) -> Function:
    """The second derivatives of `f`: `jacfwd` of `jacrev`."""
    options: dict[str, Any] = {"has_aux": has_aux, "chunk_size": chunk_size}
    return jacfwd(jacrev(f, argnums, **options), argnums, **options)
