"""Following the paths in code through the objects that existed before the trace, to the places that they touch.

An object is *known* once a path has come to it. Any other that the code holds was made during the trace.
A known object *escapes* when code may keep it in a variable or pass it on. A path is *loose* if it starts from such
a variable: it is followed from every object that has escaped, before or after. All this happens as a frame
starts, so each place is seen before anything writes to it.
"""

from __future__ import annotations

import collections
import functools
import inspect
import itertools
import operator
import sys
import types
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch

from functrace.state import attributes, hidden
from functrace.state.bytecode import ANY, Step, Steps, Use
from functrace.state.files import Kind, is_installed, kind_of
from functrace.state.places import (
    ATOMS,
    CONTAINERS,
    MISSING,
    Contents,
    Entry,
    Field,
    Place,
    is_simple_key,
    items_of,
)

# Comparing more than this on each call would take longer than tracing again.
_MAX_ITEMS = 1 << 17
_DICTS = (dict, collections.OrderedDict, collections.defaultdict)
_COUNTS = (bool, int, float, str)
_WRITES = Use.STORE | Use.COUNT | Use.LOG
# What functrace's own code reads of a custom rule, an autograd.Function or a jitted module, in order to call it.
_CALLED_BY_US = ("forward", "backward", "setup_context", "vjp", "_jitted")


