"""Tracing the functions that become nested programs: their carries, and what they close over."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from functrace import torch_internals
from functrace.errors import ConcretizationError, StructureError, UnsupportedError
from functrace.ir import Atom, Program, TensorType, inline
from functrace.ir.origin import located, user_location
from functrace.ir.promotion import can_cast
from functrace.staging import pytrees
from functrace.staging.attributes import of_same_class
from functrace.staging.staged import Staged
from functrace.staging.write_back import Write
from functrace.state.bodies import Runs, stage_stateless
from functrace.tracing.aliasing.overlap import footprint
from functrace.tracing.trace import Trace, is_scalar_operand
from functrace.tracing.tracer import type_of, untracked
from functrace.transforms.bodies import build_body
from functrace.transforms.flags import parts


class Leaves(NamedTuple):
    """A pytree whose tensors are operands or results of an equation. Its other leaves are static."""

    leaves: list[Any]
    tree: pytrees.Tree

    @staticmethod
    def of(value: Any) -> Leaves:
        """Arrays and numbers become tensors."""
        leaves, tree = pytrees.flatten_arguments(value)
        return Leaves([pytrees.as_tensor(leaf) for leaf in leaves], tree)

    def untracked(self) -> Leaves:
        """The same, for a result that is kept past the end of its trace only as a model."""
        return Leaves(list(map(untracked, self.leaves)), self.tree)

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [leaf for leaf in self.leaves if isinstance(leaf, torch.Tensor)]

    @property
    def types(self) -> list[TensorType]:
        return [type_of(tensor) for tensor in self.tensors]

    def paths(self, root: str) -> list[str]:
        """The path of each tensor."""
        named = zip(pytrees.leaf_paths(self.tree, root), self.leaves, strict=True)
        return [path for path, leaf in named if isinstance(leaf, torch.Tensor)]

    def build(self, tensors: Iterable[Any]) -> Any:
        given = iter(tensors)
        return self.tree.unflatten(
            [of_same_class(next(given), x) if isinstance(x, torch.Tensor) else x for x in self.leaves]
        )

    def match(self, value: Any, name: str, of: str, advice: str) -> list[torch.Tensor]:
        """The tensors of `value`, which must have this structure, these types and these static leaves."""
        types = [type_of(leaf) if isinstance(leaf, torch.Tensor) else None for leaf in self.leaves]
        found = pytrees.match_leaves(self.tree, types, value, name, of, advice)
        for position, (leaf, wanted, type) in enumerate(zip(found, self.leaves, types, strict=True)):
            if type is None and (isinstance(leaf, torch.Tensor) or leaf != wanted):
                path = pytrees.leaf_paths(self.tree, name)[position]
                message = f"{path} is {leaf!r}, but it must be {wanted!r} to match {of}."
                raise StructureError(located(message, advice=advice))
        return [leaf for leaf, type in zip(found, types, strict=True) if type]


def fitted(given: Any, model: Any) -> Any:
    """`given`, with each number as a tensor like the one at its place in `model`, if that can hold it."""
    leaves, tree = pytrees.flatten_arguments(given)
    try:
        counterparts = tree.flatten_up_to(model)
    except ValueError:  # whoever compares the two reports this
        return given

    def fit(leaf: Any, other: Any) -> Any:
        if not (pytrees.is_number(leaf) and isinstance(other, torch.Tensor)):
            return leaf
        fits = can_cast(type_of(pytrees.as_tensor(leaf)).dtype, other.dtype)
        return pytrees.as_tensor(leaf, other.dtype).to(other.device) if fits else leaf

    return tree.unflatten(map(fit, leaves, counterparts))


class Body(NamedTuple):
    """A traced function, and the tensors from outside it whose values it read while it was traced."""

    staged: Staged
    read: list[torch.Tensor]


def stage_body(
    name: str,
    types: Sequence[TensorType],
    reason: str,
    function: Callable[..., Any],
    runs: Runs,
) -> Body:
    """Trace `function` of a stand-in for each of `types`. These, and its draws, have no single value."""

    def placeholders(trace: Trace) -> list[Any]:
        trace.unreadable_draws = reason
        return [trace.placeholder(type, reason) for type in types]

    return Body(*stage_stateless(name, function, placeholders, runs))


class Closure:
    """The tensors that some bodies capture: first those that they only read, then those that they write."""

    def __init__(self, *bodies: Body) -> None:
        self._bodies = bodies
        self._tracked: dict[int, bool] = {}
        for staged, _ in bodies:
            for tensor, write in zip(self._written_by(staged), staged.writes, strict=True):
                self._tracked[id(tensor)] = self._tracked.get(id(tensor), False) or write.tracked
        captured = {
            self._key(staged, index): tensor
            for staged, _ in bodies
            for index, tensor in enumerate(staged.captured)
        }
        self._keys = [*(key for key in captured if key not in self._tracked), *self._tracked]
        self.tensors = [captured[key] for key in self._keys]
        self.fixed, self.written = parts(self.tensors, len(captured) - len(self._tracked))

    @staticmethod
    def _key(staged: Staged, index: int) -> Any:
        """Equal Python numbers share a tensor. If they shared an operand, values would shape the program."""
        tensor = staged.captured[index]
        return (id(staged), index) if is_scalar_operand(tensor) else id(tensor)

    @staticmethod
    def _written_by(staged: Staged) -> list[torch.Tensor]:
        return [staged.captured[write.operand - len(staged.program.inputs)] for write in staged.writes]

    def emit(self, body: Body, arguments: list[Atom], closed: list[Atom]) -> tuple[list[Atom], list[Atom]]:
        """The body's results, and the values that the written tensors have after it."""
        staged = body.staged
        values = dict(zip(self._keys, closed, strict=True))
        captured = [values[self._key(staged, index)] for index in range(len(staged.captured))]
        results, updates = parts(inline(staged.program, arguments + captured), staged.result_count)
        for tensor, update in zip(self._written_by(staged), updates, strict=True):
            if update.type != values[id(tensor)].type:
                raise UnsupportedError(located("functrace cannot resize a tensor inside a loop or a branch."))
            values[id(tensor)] = update
        return results, [values[key] for key in self._tracked]

    def require_separate(self, others: Sequence[torch.Tensor]) -> None:
        """Each written tensor is threaded through by itself, so no write may show in another operand."""
        if not self.written:
            return
        with torch_internals.without_torch_function():
            places = [footprint(tensor) for tensor in (*self.written, *others)]
        if any(places[i].meets(other) for i in range(len(self.written)) for other in places[i + 1 :]):
            message = (
                "A loop or a branch writes to a tensor that shares memory with another one that it uses."
            )
            raise UnsupportedError(located(message, advice="Clone one of them, or return the new value."))

    def require_loopable(self, others: Sequence[torch.Tensor]) -> None:
        self.require_separate([*self.fixed, *others])
        if any(id(tensor) in self._tracked for body in self._bodies for tensor in body.read):
            message = "The loop's Python code reads the value of a tensor that each step then changes."
            raise ConcretizationError(located(message, advice="Use torch.where, or functrace.cond."))

    def call(
        self, name: str, groups: Sequence[Sequence[torch.Tensor]], emit: Callable[..., Sequence[Atom]]
    ) -> list[torch.Tensor]:
        """Apply `emit(fixed, written, *groups)`, whose last results are the written tensors' values."""
        groups = [self.fixed, self.written, *groups]
        program: Program = build_body(
            [list(map(type_of, group)) for group in groups], emit, name, user_location()
        )
        writes = [
            Write(index, tracked) for index, tracked in enumerate(self._tracked.values(), len(self.fixed))
        ]
        derives = any(body.staged.has_derivatives for body in self._bodies)
        # A stand-in for a carry has no `requires_grad`, so a loop's body does not show what no_grad would stop.
        enables_grad = any(
            x.enables_grad and len(x.captured) == len(x.program.inputs) for x, _ in self._bodies
        )
        staged = Staged(program, [], None, [], writes, [], derives, enables_grad=enables_grad)
        return staged.apply([*itertools.chain(*groups)])
