"""The objects that existed before a trace, and the places in them, as far as they have been come to."""

from __future__ import annotations

import collections
import copy
import types
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from functrace import torch_internals
from functrace.state import attributes
from functrace.state.bytecode import Use
from functrace.state.places import (
    ATOMS,
    CONTAINERS,
    DICTS,
    Contents,
    Entry,
    Field,
    Place,
    items_of,
)


class Inventory:
    def __init__(self) -> None:
        self.places: dict[tuple[Any, ...], Place] = {}  # each key starts with the id of the owner
        self._ignored: dict[tuple[Any, ...], Place] = {}
        self.known: dict[int, tuple[Any, str]] = {}  # each with a name for messages
        self.references: collections.Counter[int] = collections.Counter()  # from places and tuples

    def ignore(self, place: Place) -> Place:
        """Take what it holds for something that the trace has made, unless that is known. The result notes its uses."""
        twin, value = copy.copy(place), place.read()
        twin.value, twin.uses = value if id(value) in self.known else None, 0
        self._ignored[place.address] = twin
        return twin

    def close(self) -> None:
        """Let go of the objects now: left in reference cycles, they would wait for the collector."""
        vars(self).clear()

    def _place(self, key: tuple[Any, ...], make: Callable[[], Place]) -> Place:
        place = self.places.get(key) or self._ignored.get(key)
        if place is None:
            place = make()
            place.address = key
            if torch_internals.is_scratch(place.value):
                place.value, self._ignored[key] = None, place
                return place
            self.places[key] = place
            if type(place) is not Contents:
                self.learn(place.value, place.label)
        return place

    def entry(self, namespace: dict[Any, Any], key: Any, label: str, is_writable: bool = True) -> Place:
        return self._place((id(namespace), type(key), key), lambda: Entry(namespace, key, label, is_writable))

    def field(self, owner: Any, name: Hashable, getter: Any, label: str, setter: Any = None) -> Place:
        return self._place((id(owner), name), lambda: Field(owner, getter, label, setter))

    def contents(self, container: Any, keys_only: bool = False) -> Place:
        label = f"the contents of {self.label_of(container)}"
        return self._place(
            (id(container), Contents, keys_only), lambda: Contents(container, label, keys_only)
        )

    def was_resized(self, items: list[Any]) -> bool:
        """If it was, the item at some index may be one that the trace has made."""
        place = self.places.get((id(items), Contents, False))
        return place is not None and len(place.value) != len(items)

    def item(self, container: dict[Any, Any], key: Any) -> Place:
        shown = repr(key) if type(key) in ATOMS else f"for a {type(key).__name__}"
        return self.entry(container, key, f"the item {shown} of {self.label_of(container)}")

    def attribute(self, namespace: dict[str, Any], name: str, is_writable: bool = True) -> Place:
        return self.entry(namespace, name, f"the attribute `{name}`", is_writable)

    def slot(self, owner: Any, name: str, member: Any) -> Place:
        return self.field(owner, name, member.__get__, f"the attribute `{name}`", member.__set__)

    def namespace(self, owner: Any) -> Place | None:
        getter = attributes.namespace_getter(type(owner))
        if getter is None:
            return None
        place = self.field(owner, "__dict__", getter, f"the attributes of {self.label_of(owner)}")
        place.uses |= Use.READ * (not issubclass(type(owner), types.ModuleType | types.FunctionType))
        return place

    def learn(self, value: Any, label: str) -> None:
        if type(value) not in ATOMS:
            self.references[id(value)] += 1
            if id(value) not in self.known:
                self.known[id(value)] = value, label
                for item in items_of(value) if issubclass(type(value), tuple | frozenset) else ():
                    self.learn(item, label)

    def parts_of_containers(self) -> Iterable[list[Place]]:
        """For each built-in container, the places in it, in the order in which they were first seen."""
        parts: dict[int, list[Place]] = collections.defaultdict(list)
        for (number, *_), place in self.places.items():
            if type(self.known.get(number, (None,))[0]) in (*DICTS, *CONTAINERS):
                parts[number].append(place)
        return parts.values()

    def label_of(self, value: Any) -> str:
        return self.known.get(id(value), (None, "an object"))[1]
