"""Python state as further arguments of a call: its tensors and numbers are leaves, and the rest is structure.

The function still works on the objects themselves. What it does to them is taken back after the trace, and done
after each run to that call's objects.
"""

from __future__ import annotations

import enum
import functools
import types
from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy as np
import torch

from functrace.ir.sizes import Size, value_of
from functrace.staging.mutation import apply_edit, edit_of
from functrace.state import attributes
from functrace.state.places import Place
from functrace.tracing.floats import FloatTracer

_MAX_ITEMS, _MAX_DEPTH = 4096, 16
_PLAIN = frozenset({bool, str, type(None), torch.dtype, torch.device})
FLOATS = (float, np.float64)  # a schedule in an array gives the second
_OPAQUE = (torch.Tensor, torch.nn.Module, torch.optim.Optimizer, enum.Enum, type)
# For each container by its position, and for each place by the complement of its own.
Edits = dict[int, Any]


class TooLarge(Exception):
    """To go through it on each call."""


def _can_unpack(cls: type) -> bool:
    """Whether all that its instances hold is in their `__dict__`."""
    return cls is types.SimpleNamespace or (
        all(map(attributes.is_mutable_class, attributes.mro_of(cls)[:-1]))
        and attributes.namespace_getter(cls) is not None
        and not (issubclass(cls, _OPAQUE) or attributes.is_ours(cls) or any(attributes.slots_of(cls)))
        and not any(attributes.defines_in_python(cls, x) for x in ("__getattribute__", "__del__"))
    )


can_unpack: Callable[[type], bool] = functools.lru_cache(maxsize=1024)(_can_unpack)


def is_plain_tensor(value: Any) -> bool:
    is_bare = type(value) is torch.Tensor and not value.__dict__
    return is_bare and value.layout is torch.strided and not value.is_nested


