"""Telling the user, once, why a jitted function keeps being traced."""

from __future__ import annotations

import collections
import contextlib
import inspect
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from functrace.ir.origin import user_location
from functrace.jitting.keys import METADATA, Key
from functrace.staging.pytrees import Tree
from functrace.staging.wrappers import Function, name_of
from functrace.state.changes import Cause

_PATIENCE = 8  # traces for one cause
_EVICTED = Cause("the kind of call", "Call it in fewer ways.")


def path_of(f: Function, accessor: Any) -> str:
    """A leaf of (args, kwargs), as the function would name it."""
    is_keyword, entry = accessor.path[:2]
    root = entry if is_keyword else f"args[{entry}]"
    with contextlib.suppress(TypeError, ValueError, IndexError):
        parameter = list(inspect.signature(f).parameters.values())[entry]
        if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD:
            root = parameter.name
    return f"`{accessor[2:].codify(root)}`"


def differences(f: Function, key: Key, other: Key) -> Iterator[Cause]:
    tree: Tree = key[0]
    if key[1:3] != other[1:3]:
        yield Cause("grad mode, autocast, a default or the backend", "Keep it the same between calls.")
    if tree != other[0]:
        yield Cause(
            "the structure of its arguments", "Keep the same keys, in one order, and the same lengths."
        )
        return
    own = slice(4, 4 + tree.num_leaves)
    if (key[3], key[own.stop :]) != (other[3], other[own.stop :]):
        yield Cause(
            "the Python state that it is given or reads", "Keep its structure the same between calls."
        )
    changed = [(i, x, y) for i, (x, y) in enumerate(zip(key[own], other[own], strict=True)) if x != y]
    accessors = tree.accessors() if changed else []
    for position, new, old in changed[:_PATIENCE]:
        path = path_of(f, accessors[position])
        if all(type(part) is tuple and type(part[0]) is torch.Size for part in (new, old)):
            field = next(name for name, a, b in zip(METADATA, new, old, strict=True) if a != b)
            advice = (
                "Trace it with dynamic=True, to see which line needs its value."
                if field == "shape"
                else "Convert it before the call."
            )
            yield Cause(f"the {field} of {path}", advice)
        else:
            yield Cause(
                f"the value of {path}", "Pass a tensor or a float, or else the same object each time."
            )


class Retracing:
    """One function's warning. Where it cannot fall back, this also counts its traces by their causes."""

    def __init__(self, f: Function) -> None:
        self._name = name_of(f)
        self._counts: collections.Counter[Cause] = collections.Counter()
        self.has_warned = self._has_reported_plain_call = False

    def record(self, causes: Sequence[Cause]) -> None:
        if len(self._counts) > 1000:
            self._counts.clear()
        self._counts.update(dict.fromkeys(causes, 1))
        repeated = [cause for cause in dict.fromkeys(causes) if self._counts[cause] >= _PATIENCE]
        if repeated and not self.has_warned:
            self.has_warned = True
            _warn(f"{self._what_changes(repeated)} {repeated[0].advice}")

    def report_plain_call(self, causes: Sequence[Cause], futile_read: str | None) -> None:
        """`futile_read` is the subject of the last guard of a trace that is no quicker than the function."""
        if self._has_reported_plain_call:
            return
        self._has_reported_plain_call = True
        if futile_read:
            _warn(
                f"jit runs the plain function `{self._name}`, since it takes most of its work to check "
                f"{futile_read}. Move that out of it, or use torch.where, functrace.cond or functrace.while_loop."
            )
        else:
            causes = causes or [_EVICTED]
            _warn(
                f"{self._what_changes(causes)} The plain function runs until the calls settle. {causes[0].advice}"
            )

    def _what_changes(self, causes: Sequence[Cause]) -> str:
        subjects = " and ".join(cause.subject for cause in causes[:3])
        return f"jit keeps tracing `{self._name}` again, which is slow. What changes is {subjects}."


def _warn(message: str) -> None:
    file, line, _ = user_location() or ("<unknown>", 0, "")
    warnings.warn_explicit(message, RuntimeWarning, file, line)
