"""Tracing one call of a jitted function into an entry for its cache."""

from __future__ import annotations

import contextlib
from collections.abc import Collection
from typing import Any

import torch

from functrace.backends import progress
from functrace.ir.sizes import bound
from functrace.jitting.cache import CacheEntry
from functrace.jitting.calls import Call
from functrace.jitting.checking import Snapshot
from functrace.jitting.keys import is_float
from functrace.jitting.patterns import Pattern
from functrace.jitting.recorded_call import SHARED, RecordedCall
from functrace.staging import pytrees
from functrace.staging.stage import lift, stage
from functrace.staging.staged import Given, Staged
from functrace.staging.wrappers import Function, name_of
from functrace.state.changes import Cause
from functrace.state.places import Place
from functrace.tracing.floats import FloatTracer
from functrace.tracing.subclasses import have_attributes
from functrace.tracing.symbolic import use_symbols
from functrace.tracing.trace import Trace
from functrace.tracing.tracer import untracked
from functrace.tracing.training import Training

_ESCAPES = Cause("a tensor that it stores", "Return the new value, or update a tensor in place.")


class Attempt(contextlib.AbstractContextManager["Attempt"]):
    """One trace. Leave it after its run, so that the state holds plain numbers again."""

    entry: CacheEntry
    operands: list[torch.Tensor]
    doubt: Cause | None  # why it is good for this call alone
    overwritten: list[Place]

    def __init__(self, f: Function, call: Call, pattern: Pattern | None) -> None:
        self._name, self.call, self.pattern = name_of(f), call, pattern
        self.binding = pattern.symbols.example if pattern else None
        self._given = [i for i in range(len(call.leaves)) if call.is_operand(i)]
        self._ints, self._layouts = pattern.stand_ins(call.leaves) if pattern else ({}, {})
        others = [x for i, x in enumerate(call.leaves) if not call.is_operand(i)]
        subclasses = {type(x) for x in call.arguments} - {torch.Tensor, torch.nn.Parameter}
        static = [*others, *subclasses, *pytrees.static_parts(call.key[0])]
        self.recorded = RecordedCall(f, static, call.unpacked)
        floats = [i for i in self._given if is_float(call.leaves[i])]
        self.recorded.has_stand_ins = bool(pattern or floats)
        self.recorded.may_start_again = bool(pattern) or any(i >= call.key[0].num_leaves for i in floats)

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        with (
            contextlib.closing(self.recorded.recording),
            bound(self.binding),
        ):
            if error is not None and not (hasattr(self, "entry") and self.entry.has_stored):
                self.recorded.take_back_step()
            self.recorded.remove_stand_ins(error)
            self.recorded.training = Training()  # it has the operands, and refers back

    def trace(self, donated: Collection[int], takes_snapshot: bool) -> None:
        """`donated` are positions among the leaves."""
        call, pattern, recorded = self.call, self.pattern, self.recorded
        try:
            with bound(self.binding), progress.tracing(self._name):
                staged = stage(self._name, self._body, pass_operands=True, runs=True)
                self._mark_nodes(staged)
                reach, changes = recorded.recording.reach, recorded.changes
                self.operands, self.overwritten = call.arguments + staged.captured, changes.overwritten
                self.doubt = changes.doubt or (_ESCAPES if staged.escaped else None)
                if recorded.refuse_held([staged.result_leaves, pytrees.static_parts(staged.result_tree)]):
                    self.doubt = SHARED
                offered = () if staged.escaped or have_attributes(call.arguments) else donated
                indices = [index for index, position in enumerate(self._given) if position in offered]
                snapshot = Snapshot(reach) if takes_snapshot and not self.doubt else None
                self.entry = CacheEntry(staged, call.arguments, reach, changes, indices, snapshot)
        finally:
            if pattern:
                pattern.close()
        self.entry.has_edits = recorded.has_edits
        self.entry.known = frozenset(reach.known if call.unpacked else ())
        self.entry.pattern = None if pattern is None or pattern.symbols.is_fixed else pattern

    def _mark_nodes(self, staged: Staged) -> None:
        if unpacked := self.call.unpacked:
            given = {id(node): Given(number) for number, node in enumerate(unpacked.nodes)}
            staged.result_leaves = [given.get(id(leaf), leaf) for leaf in staged.result_leaves]

    def _body(self, trace: Trace) -> Any:
        call, tree, unpacked = self.call, self.call.key[0], self.call.unpacked
        trace.training, trace.has_floats = self.recorded.training, self.recorded.training.is_on
        if self.pattern:
            use_symbols(trace, self.pattern.symbols, self._layouts)
        tensors, first = dict(zip(self._given, call.arguments, strict=True)), tree.num_leaves
        values = [
            self._stand_in(trace, position, tensors.get(position)) for position in range(len(call.leaves))
        ]
        self._layouts.clear()  # an argument that the function has also captured keeps its shape there
        swapped = []
        for position, (old, new) in enumerate(zip(call.leaves[first:], values[first:], strict=True)):
            if unpacked and new is not old and type(old) is torch.Tensor:
                trace.substitutes[id(old)] = new
                unpacked.operands.add(position)
            elif unpacked and new is not old:
                unpacked.swap(position, old, new)
                swapped.append((position, new, old))
        try:
            result = self.recorded.run(*tree.unflatten(values[:first]))
            trace.old_objects = {
                *self.recorded.recording.reach.known,
                *map(id, unpacked.nodes if unpacked else ()),
            }
            return result
        finally:
            for position, new, old in swapped if unpacked else ():
                unpacked.swap(position, new, old)  # type: ignore[union-attr]
            # The result may have the tensors themselves, but these tracers must not count as having escaped.
            trace.substitutes.update({key: untracked(x) for key, x in trace.substitutes.items()})
            new = None

    def _stand_in(self, trace: Trace, position: int, operand: torch.Tensor | None) -> Any:
        call, leaf = self.call, self.call.leaves[position]
        if position in call.static or position in self._ints or position in call.objects:
            return self._ints.get(position, call.objects.get(position, leaf))
        if operand is not None and is_float(leaf):
            trace.has_floats = True
            return FloatTracer(trace.argument(operand), leaf if position >= call.key[0].num_leaves else None)
        return lift(trace, leaf)
