"""The traces that a jitted function keeps, and what must hold for one to stand for a new call."""

from __future__ import annotations

import collections
import functools
import itertools
import weakref
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import torch

from functrace.api import execution
from functrace.api.keys import Key, metadata, weakly_held
from functrace.api.references import References
from functrace.api.retracing import Cause, differences
from functrace.api.shortcut import Shortcut
from functrace.api.staging import Function, Passed, Staged
from functrace.ir import Atom
from functrace.ir.random_state import RandomState, generators_of
from functrace.tracing import torch_internals
from functrace.tracing.overlap import footprint
from functrace.tracing.trace import is_scalar_operand

_MAX_KEYS = 64
# Traces kept for one key, which differ in the values that they read.
_MAX_VARIANTS = 8
# Of the tensors that a function can reach and does not compute with, but may ask for a shape or a dtype.
_MAX_BYSTANDERS = 64


def _bystanders(references: References, operands: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    known = set(map(id, operands))
    plain = (x for x in references.tensors if type(x) in (torch.Tensor, torch.nn.Parameter))
    dense = (x for x in plain if id(x) not in known and x.layout is torch.strided and not x.is_nested)
    return list(itertools.islice(dense, _MAX_BYSTANDERS))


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
        self,
        staged: Staged,
        arguments: Sequence[torch.Tensor],
        references: References,
        donated: Iterable[int],
    ) -> None:
        self.staged = staged
        returned = {leaf.operand for leaf in staged.result_leaves if type(leaf) is Passed}
        self.donated = [] if staged.writes else [index for index in donated if index not in returned]
        self.references = references
        pinned = {var for guard in staged.guards for equation in guard.equations for var in equation.outputs}
        self._pinned = [var for var in staged.program.inputs if var in pinned]
        self.captured = staged.captured[: len(staged.captured) - len(self._pinned)]
        self.watched = [x for x in self.captured if not is_scalar_operand(x)]
        self.watched += _bystanders(references, [*arguments, *self.captured])
        self._metadata = list(map(metadata, self.watched))
        self.shortcut: Shortcut | None = None
        self.is_kept = False
        self.last_failure: Cause | None = None
        self._generators = generators_of(equation for guard in staged.guards for equation in guard.equations)
        self._sharing = staged.writes and _sharing(staged, [*arguments, *self.captured])

    def is_current(self) -> bool:
        return self.references.unchanged() and list(map(metadata, self.watched)) == self._metadata

    def staleness(self) -> Cause:
        change = next(self.references.changes(), "the shape, dtype or requires_grad of a captured tensor")
        return Cause(str(change), "Pass it as an argument, or keep it in a tensor that you update in place.")

    def operands_for(self, arguments: list[torch.Tensor]) -> list[torch.Tensor] | None:
        """The program's operands for this call, or None, with nothing changed, if a guard fails."""
        staged = self.staged
        operands = arguments + self.captured
        if staged.writes and _sharing(staged, operands) != self._sharing:
            self.last_failure = Cause("the memory that its arguments share", "Clone those that it writes to.")
            return None
        if not staged.guards:
            return operands
        values: dict[Atom, torch.Tensor] = dict(
            zip(staged.program.inputs, execution.resolved(operands), strict=False)
        )
        before = RandomState(self._generators)
        with torch.no_grad(), torch_internals.without_autocast():
            failed = next((guard for guard in staged.guards if not guard.holds(values)), None)
        if failed is None:
            return operands + [values[var] for var in self._pinned]
        self.last_failure = Cause(
            failed.subject, "Move that out of it, or use torch.where or functrace.cond."
        )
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


class _Group:
    """The traces for one key, newest first, and why the last one to be dropped was."""

    def __init__(self) -> None:
        self.variants: list[Variant] = []
        self.cause: Cause | None = None
        self.watchers: list[weakref.ref[Any]] = []

    def drop_stale(self) -> list[Variant]:
        """Returns the others."""
        current = []
        for variant in self.variants:
            if variant.is_current():
                current.append(variant)
            else:
                self.cause = variant.staleness()
        self.variants = current
        return current


class Variants:
    """One function's traces. There is no lock: at worst, two threads trace the same call."""

    def __init__(self, f: Function) -> None:
        execution.caches[id(self)] = self
        self.shortcut: Shortcut | None = None
        self._function = f
        self._groups: dict[Key, _Group] = {}
        self._last_key: Key | None = None

    def clear(self) -> None:
        self.shortcut, self._groups, self._last_key = None, {}, None

    def find(self, key: Key, arguments: list[torch.Tensor]) -> tuple[Variant, list[torch.Tensor]] | None:
        """The variant for a call, and its operands."""
        group = self._groups.get(key)
        for variant in group.variants if group else ():
            if variant.is_current() and (operands := variant.operands_for(arguments)) is not None:
                return variant, operands
        return None

    def drop_stale(self) -> list[Variant]:
        """Let go of what outdated traces have captured. Returns the others."""
        self.shortcut = None
        return [variant for group in list(self._groups.values()) for variant in group.drop_stale()]

    def causes(self, key: Key) -> list[Cause]:
        """Why `find` has found nothing."""
        group = self._groups.get(key)
        if group is None:
            return list(differences(self._function, key, self._last_key)) if self._last_key else []
        cause = next((variant.last_failure for variant in group.variants), group.cause)
        return [cause] if cause else []

    def add(self, key: Key, variant: Variant) -> None:
        variant.is_kept = True
        group = self._groups.setdefault(key, _Group())
        group.variants = [variant, *group.variants[: _MAX_VARIANTS - 1]]
        forget = functools.partial(Variants._forget, weakref.ref(self), key)
        group.watchers = [weakref.ref(value, forget) for value in weakly_held(key)]
        self._last_key = key
        for oldest in list(self._groups)[:-_MAX_KEYS]:
            self._groups.pop(oldest, None)

    @staticmethod
    def _forget(owner: weakref.ref[Variants], key: Key, _: object) -> None:
        """A static argument has died, so what was captured from it can go too."""
        if (variants := owner()) is not None:
            variants.shortcut = None
            variants._groups.pop(key, None)
