"""`print`: an effect with no results, so nothing that is differentiated or recomputed ever needs it.

Its operands are a mask, then the values. The mask has a dimension for each `vmap`, and the values start with
those too: a line is printed for each example at which the mask holds.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from functrace.ir import Effect, Equation, Primitive, Program, TensorType
from functrace.ir.types import require
from functrace.primitives.rules import leading_batch

__all__ = ["Template", "print_p", "without_nested_prints", "without_prints"]


class Template(NamedTuple):
    """A format string with a field for each value, and which of those stand for Python numbers."""

    text: str
    numbers: tuple[bool, ...]

    def filled(self, values: Sequence[torch.Tensor]) -> str:
        pairs = zip(values, self.numbers, strict=True)
        return self.text.format(*[x.item() if is_number else x.detach() for x, is_number in pairs])

    def __str__(self) -> str:
        return repr(self.text)


def _infer(mask: TensorType, *values: TensorType, **_: Any) -> Sequence[TensorType]:
    require(mask.dtype == torch.bool, "cannot print where {} holds", mask)
    require(all(x.shape[: mask.ndim] == mask.shape for x in values), "cannot print {} by {}", values, mask)
    return ()


def _run(mask: torch.Tensor, *values: torch.Tensor, template: Template) -> Sequence[torch.Tensor]:
    for index in map(tuple, mask.nonzero().tolist()):
        print(template.filled([x[index] for x in values]), flush=True)
    return ()


print_p = Primitive(
    "print",
    _infer,
    _run,
    batch=leading_batch("print"),
    strides=lambda *_, **__: (),
    effects=frozenset({Effect.IO, Effect.PRINT}),
    multiple=True,
)


def without_nested_prints(equation: Equation) -> Equation:
    """`equation`, into the same variables, with nested programs that do not print."""
    if not equation.primitive.nests or Effect.PRINT not in equation.effects:
        return equation
    params = {k: without_prints(v) if isinstance(v, Program) else v for k, v in equation.params.items()}
    return equation.replace(params=params)


def without_prints(program: Program) -> Program:
    """`program`, for whoever runs it a second time."""
    if Effect.PRINT not in program.effects:
        return program
    equations = [without_nested_prints(e) for e in program.equations if e.primitive is not print_p]
    return program.replace(equations=equations).pruned()
