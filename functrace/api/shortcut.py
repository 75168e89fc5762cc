"""The quickest way from a call of a jitted function to its kernels."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from functrace.api import execution, pytrees
from functrace.api.edits import Edited
from functrace.api.keys import ambient_state, float_operand, is_float, static_key
from functrace.api.staging import Computed
from functrace.tracing import torch_internals

if TYPE_CHECKING:
    from functrace.api.variants import Variant


class Shortcut:
    """The last call's variant, reached with the least work if this call is of the same kind.

    It serves only calls with nothing to do but run: no value guards, no writes, and no history to record.
    """

    def __init__(
        self,
        variant: Variant,
        tree: pytrees.Tree,
        leaves: list[Any],
        static: Any,
        operands: list[torch.Tensor],
        backend: str,
    ) -> None:
        staged = variant.staged
        # Not the variant itself: in a reference cycle, the captured tensors would wait for the collector.
        self._staged, self._references = staged, variant.references
        self._captured, self._watched = variant.captured, variant.watched
        self._tree, self._backend, self._ambient = tree, backend, ambient_state()
        others = {
            i: leaf for i, leaf in enumerate(leaves) if i in static or not isinstance(leaf, torch.Tensor)
        }
        self._floats = [i for i, leaf in others.items() if i not in static and is_float(leaf)]
        self._statics = [(i, static_key(leaf)) for i, leaf in others.items() if i not in self._floats]
        self._operands = [i for i in range(len(leaves)) if i not in others or i in self._floats]
        self._tensors_match = torch_internals.tensor_guard(
            [*operands[: len(self._operands)], *variant.watched]
        )
        strides = tuple(operand.stride() for operand in operands)
        self._run = execution.executable_for(staged.program, strides, backend, staged.strides)
        self._returns_tensors = all(
            type(leaf) is Computed and leaf.is_tensor for leaf in staged.result_leaves
        )

    @staticmethod
    def suits(variant: Variant, operands: list[torch.Tensor]) -> bool:
        staged = variant.staged
        is_plain = all(a is b for a, b in zip(execution.resolved(operands), operands, strict=True))
        busy = (
            variant.donated
            or staged.result_tree.type is Edited
            or staged.guards
            or staged.writes
            or execution.needs_history(operands)
            or torch_internals.autocast_enabled()
        )
        return is_plain and not busy

    def attempt(self, tree: pytrees.Tree, leaves: list[Any], backend: str) -> Any:
        """The call's result, or NotImplemented."""
        if tree != self._tree or backend != self._backend or ambient_state() != self._ambient:
            return NotImplemented
        if self._floats or self._statics:
            if any(static_key(leaves[i]) != key for i, key in self._statics) or not all(
                is_float(leaves[i]) for i in self._floats
            ):
                return NotImplemented
            leaves = [float_operand(leaves[i]) if i in self._floats else leaves[i] for i in self._operands]
        if (
            not self._tensors_match(*leaves, *self._watched)
            or not self._references.unchanged()
            or torch_internals.inside_dual_level()
        ):
            return NotImplemented
        outputs = self._run(*leaves, *self._captured)
        if self._returns_tensors:
            return self._staged.result_tree.unflatten(outputs)
        return self._staged.results(leaves + self._captured, outputs)
