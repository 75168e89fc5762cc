"""Python code that a program calls as it runs, and that must see the state which it would have seen in eager.

State that the traced function leaves alone is read as it is during the run, so it is never stale. A place that held a
traced value, or that the function has changed since, is *pinned*: it has its old value while the code runs.
"""

from __future__ import annotations

import collections
import contextlib
import copy
import functools
import threading
import types
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from functrace import torch_internals
from functrace.errors import UnsupportedError
from functrace.ir.origin import located, user_location
from functrace.staging import pytrees
from functrace.staging.autograd.closures import Hole, Holes, referents, substituted
from functrace.state import attributes
from functrace.state.bytecode import Use, nested_codes
from functrace.state.files import Kind, is_installed, kind_of
from functrace.state.places import ATOMS, CONTAINERS, MISSING, Contents, Entry, Field, Place, is_simple_key
from functrace.state.recording import Recording
from functrace.state.unpacking import can_unpack
from functrace.tracing import monitoring
from functrace.tracing.supported import check_supported
from functrace.tracing.trace import Trace, current_trace

_CELL = vars(types.CellType)["cell_contents"]
_MAX_COPY_DEPTH = 16
# Pins are writes to state that other callbacks may share.
_lock = threading.RLock()


def _same(left: Iterable[Any], right: Iterable[Any]) -> bool:
    return list(map(id, left)) == list(map(id, right))


class _Rebuilder:
    """`substituted`, which also looks into the containers and objects that it `may_copy`."""

    def __init__(self, convert: Callable[[Any], Any], may_copy: Callable[[Any], bool]) -> None:
        self._convert, self._may_copy = convert, may_copy
        self._done: dict[int, tuple[Any, Any]] = {}
        self._depth = 0
        self.copies: dict[int, Any] = {}

    def __call__(self, value: Any) -> Any:
        return (
            value
            if type(value) in ATOMS and type(value) is not torch.Size
            else substituted(value, self._leaf, False)
        )

    def _leaf(self, value: Any) -> Any:
        kind = type(value)
        if kind is types.MethodType:
            owner = self(value.__self__)
            return value if owner is value.__self__ else types.MethodType(value.__func__, owner)
        is_holder = kind in (list, dict, collections.OrderedDict) or (kind is not Hole and can_unpack(kind))
        if not (is_holder and self._may_copy(value) and self._depth < _MAX_COPY_DEPTH):
            return self._convert(value)
        if id(value) not in self._done:
            self._done[id(value)] = value, value  # for a cycle
            self._depth += 1
            self._done[id(value)] = value, self._copied(value)
            self._depth -= 1
        return self._done[id(value)][1]

    def _copied(self, holder: Any) -> Any:
        kind = type(holder)
        items = (
            dict(enumerate(holder)) if kind is list else holder if issubclass(kind, dict) else vars(holder)
        )
        values = list(map(self, items.values()))
        if _same(values, items.values()):
            return holder
        if kind is list or issubclass(kind, dict):
            new = values if kind is list else kind(zip(items, values, strict=True))
        else:
            new = kind() if kind is types.SimpleNamespace else object.__new__(kind)
            vars(new).update(zip(items, values, strict=True))
        self.copies[id(new)] = new
        return new


def _checksum(array: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(array).data)


def _named_places(function: types.FunctionType) -> Iterator[tuple[dict[str, Any], str]]:
    """The globals that its code names, and likewise the attributes of the user's modules among those."""
    names = {name: None for code in nested_codes(function.__code__) for name in code.co_names}
    namespaces = [function.__globals__]
    for namespace in namespaces:
        for name in filter(namespace.__contains__, names):
            if not issubclass(type(module := namespace[name]), types.ModuleType):
                yield namespace, name
            elif not is_installed(vars(module)) and id(vars(module)) not in map(id, namespaces):
                namespaces.append(vars(module))


def _is_users(value: Any) -> bool:
    if type(value) is types.FunctionType:
        return kind_of(value.__code__.co_filename) is Kind.USERS
    return attributes.is_mutable_class(value) and not (
        attributes.is_ours(value) or is_installed(attributes.class_namespace(value))
    )


