"""The derivative of a root, by the implicit function theorem. It is the rule of a `custom` identity."""

from __future__ import annotations

from dataclasses import dataclass

from functrace import primitives as p
from functrace.ir import Program
from functrace.ir.sizes import HoldsSizes
from functrace.primitives.rules import dense
from functrace.transforms.bodies import inline_here
from functrace.transforms.custom_rules import Call, Pushed, tangents_of


@dataclass(frozen=True)
class RootDerivative(HoldsSizes):
    """The operands are the root, what `function` closes over, which the rule covers, and what `solve` does.

    function  the root and the covered operands -> zeros
    solve     the root, a right-hand side and the remaining operands -> the solution of the linearized system
    """

    function: Program
    solve: Program

    def emit(self, call: Call) -> Pushed:
        """f(x, a) = 0, so (df/dx) dx = -(df/da) da."""
        root, end = call.again(), len(self.function.inputs)
        point = [*root, *call.operands[len(root) : end]]
        changes = tangents_of(self.function, point, [*[None] * len(root), *call.tangents], call.reverse)
        if not any(changes):
            return root, changes
        rhs = [dense(change and p.neg(change), x) for change, x in zip(changes, root, strict=True)]
        return root, list(inline_here(self.solve, [*root, *rhs, *call.operands[end:]]))
