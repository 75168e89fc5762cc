"""Reductions in C. Float sums are taken in blocks, so their error does not grow with their length."""

from __future__ import annotations

from functrace.backends.c.arguments import is_symbolic
from functrace.backends.c.expression import memory_type, register_type
from functrace.backends.c.library import CType
from functrace.backends.cpu.loops import Loops
from functrace.compiler.kernel import Reduce, Store

# How many terms each lane adds up before passing its sum on to the next level.
BLOCK = 64
# Enough for any row that fits in memory.
_LEVELS = 7


class _Reduction:
    def __init__(self, loops: Loops, number: int, value: Reduce, lanes: int) -> None:
        self.loops, self.c = loops, loops.c
        self.number, self.value = number, value
        element = register_type(value.dtype).element
        # Masks do not survive being taken apart into lanes, so bools are reduced as integers.
        self.type = CType("i32" if element == "flag" else element, lanes)
        self.identity = self.c.splat(self.c.constant(value.identity), self.type)
        self.is_float_sum = value.combiner == "add" and value.dtype.is_floating_point

    def combined(self, left: str, right: str, type: CType | None = None) -> str:
        return self.c.call(self.value.combiner + "({0}, {1})", type or self.type, left, right)

    def term(self) -> str:
        return self.loops.value(self.value.args[0], self.type.lanes)

    def add_term(self, partial: str) -> None:
        loops, lanes = self.loops, self.type.lanes
        term = self.c.between_registers(self.term(), register_type(self.value.dtype, lanes), self.type)
        # An extremum tests its first operand for NaN, which the next step then need not wait for.
        statement = f"{partial} = {self.combined(term, partial)};"
        counts_twice = self.value.combiner in ("add", "mul") and loops.vector_axis in self.value.over
        if counts_twice and (stale := loops.stale_lanes()):
            numbers = CType("i32", lanes)
            fresh = self.c.call("le(k({0}), {1})", numbers, stale, loops.vector(numbers, range(lanes)))
            term = self.c.call("select({0}, {1}, {2})", self.type, fresh, term, self.identity)
            overlapping = f"{partial} = {self.combined(partial, term)};"
            statement = f"if (__builtin_expect({stale} == 0, 1)) {statement} else {overlapping}"
        loops.line(statement)

    def take_turns(self, partial: str, other: str) -> None:
        """With little else to do, each step would wait for the last. Two partial results take turns instead."""
        self.loops.line(f"{{ const {self.type} last = {partial}; {partial} = {other}, {other} = last; }}")

    def result(self, text: str, source: CType) -> str:
        converted = self.c.between_registers(text, source, register_type(self.value.dtype, source.lanes))
        return self.c.narrowed(converted, self.value.dtype, source.lanes)


class RowReduction(_Reduction):
    """A long float sum passes each block's total up through `levels`, as a counter carries its digits."""

    def __init__(self, loops: Loops, number: int, value: Reduce) -> None:
        super().__init__(loops, number, value, loops.lanes)
        self._partial, self._levels = f"row{number}", f"levels{number}"
        trips = loops.trips(loops.inner)
        is_short = not is_symbolic(trips) and trips <= 2 * BLOCK
        self._is_long = self.is_float_sum and not is_short and f"{loops.count(loops.inner)} > {2 * BLOCK}"
        # At the end of a block, or for a last vector that overlaps the one before it.
        self.may_branch = bool(self._is_long) or (self.is_float_sum and loops.vector_axis in value.over)
        type = loops.library.type(self.type)
        loops.line(f"{type} {self._partial} = {self.identity};")
        self._other = (
            loops.is_cheap and not loops.arguments.fixed.issuperset(loops.inner) and f"other{number}"
        )
        if self._other:
            loops.line(f"{type} {self._other} = {self.identity};")
        if self._is_long:
            loops.line(f"_Alignas(64) {type} {self._levels}[{_LEVELS}];")
            self._each_level(f"{self._levels}[l] = {self.identity};")

    def _each_level(self, statement: str) -> None:
        self.loops.line(f"if ({self._is_long}) for (int l = 0; l < {_LEVELS}; l++) {statement}")

    def step(self) -> None:
        partial, other = self._partial, self._other
        self.add_term(partial)
        if other:
            self.take_turns(partial, other)
        if self._is_long:
            carry = self.c.call(
                "carry({0}, {1}, {2}, {3})", self.type, self._levels, self._both(), "m + 1", str(BLOCK)
            )
            carry = f"{other} = {carry}" if other else carry
            ends_block = f"__builtin_expect(((m + 1) & ({self._is_long} ? {BLOCK - 1} : -1)) == 0, 0)"
            self.loops.line(f"if ({ends_block}) {self._partial} = {carry};")

    def _both(self) -> str:
        return self.combined(self._partial, self._other) if self._other else self._partial

    def finish(self) -> None:
        total, type = self._partial, self.type
        if self._other:
            self.loops.line(f"{total} = {self._both()};")
        if self._is_long:
            self._each_level(f"{total} += {self._levels}[l];")
        if self.loops.vector_axis in self.value.over:
            total = self.c.call(f"across_{self.value.combiner}({{0}})", type, total)
            type = CType(type.element)
        self.loops.define(self.number, self.result(total, type))


