"""Loops and branches that stay loops and branches in the program."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from functrace.functions.associative_scan import call_associative_scan
from functrace.functions.control_flow import (
    call_cond,
    call_fori_loop,
    call_scan,
    call_switch,
    call_while_loop,
)
from functrace.staging.tracebacks import user_facing
from functrace.staging.wrappers import Function


@user_facing
def scan(
    f: Function, init: Any, xs: Any = None, length: int | None = None, reverse: bool = False
) -> tuple[Any, Any]:
    """`(last carry, stacked ys)`, from `carry, y = f(carry, x)` for each row `x` of `xs`.

    `init`, `xs` and each `y` are pytrees. `f` is traced once, whatever the length. Without `xs`, it runs
    `length` times and `x` is None. With `reverse` the last row comes first, and each `y` lands at its `x`.
    """
    return call_scan(f, init, xs, length, reverse)


@user_facing
def while_loop(cond_fn: Function, body_fn: Function, init: Any) -> Any:
    """The last carry of `while cond_fn(carry): carry = body_fn(carry)`.

    It has derivatives in both modes, to any order, with no bound on the number of steps. Under `vmap`, each
    example stops at its own step.
    """
    return call_while_loop(cond_fn, body_fn, init)


@user_facing
def fori_loop(lower: Any, upper: Any, body_fn: Function, init: Any) -> Any:
    """The last carry of `for i in range(lower, upper): carry = body_fn(i, carry)`, with `i` a 0-dim tensor.

    With Python ints for bounds it is a `scan`. With a tensor for either, it is a `while_loop`.
    """
    return call_fori_loop(lower, upper, body_fn, init)


@user_facing
def cond(pred: Any, if_true: Function, if_false: Function, *operands: Any) -> Any:
    """`if_true(*operands) if pred else if_false(*operands)`, without reading `pred` while tracing.

    Both are traced, and must return the same structure, shapes and dtypes. Under `vmap`, each example takes
    its own branch.
    """
    return call_cond(pred, if_true, if_false, *operands)


@user_facing
def switch(index: Any, branches: Sequence[Function], *operands: Any) -> Any:
    """`branches[index](*operands)`, without reading `index` while tracing. It is clamped to the branches there are.

    All are traced, and must return the same structure, shapes and dtypes. Under `vmap`, each example takes its
    own branch.
    """
    return call_switch(index, branches, *operands)


@user_facing
def associative_scan(fn: Function, elems: Any, reverse: bool = False, dim: int = 0) -> Any:
    """`[a, fn(a, b), fn(fn(a, b), c), ...]` for the elements `a, b, c, ...` along `dim` of the pytree `elems`.

    `fn` must be associative. It gets many elements at a time, still along `dim`, and is called about twice for
    each doubling of the length. With `reverse` the results are `[..., fn(fn(z, y), x), fn(z, y), z]`.
    """
    return call_associative_scan(fn, elems, reverse, dim)
