"""Derivatives of what a solver finds."""

from __future__ import annotations

from typing import Any

from functrace.functions.implicit import call_custom_linear_solve, call_custom_root
from functrace.staging.tracebacks import user_facing
from functrace.staging.wrappers import Function


@user_facing
def custom_root(
    f: Function, initial_guess: Any, solve: Function, tangent_solve: Function, has_aux: bool = False
) -> Any:
    """`solve(f, initial_guess)`, a root of `f`, with derivatives in whatever `f` closes over.

    They come from `f(x) = 0`, which is not checked, in both modes and to any order. Neither solver is
    differentiated. `tangent_solve(g, y)` returns the `x` with `g(x) = y`, where `g` is `f` linearized at the
    root. If it iterates or calls back, reverse mode gives it the transpose of that as `g`. With `has_aux`,
    `solve` returns `(root, aux)`, and so does this.
    """
    return call_custom_root(f, initial_guess, solve, tangent_solve, has_aux)


@user_facing
def custom_linear_solve(
    matvec: Function,
    b: Any,
    solve: Function,
    transpose_solve: Function | None = None,
    symmetric: bool = False,
    has_aux: bool = False,
) -> Any:
    """`solve(matvec, b)`, the `x` with `matvec(x) = b`, with derivatives in `b` and what `matvec` closes over.

    Each derivative is another solve. Reverse mode calls `transpose_solve(vecmat, y)`, where `vecmat` is the
    transpose of `matvec`, not conjugated. For a `symmetric` system, that is `solve` by default. With
    `has_aux`, both solvers return `(x, aux)`, and so does this.
    """
    return call_custom_linear_solve(matvec, b, solve, transpose_solve, symmetric, has_aux)
