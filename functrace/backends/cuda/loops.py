"""A thread's loops, and a kernel's values, loads and stores placed in them."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

import torch

from functrace.backends.c.expression import memory_type, register_type
from functrace.backends.c.library import CType
from functrace.backends.cuda.accesses import Access, is_whole_or_absent
from functrace.backends.cuda.layout import Layout
from functrace.backends.cuda.library import CudaExpressions, CudaLibrary
from functrace.backends.cuda.passes import Rows, closure
from functrace.compiler.kernel import Address, Check, Constant, Load, Position, Store

_UNROLL = 4


class Loops:
    """Writes lines. Value n is `xn`, buffer n is `bn`, axis n is at `in`, and `e` counts along a vector.

    Every thread must reach each shuffle and barrier. So one that is past the end repeats the last row or
    element, and conditions (`live`, `inside`, `e < left`) keep it from having any effect.
    """

    def __init__(self, layout: Layout, architecture: int, by_value: Collection[int], aligned: bool) -> None:
        self.layout, self.kernel, self.passes = layout, layout.kernel, layout.passes
        self.library = CudaLibrary(architecture)
        self.c = CudaExpressions(self.library)
        self._by_value, self._aligned = by_value, aligned
        bits = 64 if layout.needs_wide_indices else 32
        self._index, self._count = (self.library.type(CType(f"{sign}{bits}")) for sign in "iu")
        self.lines: list[str] = []
        self._depth = 1
        # The bytes that each buffer must be aligned to, where that is more than an element's.
        self.alignments: dict[int, int] = {}
        # The conditions under which the current element is in bounds.
        self._conditions: list[str] = []
        # The text of each value that is in scope.
        self.names: dict[int, str] = {}
        self._in_pass = False

    def line(self, text: str) -> None:
        self.lines.append("  " * self._depth + text)

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(f"{header} {{".lstrip())
        self._depth += 1
        conditions = list(self._conditions)
        yield
        self._conditions = conditions
        self._depth -= 1
        self.line("}")

    @contextmanager
    def loop(self, name: str, count: int, unroll: int | None = None) -> Iterator[None]:
        """Unrolled wholly, so that arrays indexed by `name` are registers, or else `unroll` times."""
        if count > 1:
            self.line("#pragma unroll" + f" {unroll}" * (unroll is not None))
        with self.block(f"for ({self._index} {name} = 0; {name} < {count}; {name}++)"):
            yield

    def when(self, statement: str, *conditions: str) -> None:
        """Write a statement with a side effect, guarded by `conditions` and by the element being in bounds."""
        tests = " && ".join(filter(None, (*self._conditions, *conditions)))
        self.line(f"if ({tests}) {statement}" if tests else statement)

    def within_row(self, statement: str) -> None:
        """A step of a row's reduction. A repeated row makes it too, as its result may be an index or be checked."""
        of_row = ("inside", "e < left") if self.layout.along else ("inside",)
        tests = " && ".join(condition for condition in self._conditions if condition in of_row)
        self.line(f"if ({tests}) {statement}" if tests else statement)

    def register(self, dtype: torch.dtype) -> str:
        return self.library.type(register_type(dtype))

    def memory(self, dtype: torch.dtype) -> str:
        return self.library.type(memory_type(dtype))

    def locate_thread(self) -> None:
        layout = self.layout
        near, far, count = ("lane", "slot", layout.lanes) if layout.along else ("slot", "lane", layout.slots)
        # Both remainders tell the compiler a bound.
        self.line(
            f"const {self._count} {near} = threadIdx.x % {count}, "
            f"{far} = threadIdx.x / {count} % {layout.threads // count};"
        )
        self.line(
            f"const {self._count} split = blockIdx.x % {layout.splits}, group = blockIdx.x / {layout.splits};"
        )

    def _locate(self, name: str, text: str, axes: range, covered: int, flag: str, sure: str) -> None:
        """Define the positions on `axes` from their flat number, `text`, which is less than `covered`."""
        layout = self.layout
        steps = layout.steps(axes)
        count = math.prod(steps)
        if covered > count:
            self.line(f"const bool {flag} = {sure} || {text} < {count};")
            self._conditions.append(flag)
            text = f"{flag} ? {text} : {count - 1}"
        self.line(f"const {self._count} {name} = {text};")
        for depth, axis in enumerate(axes):
            below = math.prod(steps[depth + 1 :])
            position = name + f" / {below}" * (below > 1) + f" % {steps[depth]}" * (depth > 0)
            is_vector = axis == layout.vector_axis and layout.width > 1
            self.line(f"const {self._index} i{axis} = {position}{f' * {layout.width}' * is_vector};")
            if is_vector and layout.is_ragged:
                rest = self.kernel.sizes[axis] % layout.width
                self.line(
                    f"const int left = i{axis} < {self.kernel.sizes[axis] - rest} ? {layout.width} : {rest};"
                )

    @contextmanager
    def over_rows(self) -> Iterator[None]:
        layout = self.layout
        each = layout.groups * layout.slots
        with self.loop("turn", layout.turns, 1 if self.kernel.inner_axes else _UNROLL):
            text = f"turn * {each} + group * {layout.slots} + slot"
            sure = f"turn < {layout.turns - 1}"
            self._locate("row", text, self.kernel.outer_axes, layout.turns * each, "live", sure)
            yield

    @contextmanager
    def over_row(self) -> Iterator[None]:
        """The loop of one pass over the row."""
        layout, names = self.layout, dict(self.names)
        each = layout.splits * layout.lanes
        with self.loop("trip", layout.trips, _UNROLL if layout.rows is Rows.STREAMED else None):
            text = f"trip * {each} + split * {layout.lanes} + lane"
            sure = f"trip < {layout.trips - 1}"
            self._locate("column", text, self.kernel.inner_axes, layout.trips * each, "inside", sure)
            self._in_pass = True
            yield
        self._in_pass, self.names = False, names

    @property
    def has_vector(self) -> bool:
        return self._in_pass or not self.layout.along

    @contextmanager
    def over_vector(self) -> Iterator[None]:
        with self.loop("e", self.layout.width) if self.has_vector else nullcontext():
            if self.has_vector and self.layout.is_ragged:
                self._conditions.append("e < left")
            yield

    def is_vector(self, number: int) -> bool:
        return self.layout.vector_axis in self.kernel.dependencies[number]

    def offset(self, address: Address, of_element: bool = True) -> str:
        """The place of the current element, or else of its vector."""
        step = " + (e < left ? e : 0)" if self.layout.is_ragged else " + e"
        terms = [
            (f"(i{axis}{step})" if of_element and axis == self.layout.vector_axis else f"i{axis}")
            + f" * {stride}" * (stride != 1)
            for axis, stride in enumerate(address.strides)
            if stride
        ]
        return " + ".join([*terms, *[str(address.offset)] * bool(address.offset)]) or "0"

    def _instruction_width(self, access: Load | Store) -> int:
        """The elements that each instruction of the access moves, or 0 if it is made element by element."""
        axis, described = self.layout.vector_axis, Access.of(self.kernel, access)
        if axis is None or not self._aligned:
            return 0
        if isinstance(access, Load) and not is_whole_or_absent(access, axis, self.layout.width):
            return 0
        width = min(self.layout.width, described.widest(axis))
        if width == 1:
            return 0
        self.alignments[access.buffer] = max(
            self.alignments.get(access.buffer, 0), width * described.itemsize
        )
        return width

    @contextmanager
    def computing(self, roots: Iterable[int], stores: Sequence[Store] = ()) -> Iterator[None]:
        """Compute `roots` and make `stores`. The caller's lines run for each element, and can use `names`."""
        body, width = self.kernel.body, self.layout.width
        missing = closure(self.kernel, [*roots, *(store.value for store in stores)], self.names.__contains__)
        vectors = [number for number in missing if self.is_vector(number)]
        left = ", left" * self.layout.is_ragged
        for number in missing:
            value = body[number]
            if number not in vectors:
                self.define(number, self._expression(number))
            elif not self._in_pass:
                self.declare(number)
            if number in vectors and isinstance(value, Load) and (count := self._instruction_width(value)):
                self.line(f"{self.memory(value.dtype)} in{number}[{width}]{' = {}' * bool(value.bounds)};")
                source = f"b{value.buffer} + ({self._place(value, of_element=False)})"
                read = f"{self.library.template('read')}<{count}>(in{number}, {source}{left});"
                self.line(f"if ({self._inside(value, of_element=False)}) {read}" if value.bounds else read)
        packed = {store: count for store in stores if (count := self._instruction_width(store))}
        staged = {store: f"out{self.kernel.stores.index(store)}" for store in packed}
        for store in packed:
            self.line(f"{self.memory(self.kernel.buffers[store.buffer])} {staged[store]}[{width}];")
        first = len(self.lines)
        with self.over_vector():
            start = len(self.lines)
            for number in vectors:
                self.define(number, self._expression(number))
            yield
            for store in stores:
                text = self.c.stored(self.names[store.value], self.kernel.buffers[store.buffer], 1)
                if store in packed:
                    self.line(f"{staged[store]}[e] = {text};")
                else:
                    self.when(
                        f"b{store.buffer}[{self.offset(store.address)}] = {text};", *self.owner(store.address)
                    )
            is_empty = len(self.lines) == start
        if is_empty:
            del self.lines[first:]
        for store, count in packed.items():
            target = f"b{store.buffer} + ({self.offset(store.address, of_element=False)})"
            call = f"{self.library.template('write')}<{count}>({target}, {staged[store]}{left});"
            self.when(call, *self.owner(store.address))

    def owner(self, address: Address | None = None) -> list[str]:
        """Conditions that pick one of the threads that have the same value for the whole row."""
        if self._in_pass:
            return []
        once = address is not None and not address.axes
        layout = self.layout
        return ["lane == 0" * (layout.lanes > 1), "split == 0" * (layout.splits > 1), "row == 0" * once]

    def declare(self, number: int) -> None:
        """A vector that lives as long as its row does."""
        self.line(f"{self.register(self.kernel.body[number].dtype)} x{number}[{self.layout.width}];")

    def define(self, number: int, text: str) -> None:
        value = self.kernel.body[number]
        if self.is_vector(number) and not self._in_pass:
            name = f"x{number}[e]"
            self.line(f"{name} = {text};")
        else:
            name = f"x{number}"
            self.line(f"const {self.register(value.dtype)} {name} = {text};")
        self.names[number] = name
        if number in self.passes.kept:
            self.line(f"{self.kept(number)} = {name};")
        if isinstance(value, Check):
            operand, valid = (self.names[arg] for arg in value.args)
            self.line(f"if (!{valid}) failed{number} = true, culprit{number} = {operand};")

    def kept(self, number: int) -> str:
        return f"kept{number}[trip][{'e' if self.is_vector(number) else 0}]"

    def _place(self, load: Load, of_element: bool) -> str:
        chosen = (f"{self.names[arg]} * {scale}" for arg, scale in zip(load.args, load.scales, strict=True))
        return " + ".join([self.offset(load.address, of_element), *chosen])

    def _inside(self, load: Load, of_element: bool) -> str:
        """The load's bounds. A negative position becomes a large one."""
        return " && ".join(
            f"({self._count})({self.offset(position, of_element)}) < {size}" for position, size in load.bounds
        )

    def _expression(self, number: int) -> str:
        value = self.kernel.body[number]
        if isinstance(value, Constant):
            return self.c.constant(value)
        if isinstance(value, Position):
            return self.offset(value.address)
        if isinstance(value, Load):
            if value.buffer in self._by_value:
                return f"b{value.buffer}"
            element = f"b{value.buffer}[{self._place(value, of_element=True)}]"
            if self._instruction_width(value):
                element = f"in{number}[e]"
            elif value.bounds:
                element = f"({self._inside(value, of_element=True)} ? {element} : 0)"
            return self.c.loaded(element, value.dtype, 1)
        operands = [self.names[arg] for arg in value.args]
        return self.c.computed(value, self.kernel.body[value.args[-1]].dtype, 1, operands)
