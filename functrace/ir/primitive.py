"""What a primitive is: a name and its rules."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from functrace.ir.builder import current_builder
from functrace.ir.program import PRIMITIVES, Atom, Equation, Var

Rule = Callable[..., Any]


class Effect(enum.Enum):
    """Equations with effects are never dropped or merged, and keep their order."""

    RANDOM = "random"
    CHECK = "check"
    IO = "io"
    # Comes with IO. Other processes take part, so it is also never repeated, masked or reordered by a read.
    COLLECTIVE = "collective"
    # Comes with IO. No value depends on it, so whoever runs a program again leaves it out.
    PRINT = "print"


@dataclass(eq=False, repr=False, slots=True)
class Primitive:
    """An operation of the IR. Calling it emits an equation into the current builder.

    Every rule also takes the equation's parameters as keywords. A rule returns one value, or a
    sequence if `multiple` is set. Tangents and cotangents are None where they are known to be zero.

    infer       (*operand types) -> result type; raises TypeRuleError
    run         (*tensors) -> tensor, in torch ops; it must not write to its operands
    jvp         (tangents, operands, result) -> tangent; called only if some tangent is not None
    joint_jvp   (tangents, operands, reverse) -> (results, tangents), both sequences; for rules that
                emit the primal themselves. `reverse` says that the tangents are going to be transposed.
    split_jvp   `joint_jvp` for `linearize`, where no equation may give both a result and a tangent
    transpose   (cotangent, operands) -> a cotangent per operand; linear operands arrive as `Linear`
    batch       (batching, operands, batched) -> result; batched values have the batch in dimension 0
    expand      (*operands) -> result, in other primitives; it stands in for any rule that is missing
    c           the scalar expression of an elementwise primitive (see backends/c/expression.py),
                or a function (dtype) -> expression
    strides     (*operand types) -> the strides that `run` gives each result, if not contiguous
    run_into    (*tensors, out) -> None, where torch can write into a planned buffer
    effects_of  () -> the effects, where they depend on the parameters
    """

    name: str
    infer: Rule
    run: Rule | None = None
    jvp: Rule | None = None
    joint_jvp: Rule | None = None
    split_jvp: Rule | None = None
    transpose: Rule | None = None
    batch: Rule | None = None
    expand: Rule | None = None
    c: str | Rule | None = None
    strides: Rule | None = None
    run_into: Rule | None = None
    effects: frozenset[Effect] = frozenset()
    effects_of: Rule | None = None
    multiple: bool = False
    elementwise: bool = False
    # Whether parameters may hold nested programs.
    nests: bool = False
    # Whether `run` may return its first operand's memory.
    aliases: bool = False

    def __post_init__(self) -> None:
        if PRIMITIVES.setdefault(self.name, self) is not self:
            raise ValueError(f"two primitives are named {self.name}")

    def bind(self, operands: Sequence[Atom], params: dict[str, Any]) -> tuple[Var, ...]:
        types = self.infer(*[operand.type for operand in operands], **params)
        outputs = tuple(map(Var, types)) if self.multiple else (Var(types),)
        builder = current_builder()
        builder.equations.append(Equation(self, tuple(operands), outputs, params, builder.origin))
        return outputs

    def __call__(self, *operands: Any, **params: Any) -> Atom:
        return self.bind(operands, params)[0]

    def many(self, *operands: Atom, **params: Any) -> tuple[Var, ...]:
        """Emit a primitive with several results."""
        return self.bind(operands, params)

    def listed(self, result: Any) -> Sequence[Any]:
        """A rule's result as one item per output."""
        return result if self.multiple else (result,)

    def unlisted(self, results: Sequence[Any]) -> Any:
        """The inverse of `listed`."""
        return results if self.multiple else results[0]

    def __repr__(self) -> str:
        return self.name
