"""A thread's loops, and a kernel's values, loads and stores placed in them."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

import torch

from functrace.backends.c.arguments import Arguments, is_short, is_symbolic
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
        self._is_wide = bits == 64
        # A second stage's row is of partial results, whose number varies even when it is small.
        axes = self.kernel.outer_axes if layout.is_second_stage else range(len(self.kernel.sizes))
        fixed = [axis for axis in axes if is_short(self.kernel.sizes[axis])]
        self.arguments = Arguments(self.kernel, fixed, torch.int64 if self._is_wide else torch.int32)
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
    def loop(self, name: str, count: int | str, unroll: int | None = None) -> Iterator[None]:
        """Unrolled wholly, so that arrays indexed by `name` are registers, or else `unroll` times."""
        if str(count) != "1":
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
        group, splits = self._quotient("blockIdx.x", "splits", layout.splits)
        self.line(f"const {self._count} group = {group}, split = blockIdx.x - group * {splits};")

    def _quotient(self, text: str, name: str, divisor: int) -> tuple[str, str]:
        """`text / divisor`, and the divisor. A GPU divides slowly by an argument, so it also gets the inverse."""
        if is_short(divisor):
            return text + f" / {divisor}" * (divisor > 1), str(divisor)
        self.arguments.named(name, divisor)
        if self._is_wide:
            return f"{text} / {name}", name
        inverse = self.arguments.named(f"per_{name}", 2**62 // divisor + 1, torch.int64)
        return f"{self.library.template('divide')}({text}, {inverse})", name

    def _locate(self, name: str, text: str, axes: range, flag: str | None, sure: str = "") -> None:
        """Define the positions on `axes` from their flat number, `text`. With a `flag`, that may be past the end."""
        layout, arguments = self.layout, self.arguments
        steps = layout.steps(axes)
        if flag:
            count = arguments.size(f"{name}s", math.prod(steps), axes)
            self.line(f"const bool {flag} = {sure}{text} < {count};")
            self._conditions.append(flag)
            text = f"{flag} ? {text} : {count} - 1"
        self.line(f"const {self._count} {name} = {text};")
        rest = name
        for depth, axis in reversed(list(enumerate(axes))):
            position = rest
            if depth:
                quotient, divisor = self._quotient(rest, f"steps{axis}", steps[depth])
                rest = f"above{axis}"
                self.line(f"const {self._count} {rest} = {quotient};")
                position = f"({position} - {rest} * {divisor})"
            is_vector = axis == layout.vector_axis and layout.width > 1
            self.line(f"const {self._index} i{axis} = {position}{f' * {layout.width}' * is_vector};")
            if is_vector and layout.is_ragged:
                size = arguments.size(f"size{axis}", self.kernel.sizes[axis], [axis])
                self.line(
                    f"const int left = {size} - i{axis} < {layout.width} ? {size} - i{axis} : {layout.width};"
                )

    @contextmanager
    def over_rows(self) -> Iterator[None]:
        layout, kernel, axes = self.layout, self.kernel, self.kernel.outer_axes
        each, count = layout.groups * layout.slots, math.prod(layout.steps(axes))
        is_fixed = self.arguments.fixed.issuperset(axes) and not is_symbolic(each)
        varies = not is_short(layout.turns) or (not is_fixed and any(map(kernel.accumulates, kernel.body)))
        turns = self.arguments.named("turns", layout.turns) if varies else str(layout.turns)
        with self.loop("turn", turns, 1 if kernel.inner_axes else _UNROLL):
            text = f"group * {layout.slots} + slot"
            if turns != "1":
                text = f"turn * {self.arguments.size('rows_per_turn', each, axes)} + {text}"
            self._locate("row", text, axes, None if is_fixed and layout.turns * each == count else "live")
            yield

    @contextmanager
    def over_row(self) -> Iterator[None]:
        """The loop of one pass over the row."""
        layout, names, axes = self.layout, dict(self.names), self.kernel.inner_axes
        each, count = layout.splits * layout.lanes, math.prod(layout.steps(axes))
        is_streamed = layout.rows is Rows.STREAMED
        trips = self.arguments.size("trips", layout.trips, axes) if is_streamed else str(layout.trips)
        with self.loop("trip", trips, _UNROLL if is_streamed else None):
            text = f"split * {layout.lanes} + lane"
            if trips != "1":
                step = each if is_short(layout.splits) else self.arguments.named("columns_per_trip", each)
                text = f"trip * {step} + {text}"
            # A concrete row that the threads cover exactly, or but for its last trip, is a class of its own.
            is_known = not is_symbolic(each, count, layout.trips) and not layout.is_second_stage
            is_exact = is_known and layout.trips * each == count
            sure = f"trip < {trips} - 1 || " * (is_known and trips != "1")
            self._locate("column", text, axes, None if is_exact else "inside", sure)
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

    def offset(self, address: Address, of_element: bool = True, is_index: bool = False) -> str:
        """The place of the current element, or else of its vector."""
        step = " + (e < left ? e : 0)" if self.layout.is_ragged else " + e"
        positions = (
            f"(i{axis}{step})" if of_element and axis == self.layout.vector_axis else f"i{axis}"
            for axis in range(len(address.strides))
        )
        return " + ".join(self.arguments.terms(address, positions, is_index)) or "0"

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
        return [
            "lane == 0" * (layout.lanes > 1),
            "split == 0" * (is_symbolic(layout.splits) or layout.splits > 1),
            "row == 0" * once,
        ]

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
        scales = (self.arguments.number("scale", scale) for scale in load.scales)
        chosen = (f"{self.names[arg]} * {scale}" for arg, scale in zip(load.args, scales, strict=True))
        return " + ".join([self.offset(load.address, of_element), *chosen])

    def _inside(self, load: Load, of_element: bool) -> str:
        """The load's bounds. A negative position becomes a large one."""
        return " && ".join(
            f"({self._count})({self.offset(position, of_element, True)}) < {self.arguments.limit(position, size)}"
            for position, size in load.bounds
        )

    def _expression(self, number: int) -> str:
        value = self.kernel.body[number]
        if isinstance(value, Constant):
            return self.arguments.constant(number) or self.c.constant(value)
        if isinstance(value, Position):
            return self.offset(value.address, is_index=True)
        if isinstance(value, Load):
            if value.buffer in self._by_value:
                return f"b{value.buffer}" + "_imag" * value.address.offset
            element = f"b{value.buffer}[{self._place(value, of_element=True)}]"
            if self._instruction_width(value):
                element = f"in{number}[e]"
            elif value.bounds:
                element = f"({self._inside(value, of_element=True)} ? {element} : 0)"
            return self.c.loaded(element, value.dtype, 1)
        operands = [self.names[arg] for arg in value.args]
        return self.c.computed(value, self.kernel.body[value.args[-1]].dtype, 1, operands)
