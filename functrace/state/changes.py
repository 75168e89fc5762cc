"""What a recorded function did to the places that it reached, and what must hold for it to do the same again."""

from __future__ import annotations

import collections
import inspect
import operator
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from functrace.ir.sizes import Size
from functrace.ir.strides import is_dense
from functrace.staging import pytrees
from functrace.staging.objects import holds_tracers
from functrace.state import hidden
from functrace.state.bytecode import Use
from functrace.state.places import (
    MISSING,
    Contents,
    Entry,
    Field,
    Place,
    is_equivalent,
    is_same,
    is_simple_key,
    set_item,
    views_of,
)
from functrace.state.recording import Recording
from functrace.tracing.modes.patches import is_patch
from functrace.tracing.tracer import Tracer

_RETURN_IT = "Return the new value, or update a tensor in place."
_DRAW_OUTSIDE = "Draw outside it, or with torch."
_SET_RNG_STATE, _GET_RNG_STATE = torch.set_rng_state.__code__, torch.get_rng_state.__code__


class Cause(NamedTuple):
    """Why a trace cannot stand for another call."""

    subject: str
    advice: str


class Store(NamedTuple):
    """An assignment, or an addition to a list, that can be repeated with the values of another run."""

    label: str
    value: Any
    apply: Callable[[Any], None]
    undo: Callable[[], None]


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    """Of a tensor, or of tuples of them."""
    if type(value) is tuple:
        for item in value:
            yield from tensors_in(item)
    elif issubclass(type(value), torch.Tensor):
        yield value


