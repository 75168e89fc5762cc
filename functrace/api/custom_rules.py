"""`custom_jvp` and `custom_vjp`."""

from functrace.functions.custom_rules import WithJvpRule, WithVjpRule
from functrace.staging.wrappers import Function


class custom_jvp(WithJvpRule):
    """`f` with a derivative of your own, which serves forward and reverse mode.

    The arguments at `nondiff_argnums` have no derivative, and reach the rule first.
    """

    def defjvp(self, rule: Function) -> Function:
        """Set `rule(*nondiff, primals, tangents) -> (output, tangent)`, which is linear in the tangents."""
        self.forward = rule
        return rule


class custom_vjp(WithVjpRule):
    """`f` with a backward function of your own. Forward mode works too if that is linear in the cotangent.

    The arguments at `nondiff_argnums` have no derivative, and reach the backward function first.
    """

    def defvjp(self, fwd: Function, bwd: Function) -> None:
        """Set `fwd(*args) -> (output, residuals)` and `bwd(*nondiff, residuals, cotangent) -> gradients`.

        The gradients are a tuple with an item per differentiable argument. None stands for zeros.
        """
        self.forward, self.backward = fwd, bwd
