"""`jacrev`, `jacfwd` and `hessian`."""

from __future__ import annotations

from typing import Any

from functrace.api import pytrees
from functrace.api.differentiated import Argnums, TangentTree, differentiate, positions_of
from functrace.api.execution import call_staged, derived
from functrace.api.staging import Function
from functrace.api.vmap import require_chunk_size
from functrace.api.wrappers import stands_for
from functrace.errors import DifferentiationError
from functrace.ir.origin import located
from functrace.transforms.jacobian import jacobian_program


def _require_real(tangents: TangentTree, root: str) -> None:
    for position, type in enumerate(tangents.types):
        if type and type.dtype.is_complex:
            path = pytrees.leaf_paths(tangents.tree, root)[position]
            advice = "Split it into its real and imaginary parts, or use jvp or vjp."
            message = f"A Jacobian needs real values, but {path} is {type}."
            raise DifferentiationError(located(message, advice=advice))


def _jacobian(
    f: Function, argnums: Argnums, has_aux: bool, chunk_size: int | None, reverse: bool
) -> Function:
    require_chunk_size(chunk_size)

    @stands_for(_jacobian, f, argnums=argnums, has_aux=has_aux, chunk_size=chunk_size, reverse=reverse)
    def jacobian(*args: Any, **kwargs: Any) -> Any:
        traced = differentiate(f, args, kwargs, positions_of(argnums, len(args)), has_aux)
        _require_real(traced.inputs, "args")
        _require_real(traced.output, "output")
        program = derived(jacobian_program, traced.program, traced.active, traced.wanted, reverse, chunk_size)
        outputs = call_staged(traced.staged, traced.operands, program, is_derivative=True)
        width, height = sum(traced.active), sum(traced.wanted)
        rows = [traced.inputs.build(outputs[row * width : (row + 1) * width]) for row in range(height)]
        result = traced.output.build([row[0] for row in rows] if isinstance(argnums, int) else rows)
        if has_aux:
            return result, traced.staged.results(traced.operands, outputs[width * height :])[1]
        return result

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
