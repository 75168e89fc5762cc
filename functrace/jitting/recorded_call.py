"""The call of a jitted function's own code, with a record of the Python state that it touches."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from functrace.errors import UnsupportedError
from functrace.ir.origin import located
from functrace.jitting import hook_writes
from functrace.jitting.training import keep_counts, run_unless, saved_tables
from functrace.staging import pytrees
from functrace.staging.mutation import call_noting_edits
from functrace.staging.objects import reachable
from functrace.staging.wrappers import Function
from functrace.state.bytecode import Use
from functrace.state.changes import Cause, Changes
from functrace.state.places import MISSING, Contents, Place
from functrace.state.recording import Recording
from functrace.state.stand_ins import remove_stand_ins
from functrace.state.unpacking import Edits, Unpacked
from functrace.tracing.training import Training

SHARED = Cause("an object that it reaches in two ways", "Reach it through the argument alone.")
_NEW_OBJECT = Cause("an object that it stores", "Make that before the call.")


class RecordedCall:
    """`has_stand_ins` says that the function is given some in the place of numbers."""

    changes: Changes

    def __init__(self, f: Function, static: Sequence[Any], unpacked: Unpacked | None) -> None:
        self._function, self._unpacked = f, unpacked or Unpacked((), ())
        classes = {type(node) for node in self._unpacked.nodes} - {dict, list}
        self.recording = Recording([f, *static, *classes], self._unpacked.places)
        self.has_stand_ins = False
        self.may_start_again = False  # after any error, since a stand-in may be to blame
        self.is_undone = False  # it has raised, and left no change
        self.has_edits = False  # to what is unpacked
        self.refused: list[Any] = []  # the classes and places that should not have been unpacked
        self._changed: list[Place] = []
        self.training = Training(self, reaches_operands=True)
        self.allows_stand_ins = True
        self._hook_writes: list[hook_writes.HookWrites] = []

    run_unless = staticmethod(run_unless)

    def may_defer_read(self) -> bool:
        if self.allows_stand_ins:
            self.has_stand_ins = self.may_start_again = True
        return self.allows_stand_ins

    def watching_hooks(self) -> AbstractContextManager[None]:
        self._hook_writes.append(hook_writes.HookWrites())
        return self._hook_writes[-1].around_backward()

    def take_back_step(self) -> None:
        """A training step that raises has updated no parameter, so its optimizer must stay as it was too."""
        for place in reversed(self._changed) if self.training.is_on else ():
            if place.uses & (Use.READ | Use.STORE):
                place.restore()

    def run(self, args: Any, kwargs: Any) -> Any:
        """The result. If there are `changes.stores` or edits, it comes with the values of those."""
        self._unpacked.watch()
        try:
            return self._run(args, kwargs)
        finally:
            self._unpacked.unwatch()

    def _run(self, args: Any, kwargs: Any) -> Any:
        unpacked, tests = self._unpacked, self.recording.type_tests
        try:
            with self.recording.running():
                result = call_noting_edits(self._function, args, kwargs)
        except BaseException as error:
            if self._hook_writes and isinstance(error, LookupError | AttributeError | TypeError):
                error.add_note(hook_writes.NOTE)
            changes, edits = Changes(self.recording), unpacked.edits()
            if not self._undo(changes, edits):  # a call that raises stores no tensor
                changes.take_back()
                unpacked.take_back({k: x for k, x in edits.items() if self.training.is_on or _has_tensors(x)})
                self.take_back_step()
            raise
        for backward_pass in self._hook_writes:
            backward_pass.watch(self.recording.reach)
        keep_counts(self.recording.reach, self.training.is_on)
        changes = self.changes = Changes(self.recording, has_guards=True)
        self._changed, edits = changes.changed, unpacked.edits()
        if self.has_stand_ins and tests.place:
            if self._undo(changes, edits) or tests.is_sure:
                message = f"{tests.place} asks for the exact type of a number that jit traces."
                raise UnsupportedError(located(message, advice="Use isinstance."))
            changes.doubt = Cause(f"the type of a number in {tests.place}", "Use isinstance.")
        if unpacked.structure:
            changes.doubt = self._doubt(edits) or changes.doubt
        if changes.doubt:  # the tensors that it has stored become real where they are
            changes.stores, changes.rebindings = [], []
            return result
        values, self.has_edits = changes.take_back(), bool(edits)
        unpacked.take_back(edits)
        return (result, values, edits) if values or edits else result

    def _undo(self, changes: Changes, edits: Edits) -> bool:
        """Prepare for another attempt, if there were stand-ins to blame."""
        self._changed = changes.changed
        is_wanted = self.may_start_again or (self.has_stand_ins and bool(self.recording.type_tests.place))
        self.is_undone = is_wanted and changes.can_restore and changes.restore_all()
        if self.is_undone:
            self._unpacked.take_back(edits)
        return self.is_undone

    def _doubt(self, edits: Edits) -> Cause | None:
        """Why the trace cannot stand for a call that has other objects of the same structure."""
        unpacked, changes, recording = self._unpacked, self.changes, self.recording
        owners, known = unpacked.identities(), recording.reach.known
        stored = pytrees.nodes([*(store.value for store in changes.stores), *edits.values()])
        keys = (address[-1] for address in recording.reach.places)  # which may be ids
        self.refused = [owners[x] for x in owners.keys() & {*known, *map(id, stored), *keys}]
        self.refused += [unpacked.leaf_owners[i] for i in unpacked.operands if vars(unpacked.leaves[i])]
        if not (recording.identified.isdisjoint([id(MISSING), *owners]) and unpacked.has_same_objects()):
            self.refused += unpacked.owners
        if (
            recording.has_run_apart
        ):  # as a custom operator's backward does, which takes what it reads for constant
            self.refused += (*unpacked.owners, *unpacked.places)
        # A step gets to these through variables, so no path shows that it stores there.
        of_optimizers = saved_tables(recording.reach)
        for number, (place, twin) in enumerate(zip(unpacked.places, recording.ignored, strict=True)):
            may_store = twin.uses & (Use.STORE | Use.COUNT) or place.address[0] in of_optimizers
            is_another_threads = ~number in edits and not may_store
            # A guard on all of its container would hold the stand-in.
            if is_another_threads or (place.address[0], Contents, False) in recording.reach.places:
                self.refused.append(place)
        if self.refused:
            return SHARED
        made = [x for x in pytrees.flatten(edits)[0] if id(x) not in owners and x is not None]
        is_shared = any(id(node) in known for node in pytrees.nodes(edits) if type(node) is not tuple)
        return _NEW_OBJECT if is_shared or not changes.is_repeatable(made) else None

    def refuse_held(self, constants: Sequence[Any]) -> bool:
        """Whether the parts of the result that all runs share hold something of this call's own."""
        owners = self._unpacked.identities()
        held = map(id, reachable(constants, self.recording.reach.known)) if owners else ()
        refused = [owners[x] for x in owners.keys() & held]
        self.refused += refused
        return bool(refused)

    def remove_stand_ins(self, *objects: Any) -> None:
        """From the state, once what was traced has run or failed."""
        if self.has_stand_ins:
            unpacked = self._unpacked
            old = self.recording.reach.known
            remove_stand_ins([*self._changed, *unpacked.places], [*unpacked.nodes, *objects], old)


def _has_tensors(value: Any) -> bool:
    return any(isinstance(leaf, torch.Tensor) for leaf in pytrees.flatten(value)[0])