def _places_in(value: Any) -> Iterator[Place]:
    """Each has the `address` of its holder, and of its key if it is one of many there."""

    def at(place: Place, holder: Any, key: Any = None) -> Place:
        place.address = id(holder), key
        return place

    kind = type(value)
    if kind is types.CellType:
        yield at(Field(value, _CELL.__get__, "", _CELL.__set__), value)
    elif issubclass(kind, dict):
        yield from (at(Entry(value, key, ""), value, key) for key in dict.keys(value) if is_simple_key(key))
    elif issubclass(kind, CONTAINERS):
        yield at(Contents(value, ""), value)
    elif kind is types.FunctionType and _is_users(value):
        yield from (
            at(Entry(namespace, name, ""), namespace, name) for namespace, name in _named_places(value)
        )
    elif attributes.is_class(value) and _is_users(value):
        namespace = attributes.class_namespace(value)
        for name in [name for name in namespace if name == "__call__" or not name.startswith("__")]:
            getter, setter = (
                functools.partial(_class_member, name),
                functools.partial(_set_class_member, name),
            )
            yield at(Field(value, getter, "", setter), namespace, name)
    elif attributes.is_mutable_class(kind) and _is_users(kind):
        yield from (at(Field(value, x.__get__, "", x.__set__), value) for _, x in attributes.slots_of(kind))


def _class_member(name: str, cls: type) -> Any:
    return attributes.class_namespace(cls)[name]


def _set_class_member(name: str, cls: type, value: Any) -> None:
    type.__setattr__(cls, name, value)


def _write(place: Place, value: Any) -> None:
    twin = copy.copy(place)
    twin.value = value
    twin.restore()


def _converted(place: Place, value: Any, convert: Callable[[Any], Any]) -> Any:
    """`value`, which `place` has held, and the very same object if `convert` changes nothing."""
    if type(place) is not Contents:
        return convert(value)
    items = list(map(convert, value))
    return value if _same(items, value) else items


