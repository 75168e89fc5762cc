"""Following the paths in code through the objects that existed before the trace, to the places that they touch.

An object is *known* once a path has come to it. Any other that the code holds was made during the trace.
A known object *escapes* when code may keep it in a variable or pass it on. A path is *loose* if it starts from such
a variable: it is followed from every object that has escaped, before or after. All this happens as a frame
starts, so each place is seen before anything writes to it.
"""

from __future__ import annotations

import collections
import functools
import itertools
import operator
import types
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch

from functrace.state import attributes, hidden
from functrace.state.bytecode import ANY, Step, Steps, Use, attributes_in
from functrace.state.files import is_installed
from functrace.state.inventory import Inventory
from functrace.state.places import (
    ATOMS,
    CONTAINERS,
    DICTS,
    MISSING,
    Field,
    Place,
)

# Comparing more than this on each call would take longer than tracing again.
MAX_ITEMS = 1 << 17
# A few namespaces with more names than this, such as torch's, are quicker to search than to index.
_WIDE = 32
_COUNTS = (bool, int, float, str)
_WRITES = Use.STORE | Use.COUNT | Use.LOG
# What functrace's own code reads of a custom rule, an autograd.Function or a jitted module, in order to call it.
CALLED_BY_US = ("forward", "backward", "setup_context", "vjp", "_jitted")

_MakePlace = Callable[[], Place | None]


