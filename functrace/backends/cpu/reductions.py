"""Reductions in C. Float sums are taken in blocks, so their error does not grow with their length."""

from __future__ import annotations

import math

from functrace.backends.c.expression import memory_type, register_type
from functrace.backends.c.library import CType
from functrace.backends.cpu.accesses import offset_of
from functrace.backends.cpu.loops import Loops
from functrace.compiler.kernel import Reduce, Store

# How many terms each lane adds up before passing its sum on to the next level.
BLOCK = 64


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

    def add_term(self, partial: str) -> None:
        loops, lanes = self.loops, self.type.lanes
        term = loops.value(self.value.args[0], lanes)
        term = self.c.between_registers(term, register_type(self.value.dtype, lanes), self.type)
        if (
            self.value.combiner in ("add", "mul")
            and loops.vector_axis in self.value.over
            and (fresh := loops.fresh_lanes())
        ):
            term = self.c.call("select({0}, {1}, {2})", self.type, fresh, term, self.identity)
        loops.line(f"{partial} = {self.combined(partial, term)};")

    def result(self, text: str, source: CType) -> str:
        converted = self.c.between_registers(text, source, register_type(self.value.dtype, source.lanes))
        return self.c.narrowed(converted, self.value.dtype, source.lanes)


class RowReduction(_Reduction):
    def __init__(self, loops: Loops, number: int, value: Reduce) -> None:
        super().__init__(loops, number, value, loops.lanes)
        trips = loops.trips(loops.inner)
        levels = math.ceil(math.log(trips, BLOCK)) if self.is_float_sum and trips > 2 * BLOCK else 1
        self._partials = [f"row{number}_{level}" for level in range(levels)]
        loops.line(
            f"{loops.library.type(self.type)} {', '.join(f'{name} = {self.identity}' for name in self._partials)};"
        )

    def _carry(self, level: int) -> str:
        lower, upper = self._partials[level - 1 : level + 1]
        return f"{upper} += {lower}; {lower} = {self.identity};"

    def step(self) -> None:
        self.add_term(self._partials[0])
        carries = [
            f"if ((m + 1) % {BLOCK**level} == 0) {{ {self._carry(level)}"
            for level in range(1, len(self._partials))
        ]
        if carries:
            self.loops.line(" ".join(carries) + " }" * len(carries))

    def finish(self) -> None:
        for level in range(1, len(self._partials)):
            self.loops.line(self._carry(level))
        total, type = self._partials[-1], self.type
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
        self._count = loops.trips(loops.inner) if value.per_column else 1
        self._total = CType("f64" if self.is_float_sum else self.type.element)
        self._name, lanes = f"across{number}", self.type.lanes
        self._offset = loops.reserve(self._count * lanes * self._total.nbytes)
        loops.array(self._name, self.type, self._count)
        loops.library.type(self._total)
        loops.preamble += (
            f"for (i64 m = 0; m < {self._count}; m++) {self._name}[m] = {self.identity};",
            f"for (i64 e = 0; e < {self._count * lanes}; e++) {self._totals()}[e] = {self.c.constant(value.identity)};",
        )

    def _totals(self, work: str = "work") -> str:
        return f"(({self._total} *)({work} + {self._offset}))"

    def step(self) -> None:
        self.add_term(f"{self._name}[{'m' if self.value.per_column else 0}]")

    def flush(self) -> None:
        loops, lanes = self.loops, self.type.lanes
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
            self._store_total(store, "0", self.type.lanes, offset_of(store.address))
            return
        loops, lanes, axis = self.loops, self.type.lanes, self.loops.vector_axis
        with loops.over_row():
            if axis is None or axis not in loops.inner:
                self._store_total(store, f"m * {lanes}", lanes, offset_of(store.address))
                return
            with loops.block(f"for (int lane = 0; lane < {lanes}; lane++)"):
                place = offset_of(store.address, [f"lane * {store.address.strides[axis]}"])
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
