"""Under `vmap`, a branch or a step runs for the examples that skip it too. These give them values that do no harm."""

from __future__ import annotations

from collections.abc import Sequence

from functrace import primitives as p
from functrace.ir import Atom, Equation, Primitive, Program, replay
from functrace.ir.builder import rewrite
from functrace.primitives.rules import leading_batch
from functrace.transforms.bodies import memoized


def where_rows(mask: Atom, x: Atom, y: Atom) -> Atom:
    """For each example, its row of `x` if `mask` holds there and otherwise its row of `y`."""
    return p.where(p.broadcast_in_dim(p.to_device(mask, x.device), x.shape, range(mask.ndim)), x, y)


def with_safe_rows(mask: Atom, operands: Sequence[Atom], batched: Sequence[bool]) -> list[Atom]:
    """`operands`, in which each example outside `mask` is a constant copy of the first one inside it.

    A body that runs on these meets only values that it would meet in a Python loop. So the examples that
    should skip it cannot fail a check, loop forever, or multiply their zero cotangents by an infinity.
    The mask's dimensions before its last are those of further `vmap`s.
    """
    axis = mask.ndim - 1
    first = p.argmax(mask, axis=axis)

    def replaced(x: Atom) -> Atom:
        outer = [p.iota(first.shape, dim, x.device) for dim in range(axis)]
        stand_in = p.gather(p.stop_gradient(x), *outer, p.to_device(first, x.device))
        return where_rows(mask, x, p.broadcast_along(stand_in, x.shape, (axis,)))

    return [replaced(x) if flag else x for x, flag in zip(operands, batched, strict=True)]


def can_fail(*bodies: Program) -> bool:
    """Whether an example that should skip them could fail a check in them, or hang."""
    return any(equation.effects or equation.primitive.nests for body in bodies for equation in body.equations)


# (mask, x) -> x, in which the rows outside the mask may be anything. It costs nothing until `with_rows_made_safe`.
skipped_rows: Primitive = Primitive(
    "skipped_rows",
    lambda mask, x: x,
    jvp=lambda tangents, operands, _: skipped_rows(operands[0], tangents[1]),
    batch=leading_batch("skipped_rows"),
    expand=lambda mask, x: x,
)


def with_skipped_rows(mask: Atom, operands: Sequence[Atom], batched: Sequence[bool]) -> list[Atom]:
    """`with_safe_rows`, for a body in which only reverse mode could tell the difference."""
    return [skipped_rows(mask, x) if flag else x for x, flag in zip(operands, batched, strict=True)]


@memoized
def with_rows_made_safe(body: Program) -> Program:
    def emit(equation: Equation, operands: list[Atom]) -> Sequence[Atom]:
        if equation.primitive is skipped_rows:
            return with_safe_rows(operands[0], operands[1:], [True])
        return replay(equation, operands)

    return rewrite(body, emit) if any(e.primitive is skipped_rows for e in body.equations) else body
