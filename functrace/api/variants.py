"""The traces that a jitted function keeps, and what must hold for one to stand for a new call."""

from __future__ import annotations

import collections
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np
import torch

from functrace.api import execution, pytrees
from functrace.api.references import References
from functrace.api.staging import Computed, Passed, Staged
from functrace.ir import CPU, Atom
from functrace.ir.random_state import RandomState, generators_of
from functrace.tracing import torch_internals
from functrace.tracing.overlap import footprint
from functrace.tracing.trace import check_supported, is_scalar_operand


class _Identity:
    """A key for a static value that cannot be hashed, or whose equality says too little."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


def static_key(value: Any) -> Any:
    if isinstance(value, float | complex | np.generic):
        return type(value), repr(value)
    if isinstance(value, torch.Tensor) or not isinstance(value, Hashable):
        return _Identity(value)
    return type(value), value


def is_float(leaf: Any) -> bool:
    return isinstance(leaf, float | np.floating)


def float_operand(value: Any) -> torch.Tensor:
    return torch.scalar_tensor(value, dtype=torch.float64, device=CPU)


def metadata(tensor: torch.Tensor) -> Hashable:
    try:
        return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.requires_grad, tensor.layout
    except RuntimeError:
        check_supported(tensor)
        raise


def ambient_state() -> Hashable:
    autocast = torch_internals.autocast_enabled() and tuple(
        (torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)) for device in ("cpu", "cuda")
    )
    return torch.is_grad_enabled(), torch.get_default_dtype(), autocast, torch_internals.default_device()


def _sharing(staged: Staged, operands: Sequence[torch.Tensor]) -> list[tuple[int, int, int]]:
    """Which operands share memory with a written one, and at what distance."""
    places = [footprint(operand) for operand in operands]
    spaces: dict[Hashable, list[int]] = {}
    for index, place in enumerate(places):
        spaces.setdefault(place.space, []).append(index)
    return [
        (written, other, places[other].start - places[written].start)
        for written, _ in staged.writes
        for other in spaces[places[written].space]
        if other != written and places[written].meets(places[other])
    ]


class Variant:
    """One trace, with all that must still hold for it to stand for another call."""

    def __init__(
        self, staged: Staged, arguments: Sequence[torch.Tensor], roots: Iterable[Any], donated: Iterable[int]
    ) -> None:
        self.staged = staged
        returned = {leaf.operand for leaf in staged.result_leaves if type(leaf) is Passed}
        self.donated = [] if staged.writes else [index for index in donated if index not in returned]
        self.references = References(roots)
        pinned = {var for guard in staged.guards for equation in guard.equations for var in equation.outputs}
        self._pinned = [var for var in staged.program.inputs if var in pinned]
        self.captured = staged.captured[: len(staged.captured) - len(self._pinned)]
        self.watched = [x for x in self.captured if not is_scalar_operand(x)]
        self._metadata = list(map(metadata, self.watched))
        self.shortcut: Shortcut | None = None
        self._generators = generators_of(equation for guard in staged.guards for equation in guard.equations)
        self._sharing = staged.writes and _sharing(staged, [*arguments, *self.captured])

    def is_current(self) -> bool:
        return self.references.unchanged() and list(map(metadata, self.watched)) == self._metadata

    def operands_for(self, arguments: list[torch.Tensor]) -> list[torch.Tensor] | None:
        """The program's operands for this call, or None, with nothing changed, if a guard fails."""
        staged = self.staged
        operands = arguments + self.captured
        if staged.writes and _sharing(staged, operands) != self._sharing:
            return None
        if not staged.guards:
            return operands
        values: dict[Atom, torch.Tensor] = dict(
            zip(staged.program.inputs, execution.resolved(operands), strict=False)
        )
        before = RandomState(self._generators)
        with torch.no_grad(), torch_internals.without_autocast():
            if all(guard.holds(values) for guard in staged.guards):
                return operands + [values[var] for var in self._pinned]
        before.restore()
        return None

    def run(self, operands: list[torch.Tensor], backend: str) -> Any:
        if self.donated and not execution.needs_history(operands):
            return self.staged.results(operands, self._run_donating(execution.resolved(operands), backend))
        return self.staged.results(operands, execution.call_staged(self.staged, operands, backend=backend))

    def _run_donating(self, operands: list[torch.Tensor], backend: str) -> list[torch.Tensor]:
        """Only a tensor that is all of its memory, which no other operand shares, is given away."""
        memories = [operand.untyped_storage() for operand in operands]
        users = collections.Counter(memory.data_ptr() for memory in memories)
        donated = tuple(
            i
            for i in self.donated
            if users[memories[i].data_ptr()] == 1
            and memories[i].nbytes() == operands[i].nbytes
            and memories[i].resizable()
            and not operands[i].is_inference()
        )
        torch.autograd.graph.increment_version([operands[index] for index in donated])
        strides = tuple([operand.stride() for operand in operands])
        executable = execution.executable_for(
            self.staged.program, strides, backend, self.staged.strides, donated
        )
        return execution.execute(executable, operands)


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
        self._variant, self._tree, self._backend, self._ambient = variant, tree, backend, ambient_state()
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
            or staged.guards
            or staged.writes
            or execution.needs_history(operands)
            or torch_internals.autocast_enabled()
        )
        return is_plain and not busy

    def attempt(self, tree: pytrees.Tree, leaves: list[Any], backend: str) -> Any:
        """The call's result, or NotImplemented."""
        variant = self._variant
        if tree != self._tree or backend != self._backend or ambient_state() != self._ambient:
            return NotImplemented
        if self._floats or self._statics:
            if any(static_key(leaves[i]) != key for i, key in self._statics) or not all(
                is_float(leaves[i]) for i in self._floats
            ):
                return NotImplemented
            leaves = [float_operand(leaves[i]) if i in self._floats else leaves[i] for i in self._operands]
        if (
            not self._tensors_match(*leaves, *variant.watched)
            or not variant.references.unchanged()
            or torch_internals.inside_dual_level()
        ):
            return NotImplemented
        outputs = self._run(*leaves, *variant.captured)
        if self._returns_tensors:
            return variant.staged.result_tree.unflatten(outputs)
        return variant.staged.results(leaves + variant.captured, outputs)
