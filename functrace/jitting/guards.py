"""Guards on the Python state that a trace depends on. They run on every call, and run no code of the user's."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from functrace import torch_internals
from functrace.jitting.keys import metadata
from functrace.jitting.sparse import CapturedMatrices
from functrace.jitting.value_checks import Absent, value_checks
from functrace.jitting.watch import Summary
from functrace.state import hidden
from functrace.state.changes import Changes, tensors_in
from functrace.state.places import Contents, Field, Place, is_equivalent, items_of
from functrace.state.reach import Reach
from functrace.tracing.trace import is_scalar_operand
from functrace.tracing.tracer import Tracer

# Python looks these up without any code naming them.
_SPECIAL_METHODS = frozenset(
    {
        name
        for cls in (int, list, dict, property, torch.Tensor)
        for name in dir(cls)
        if name[:2] == name[-2:] == "__"
    }
    | {"__call__", "__enter__", "__exit__", "__getattr__", "__missing__", "__next__"}
)


def _signature(value: Any) -> Any:
    """What a trace assumes of the tensors in a place that it reads afresh on each call."""
    if type(value) is tuple:
        return tuple(map(_signature, value))
    return (
        type(value) is torch.Tensor and not vars(value) and value.layout is torch.strided and metadata(value)
    )


def _numbers_in(signature: Any) -> Iterator[tuple[int, ...]]:
    if signature and type(signature[0]) is torch.Size:
        yield (*signature[0], *signature[1])
    else:
        for part in signature or ():
            yield from _numbers_in(part)


def _is_plain_data(value: Any) -> bool:
    is_container = type(value) in (list, tuple, set, dict)
    return all(map(hidden.is_immutable, items_of(value) if is_container else [value]))


class StateGuards:
    def __init__(self, reach: Reach, changes: Changes, captured: Sequence[torch.Tensor]) -> None:
        """`captured` are the operands of the trace that are not arguments."""
        self._rebound = [(place, _signature(place.value)) for place in changes.rebound]
        replaced = [tensor for place in changes.rebound for tensor in tensors_in(place.value)]
        order = {id(tensor): position for position, tensor in enumerate(replaced)}
        # For each of `captured` that the function replaces, its position among the tensors in `_rebound`.
        self._operands = [(index, order[id(x)]) for index, x in enumerate(captured) if id(x) in order]
        self._sparse = CapturedMatrices(captured, reach.tensors) or None
        order |= {id(captured[index]): -1 for index in (self._sparse.places if self._sparse else ())}
        self._captured: list[Any] = [None if id(x) in order else x for x in captured]
        self._places = [x for x in changes.unchanged if not (type(x) is Field and id(x.owner()) in order)]
        loose, special = frozenset(reach.loose), _SPECIAL_METHODS.union(reach.loose)
        self._absent = [  # only a class's namespace is not a known object
            Absent(x, (loose if number in reach.known else special).difference(x, names))
            for number, (x, names) in reach.namespaces.items()
        ]
        self._checks = value_checks([*self._places, *self._absent], changes.targets)
        self.size = len(self._places) + len(self._absent)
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
        for check in self._checks:
            if not check():
                return False
        if self._tensors and not (self._tensors_match(*self._tensors) or self._has_same_metadata()):
            return False
        if self._sparse is not None and not self._sparse.hold():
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
        captured = self._captured if self._sparse is None else self._sparse.supplied(self._captured)
        if not self._operands:
            return captured
        current, captured = [x for place, _ in self._rebound for x in tensors_in(place.read())], captured[:]
        for index, position in self._operands:
            captured[index] = current[position]
        return captured

    def _changed(self) -> Iterator[Place]:
        return (x for x in self._places if x.has_changed() and not is_equivalent(x.read(), x.value))

    def changing(self) -> Iterator[tuple[Place, Summary]]:
        """The places that `hold` objects to."""
        yield from ((place, None) for place in self._changed())
        yield from ((place, _signature) for place, then in self._rebound if _signature(place.read()) != then)

    def varying(self) -> Iterator[tuple[Place, list[tuple[int, ...]] | None]]:
        """Those places, or what holds them. Each comes with its tensors' sizes and strides if it has no `value`."""
        yield from ((place, None) for place in self.with_holders(list(self._changed())))
        for place, then in self._rebound:
            if _signature(place.read()) != then:
                yield place, list(_numbers_in(then))

    def with_holders(self, places: list[Place]) -> list[Place]:
        """Also those that hold a container whose contents are among them."""
        containers = {id(place.container) for place in places if type(place) is Contents}
        return places + [x for x in self._places if id(x.value) in containers]

    def failure(self) -> str:
        """What has changed, in words."""
        gained = (f"the attribute `{name}`" for x, names in self._absent for name in names.intersection(x))
        labels = itertools.chain(
            (place.label for place in self._changed()),
            self._others(),
            gained,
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
