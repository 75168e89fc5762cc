"""Which sizes of a jitted function's calls vary, and matching a call with a trace in which they are symbols.

A call's *numbers* are the sizes and strides of its tensors and its int arguments.
Its *outline* is its key without them.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch

from functrace.ir.sizes import Symbols, bound
from functrace.ir.substitution import evaluator, simplified
from functrace.ir.symbols import Binding
from functrace.jitting.keys import Key
from functrace.tracing.tracer import Layout

Numbers = tuple[int, ...]
_SMALLEST = 2  # a dimension of size 0 or 1 behaves differently in many operators
_MAX_INT = 1 << 62
# If so many first traces have all their symbols fixed, a function is taken to need its sizes.
_MAX_FAILURES = 2


class Slot(NamedTuple):
    """A leaf that has numbers: an int, or a tensor with `rank` sizes followed by as many strides."""

    leaf: int
    start: int
    rank: int | None = None

    @property
    def stop(self) -> int:
        return self.start + (1 if self.rank is None else 2 * self.rank)


def split_key(key: Key, leaves: Sequence[Any], static: Collection[int]) -> tuple[Key, Numbers, list[Slot]]:
    outline, numbers, slots = list(key), list[int](), []
    first = len(key) - len(leaves)
    for position, leaf in enumerate(leaves):
        if position in static:
            continue
        if isinstance(leaf, torch.Tensor):
            shape, strides, *rest = key[first + position]
            slots.append(Slot(position, len(numbers), len(shape)))
            numbers += shape
            numbers += strides
            outline[first + position] = len(shape), *rest
        elif type(leaf) is int and abs(leaf) < _MAX_INT:
            slots.append(Slot(position, len(numbers)))
            numbers.append(leaf)
            outline[first + position] = int
    return tuple(outline), tuple(numbers), slots


class History:
    """The numbers of the calls of one outline that have been traced."""

    def __init__(self, numbers: Numbers, slots: list[Slot]) -> None:
        self.first, self._slots = numbers, slots
        self._varies = [False] * len(numbers)
        # Positions that have always been equal have the same label, and share a symbol.
        self._labels: list[Any] = list(numbers)
        self._failures: float = 0

    @property
    def is_worth_symbols(self) -> bool:
        return self._failures < _MAX_FAILURES

    @property
    def has_varied(self) -> bool:
        return any(self._varies)

    def varies_at(self, numbers: Numbers) -> bool:
        return numbers != self.first

    def note_trace(self, has_symbols: bool) -> None:
        self._failures = -math.inf if has_symbols else self._failures + 1  # that trace must still be found

    def give_up(self) -> None:
        self._failures = _MAX_FAILURES

    def pattern(self, numbers: Numbers, leaves: Sequence[Any] | None) -> Pattern:
        """For a call that is to be traced. Given its `leaves`, all sizes but parameters' are taken to vary."""
        varies = [v or a != b for v, a, b in zip(self._varies, numbers, self.first, strict=True)]
        names: dict[Any, int] = {}
        labels = [names.setdefault(pair, len(names)) for pair in zip(self._labels, numbers, strict=True)]
        for leaf, start, rank in self._slots if leaves else ():
            if leaves and not isinstance(leaves[leaf], torch.nn.Parameter):
                count = 1 if rank is None else 2 * rank
                varies[start : start + count] = [True] * count
        self._varies, self._labels = varies, labels  # another thread may replace them at any time
        return Pattern(numbers, self._slots, varies, labels)


class Pattern:
    """The numbers of the calls that one trace may serve, in terms of its symbols."""

    def __init__(self, numbers: Numbers, slots: list[Slot], varies: list[bool], labels: list[Any]) -> None:
        self.symbols, self._slots = Symbols(), slots
        self.sizes: list[Any] = list(numbers)
        self.sources: list[int] = []  # for each symbol, the position that gives it its value
        self._dimensions: list[int] = []
        shared: dict[Any, Any] = {}

        def symbol(position: int, least: int | None) -> Any:
            if not varies[position] or (least and numbers[position] < least):
                return numbers[position]
            if labels[position] not in shared:
                self.sources.append(position)
                self._dimensions += [position] * bool(least)
                shared[labels[position]] = self.symbols.new(numbers[position], least)
            return shared[labels[position]]

        def stride(first: int, dim: int) -> Any:
            return symbol(first + dim, _SMALLEST)

        tensors = [(start, rank) for _, start, rank in slots if rank]
        for start, rank in tensors:
            self.sizes[start : start + rank] = [symbol(start + dim, _SMALLEST) for dim in range(rank)]
        for start, rank in tensors:
            shape, strides = self.sizes[start : start + rank], numbers[start + rank : start + 2 * rank]
            self.sizes[start + rank : start + 2 * rank] = self.symbols.strides_for(
                shape, strides, functools.partial(stride, start + rank)
            )
        for slot in slots:
            if slot.rank is None:
                self.sizes[slot.start] = symbol(slot.start, None)

    def stand_ins(self, leaves: Sequence[Any]) -> tuple[dict[int, Any], dict[int, Layout]]:
        """The size for each int among the leaves, by position, and the layout for each tensor, by id."""
        ints, layouts = {}, {}
        for leaf, start, rank in self._slots:
            if rank is None:
                ints[leaf] = self.sizes[start]
            else:
                shape, strides = (tuple(self.sizes[at : at + rank]) for at in (start, start + rank))
                layouts[id(leaves[leaf])] = Layout(shape, strides, leaves[leaf].storage_offset())
        return ints, layouts

    @property
    def places(self) -> list[tuple[int, int | None]]:
        """For each symbol its leaf, and for a tensor the position among that one's sizes and strides."""
        slots = [next(slot for slot in reversed(self._slots) if slot.start <= x) for x in self.sources]
        pairs = zip(slots, self.sources, strict=True)
        return [(leaf, None if rank is None else x - start) for (leaf, start, rank), x in pairs]

    def name_symbols(self, path: Callable[[int], str]) -> None:
        """Say where each comes from. `path` names a leaf."""
        for position in self.sources:
            leaf, start, rank = next(slot for slot in reversed(self._slots) if slot.start <= position)
            kind, dim = divmod(position - start, rank or 1)
            part = "" if rank is None else f"{('dimension', 'stride')[kind]} {dim} of "
            self.symbols.meanings.append(part + path(leaf))

    def close(self) -> None:
        self.symbols.is_open = False
        self.sizes = simplified(self.sizes)
        self._current = evaluator(tuple(self.sizes))

    def match(self, numbers: Numbers) -> Binding | None:
        if any(numbers[position] < _SMALLEST for position in self._dimensions):
            return None
        binding = self.symbols.binding(*[numbers[position] for position in self.sources])
        if binding is None:
            return None
        if self not in binding.memo:
            with bound(binding):
                binding.memo[self] = self._current()
        return binding if binding.memo[self] == numbers else None

    def mismatch(self, numbers: Numbers) -> str:
        """Why `match` has given None, in words."""
        binding = Binding(self.symbols, [numbers[position] for position in self.sources])
        if all(numbers[position] >= _SMALLEST for position in self._dimensions):
            for guard, location in self.symbols.guards.items():
                if not guard.holds(binding):
                    return f"a size, of which it assumes {guard} at {location}"
        return "the shape of an argument"
