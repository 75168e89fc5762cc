"""A traced function gets copies of the dicts, lists, dataclasses and tensors' attributes in its arguments.

What it does to those is returned with its result, and done to the caller's own after the run.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterator, MutableMapping
from typing import Any, NamedTuple

import numpy as np
import torch

from functrace.staging import pytrees
from functrace.staging.wrappers import Function
from functrace.tracing.subclasses import Attributes
from functrace.tracing.trace import state

_ABSENT = object()
_MUTABLE = (dict, list, collections.deque)


class Edited(NamedTuple):
    """`edits` has, by position among the containers, the keys or the tail to remove, and what to add."""

    result: Any
    edits: dict[int, tuple[Any, Any]]


class _Fields(MutableMapping[str, Any]):
    """The attributes of a dataclass."""

    def __init__(self, instance: Any) -> None:
        self._instance = instance

    def __iter__(self) -> Iterator[str]:
        names = [field.name for field in dataclasses.fields(self._instance)]
        return iter(getattr(self._instance, "__dict__", names))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, name: str) -> Any:
        return getattr(self._instance, name)

    def __setitem__(self, name: str, value: Any) -> None:
        object.__setattr__(self._instance, name, value)

    def __delitem__(self, name: str) -> None:
        object.__delattr__(self._instance, name)


def _containers(arguments: Any, seen: set[int] | None = None) -> list[Any]:
    """Those of the tree, then the attributes of each tensor, and the containers among those."""
    seen = set() if seen is None else seen
    found: list[Any] = [
        node if isinstance(node, _MUTABLE) else _Fields(node)
        for node in pytrees.nodes(arguments)
        if isinstance(node, _MUTABLE) or dataclasses.is_dataclass(node)
    ]
    for leaf in pytrees.flatten(arguments)[0]:
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc":
            found.append({})  # the function has a tensor in its place
        elif isinstance(leaf, torch.Tensor) and id(leaf) not in seen:
            seen.add(id(leaf))
            found.append(Attributes(leaf))
            if found[-1]:
                found += _containers(tuple(found[-1].values()), seen)
    return found


def edit_of(container: Any, before: Any) -> tuple[Any, Any] | None:
    if isinstance(container, MutableMapping):
        removed = frozenset(before.keys() - container.keys())
        added = {key: value for key, value in container.items() if value is not before.get(key, _ABSENT)}
        return (removed, added) if removed or added else None
    pairs = enumerate(zip(container, before, strict=False))
    kept = next((i for i, (new, old) in pairs if new is not old), min(len(container), len(before)))
    return None if kept == len(container) == len(before) else (len(before) - kept, list(container)[kept:])


def call_noting_edits(f: Function, args: Any, kwargs: Any) -> Any:
    """The result, inside an `Edited` if there are edits."""
    containers = _containers((args, kwargs))
    before = [dict(x) if isinstance(x, MutableMapping) else list(x) for x in containers]
    result = f(*args, **kwargs)
    if containers and state.trace is not None:
        state.trace.hooks.copies.extend(pytrees.nodes((args, kwargs)))
    edits = {i: edit for i, edit in enumerate(map(edit_of, containers, before)) if edit}
    return Edited(result, edits) if edits else result


def apply_edits(outcome: Any, args: Any, kwargs: Any) -> Any:
    """The function's own result, from that of `call_noting_edits`."""
    if type(outcome) is not Edited:
        return outcome
    containers = _containers((args, kwargs))
    for position, edit in outcome.edits.items():
        apply_edit(containers[position], *edit)
    return outcome.result


def apply_edit(container: Any, removed: Any, added: Any) -> None:
    if type(container) is dict or isinstance(container, MutableMapping):
        for key in removed:
            del container[key]
        for key, value in added.items():
            container[key] = value
    else:
        for _ in range(removed):
            container.pop()
        container.extend(added)
