"""The quickest way from a call of a jitted function to its kernels."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence, Set
from typing import Any

import torch

from functrace import torch_internals
from functrace.compiler.writes import Targets
from functrace.ir.sizes import bound
from functrace.ir.symbols import BINDINGS_KEPT, Binding
from functrace.jitting.calls import Call
from functrace.jitting.guards import StateGuards
from functrace.jitting.keys import ambient_state, float_operand, is_float, static_key
from functrace.jitting.patterns import Numbers, Pattern
from functrace.jitting.variables import Variables
from functrace.runtime.arrays import has_no_version, is_copy_of_array
from functrace.runtime.autograd.nodes import History, PreparedCall
from functrace.runtime.executables import executable_for
from functrace.runtime.operands import needs_grad_fn, resolved, without_subclasses
from functrace.staging import pytrees
from functrace.staging.in_place import InPlaceCall, Separation
from functrace.staging.mutation import Edited
from functrace.staging.staged import Computed, Staged
from functrace.state.unpacking import Unpacked
from functrace.tracing.interrupts import Uninterrupted
from functrace.tracing.subclasses import have_attributes

_dict_of = operator.attrgetter("__dict__")


class FastPath:
    """The last call's entry, reached with the least work if this call is of the same kind.

    It serves only calls with nothing to do but run: no value guards, and no writes but those in place.
    """

    def __init__(
        self,
        staged: Staged,
        guards: StateGuards,
        call: Call,
        operands: list[torch.Tensor],
        targets: Targets,
        has_edits: bool,
    ) -> None:
        (tree, backend, *_), leaves, static = call.key, call.leaves, call.static
        self._has_edits = has_edits
        self._staged, self._guards = staged, guards
        self._kind = tree, backend, ambient_state()
        others = {
            i: leaf for i, leaf in enumerate(leaves) if i in static or not isinstance(leaf, torch.Tensor)
        }
        self._floats = {i for i, leaf in others.items() if i not in static and is_float(leaf)}
        self._statics = [(i, static_key(leaf)) for i, leaf in others.items() if i not in self._floats]
        self._operands = [i for i in range(len(leaves)) if i not in others or i in self._floats]
        self._tensors_match = torch_internals.tensor_guard(operands[: len(self._operands)])
        self._with_grad_fn = None
        self._in_place = None
        if targets:
            self._in_place = Separation(staged, operands), InPlaceCall(staged, operands, backend, targets)
        elif needs_grad_fn(operands):
            options = staged.has_derivatives, staged.strides, History()
            self._with_grad_fn = PreparedCall(staged.program, operands, operands, backend, *options)
        else:
            self._run = executable_for(staged.program, operands, backend, staged.strides)
        self._returns_tensors = all(
            type(leaf) is Computed and leaf.is_tensor for leaf in staged.result_leaves
        ) and not (staged.appearances or staged.gradients or targets or has_edits)
        self._returns_one = self._returns_tensors and staged.result_tree.is_leaf()

    @staticmethod
    def suits(staged: Staged, operands: list[torch.Tensor], targets: Targets, has_edits: bool) -> bool:
        tree = staged.result_tree.child(0) if staged.gradients else staged.result_tree
        busy = (
            (tree.child(0) if has_edits else tree).type is Edited
            or (staged.gradients and not targets)
            or (has_edits and staged.writes)
            or staged.guards
            or (staged.writes and (not targets or None in targets))
            or staged.flags
            or staged.hooks
            or staged.enables_grad
            or (
                needs_grad_fn(operands)
                and (staged.views or staged.wrappers or any(map(has_no_version, operands)))
            )
        )
        return not busy and all(
            a is b for a, b in zip(without_subclasses(resolved(operands)), operands, strict=True)
        )

    def attempt(
        self, tree: pytrees.Tree, leaves: list[Any], backend: str, unpacked: Unpacked | None = None
    ) -> Any:
        """The call's result, or NotImplemented."""
        if (tree, backend, ambient_state()) != self._kind:
            return NotImplemented
        if self._floats or self._statics:
            if any(static_key(leaves[i]) != key for i, key in self._statics) or not all(
                is_float(leaves[i]) for i in self._floats
            ):
                return NotImplemented
            leaves = [float_operand(leaves[i]) if i in self._floats else leaves[i] for i in self._operands]
        if (
            not self._tensors_match(*leaves)
            or (any(map(_dict_of, leaves)) and self._is_marked(leaves))
            or not self._guards.hold()
            or torch_internals.inside_dual_level()
        ):
            return NotImplemented
        operands = leaves + self._guards.captured()
        if self._in_place:
            return self._write_in_place(*self._in_place, operands, unpacked.nodes if unpacked else ())
        if self._with_grad_fn is None:
            outputs = self._run(*operands)
        elif self._with_grad_fn.suits(operands):
            outputs = self._with_grad_fn.run(operands, operands.copy())
        else:
            return NotImplemented
        if self._returns_one:
            return outputs[0]
        if self._returns_tensors:
            return self._staged.result_tree.unflatten(outputs)
        result = self._staged.results(operands, outputs, unpacked.nodes if unpacked else ())
        if self._has_edits and unpacked:
            result, _, edits = result
            with Uninterrupted():
                unpacked.apply(edits)
        return result

    def _write_in_place(
        self, separation: Separation, call: InPlaceCall, operands: list[torch.Tensor], nodes: Sequence[Any]
    ) -> Any:
        staged, gradients, results = self._staged, self._staged.gradients, []
        if (gradients and not gradients.supply(operands)) or not separation.holds(operands):
            return NotImplemented
        if not gradients:
            return staged.results(operands, call(operands), nodes)
        gradients.release(operands)
        call(operands, lambda outputs: results.append(staged.results(operands, outputs, nodes)))
        return results.pop()

    def _is_marked(self, arguments: list[torch.Tensor]) -> bool:
        """Whether what is in their `__dict__` matters."""
        if self._in_place and any(map(is_copy_of_array, arguments)):
            return True
        return have_attributes(arguments) or bool(self._with_grad_fn and any(map(has_no_version, arguments)))