class Reach:
    def __init__(self) -> None:
        self.places: dict[tuple[Any, ...], Place] = {}  # each key starts with the id of the owner
        self.known: dict[int, tuple[Any, str]] = {}  # each with a name for messages
        self.references: collections.Counter[int] = collections.Counter()  # from places and tuples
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
        self._owners: dict[str, list[Callable[[], Place]]] = collections.defaultdict(list)  # by attribute
        self._stored: set[str] = set()
        self._after: dict[str, list[tuple[Steps, int]]] = collections.defaultdict(list)
        self._followed: set[Hashable] = set()
        self._pending: list[Any] = []
        self._reads_everything = False
        for name in _CALLED_BY_US:
            self.loosen((Step("attribute", name),), Use.READ)

    def close(self) -> None:
        """Let go of the objects now: left in reference cycles, they would wait for the collector."""
        vars(self).clear()

    # Places

    def _place(self, key: tuple[Any, ...], make: Callable[[], Place]) -> Place:
        place = self.places.get(key)
        if place is None:
            place = self.places[key] = make()
            if type(place) is not Contents:
                self.learn(place.value, place.label)
        return place

    def entry(self, namespace: dict[Any, Any], key: Any, label: str, is_writable: bool = True) -> Place:
        return self._place((id(namespace), type(key), key), lambda: Entry(namespace, key, label, is_writable))

    def field(self, owner: Any, name: Hashable, getter: Any, label: str, setter: Any = None) -> Place:
        return self._place((id(owner), name), lambda: Field(owner, getter, label, setter))

    def _contents(self, container: Any, keys_only: bool = False) -> Place:
        label = f"the contents of {self.label_of(container)}"
        return self._place(
            (id(container), Contents, keys_only), lambda: Contents(container, label, keys_only)
        )

    def _item(self, container: dict[Any, Any], key: Any) -> Place:
        shown = repr(key) if type(key) in ATOMS else f"for a {type(key).__name__}"
        return self.entry(container, key, f"the item {shown} of {self.label_of(container)}")

    def _attribute(self, namespace: dict[str, Any], name: str, is_writable: bool = True) -> Place:
        return self.entry(namespace, name, f"the attribute `{name}`", is_writable)

    def _slot(self, owner: Any, name: str, member: Any) -> Place:
        return self.field(owner, name, member.__get__, f"the attribute `{name}`", member.__set__)

    def _namespace(self, owner: Any) -> Place | None:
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
            if type(self.known.get(number, (None,))[0]) in (*_DICTS, *CONTAINERS):
                parts[number].append(place)
        return parts.values()

    def label_of(self, value: Any) -> str:
        return self.known.get(id(value), (None, "an object"))[1]

    # Paths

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
            and len(value) <= _MAX_ITEMS
        ):
            self._contents(value).uses |= Use.LOG
        elif kind == "attribute":
            self._follow_attribute(value, key, rest, use)
        elif kind == "all":
            self.touch_all(value, use)
        elif kind == "next" and use == Use.COUNT and not rest and type(value) is itertools.count:
            pass  # a counter whose number is thrown away
        elif kind == "len" and type(value) in (*_DICTS, *CONTAINERS):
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
        if key is not ANY and kind in ("item", "get") and cls in _DICTS:
            self.follow(self._item(container, key), rest, use)
            if cls is collections.defaultdict:
                self.add(container.default_factory, self.label_of(container))
        elif kind == "item" and type(key) is int and cls is list:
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
                    self._attribute(namespace, name, is_writable=False),
                    (),
                    Use.CALL if is_called else Use.READ,
                )
            if name in namespace:
                return namespace[name]
        return MISSING

    def _follow_attribute(self, owner: Any, name: str, rest: Steps, use: int) -> None:
        cls = type(owner)
        self._watch_class(owner)
        if name == "__class__":
            return self.follow_from(cls, rest, use)
        own = self._namespace(owner)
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
            return self.follow(self._slot(owner, name, member), rest, use, name)
        if not attributes.is_data_descriptor(member):
            namespace = (
                attributes.class_namespace(owner)
                if attributes.is_class(owner)
                else own.value
                if own
                else None
            )
            if namespace is not None and cls not in weakref.ProxyTypes:
                place = self._attribute(namespace, name, is_writable=not attributes.is_class(owner))
                self.follow(place, rest, use, name)
                is_bound = attributes.is_class(owner) and type(place.value) not in ATOMS
                if (place.value is not MISSING and not is_bound) or (use == Use.STORE and not rest):
                    return None
            if attributes.is_class(owner):
                self._look_up(attributes.mro_of(owner)[1:], name, is_called)
            elif issubclass(cls, types.ModuleType) and not attributes.is_mutable_class(cls):
                return self.follow(self._attribute(vars(owner), "__getattr__"), (), Use.READ)
        # A method, a property or `__getattr__` gets the owner, and may return anything.
        self.escape(owner)
        is_forwarded = member is MISSING and own is None  # as by a proxy
        return self.loosen((Step("attribute", name),) * is_forwarded + rest, use)

    def _watch_class(self, value: Any) -> None:
        if attributes.is_mutable_class(type(value)):
            self.field(value, type, type, f"the class of {self.label_of(value)}").uses |= Use.READ

    def loosen(self, steps: Steps, use: int) -> None:
        """`steps` may start from any object that has escaped, and so may each tail of them."""
        for start, (kind, name) in enumerate(steps):
            tail = steps[start:], use
            if kind == "attribute" and tail not in self.loose.setdefault(name, {}):
                self.loose[name][tail] = None
                self.note_assignment(name, tail[0][1:], use)
                for make in self._owners[name][:]:
                    self._follow_loose(make, *tail)

    def _follow_loose(self, make: Callable[[], Place], steps: Steps, use: int) -> None:
        place = make()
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
        own = self._namespace(owner)
        self.escape(owner)
        if own and use == Use.STORE:
            self._contents(own.value).uses |= Use.LOG
        elif own:
            self.follow(own, (), Use.READ)
        for name, member in attributes.slots_of(type(owner)):
            self.follow(self._slot(owner, name, member), (), use)
        for cls in attributes.mro_of(owner if attributes.is_class(owner) else type(owner)):
            if use != Use.STORE and attributes.is_mutable_class(cls) and not attributes.is_ours(cls):
                namespace = attributes.class_namespace(cls)
                for name in [name for name in namespace if not name.startswith("__")]:
                    self.follow(self._attribute(namespace, name, is_writable=False), (), Use.READ)
                self._contents(namespace, keys_only=True).uses |= Use.READ

    def read_everything(self) -> None:
        """For code that may read any attribute of any object."""
        if not self._reads_everything:
            self._reads_everything = True
            for value in [self.known[number][0] for number in self.escaped]:
                self._read_all_if_wanted(value)

    def _read_all_if_wanted(self, value: Any) -> None:
        is_library = issubclass(type(value), types.ModuleType) and is_installed(vars(value))
        is_code = attributes.is_class(value) or type(value) is types.FunctionType
        if self._reads_everything and not (is_library or is_code or attributes.is_ours(type(value))):
            self.touch_all(value, Use.READ)

    # Objects

    def add(self, value: Any, label: str) -> None:
        """An object from before the trace, which code has got hold of without going through a place."""
        self.learn(value, label)
        self.escape(value)

    def escape(self, value: Any) -> None:
        if id(value) in self.known and id(value) not in self.escaped:
            self.escaped.add(id(value))
            self._pending.append(value)

    def settle(self) -> None:
        """Look into the objects that have escaped. This is a loop, since they may be nested to any depth."""
        while self._pending:
            value = self._pending.pop()
            if hidden.reads_any_attribute(value):
                self.read_everything()
            if attributes.is_class(value):
                self._open_class(value)
            elif attributes.is_ours(type(value)):
                for name in ("__wrapped__", "module", *_CALLED_BY_US):
                    self.add(attributes.peek(value, (Step("attribute", name),)), self.label_of(value))
            else:
                self._open_builtin_state(value)
                self._open_attributes(value)
                self._read_all_if_wanted(value)

    def _offer(self, name: str, make: Callable[[], Place]) -> None:
        self._owners[name].append(make)
        for tail in list(self.loose.get(name, ())):
            self._follow_loose(make, *tail)

    def _offer_namespace(self, namespace: dict[str, Any], is_writable: bool) -> None:
        if id(namespace) not in self.namespaces:
            self.namespaces[id(namespace)] = namespace, set(namespace)
            for name in list(namespace):
                self._offer(name, functools.partial(self._attribute, namespace, name, is_writable))

    def _open_class(self, cls: type) -> None:
        for other in (*attributes.mro_of(cls)[1:], type(cls)):
            self.add(other, "a class")
        if attributes.is_mutable_class(cls) and not attributes.is_ours(cls):
            namespace = attributes.class_namespace(cls)
            self._offer_namespace(namespace, is_writable=False)
            for name, member in list(namespace.items()):  # Python calls these without any code naming them
                if name[:2] == "__" and (callable(member) or type(member) in (classmethod, property)):
                    self.follow(self._attribute(namespace, name, is_writable=False), (), Use.CALL)

    def _open_attributes(self, value: Any) -> None:
        cls = type(value)
        if cls in (*_DICTS, classmethod, staticmethod):
            return
        if attributes.is_mutable_class(cls):
            self._watch_class(value)
            self.escape(cls)
        for name, member in attributes.slots_of(cls):
            self._offer(name, functools.partial(self._slot, value, name, member))
        own = self._namespace(value)
        if own and (own.value or cls is not types.FunctionType):
            self._offer_namespace(own.value, is_writable=True)
            if cls is not types.FunctionType and not issubclass(cls, types.ModuleType):
                self._offer("__dict__", lambda: own)

    def _open_builtin_state(self, value: Any) -> None:
        cls, label = type(value), self.label_of(value)
        if cls is types.FunctionType:
            self.functions[id(value.__code__)].append(value)
            if kind_of(value.__code__.co_filename) is Kind.UNRECORDED:
                for cell in value.__closure__ or ():
                    self.add(cell, label)
        elif issubclass(cls, torch.Tensor):
            self.tensors.append(value)
        elif issubclass(cls, tuple | frozenset):
            for item in items_of(value):
                self.escape(item)
        elif issubclass(cls, CONTAINERS):
            self._open_container(value, label)
        elif hidden.is_too_large(value):
            self.too_large.append(label)
        elif getter := hidden.draw_getter(value):
            self.generators.append(Field(value, getter, label))
        else:
            self._open_hidden(value, label)

    def _open_container(self, container: Any, label: str) -> None:
        if container is sys.modules:
            for module in list(container.values()):
                if type(module) is types.ModuleType and not is_installed(vars(module)):
                    self.add(module, "a module")
            return
        items = items_of(container)
        if len(items) > _MAX_ITEMS:
            self.too_large.append(label)
            return
        # With a place for each key, a tensor that the function replaces there can be told from other changes.
        keys = items[: len(items) // 2] if issubclass(type(container), dict) else None
        by_key = keys is not None and all(map(is_simple_key, keys))
        logged = self.places.get((id(container), Contents, False))
        place = logged or self._contents(container, keys_only=by_key)
        place.uses |= Use.READ
        for item in place.value:
            self.add(item, place.label)
        for key in place.value if by_key and not logged else ():
            self.follow(self._item(container, key), (), Use.READ)
        if type(container) is collections.defaultdict:
            self.add(container.default_factory, label)

    def _open_hidden(self, value: Any, label: str) -> None:
        if getter := hidden.state_getter(value):
            self.follow(self.field(value, "state", getter, f"the contents of {label}"), (), Use.READ)
        held = hidden.held_by(value)
        if type(value) is hidden.MEMOIZED:
            self.memoized.append((value, held))
        elif hidden.is_iterator(value):
            position = hidden.position_getter(value)
            self.iterators.append((value, Field(value, position, label) if position else None))
        if type(value) is functools.partial and _names_each_parameter(value.func):
            # The function's frame will tell what becomes of these.
            self.learn((*value.args, *value.keywords.values()), label)
            self._contents(value.keywords).uses |= Use.READ
            held = [value.func]
        for item in held:
            self.add(item, label)


def _only_writes(container: Any, steps: Steps, use: int) -> bool:
    """Whether the one step adds to a built-in container, or stores an item, and takes nothing out."""
    if len(steps) != 1 or not (type(container) in (*_DICTS, *CONTAINERS) or container is MISSING):
        return False
    kind, key = steps[0]
    if type(container) is list and type(key) is int:  # the item is a place of this very list
        return False
    if use == Use.COUNT and kind == "item" and key is ANY and container is not MISSING:
        counts = container.values() if isinstance(container, dict) else container
        return all(type(x) in _COUNTS for x in counts)
    return (kind == "attribute" and bool(use & Use.LOG)) or (kind == "item" and use == Use.STORE)


def _names_each_parameter(function: Any) -> bool:
    if type(function) is not types.FunctionType or kind_of(function.__code__.co_filename) is Kind.UNRECORDED:
        return False
    return not function.__code__.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
