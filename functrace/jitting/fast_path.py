"""The quickest way from a call of a jitted function to its kernels."""

from __future__ import annotations

from typing import Any

import torch

from functrace import torch_internals
from functrace.jitting.guards import StateGuards
from functrace.jitting.keys import ambient_state, float_operand, is_float, static_key
from functrace.runtime.executables import executable_for
from functrace.runtime.operands import needs_grad_fn, resolved, without_subclasses
from functrace.staging import pytrees
from functrace.staging.mutation import Edited
from functrace.staging.staged import Computed, Staged
from functrace.tracing.subclasses import have_attributes


class FastPath:
    """The last call's entry, reached with the least work if this call is of the same kind.

    It serves only calls with nothing to do but run: no value guards, no writes, and no grad_fn to make.
    """

    def __init__(
        self,
        staged: Staged,
        guards: StateGuards,
        tree: pytrees.Tree,
        leaves: list[Any],
        static: Any,
        operands: list[torch.Tensor],
        backend: str,
    ) -> None:
        self._staged, self._guards, self._captured = staged, guards, guards.captured()
        self._tree, self._backend, self._ambient = tree, backend, ambient_state()
        others = {
            i: leaf for i, leaf in enumerate(leaves) if i in static or not isinstance(leaf, torch.Tensor)
        }
        self._floats = {i for i, leaf in others.items() if i not in static and is_float(leaf)}
        self._statics = [(i, static_key(leaf)) for i, leaf in others.items() if i not in self._floats]
        self._operands = [i for i in range(len(leaves)) if i not in others or i in self._floats]
        self._tensors_match = torch_internals.tensor_guard(operands[: len(self._operands)])
        self._run = executable_for(staged.program, operands, backend, staged.strides)
        self._returns_tensors = (
            all(type(leaf) is Computed and leaf.is_tensor for leaf in staged.result_leaves)
            and not staged.appearances
        )

    @staticmethod
    def suits(staged: Staged, operands: list[torch.Tensor]) -> bool:
        busy = (
            staged.result_tree.type is Edited
            or staged.guards
            or staged.writes
            or staged.flags
            or staged.hooks
            or staged.enables_grad
            or needs_grad_fn(operands)
            or torch_internals.autocast_enabled()
        )
        return not busy and all(
            a is b for a, b in zip(without_subclasses(resolved(operands)), operands, strict=True)
        )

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
            not self._tensors_match(*leaves)
            or have_attributes(leaves)
            or not self._guards.hold()
            or torch_internals.inside_dual_level()
        ):
            return NotImplemented
        outputs = self._run(*leaves, *self._captured)
        if self._returns_tensors:
            return self._staged.result_tree.unflatten(outputs)
        return self._staged.results(leaves + self._captured, outputs)