class VaryingPath:
    """For an entry that has symbols or unpacks state: a `FastPath` for each set of values that has come twice."""

    def __init__(self, call: Call, pattern: Pattern | None, variables: Variables, known: Set[int]) -> None:
        self._tree, self._static = call.key[0], call.static
        self._structure = call.unpacked and call.unpacked.structure
        self._sources = pattern.places if pattern else []
        self._variables, self._known = variables, known
        self._paths: dict[Numbers, tuple[FastPath, Binding | None] | None] = {}
        self._last: tuple[FastPath, Binding | None] | None = None  # which is quicker to try than to look up

    def _values(self, leaves: list[Any]) -> Numbers:
        """Those of the symbols. The path for them checks all other sizes."""
        values: list[int] = []
        for position, dim in self._sources:
            leaf = leaves[position]
            if dim is not None and isinstance(leaf, torch.Tensor) and leaf.layout is torch.strided:
                values += () if leaf.is_nested else (*leaf.shape, *leaf.stride())[dim : dim + 1]
            elif type(leaf) is int:
                values.append(leaf)
        return tuple(values)

    def note_call(self, leaves: list[Any], binding: Binding | None, make: Callable[[], FastPath]) -> None:
        values = self._values(leaves)
        if values not in self._paths:
            for oldest in list(self._paths)[: 1 - BINDINGS_KEPT]:
                self._paths.pop(oldest, None)
            self._paths[values] = None
        elif self._paths.get(values) is None:
            self._paths[values] = make(), binding

    def attempt(self, tree: pytrees.Tree, leaves: list[Any], backend: str) -> Any:
        if last := self._last:
            with bound(last[1]):
                if (result := last[0].attempt(tree, leaves, backend)) is not NotImplemented:
                    return result
            self._last = None
        if tree != self._tree:
            return NotImplemented
        unpacked = None
        if self._structure:
            leaves, unpacked, _ = self._variables.unpack(leaves, self._static)
            if not unpacked or unpacked.structure != self._structure:
                return NotImplemented
            if not self._known.isdisjoint(map(id, unpacked.nodes)):
                return NotImplemented
        if (found := self._paths.get(self._values(leaves))) is None:
            return NotImplemented
        self._last = None if unpacked else found
        with bound(found[1]):
            return found[0].attempt(tree, leaves, backend, unpacked)