class Changes:
    """Made while the trace is still open, since it asks which values are that trace's."""

    def __init__(self, recording: Recording, has_guards: bool = False) -> None:
        """With guards, a flag that is read and flipped can have a trace for each of its values."""
        self._has_guards = has_guards
        self._reach = reach = recording.reach
        self.unchanged: list[Place] = []  # what the trace may depend on
        self.typed: list[tuple[Place, type]] = []  # counters and logs, which must remain such
        self.rebound: list[Place] = []  # they held tensors that were read, and then replaced by traced ones
        self.overwritten: list[Place] = []  # read, and changed in any other way
        self.stores: list[Store] = []
        self.rebindings: list[Store] = []  # those of `stores` that are to `rebound` places
        self.targets: set[int] = set()  # the containers that `stores` write to
        self.drawn = next(_draws(recording), None)
        self.filled = [  # an lru_cache has kept an object that the function made
            reach.label_of(cache)
            for cache, before in reach.memoized
            if not all(map(hidden.is_immutable, _added(hidden.cached_results(cache), before)))
        ]
        places = [x for x in (*reach.places.values(), *self._new_attributes()) if not is_patch(x.value)]
        for place in places:
            if place.uses & Use.CALL and recording.may_have_called(place.value):
                place.uses |= Use.READ
        places = [place for place in places if place.uses & ~Use.CALL]
        changed = {place for place in places if place.has_changed()}
        self.changed = [place for place in places if place in changed]
        self._note_late_reads(changed)
        # It may have led a generator back to where it was, and would do so from anywhere.
        if recording.may_seed:
            self.unchanged += reach.generators
        # Their values now are the caller's, whatever the function's own `with` blocks made of them.
        self.unchanged += [
            Field(getter, operator.call, label) for getter, label in recording.settings.items()
        ]
        self._pin_holders(places, changed)
        for place in places:
            (self._sort_changed if place in changed else self._sort_unchanged)(place)
        is_unseen = reach.too_large or recording.uses_threads or not recording.is_complete
        self.can_restore = not (self.drawn or self.filled or is_unseen)
        self.doubt = self.drawn or next(self._doubts(recording), None)

    def _doubts(self, recording: Recording) -> Iterator[Cause]:
        yield from (Cause(f"{place.label}, which it assigns", _RETURN_IT) for place in self.overwritten)
        yield from (Cause(f"{label}, whose cache it fills", _RETURN_IT) for label in self.filled)
        for label in self._reach.too_large:
            yield Cause(f"unknown, since {label} is too large to compare", "Pass in the part that it needs.")
        # Setting the state that it already has leaves no mark. With `get_rng_state`, it may be putting one back.
        if recording.has_run(_SET_RNG_STATE) and not recording.has_run(_GET_RNG_STATE):
            yield Cause("torch's random state, which it sets", "Set it before the call.")
        if recording.uses_threads:
            yield Cause("unknown, since it uses other threads", "Do their work outside it.")
        if not recording.is_complete:
            yield Cause(
                "unknown, since other tools hold all of Python's hooks", "Stop the profiler or debugger."
            )

    def _new_attributes(self) -> Iterator[Place]:
        """Those that a loose path has put on an object that lacked them."""
        for namespace, names in self._reach.namespaces.values():
            for name in namespace.keys() - names:
                tails = self._reach.loose.get(name)
                if tails and (id(namespace), str, name) not in self._reach.places:
                    place = Entry(
                        namespace, name, f"the attribute `{name}`", id(namespace) in self._reach.known
                    )
                    place.value = MISSING
                    for steps, use in tails:
                        place.uses |= use if len(steps) == 1 else Use.READ
                    yield place

    def _note_late_reads(self, changed: set[Place]) -> None:
        """Parts of a container overlap, and one that was first seen after a write to another shows no change."""
        for parts in self._reach.parts_of_containers():
            self._forget_passing_states(parts, changed)
            is_read = are_values_read = False
            for place in reversed(parts):
                if place in changed and (are_values_read if type(place) is Entry else is_read):
                    place.uses |= Use.READ
                elif place.uses & Use.READ:
                    is_read = True
                    are_values_read |= type(place) is Contents and len(place.views) == 2

    def _forget_passing_states(self, parts: list[Place], changed: set[Place]) -> None:
        """In a container that ends as it began, such as a stack, a part that was first seen later has not changed."""
        whole = None
        for place in parts:
            if whole and place in changed:
                changed.remove(place)
                place.value = place.read()
                whole.uses |= Use.READ
            elif type(place) is Contents and place not in changed:
                is_all = len(place.views) == len(views_of(place.container))
                whole = place if is_all else whole

    def _pin_holders(self, places: list[Place], changed: set[Place]) -> None:
        """A log may be swapped for another between calls, if one place leads to it and nothing depends on it."""
        kept = {
            id(x.namespace) for x in places if type(x) is Entry and x not in changed
        } | self._reach.escaped
        # Nor if it already held what the function assigns, for then there is no store to repeat.
        kept.update(
            key[0] for key, x in self._reach.places.items() if x.uses & Use.STORE and x not in changed
        )
        for container, holders in self._reach.holders.items():
            for holder in (
                holders if container != id(MISSING) and (len(holders) > 1 or container in kept) else ()
            ):
                holder.uses |= Use.READ * (holder not in changed)

    def _sort_unchanged(self, place: Place) -> None:
        if place.uses & Use.READ or place.uses & (Use.STORE | Use.COUNT) == Use.STORE:
            self.unchanged.append(place)
        elif place.uses & (Use.COUNT | Use.HOLD):
            self.typed.append((place, type(place.value)))

    def _sort_changed(self, place: Place) -> None:
        now, before = place.read(), place.value
        if not place.uses & Use.READ:
            if type(place) is Contents:
                self._note_log(place, now)
            elif place.uses & Use.COUNT and not holds_tracers(now):
                self.typed.append((place, int if type(now) is Size else type(now)))
            elif place.uses & Use.COUNT or not self._note_assignment(place, now):
                self.overwritten.append(place)
            elif place.uses & Use.HOLD:
                self.typed.append((place, type(before)))
        elif type(place) is not Contents and (_is_import(before, now) or is_equivalent(now, before)):
            place.value = now
            self.unchanged.append(place)
        elif self._holds_own_tensors(before) and holds_tracers(now) and self._note_assignment(place, now):
            self.rebound.append(place)
            self.rebindings.append(self.stores[-1])
        elif self._has_guards and type(before) is type(now) is bool and self._note_assignment(place, now):
            self.unchanged.append(place)
        else:
            self.overwritten.append(place)

    def _holds_own_tensors(self, value: Any) -> bool:
        """Whether it is a plain tensor, or tuples of such, to which the code has no other way."""
        if type(value) is tuple:
            return all(map(self._holds_own_tensors, value)) and self._reach.references[id(value)] == 1
        return type(value) is torch.Tensor and self._reach.references[id(value)] == 1 and not vars(value)

    def is_repeatable(self, value: Any) -> bool:
        """Whether rebuilding `value` around other tensors gives what another call would store."""
        known, leaves = self._reach.known, pytrees.flatten(value)[0]
        if any(id(node) in known for node in pytrees.nodes(value) if type(node) is not tuple):
            return False
        made = [x for x in leaves if not (id(x) in known or hidden.is_immutable(x))]
        return all(
            isinstance(x, float | int) or type(x) in (Size, slice) or _can_be_a_result(x) for x in made
        )

    def _target(self, container: Any) -> Callable[[], Any]:
        holders = self._reach.holders.get(id(container), ())
        if len(holders) == 1 and holders[0].uses == Use.HOLD and not holders[0].has_changed():
            return holders[0].read
        self.targets.add(id(container))
        return lambda: container

    def _note_assignment(self, place: Place, value: Any) -> bool:
        if not self.is_repeatable(value):
            return False
        if type(place) is Entry and place.is_writable:
            self._note_item(place.namespace, place.key, place.value, value, place.label)
        elif type(place) is Field and place.setter and value is not MISSING:
            setter, owner, before = place.setter, place.owner, place.value
            self.targets.add(id(owner()))
            write = lambda new: setter(owner(), new)  # noqa: E731
            self.stores.append(
                Store(place.label, value, write, lambda: write(None if before is MISSING else before))
            )
        else:
            return False
        return True

    def _note_item(self, mapping: dict[Any, Any], key: Any, before: Any, value: Any, label: str) -> None:
        target = self._target(mapping)
        self.stores.append(
            Store(
                label, value, lambda new: set_item(target(), key, new), lambda: set_item(mapping, key, before)
            )
        )

    def _note_log(self, place: Contents, now: list[Any]) -> None:
        """Assignments are repeated on every call, and additions of tensors. Where that cannot be done, those escape."""
        container, before = place.container, place.value
        if isinstance(container, dict):
            old = _as_dict(before)
            for number, (key, value) in _as_dict(now).items():
                earlier = old.get(number, (key, MISSING))[1]
                is_lasting = is_simple_key(key) and (hidden.is_immutable(key) or id(key) in self._reach.known)
                if (
                    value is earlier
                    or not is_lasting
                    or (id(container), type(key), key) in self._reach.places
                ):
                    continue
                if (_holds_tensors(value) or not place.uses & Use.COUNT) and self.is_repeatable(value):
                    self._note_item(container, key, earlier, value, place.label)
        elif place.uses & Use.STORE:
            self.overwritten.append(place)
        elif type(container) in (list, collections.deque) and len(now) > len(before):
            added, is_appended = now[len(before) :], all(map(is_same, now, before))
            if is_appended and _holds_tensors(added) and self.is_repeatable(added):
                target = self._target(container)

                def undo() -> None:
                    while len(container) > len(before):
                        container.pop()

                self.stores.append(Store(place.label, added, lambda items: target().extend(items), undo))

    def restore_all(self) -> bool:
        """Undo all that the function did, counters and logs too, as far as possible. Returns whether that was all."""
        for place in reversed(self.changed):
            place.restore()
        return not any(place.has_changed() for place in self.changed)

    def take_back(self) -> list[Any]:
        """Undo the stores, and return their values. The run carries them out again."""
        stores, self.rebindings = self.stores, []
        for store in stores:
            store.undo()
        self.stores = [store._replace(value=None, undo=lambda: None) for store in stores]
        return [store.value for store in stores]


