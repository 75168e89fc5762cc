"""The Python state that has been seen to vary between a function's calls, and that it takes as further arguments."""

from __future__ import annotations

import copy
from collections.abc import Collection, Hashable, Iterable
from typing import Any

import numpy as np
import torch

from functrace.ir.sizes import Size
from functrace.jitting.calls import Call
from functrace.jitting.keys import Identity, is_float, static_key
from functrace.jitting.patterns import Numbers, Slot
from functrace.staging import pytrees
from functrace.state.places import Contents, Entry, Place, is_same
from functrace.state.unpacking import FLOATS, TooLarge, Unpacked, can_unpack, is_plain_tensor
from functrace.tracing.floats import FloatTracer
from functrace.tracing.tracer import Tracer

_MAX_PLACES = 1024
_MAX_NAMES = 1 << 14


def _numbers_of(leaf: Any) -> Numbers:
    return (*leaf.shape, *leaf.stride()) if isinstance(leaf, torch.Tensor) else (leaf,)


def _kind(value: Any) -> type:
    """Its type, or for a stand-in that a trace has just stored, the one that it will have after the run."""
    if type(value) in FLOATS:
        return float
    return value.__class__ if issubclass(type(value), Size | FloatTracer | Tracer) else type(value)


def _float_name(unpacked: Unpacked, position: int) -> Hashable:
    home, key = unpacked.homes[position]
    if not isinstance(home, Place):
        return position, key
    return home.address if key is None else (home.address, key)


def _has_floats(value: Any) -> bool:
    """Whether it is one, or a tuple of them such as Adam's `betas`."""
    return {float} == set(map(_kind, value if type(value) is tuple else [value]))


