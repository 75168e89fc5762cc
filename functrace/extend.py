"""Defining primitives, and interpreting programs. See [Extending functrace](extending.md)."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from functrace.functions.primitives import UserPrimitive
from functrace.functions.programs import evaluate_equation
from functrace.ir import Equation, Literal, Var
from functrace.staging.tracebacks import user_facing

__all__ = ["Equation", "Literal", "Primitive", "Var", "evaluate"]


@user_facing
def evaluate(equation: Equation, *operands: Any) -> list[torch.Tensor]:
    """The outputs of `equation`, for a tensor of each operand's type. It works inside any transform.

    A number, such as a literal's `value`, stands for a tensor that is full of it. A result may be a view of an operand.
    """
    return evaluate_equation(equation, operands)


class Primitive(UserPrimitive):
    """A new operation, which is one equation in a program. Call it with tensors, and with parameters by keyword.

    Every rule also gets those parameters. With `multiple_results`, each "result" below is a sequence.

    type_rule(*types)                 -> the `TensorType` of the result
    implementation(*tensors)          -> the result. It gets real tensors, and may run any code.
    jvp(tangents, operands, result)   -> the result's tangent, which must be linear in `tangents`
    transpose(cotangent, operands)    -> a cotangent for each operand that arrives as a `TensorType`, else None
    batch(operands, batched)          -> the results for a batch, which is dimension 0 of the `batched` operands
    scalar(*elements)                 -> one element of the result, for kernels to compute

    The last four are written in torch, and traced. Without `batch` or `scalar`, `vmap` loops over the examples.
    With `scalar` the primitive is elementwise: its operands broadcast, and any other rule can be left out.
    """

    def __init__(
        self,
        name: str,
        type_rule: Callable[..., Any],
        implementation: Callable[..., Any],
        jvp: Callable[..., Any] | None = None,
        *,
        transpose: Callable[..., Any] | None = None,
        batch: Callable[..., Any] | None = None,
        scalar: Callable[..., Any] | None = None,
        multiple_results: bool = False,
    ) -> None:
        rules = {
            "type_rule": type_rule,
            "implementation": implementation,
            "jvp": jvp,
            "transpose": transpose,
            "batch": batch,
            "scalar": scalar,
        }
        super().__init__(name, rules, bool(multiple_results))
