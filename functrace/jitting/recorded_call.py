"""The call of a jitted function's own code, with a record of the Python state that it touches."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from functrace.staging.mutation import call_noting_edits
from functrace.staging.wrappers import Function
from functrace.state.changes import Changes
from functrace.state.recording import Recording


class RecordedCall:
    changes: Changes

    def __init__(self, f: Function, static: Sequence[Any]) -> None:
        self._function = f
        self.is_undone = False  # it has raised, and left no change
        self.recording = Recording([f, *static])

    def run(self, args: Any, kwargs: Any) -> Any:
        """The result, or if there are `changes.stores`, a pair of that and their values."""
        try:
            with self.recording.running():
                result = call_noting_edits(self._function, args, kwargs)
        except BaseException:
            changes = Changes(self.recording)
            changes.take_back()  # a call that raises stores nothing
            self.is_undone = changes.doubt is None
            raise
        changes = self.changes = Changes(self.recording)
        if changes.doubt:  # the tensors that it has stored become real where they are
            changes.stores, changes.rebindings = [], []
        return (result, changes.take_back()) if changes.stores else result
