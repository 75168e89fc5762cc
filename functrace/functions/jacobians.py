"""One call of a Jacobian or a Laplacian."""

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
from functrace.transforms.laplacian import laplacian_program


def _require_real(tangents: TangentTree, root: str, subject: str = "Jacobian") -> None:
    for position, type in enumerate(tangents.types):
        if type and type.dtype.is_complex:
            path = pytrees.leaf_paths(tangents.tree, root)[position]
            advice = "Split it into its real and imaginary parts, or use jvp or vjp."
            message = f"A {subject} needs real values, but {path} is {type}."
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


def call_laplacian(
    f: Function, args: Sequence[Any], kwargs: dict[str, Any], argnums: Argnums, has_aux: bool
) -> Any:
    traced = differentiate(f, args, kwargs, positions_of(argnums, len(args)), has_aux, reverse=False)
    _require_real(traced.inputs, "args", "Laplacian")
    program = derived(laplacian_program, traced.program, traced.active, traced.wanted)
    outputs = traced.staged.transformed(program, is_derivative=True).apply(traced.operands)
    width = sum(traced.active) + 1
    count = width * sum(traced.wanted)
    rows = [traced.inputs.build(outputs[start : start + width - 1]) for start in range(0, count, width)]
    gradient = traced.output.build([row[0] for row in rows] if isinstance(argnums, int) else rows)
    value, aux = traced.staged.results(traced.operands, outputs[count:])
    result = value, gradient, traced.output.build(outputs[width - 1 : count : width])
    return (result, aux) if has_aux else result