class Unpacked:
    """`closed` are the classes whose instances stay whole. `tensors` are the call's other arguments."""

    def __init__(self, closed: Collection[type], tensors: Iterable[torch.Tensor]) -> None:
        self.structure: list[Any] = []
        self.leaves: list[Any] = []  # tensors, numbers, and the objects that stay whole
        self.homes: list[tuple[Any, Any]] = []  # of each leaf: a container or a place, and the key
        self.roots: list[Place | None] = []  # of each leaf
        self.leaf_owners: list[Any] = []
        self.operands: set[int] = set()  # the tensors among the leaves for which a trace has arguments
        self.nodes: list[Any] = []  # objects, their `__dict__`s, dicts and lists
        self.owners: list[Any] = []  # of each node: the class of the nearest object, or else the place
        self.places: list[Place] = []
        self._closed = closed
        self._seen = {id(x): ~number for number, x in enumerate(tensors) if type(x) is torch.Tensor}
        self._before: list[Any] = []
        self._values: list[Any] = []

    def add_object(self, value: Any) -> None:
        self._add(value, (None, None), type(value), 0)

    def add_place(self, place: Place) -> None:
        self.places.append(place)
        self._add(place.read(), (place, None), place, 0)

    def _add(self, value: Any, home: tuple[Any, Any], owner: Any, depth: int) -> None:
        kind, structure, seen = type(value), self.structure, self._seen
        if kind is Size or (kind is FloatTracer and value.number is not None):  # another thread is tracing
            value = value_of(value) if kind is Size else value.number
            kind = type(value)
        if id(value) in seen:
            structure.append(seen[id(value)])
            if kind is not torch.Tensor:
                return
        elif kind is torch.Tensor:
            seen[id(value)] = -_MAX_ITEMS * _MAX_ITEMS - len(self.leaves)  # unlike an argument's
        elif kind is tuple or kind is list or (kind is dict and _has_plain_keys(value)):
            return self._add_items(value, owner, depth, home[0] if home[1] is None else None)
        elif kind is not int and kind not in FLOATS and kind not in self._closed and can_unpack(kind):
            structure.append(kind)
            self._add_node(value, kind)
            return self._add_items(value.__dict__, kind, depth)
        structure.append(...)
        self.leaves.append(value)
        self.homes.append(home)
        self.leaf_owners.append(owner)
        self.roots.append(self.places[-1] if self.places else None)

    def _add_node(self, node: Any, owner: Any) -> None:
        self._seen[id(node)] = len(self.nodes)
        self.nodes.append(node)
        self.owners.append(owner)

    def _add_items(self, container: Any, owner: Any, depth: int, place: Place | None = None) -> None:
        """`place` is the one that holds the container itself. There a tuple can be replaced by another."""
        kind, structure = type(container), self.structure
        if len(structure) + len(container) > _MAX_ITEMS or depth > _MAX_DEPTH:
            raise TooLarge(owner)
        structure += kind, tuple(container) if kind is dict else len(container)
        if kind is not tuple:
            self._add_node(container, owner)
        holder = place if kind is tuple else container
        for key, value in list(container.items() if kind is dict else enumerate(container)):
            if type(value) in _PLAIN:
                structure.append((value,))
            else:
                self._add(value, (holder, key), owner, depth + 1)

    def can_vary(self, position: int) -> bool:
        """Whether a stand-in can take the place of this leaf."""
        leaf = self.leaves[position]
        return self.homes[position][0] is not None if type(leaf) in (int, *FLOATS) else is_plain_tensor(leaf)

    def swap(self, position: int, old: Any, new: Any) -> None:
        """Put `new` where a leaf is, unless something has replaced `old` there."""
        home, key = self.homes[position]
        if isinstance(home, Place):
            now, write = home.read(), home.writer()
            if write and key is None and now is old:
                write(new)
            elif write and key is not None and type(now) is tuple and key < len(now) and now[key] is old:
                write((*now[:key], new, *now[key + 1 :]))
        elif (key in home if type(home) is dict else key < len(home)) and home[key] is old:
            home[key] = new

    def identities(self) -> dict[int, Any]:
        """The ids of the objects and tensors that another call has others for, each with its owner."""
        tensors = {id(self.leaves[i]): self.leaf_owners[i] for i in self.operands}
        return dict(zip(map(id, self.nodes), self.owners, strict=True)) | tensors

    def watch(self) -> None:
        self._before = [x.copy() if type(x) in (dict, list) else (type(x), x.__dict__) for x in self.nodes]
        self._values = [place.read() for place in self.places]

    def unwatch(self) -> None:
        """Let go of the stand-ins, which would otherwise count as having escaped."""
        self._before, self._values = [], []

    def has_same_objects(self) -> bool:
        """Whether each still has the class and the `__dict__` that it had at `watch`."""
        pairs = zip(self.nodes, self._before, strict=True)
        return all(type(x) is then[0] and x.__dict__ is then[1] for x, then in pairs if type(then) is tuple)

    def edits(self) -> Edits:
        """Those since `watch`."""
        pairs = enumerate(zip(self.nodes, self._before, strict=True))
        edits: Edits = {
            i: edit for i, (x, old) in pairs if type(old) is not tuple and (edit := edit_of(x, old))
        }
        places = enumerate(zip(self.places, self._values, strict=True))
        return edits | {~i: now for i, (place, old) in places if (now := place.read()) is not old}

    def take_back(self, edits: Edits) -> None:
        for position in edits:
            if position < 0:
                self.apply({position: self._values[~position]})
            else:
                node = self.nodes[position]
                node.clear()
                (node.update if type(node) is dict else node.extend)(self._before[position])

    def apply(self, edits: Edits) -> None:
        for position, edit in edits.items():
            if position >= 0:
                apply_edit(self.nodes[position], *edit)
            elif write := self.places[~position].writer():
                write(edit)


def _has_plain_keys(mapping: dict[Any, Any]) -> bool:
    return all(type(key) is str or type(key) is int for key in mapping)