class Deferred:
    """`root`, as it is at this point of the trace.

    The program must pass `bound` the values of `traced`, and then those of `untraced`. The latter are the real
    tensors in reach, which the program may yet write to or be given others for.
    """

    def __init__(self, root: Any, trace: Trace) -> None:
        self._location, self._is_frozen = user_location(), False
        recording = next((x for x in monitoring.listeners() if isinstance(x, Recording)), None)
        self._recorded = recording.reach.places if recording else {}
        self._places: list[Place] = []  # until the trace ends, all the others that are in reach
        self._pinned: list[Place] = []
        self._of_tensors: list[Place] = []
        self._dicts: list[tuple[dict[Any, Any], set[Any]]] = []
        self._arrays: list[tuple[np.ndarray, int]] = []
        self.untraced: list[torch.Tensor] = []
        holes = Holes(trace)
        # A tracer that stayed in a container would outlive its trace, which jit could then not reuse.
        known = recording.reach.known if recording else None
        punch = _Rebuilder(holes, lambda holder: known is not None and id(holder) not in known)
        with torch_internals.without_torch_function():
            self._root = punch(root)
            reached = self._walk(punch)
        self._copies, self.traced, self._count = punch.copies, holes.tensors, len(holes.tensors)
        self.has_state = bool(self._places or self._pinned or self._arrays or self.untraced or self.traced)
        if recording:  # the code keeps these very objects, so others cannot stand in for them
            recording.identified.update(reached)
        trace.hooks.closures.append(self)

    def _walk(self, punch: _Rebuilder) -> Iterable[int]:
        pending, seen, addresses = [self._root], {}, set()
        while pending:
            value = pending.pop()
            if type(value) in ATOMS or type(value) is np.ufunc or id(value) in seen:
                continue
            kind, seen[id(value)] = type(value), value
            if issubclass(kind, torch.Tensor):
                self._note_tensor(value)
            elif issubclass(kind, np.ndarray) and pytrees.is_numeric_array(value) and value.flags.writeable:
                self._arrays.append((value, _checksum(value)))
            elif issubclass(kind, dict):
                self._dicts.append((value, set(dict.keys(value))))
            if attributes.is_ours(kind) and not callable(value):
                continue
            pending += [*referents(value), *filter(_is_users, attributes.mro_of(kind))]
            if kind in (staticmethod, classmethod, property):
                pending.append(value.fget if kind is property else value.__func__)
            for place in _places_in(value):
                if kind is types.FunctionType and place.address in addresses:
                    continue
                addresses.add(place.address)
                template = _converted(place, place.value, punch)
                (self._places if template is place.value else self._pinned).append(place)
                place.value = template
                pending += template if type(place) is Contents else [template]
        return [number for number, value in seen.items() if not issubclass(type(value), torch.Tensor)]

    def _note_tensor(self, tensor: torch.Tensor) -> None:
        with contextlib.suppress(UnsupportedError):  # then no program can write to it either
            check_supported(tensor)
            self.untraced += [tensor] * (type(tensor) in (torch.Tensor, torch.nn.Parameter))

    def _changed(self) -> list[Place]:
        changed = [place for place in self._places if place.has_changed()]
        for mapping, keys in self._dicts:
            for key in filter(is_simple_key, dict.keys(mapping) - keys):
                changed.append(added := Entry(mapping, key, ""))
                added.value, added.address = MISSING, (id(mapping), key)
        if any(_checksum(array) != before for array, before in self._arrays):
            message = "The traced function writes to a NumPy array that an earlier callback refers to."
            raise UnsupportedError(located(message, self._location, "Give the callback a copy of it."))
        return changed

    def freeze(self, _: Any) -> None:
        """A trace is ending. After the outermost one, whatever changes is the caller's doing."""
        trace = current_trace()
        if trace.parent is not None:
            return
        self._pinned += self._changed()
        if self._sees_counts():
            trace.reader.require("a counter or a log that it keeps, and a callback can see", lambda: False)
        self._of_tensors, self._is_frozen = self._holding_tensors(), True
        self._places, self._dicts, self._arrays, self._recorded = [], [], [], {}

    def _sees_counts(self) -> bool:
        """A reused trace does not count or log again, or not until after the run."""
        pinned = {place.address for place in self._pinned}
        watched = {place.address for place in self._places} | pinned
        holders, pinned_holders = ({holder for holder, _ in addresses} for addresses in (watched, pinned))
        for (holder, *key), place in self._recorded.items():
            if holder in holders and place.uses & (Use.COUNT | Use.LOG):
                is_watched = type(place) is not Entry or (holder, key[-1]) in watched
                if is_watched and (
                    place.has_changed() or (place.uses & Use.LOG and holder in pinned_holders)
                ):
                    return True
        return False

    def _holding_tensors(self) -> list[Place]:
        if not self.untraced:
            return []
        mark = _Rebuilder(lambda x: None if issubclass(type(x), torch.Tensor) else x, lambda _: False)
        return [x for x in self._places if _converted(x, x.value, mark) is not x.value]

    def bound(self, values: Sequence[torch.Tensor]) -> contextlib.AbstractContextManager[Any]:
        """Gives the root. No tensor in its reach is the program's own memory."""
        is_as_it_was = self._is_frozen and not (values or self._pinned)
        return contextlib.nullcontext(self._root) if is_as_it_was else self._pinning(values)

    @contextlib.contextmanager
    def _pinning(self, values: Sequence[torch.Tensor]) -> Iterator[Any]:
        traced = [x.detach().clone() for x in values[: self._count]]
        pairs = zip(self.untraced, values[self._count :], strict=True)
        moved = {id(old): new.detach().clone() for old, new in pairs if not _is_same_memory(old, new)}

        def convert(leaf: Any) -> Any:
            if type(leaf) is not Hole:
                return moved.get(id(leaf), leaf)
            return traced[leaf.position].item() if leaf.is_number else traced[leaf.position]

        fill = _Rebuilder(convert, lambda holder: id(holder) in self._copies)
        pins = [(x, _converted(x, x.value, fill)) for x in (*self._pinned, *self._changed())]
        for place in (self._of_tensors if self._is_frozen else self._holding_tensors()) if moved else ():
            if (new := _converted(place, now := place.read(), fill)) is not now:
                pins.insert(0, (place, new))
        with _lock if pins else contextlib.nullcontext(), contextlib.ExitStack() as undo:
            for place, value in pins:
                undo.callback(_write, place, place.read())
                _write(place, value)
            yield fill(self._root) if traced or moved else self._root


def _is_same_memory(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.data_ptr() == b.data_ptr() and a.shape == b.shape
