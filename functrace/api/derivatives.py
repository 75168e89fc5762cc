"""The differentiating transforms."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from functrace.functions.derivatives import (
    call_grad,
    call_jvp,
    call_linear_transpose,
    call_linearize,
    call_vjp,
)
from functrace.functions.differentiated import (
    Argnums,
)
from functrace.staging.pytrees import detached
from functrace.staging.tracebacks import user_facing
from functrace.staging.wrappers import Function, stands_for


# Pickles name this function and its parameters.
def _gradient(function: Function, argnums: Argnums, has_aux: bool, keep_value: bool) -> Function:
    @stands_for(_gradient, function, argnums=argnums, has_aux=has_aux, keep_value=keep_value)
    def gradient(*args: Any, **kwargs: Any) -> Any:
        return call_grad(function, args, kwargs, argnums, has_aux, keep_value)

    return gradient


def grad(f: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """The gradient of a function that returns a real scalar.

    The result is shaped like the argument at `argnums`, or is a tuple of such if `argnums` is a tuple. A
    leaf that is not a float gets None. With `has_aux`, `f` returns `(loss, aux)` and the result is
    `(gradients, aux)`.
    """
    return _gradient(f, argnums, has_aux, keep_value=False)


def value_and_grad(f: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """Like `grad`, but the result is `(loss, gradients)`, or `((loss, aux), gradients)` with `has_aux`."""
    return _gradient(f, argnums, has_aux, keep_value=True)


@user_facing
def jvp(
    f: Function, primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False
) -> tuple[Any, ...]:
    """`(output, tangent)`: `f(*primals)` and its derivative along `tangents`, which mirror `primals`.

    With `has_aux`, `f` returns `(output, aux)` and the result is `(output, tangent, aux)`.
    """
    return call_jvp(f, primals, tangents, has_aux)


@user_facing
def vjp(f: Function, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`(output, pullback)`, where `pullback(cotangent)` gives a tuple with one gradient per primal.

    The cotangent mirrors the output. The pullback can be called any number of times. With `has_aux`, `f`
    returns `(output, aux)` and the result is `(output, pullback, aux)`.
    """
    return call_vjp(f, primals, has_aux)


@user_facing
def linearize(f: Function, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`(output, pushforward)`, where `pushforward(*tangents)` is the JVP at `primals`, without `f` running.

    With `has_aux`, `f` returns `(output, aux)` and the result is `(output, pushforward, aux)`.
    """
    return call_linearize(f, primals, has_aux)


@user_facing
def linear_transpose(f: Function, *primals: Any) -> Function:
    """The transpose of a linear function: it maps a cotangent to a tuple with one item per primal.

    Only the types of `primals` matter. Unlike `vjp`, it does not conjugate complex values.
    """
    return call_linear_transpose(f, primals)


def stop_gradient(tree: Any) -> Any:
    """`tree` with every tensor in it treated as a constant, in forward and in reverse mode."""
    return detached(tree)