def _holds_tensors(value: Any) -> bool:
    """Also those from outside the trace, as the operands of a branch are."""
    return holds_tracers(value) or any(issubclass(type(x), torch.Tensor) for x in pytrees.flatten(value)[0])


def _as_dict(items: list[Any]) -> dict[int, tuple[Any, Any]]:
    half = len(items) // 2
    return {id(key): (key, value) for key, value in zip(items[:half], items[half:], strict=True)}


def _added(now: list[Any], before: list[Any]) -> list[Any]:
    old = set(map(id, before))
    return [x for x in now if id(x) not in old and type(x).__name__ != "_lru_list_elem"]


def _is_import(before: Any, now: Any) -> bool:
    return before is MISSING and issubclass(type(now), types.ModuleType)


def _draws(recording: Recording) -> Iterator[Cause]:
    """The sources that have given the function something that they would not give again."""
    reach = recording.reach
    if recording.draws_entropy or any(generator.has_changed() for generator in reach.generators):
        yield Cause("Python's or NumPy's random state, which it draws from", _DRAW_OUTSIDE)
    for iterator, position in reach.iterators:
        if type(iterator) is types.GeneratorType:
            has_started = inspect.getgeneratorstate(iterator) != inspect.GEN_CREATED
            has_moved = has_started and recording.has_run(iterator.gi_code)
        else:
            has_moved = position is None or position.has_changed()
        if has_moved:
            yield Cause(f"{reach.label_of(iterator)}, which it draws from", "Pass in the next item.")


def _can_be_a_result(value: Any) -> bool:
    """A new Parameter is a leaf of autograd, which the run must know of. Results lie in memory with no gaps."""
    if not issubclass(type(value), Tracer):
        return isinstance(value, torch.Tensor)
    return not isinstance(value, torch.nn.Parameter) and is_dense(*value._alias.storage.layout[:2])