class Variables:
    """It has no lock: what threads may lose is a hint, which costs a trace."""

    def __init__(self, is_enabled: bool) -> None:
        self._is_enabled = is_enabled
        self.clear()

    def clear(self) -> None:
        self.has_stand_ins = True  # for numbers
        self.trains = False  # whether a trace has used gradients or an optimizer
        self._options: list[tuple[Place, bool]] = []  # of its optimizers, with whether a scheduler sets them
        self._is_plain = True  # whether calls are just as their arguments have them
        self._places: dict[Hashable, Place] = {}
        self._refused: set[Hashable] = set()  # addresses of places
        self._opened: set[type] = set()  # the classes of the arguments to unpack
        self._closed: set[type] = set()
        self._identities: dict[type, Identity] = {}
        self._floats: dict[Hashable, Any] = {}  # the last value's key, or None once it has varied
        self._earlier: dict[Hashable, Numbers] = {}  # by the name of a leaf

    def call(self, tree: pytrees.Tree, leaves: list[Any], static: Collection[int], backend: str) -> Call:
        if self._is_plain:
            return Call(tree, leaves, static, backend)
        fixed, first = set(static), len(leaves)
        leaves, unpacked, objects = self.unpack(leaves, static)
        if unpacked:
            fixed.update(first + i for i in range(len(unpacked.leaves)) if not self._varies(unpacked, i))
        if not self.has_stand_ins:
            fixed.update(i for i, x in enumerate(leaves) if is_float(x))
        return Call(tree, leaves, fixed, backend, unpacked, objects)

    def _varies(self, unpacked: Unpacked, position: int) -> bool:
        """Tensors and ints are left to the history of their sizes. A float must have had a second value."""
        is_float = type(unpacked.leaves[position]) in FLOATS
        is_steady = is_float and self._floats.get(_float_name(unpacked, position), ()) is not None
        return not is_steady and unpacked.can_vary(position)

    def unpack(
        self, leaves: list[Any], static: Collection[int]
    ) -> tuple[list[Any], Unpacked | None, dict[int, Any]]:
        """The leaves, followed by those of what is unpacked. Also that, and the objects among them by position."""
        objects = {i: x for i, x in enumerate(leaves) if type(x) in self._opened and i not in static}
        if not (objects or self._places):
            return leaves, None, objects
        unpacked = Unpacked(self._closed, leaves)
        try:
            for value in objects.values():
                unpacked.add_object(value)
            for place in self._places.values():
                unpacked.add_place(place)
        except TooLarge as error:
            self.refuse(error.args)
            return self.unpack(leaves, static)
        own = [type(x) if i in objects else x for i, x in enumerate(leaves)]
        return own + unpacked.leaves, unpacked, objects

    def _candidates(self, call: Call) -> list[Any]:
        """The arguments that are told apart by their identity, and could be by their contents."""
        leaves = enumerate(call.leaves[: call.key[0].num_leaves] if self._is_enabled else ())
        objects = [x for i, x in leaves if i not in call.static and type(x).__eq__ is object.__eq__]
        return [x for x in objects if type(x) not in self._closed and can_unpack(type(x))]

    def note_miss(self, call: Call) -> bool:
        """No trace fits `call`. Returns whether it has shown something new to vary, and must be made again."""
        before = len(self._opened)
        candidates = self._candidates(call)
        self._open(x for x in candidates if self._identities.get(type(x), Identity(x)) != Identity(x))
        self._identities |= {type(x): Identity(x) for x in candidates if type(x).__weakrefoffset__}
        is_new, unpacked = len(self._opened) > before, call.unpacked
        for position, leaf in enumerate(unpacked.leaves if unpacked else ()):
            if type(leaf) is float and unpacked:
                name = _float_name(unpacked, position)
                if self._floats.setdefault(name, static_key(leaf)) not in (None, static_key(leaf)):
                    self._floats[name], is_new = None, True
        return is_new

    def note_unkept(self, call: Call, overwritten: Iterable[Place]) -> bool:
        """The function may have changed an object among its arguments. Returns whether more is unpacked now."""
        before = len(self._opened)
        self._open(self._candidates(call))
        return self.note_changes([(x, None) for x in overwritten], call) or len(self._opened) > before

    def note_training(self, optimizers: list[torch.optim.Optimizer]) -> None:
        """Its first trace fills the optimizers' state, and leaves no guard to tell which options vary."""
        self.trains, self._options = True, []
        for group in (group for x in optimizers for group in vars(x).get("param_groups", ())):
            for key in group:
                place = Entry(group, key, f"the option {key!r} of an optimizer")
                place.address = id(group), str, key
                if _has_floats(place.value):
                    self._options.append((place, key == "lr" and "initial_lr" in group))

    def varying_options(self) -> list[tuple[Place, None]]:
        return [(place, None) for place, is_scheduled in self._options if is_scheduled or place.has_changed()]

    def _open(self, objects: Iterable[Any]) -> None:
        if classes := set(map(type, objects)):
            self._opened, self._is_plain = self._opened | classes, False

    def note_changes(self, changes: Iterable[tuple[Place, list[Numbers] | None]], call: Call) -> bool:
        """Each is a place that held its `value`, or else tensors with these numbers. Returns whether any is new."""
        found: dict[Hashable, Place] = {}
        # Those inside an argument, or inside what another place holds, are unpacked with that.
        inner = self._inside([x for x in self._candidates(call) if type(x) in self._opened]).nodes
        owners, options = set(map(id, inner)), {place.address for place, _ in self._options}
        for place, numbers in changes if self._is_enabled else ():
            name, now = place.address, place.read()
            if not name or name in self._refused or name in self._places or name[0] in owners:
                continue
            if (
                type(place) is Contents
                or not place.writer()
                or not self._is_worth_unpacking(place.value, now)
            ):
                continue
            if type(now) is np.float64 and name not in options:  # what is computed from it would be a float
                continue
            if numbers is None and _kind(place.value) is not _kind(now):
                continue
            owners.update(map(id, self._inside([place.value, now]).nodes))
            found[name] = copy.copy(place)
            found[name].value = None
            if _kind(now) is float:
                self._floats[name] = None
            elif _has_floats(now):
                pairs = enumerate(zip(now, place.value, strict=False))
                self._floats |= {(name, i): None for i, pair in pairs if not is_same(*pair)}
            numbers = numbers or self._numbers_in(place.value)
            self._earlier |= {(name, count): each for count, each in enumerate(numbers)}
        found = {name: x for name, x in found.items() if x.address[0] not in owners}
        if not found or len(self._places) + len(found) > _MAX_PLACES:
            return False
        self._places = {name: x for name, x in (self._places | found).items() if x.address[0] not in owners}
        self._is_plain = False
        return True

    def _inside(self, values: Iterable[Any]) -> Unpacked:
        unpacked = Unpacked(self._closed, ())
        try:
            for value in values:
                unpacked.add_object(value)
        except TooLarge:
            return Unpacked((), ())
        return unpacked

    def _is_worth_unpacking(self, before: Any, now: Any) -> bool:
        if _kind(now) is int or _has_floats(now):
            return self.has_stand_ins
        return torch.Tensor in map(_kind, self._inside([before, now]).leaves)

    def _numbers_in(self, value: Any) -> list[Numbers]:
        return [_numbers_of(x) for x in self._inside([value]).leaves if type(x) is int or is_plain_tensor(x)]

    def refuse(self, owners: Iterable[Any]) -> None:
        """Classes and places that are never to be unpacked again."""
        for owner in owners:
            if isinstance(owner, Place):
                self._refused.add(owner.address)
                self._places = {name: x for name, x in self._places.items() if name != owner.address}
            else:
                self._closed, self._opened = self._closed | {owner}, self._opened - {owner}

    def forget_places(self) -> None:
        """They may be in an object that has died. Others are soon found again."""
        self._places, self._options = {}, []

    def refuse_stand_ins(self) -> None:
        self.has_stand_ins = self._is_plain = False
        self.refuse([place for place in self._places.values() if type(place.read()) in (int, *FLOATS)])

    def _names(self, call: Call, slots: list[Slot]) -> list[Hashable]:
        """For each slot, something that tells it in calls with other outlines too."""
        tree, unpacked = call.key[0], call.unpacked
        first, counts, names = tree.num_leaves, dict[Hashable, int](), list[Hashable]()
        for slot in slots:
            root: Hashable = tree
            if unpacked and slot.leaf >= first and (place := unpacked.roots[slot.leaf - first]):
                root = place.address
            counts[root] = counts.get(root, -1) + 1
            names.append((root, counts[root] if root is not tree else slot.leaf))
        return names

    def note_numbers(self, call: Call, numbers: Numbers, slots: list[Slot]) -> None:
        """Of a call that is traced."""
        if len(self._earlier) > _MAX_NAMES:
            self._earlier = {}
        for name, slot in zip(self._names(call, slots), slots, strict=True):
            self._earlier[name] = numbers[slot.start : slot.stop]

    def earlier_numbers(self, call: Call, numbers: Numbers, slots: list[Slot]) -> Numbers:
        """For the first call of an outline: what its numbers were, before its state was unpacked."""
        earlier, unseen = list(numbers), list[int]()
        for name, slot in zip(self._names(call, slots), slots, strict=True) if call.unpacked else ():
            if len(then := self._earlier.get(name, ())) == slot.stop - slot.start:
                earlier[slot.start : slot.stop] = then
            else:
                unseen += range(slot.start, slot.start + (slot.rank or 0))
        # A new tensor with a size that is known to vary, as a cache has the prompt's length, is likely to follow it.
        varied = {x for pair in zip(earlier, numbers, strict=True) if pair[0] != pair[1] for x in pair}
        for position in unseen:
            earlier[position] *= -1 if numbers[position] in varied and numbers[position] > 1 else 1
        return tuple(earlier)
