"""One call of a Jacobian."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from functrace.errors import DifferentiationError
from functrace.functions.differentiated import Argnums, TangentTree, differentiate, positions_of
from functrace.ir.origin import located
from functrace.runtime.executables import derived
from functrace.staging import pytrees
from functrace.staging.wrappers import Function
from functrace.transforms.jacobian import jacobian_program


def _require_real(tangents: TangentTree, root: str) -> None:
    for position, type in enumerate(tangents.types):
        if type and type.dtype.is_complex:
            path = pytrees.leaf_paths(tangents.tree, root)[position]
            advice = "Split it into its real and imaginary parts, or use jvp or vjp."
            message = f"A Jacobian needs real values, but {path} is {type}."
            raise DifferentiationError(located(message, advice=advice))


def call_jacobian(
    f: Function,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    argnums: Argnums,
    has_aux: bool,
    chunk_size: int | None,
    reverse: bool,
) -> Any:
    traced = differentiate(f, args, kwargs, positions_of(argnums, len(args)), has_aux, reverse=reverse)
    _require_real(traced.inputs, "args")
    _require_real(traced.output, "output")
    program = derived(jacobian_program, traced.program, traced.active, traced.wanted, reverse, chunk_size)
    outputs = traced.staged.transformed(program, is_derivative=True).apply(traced.operands)
    width, height = sum(traced.active), sum(traced.wanted)
    rows = [traced.inputs.build(outputs[row * width : (row + 1) * width]) for row in range(height)]
    result = traced.output.build([row[0] for row in rows] if isinstance(argnums, int) else rows)
    if has_aux:
        return result, traced.staged.results(traced.operands, outputs[width * height :])[1]
    return result