class Reach(Inventory):
    def __init__(self) -> None:
        super().__init__()
        self.escaped: set[int] = set()
        # The attributes of each escaped object or class, and the names that they had then.
        self.namespaces: dict[int, tuple[dict[str, Any], set[str]]] = {}
        self.loose: dict[str, dict[tuple[Steps, int], None]] = {}  # by the first attribute
        self.holders: dict[int, list[Place]] = collections.defaultdict(list)  # of containers that are written
        self.functions: dict[int, list[types.FunctionType]] = collections.defaultdict(list)  # by their code
        self.tensors: list[torch.Tensor] = []
        self.generators: list[Field] = []  # of random numbers
        self.memoized: list[tuple[Any, list[Any]]] = []
        self.iterators: list[tuple[Any, Field | None]] = []  # with their positions, where those can be seen
        self.too_large: list[str] = []
        self._owners: dict[str, list[_MakePlace]] = collections.defaultdict(list)  # by attribute
        self._wide: list[tuple[dict[str, Any], set[str], bool]] = []  # namespaces that are not in `_owners`
        self._stored: set[str] = set()
        self._after: dict[str, list[tuple[Steps, int]]] = collections.defaultdict(list)
        self._followed: set[Hashable] = set()
        self.unopened: list[Any] = []
        self._reads_everything = False
        self.read_anywhere(CALLED_BY_US)

    def attribute(self, namespace: dict[str, Any], name: str, is_writable: bool = True) -> Place:
        place = super().attribute(namespace, name, is_writable)
        # A loose path finds no place for an attribute that is missing, and may have assigned it since.
        if id(namespace) in self.namespaces and name not in self.namespaces[id(namespace)][1]:
            place.value = MISSING
        return place

    def follow(self, place: Place, steps: Steps, use: int, name: str | None = None) -> None:
        """From what `place` holds. If code assigns to `name`, the steps may start from something else."""
        value = place.value
        if name is not None:
            self.note_assignment(name, steps, use)
        if not steps:
            is_unread = use == Use.STORE or (
                use == Use.COUNT and (type(value) in _COUNTS or value is MISSING)
            )
            is_called = use & Use.CALL and type(value) is types.FunctionType
            place.uses |= use if is_unread else Use.CALL if is_called else use | Use.READ
            return None if is_unread else self.escape(value)
        if _only_writes(value, steps, use):
            place.uses |= Use.HOLD
            if place not in self.holders[id(value)]:
                self.holders[id(value)].append(place)
        else:
            place.uses |= Use.READ
        return self.follow_from(value, steps, use)

    def note_assignment(self, name: str, steps: Steps, use: int) -> None:
        """Of `name`, if there are no `steps`. Otherwise they come after it, and are loose once it is assigned."""
        if not steps and use & (Use.STORE | Use.COUNT):
            self._stored.add(name)
            for pending in self._after.pop(name, ()):
                self.loosen(*pending)
        elif name in self._stored:
            self.loosen(steps, use)
        elif steps:
            self._after[name].append((steps, use))

    def follow_from(self, value: Any, steps: Steps, use: int) -> None:
        if id(value) not in self.known:
            self.escape(value)  # it may be a template
            return self._follow_from_new(value, steps, use)
        if not steps:
            return self.escape(value) if use != Use.STORE else None
        if (id(value), steps, use) in self._followed:
            return None
        self._followed.add((id(value), steps, use))
        (kind, key), rest = steps[0], steps[1:]
        if (
            _only_writes(value, steps, use)
            and (key is ANY or kind == "attribute")
            and len(value) <= MAX_ITEMS
        ):
            is_assignment = use == Use.STORE or (kind == "attribute" and key == "update")
            self.contents(value).uses |= Use.LOG | use & Use.COUNT | Use.STORE * is_assignment
        elif kind == "attribute":
            self._follow_attribute(value, key, rest, use)
        elif kind == "all":
            self.touch_all(value, use)
        elif kind == "whole" and type(value) is types.SimpleNamespace:  # its methods are in C
            self.touch_all(value, use)
            for name in vars(value):
                self.follow(self.attribute(vars(value), name), steps, use)
        elif kind == "next" and use == Use.COUNT and not rest and type(value) is itertools.count:
            pass  # a counter whose number is thrown away
        elif kind == "len" and type(value) in (*DICTS, *CONTAINERS):
            self.field(value, len, len, f"the length of {self.label_of(value)}").uses |= Use.READ
        else:
            self._follow_item(value, kind, key, rest, use)
            self.loosen(rest, use)  # any method of the container could put another item there
        return None

    def _follow_from_new(self, value: Any, steps: Steps, use: int) -> None:
        """What an object made during the trace holds has escaped, or is new too. Its class may be neither."""
        if steps and steps[0].kind == "attribute":
            classes = attributes.mro_of(type(value))
            self._look_up(
                [x for x in classes if id(x) in self.known or x is torch.Tensor],
                steps[0].key,
                len(steps) == 1 and bool(use & Use.CALL),
            )
        self.loosen(steps[value is not MISSING :], use)

    def _follow_item(self, container: Any, kind: str, key: Any, rest: Steps, use: int) -> None:
        cls = type(container)
        if key is not ANY and kind in ("item", "get") and cls in DICTS:
            self.follow(self.item(container, key), rest, use)
            if cls is collections.defaultdict:
                self.add(container.default_factory, self.label_of(container))
        elif kind == "item" and type(key) is int and cls is list and not self.was_resized(container):
            if key < 0:  # which item that is depends on the length
                self.follow_from(container, (Step("len"),), Use.READ)
            label = f"the item {key} of {self.label_of(container)}"
            setter = lambda items, value: operator.setitem(items, key, value)  # noqa: E731
            self.follow(self.field(container, key, operator.itemgetter(key), label, setter), rest, use)
        else:
            self.escape(container)
            self.loosen((Step("attribute", "get"),) * (kind == "get"), Use.CALL)

    def _look_up(self, classes: Iterable[type], name: str, is_called: bool) -> Any:
        """The member of the first of `classes` that has one."""
        for cls in classes:
            namespace = attributes.class_namespace(cls)
            if attributes.is_mutable_class(cls) and not attributes.is_ours(cls):
                self.follow(
                    self.attribute(namespace, name, is_writable=False),
                    (),
                    Use.CALL if is_called else Use.READ,
                )
            if name in namespace:
                return namespace[name]
        return MISSING

    def _follow_attribute(self, owner: Any, name: str, rest: Steps, use: int) -> None:
        cls = type(owner)
        self.watch_class(owner)
        if name == "__class__":
            return self.follow_from(cls, rest, use)
        # Modules have many of these, and only call their methods.
        own = None if cls is collections.OrderedDict and hasattr(dict, name) else self.namespace(owner)
        if name == "__dict__":
            return self.follow(own, rest, use) if own else self.touch_all(owner, use)
        is_called = not rest and bool(use & Use.CALL)
        member = self._look_up(attributes.mro_of(cls), name, is_called)
        writes = not rest and use & _WRITES
        if attributes.defines_in_python(cls, "__getattribute__") or (
            writes and attributes.defines_in_python(cls, "__setattr__")
        ):
            self.escape(owner)
            self.loosen(rest, use)
        if type(member) is types.MemberDescriptorType:
            return self.follow(self.slot(owner, name, member), rest, use, name)
        if place := self.accessed(owner, name):
            self.follow(place, rest, Use.READ | use)
        if not attributes.is_data_descriptor(member):
            namespace = (
                attributes.class_namespace(owner)
                if attributes.is_class(owner)
                else own.value
                if own
                else None
            )
            if namespace is not None and cls not in weakref.ProxyTypes:
                place = self.attribute(namespace, name, is_writable=not attributes.is_class(owner))
                self.follow(place, rest, use, name)
                is_bound = attributes.is_class(owner) and type(place.value) not in ATOMS
                if (place.value is not MISSING and not is_bound) or (use == Use.STORE and not rest):
                    return None
            if attributes.is_class(owner):
                self._look_up(attributes.mro_of(owner)[1:], name, is_called)
            elif issubclass(cls, types.ModuleType) and not attributes.is_mutable_class(cls):
                return self.follow(self.attribute(vars(owner), "__getattr__"), (), Use.READ)
        # A method, a property or `__getattr__` gets the owner, and may return anything.
        self.escape(owner)
        is_forwarded = member is MISSING and own is None  # as by a proxy
        return self.loosen((Step("attribute", name),) * is_forwarded + rest, use)

    def accessed(self, owner: Any, name: str) -> Place | None:
        """The place for an attribute that C code computes, if it has one."""
        getter = hidden.accessor(owner, name)
        place = self.field(owner, name, getter, f"the attribute `{name}`") if getter else None
        if place:
            place.uses |= Use.READ
        return place

    def watch_class(self, value: Any) -> None:
        if attributes.is_mutable_class(type(value)):
            self.field(value, type, type, f"the class of {self.label_of(value)}").uses |= Use.READ

    def loosen(self, steps: Steps, use: int) -> None:
        """`steps` may start from any object that has escaped, and so may each tail of them."""
        for start, (kind, name) in enumerate(steps):
            tail = steps[start:], use
            if kind == "attribute" and tail not in self.loose.setdefault(name, {}):
                self.loose[name][tail] = None
                self.note_assignment(name, tail[0][1:], use)
                wide = [
                    self._maker(x, name, is_writable) for x, names, is_writable in self._wide if name in names
                ]
                for make in self._owners[name] + wide:
                    self._follow_loose(make, *tail)

    def read_anywhere(self, names: Iterable[Any]) -> None:
        for name in names:
            self.loosen((Step("attribute", name),), Use.READ)

    def _follow_loose(self, make: _MakePlace, steps: Steps, use: int) -> None:
        place = make()
        if place is None:
            return
        if steps[0].key == "__match_args__" and type(place.value) is tuple:
            self.read_anywhere(place.value)
        if len(steps) > 1 and attributes.is_descriptor(place.value):  # the rest starts from what it gives
            self.follow(place, (), Use.READ)
        # `x.log()` is not about an object whose `log` is a list.
        if (
            len(steps) > 1
            or not use & Use.CALL
            or callable(place.value)
            or attributes.is_descriptor(place.value)
        ):
            self.follow(place, steps[1:], use)

    def touch_all(self, owner: Any, use: int) -> None:
        """Any attribute of `owner` may be read, or assigned."""
        own = self.namespace(owner)
        self.escape(owner)
        if own and use == Use.STORE:
            self.contents(own.value).uses |= Use.LOG | Use.STORE
        elif own:
            self.follow(own, (), Use.READ)
        for name, member in attributes.slots_of(type(owner)):
            self.follow(self.slot(owner, name, member), (), use)
        for cls in attributes.mro_of(owner if attributes.is_class(owner) else type(owner)):
            if use != Use.STORE and attributes.is_mutable_class(cls) and not attributes.is_ours(cls):
                namespace = attributes.class_namespace(cls)
                for name in [name for name in namespace if not name.startswith("__")]:
                    self.follow(self.attribute(namespace, name, is_writable=False), (), Use.READ)
                self.contents(namespace, keys_only=True).uses |= Use.READ

    def read_everything(self) -> None:
        """For code that may read any attribute of any object."""
        if not self._reads_everything:
            self._reads_everything = True
            for value in [self.known[number][0] for number in self.escaped]:
                self.read_all_if_wanted(value)

    def read_all_if_wanted(self, value: Any) -> None:
        is_library = issubclass(type(value), types.ModuleType) and is_installed(vars(value))
        is_code = attributes.is_class(value) or type(value) is types.FunctionType
        if self._reads_everything and not (is_library or is_code or attributes.is_ours(type(value))):
            self.touch_all(value, Use.READ)

    def add(self, value: Any, label: str) -> None:
        """An object from before the trace, which code has got hold of without going through a place."""
        self.learn(value, label)
        self.escape(value)

    def escape(self, value: Any) -> None:
        if id(value) in self.known and id(value) not in self.escaped:
            self.escaped.add(id(value))
            self.unopened.append(value)
        elif type(value) is str and "{" in value:
            self.read_anywhere(attributes_in(value))

    def _maker(self, namespace: dict[str, Any], name: str, is_writable: bool) -> _MakePlace:
        return functools.partial(self.attribute, namespace, name, is_writable)

    def offer_namespace(self, namespace: dict[str, Any], is_writable: bool) -> None:
        """The attributes of an object or class that has escaped."""
        if id(namespace) in self.namespaces:
            return
        names = set(namespace)
        self.namespaces[id(namespace)] = namespace, names
        if len(names) > _WIDE and len(self._wide) < _WIDE:
            self._wide.append((namespace, names, is_writable))
            for name in sorted(names.intersection(self.loose)):
                for tail in list(self.loose[name]):
                    self._follow_loose(self._maker(namespace, name, is_writable), *tail)
        else:
            for name in list(namespace):
                self.offer(name, self._maker(namespace, name, is_writable))

    def offer(self, name: str, make: _MakePlace) -> None:
        """An object that has escaped has an attribute `name`, whose place `make` gives."""
        self._owners[name].append(make)
        for tail in list(self.loose.get(name, ())):
            self._follow_loose(make, *tail)


def _only_writes(container: Any, steps: Steps, use: int) -> bool:
    """Whether the one step adds to a built-in container, or stores an item, and takes nothing out."""
    if len(steps) != 1 or not (type(container) in (*DICTS, *CONTAINERS) or container is MISSING):
        return False
    kind, key = steps[0]
    if type(container) is list and type(key) is int:  # the item is a place of this very list
        return False
    if use == Use.COUNT and kind == "item" and key is ANY and container is not MISSING:
        counts = container.values() if isinstance(container, dict) else container
        return all(type(x) in _COUNTS for x in counts)
    return (kind == "attribute" and bool(use & Use.LOG)) or (kind == "item" and use == Use.STORE)
