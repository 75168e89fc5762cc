"""Guards on the Python state that a trace depends on. They run on every call, and run no code of the user's."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from functrace import torch_internals
from functrace.jitting.keys import metadata
from functrace.state import hidden
from functrace.state.changes import Changes, tensors_in
from functrace.state.places import MISSING, Contents, Entry, Field, Place, is_equivalent, items_of
from functrace.state.reach import Reach
from functrace.tracing.trace import is_scalar_operand
from functrace.tracing.tracer import Tracer


def _signature(value: Any) -> Any:
    """What a trace assumes of the tensors in a place that it reads afresh on each call."""
    if type(value) is tuple:
        return tuple(map(_signature, value))
    return (
        type(value) is torch.Tensor and not vars(value) and value.layout is torch.strided and metadata(value)
    )


def _is_plain_data(value: Any) -> bool:
    is_container = type(value) in (list, tuple, set, dict)
    return all(map(hidden.is_immutable, items_of(value) if is_container else [value]))


class _Values:
    """A model has thousands of these places, so each kind is read by a loop that runs in C."""

    def __init__(self, places: Sequence[Place], exact: set[int]) -> None:
        entries = [x for x in places if type(x) is Entry]
        fields = [x for x in places if type(x) is Field and x.value is not MISSING]
        contents = [x for x in places if type(x) is Contents]
        self._empty = [x for x in places if type(x) is Field and x.value is MISSING]
        self._namespaces, self._keys = [x.namespace for x in entries], [x.key for x in entries]
        self._getters, self._owners = [x.getter for x in fields], [x.owner for x in fields]
        self._sized = [x.views[0] for x in contents]
        self._lengths = [len(x.value) // len(x.views) for x in contents]
        self._views = [view for x in contents if x.value for view in x.views]
        self._values = [x.value for x in (*entries, *fields)] + [item for x in contents for item in x.value]
        self._exact = exact  # containers that an equal one cannot stand for, since they are written to

    def hold(self) -> bool:
        if list(map(len, self._sized)) != self._lengths:
            return False
        try:
            now = [
                *map(dict.get, self._namespaces, self._keys, itertools.repeat(MISSING)),
                *map(operator.call, self._getters, map(operator.call, self._owners)),
                *itertools.chain.from_iterable(self._views),
            ]
        except (
            AttributeError,
            LookupError,
            TypeError,
            ValueError,
            RuntimeError,
        ):  # emptied, dead or changing
            return False
        then = self._values
        if not all(map(operator.is_, now, then)):
            for a, b in itertools.compress(zip(now, then, strict=False), map(operator.is_not, now, then)):
                if id(b) in self._exact or not is_equivalent(a, b):
                    return False
        return not self._empty or all(place.read() is MISSING for place in self._empty)


class _AbsentNames:
    """No object that has escaped has gained an attribute that a loose path names."""

    def __init__(self, reach: Reach) -> None:
        self._names = frozenset(reach.loose)
        self._namespaces = [namespace for namespace, _ in reach.namespaces.values()]
        self._present = [self._names.intersection(x).union(then) for x, then in reach.namespaces.values()]
        self._seen: tuple[list[int], list[str]] = [], []

    def gained(self) -> str | None:
        now = list(map(len, self._namespaces)), list(itertools.chain.from_iterable(self._namespaces))
        if now != self._seen:
            for namespace, present in zip(self._namespaces, self._present, strict=True):
                for name in self._names.intersection(namespace) - present:
                    return name
            self._seen = now
        return None


class StateGuards:
    def __init__(self, reach: Reach, changes: Changes, captured: Sequence[torch.Tensor]) -> None:
        """`captured` are the operands of the trace that are not arguments."""
        self._rebound = [(place, _signature(place.value)) for place in changes.rebound]
        replaced = [tensor for place in changes.rebound for tensor in tensors_in(place.value)]
        order = {id(tensor): position for position, tensor in enumerate(replaced)}
        # For each of `captured` that the function replaces, its position among the tensors in `_rebound`.
        self._operands = [(index, order[id(x)]) for index, x in enumerate(captured) if id(x) in order]
        self._captured: list[Any] = [None if id(x) in order else x for x in captured]
        self._places = [x for x in changes.unchanged if not (type(x) is Field and id(x.owner()) in order)]
        self._values, self._absent = _Values(self._places, changes.targets), _AbsentNames(reach)
        self._typed = changes.typed
        self._memoized = [(x, reach.label_of(x), hidden.cached_results(x)) for x, _ in reach.memoized]
        with torch_internals.without_torch_function():
            tensors = {id(x): x for x in (*captured, *reach.tensors) if id(x) not in order and _is_dense(x)}
            # The function may have asked for the shape or the dtype of one that it does not compute with.
            self._tensors = list(tensors.values())
            self._metadata = list(map(metadata, self._tensors))
        self._tensors_match = torch_internals.tensor_guard(self._tensors)
        for place in [*changes.rebound, *(place for place, _ in self._typed)]:
            place.value = None  # no guard needs it, and it may be a whole step's activations

    def hold(self) -> bool:
        if not self._values.hold() or self._absent.gained() is not None:
            return False
        if self._tensors and not (self._tensors_match(*self._tensors) or self._has_same_metadata()):
            return False
        return not (self._typed or self._rebound or self._memoized) or next(self._others(), None) is None

    def _has_same_metadata(self) -> bool:
        with torch_internals.without_torch_function():
            return list(map(metadata, self._tensors)) == self._metadata

    def _others(self) -> Iterator[str]:
        yield from (place.label for place, kind in self._typed if type(place.read()) is not kind)
        yield from (place.label for place, then in self._rebound if _signature(place.read()) != then)
        for cache, label, results in self._memoized:
            if not set(map(id, hidden.cached_results(cache))).issuperset(map(id, results)):
                yield f"the cache of {label}"

    def captured(self) -> list[torch.Tensor]:
        """The operands that are not arguments, for a call for which the guards hold."""
        if not self._operands:
            return self._captured
        current, captured = (
            [x for place, _ in self._rebound for x in tensors_in(place.read())],
            self._captured[:],
        )
        for index, position in self._operands:
            captured[index] = current[position]
        return captured

    def _changed(self) -> Iterator[Place]:
        return (x for x in self._places if x.has_changed() and not is_equivalent(x.read(), x.value))

    def failure(self) -> str:
        """What has changed, in words."""
        name = self._absent.gained()
        labels = itertools.chain(
            (place.label for place in self._changed()),
            self._others(),
            [f"the attribute `{name}`"] * bool(name),
        )
        return next(labels, "the shape, dtype or requires_grad of a captured tensor")

    def keep_replaced_objects(self) -> bool:
        """Whether they hold on to something that the state has let go of, and that may take much memory."""
        for place in self._changed():
            gone = place.value if type(place) is Contents else [place.value]
            current = set(map(id, place.read())) if type(place) is Contents else set()
            if not all(id(value) in current or _is_plain_data(value) for value in gone):
                return True
        return False


def _is_dense(tensor: torch.Tensor) -> bool:
    is_real = not (isinstance(tensor, Tracer) or is_scalar_operand(tensor))
    return is_real and tensor.layout is torch.strided and not tensor.is_nested