class Accumulation(_Reduction):
    """A reduction across rows. Each thread adds blocks of rows into totals, which are combined in order."""

    def __init__(self, loops: Loops, number: int, value: Reduce) -> None:
        super().__init__(
            loops, number, value, loops.lanes if value.per_column else loops.lanes_over(loops.outer)
        )
        axes = loops.inner if value.per_column else []
        self._count, count = loops.count(axes), loops.trips(axes)
        self._total = CType("f64" if self.is_float_sum else self.type.element)
        self._name, lanes = f"across{number}", self.type.lanes
        self._offset = loops.reserve(f"totals{number}", count * lanes * self._total.nbytes)
        loops.array(self._name, self.type, count, axes)
        loops.library.type(self._total)
        identity = self.c.constant(value.identity)
        self._other = loops.is_cheap and not value.per_column and f"other{number}"
        if self._other:
            loops.preamble.append(f"{loops.library.type(self.type)} {self._other} = {self.identity};")
        loops.preamble += (
            f"for (i64 m = 0; m < {self._count}; m++) {self._name}[m] = {self.identity};",
            f"for (i64 e = 0; e < {self._count} * {lanes}; e++) {self._totals()}[e] = {identity};",
        )

    def _totals(self, work: str = "work") -> str:
        return f"(({self._total} *)({work} + {self._offset}))"

    def step(self) -> None:
        self.add_term(f"{self._name}[{'m' if self.value.per_column else 0}]")
        if self._other:
            self.take_turns(f"{self._name}[0]", self._other)

    def flush(self) -> None:
        loops, lanes = self.loops, self.type.lanes
        if other := self._other:
            loops.line(
                f"{self._name}[0] = {self.combined(f'{self._name}[0]', other)}, {other} = {self.identity};"
            )
        with loops.block(f"for (i64 m = 0; m < {self._count}; m++)"):
            wide = CType(self._total.element, lanes)
            total = f"(({loops.library.type(wide)} *)(work + {self._offset}))[m]"
            block = self.c.between_registers(f"{self._name}[m]", self.type, wide)
            loops.line(
                f"{total} += {block};" if self.is_float_sum else f"{total} = {self.combined(total, block)};"
            )
            loops.line(f"{self._name}[m] = {self.identity};")

    def combine_threads(self, store: Store) -> None:
        """In the function that runs after the threads, whose work areas are `pitch` bytes apart."""
        if not self.value.per_column:
            self._store_total(store, "0", self.type.lanes, self.loops.offset(store.address))
            return
        loops, lanes, axis = self.loops, self.type.lanes, self.loops.vector_axis
        with loops.over_row():
            if axis is None or axis not in loops.inner:
                self._store_total(store, f"m * {lanes}", lanes, loops.offset(store.address))
                return
            with loops.block(f"for (int lane = 0; lane < {lanes}; lane++)"):
                place = loops.offset(store.address, [f"lane * {loops.lane_offset(store.address, 1)}"])
                self._store_total(store, f"m * {lanes} + lane", 1, place)

    def _store_total(self, store: Store, first: str, count: int, place: str) -> None:
        loops, total = self.loops, f"total{self.loops.kernel.stores.index(store)}"
        share = f"{self._totals('work + thread * pitch')}[{first} + e]"
        loops.line(f"{self._total} {total} = {self.c.constant(self.value.identity)};")
        loops.line(
            f"for (i64 thread = 0; thread < threads; thread++) for (int e = 0; e < {count}; e++) "
            f"{total} = {self.combined(total, share, self._total)};"
        )
        pointer = f"(({loops.library.type(memory_type(self.value.dtype))} *)buffers[{store.buffer}])"
        loops.line(
            f"{pointer}[{place}] = {self.c.stored(self.result(total, self._total), self.value.dtype, 1)};"
        )
