"""A kernel's values, each placed in the outermost loop that can compute it."""

from __future__ import annotations

import torch

from functrace.backends.c.expression import memory_type, register_type
from functrace.backends.c.library import CType
from functrace.backends.cpu.accesses import Accesses
from functrace.backends.cpu.loop_nest import Block, LoopNest
from functrace.backends.cpu.vectorize import Access, cost_of, load_access
from functrace.compiler.kernel import Address, Check, Constant, Kernel, Load, Position

# A value that a later pass over the row needs is kept in an array if recomputing it costs more than this.
_MAX_RECOMPUTED_COST = 4
# The arrays for one row must stay within the processor's cache.
_MAX_KEPT_BYTES = 1 << 19


class Loops(LoopNest):
    """A loop nest with the kernel's values in it. Value n is `xn`, and buffer n is `bn`."""

    def __init__(self, kernel: Kernel, in_place: bool) -> None:
        super().__init__(kernel, in_place)
        self.accesses = Accesses(self, in_place)
        # The loads that are stored as they are, and take more bits in a register than in memory.
        self._narrow = {
            store.value
            for store in kernel.stores
            if isinstance(load := kernel.body[store.value], Load) and load.dtype.itemsize < 4
        }
        self._kept: set[int] = set()
        self._kept_bytes = 0
        self._computed_in: dict[int, Block] = {}

    def value(self, number: int, lanes: int) -> str:
        """Value `number` with `lanes` lanes, after computing it and any operands that are not yet in scope."""
        missing: dict[int, bool] = {}  # whether each is read back from an earlier pass
        pending = [number]
        while pending:
            each = pending.pop()
            if each not in missing and each not in self._home(each).values:
                missing[each] = self._keeps(each)
                pending += () if missing[each] else self.kernel.body[each].args
        for each, kept in sorted(missing.items()):
            self.define(each, f"kept{each}[m]" if kept else self._expression(each))
            if isinstance(value := self.kernel.body[each], Check) and not kept:
                self._home(each).items.append(self._record_failure(each, value))
        return self._widened(number, lanes)

    def store(self, buffer: int, address: Address, number: int) -> None:
        lanes, dtype = self.lanes_over(address.axes), self.kernel.buffers[buffer]
        self.accesses.store(buffer, address, self._as_in_memory(number, dtype, lanes))

    def _as_in_memory(self, number: int, dtype: torch.dtype, lanes: int) -> str:
        """A value that is only copied is never widened."""
        value = self.value(number, lanes)
        if number in self._narrow and self._type(number).lanes == lanes and number not in self._kept:
            return f"narrow{number}"
        return self.c.stored(value, dtype, lanes)

    def define(self, number: int, text: str) -> None:
        home = self._home(number)
        home.items.append(f"const {self.library.type(self._type(number))} x{number} = {text};")
        home.values.add(number)
        if self.inner and self.inner[-1] in home.axes:
            self._computed_in[number] = home

    def _type(self, number: int) -> CType:
        return register_type(
            self.kernel.body[number].dtype, self.lanes_over(self.kernel.dependencies[number])
        )

    def _home(self, number: int) -> Block:
        return self.block_for(self.kernel.dependencies[number])

    def _widened(self, number: int, lanes: int) -> str:
        type = self._type(number)
        return f"x{number}" if type.lanes == lanes else self.c.splat(f"x{number}", CType(type.element, lanes))

    def _keeps(self, number: int) -> bool:
        """Whether the value is read from an array that an earlier pass fills. The first call decides, and adds it."""
        if number in self._kept or number not in self._computed_in:
            return number in self._kept
        type, count = self._type(number), self.trips(self.inner)
        if not self._is_expensive(number) or self._kept_bytes + count * type.nbytes > _MAX_KEPT_BYTES:
            return False
        self._kept.add(number)
        self._kept_bytes += count * type.nbytes
        self.array(f"kept{number}", type, count, self.inner)
        self._computed_in[number].items.append(f"kept{number}[m] = x{number};")
        return True

    def _is_expensive(self, number: int) -> bool:
        cost, pending, seen = 0, [number], set()
        while pending and cost <= _MAX_RECOMPUTED_COST:
            each = pending.pop()
            if each in seen or each not in self._computed_in or each in self._home(each).values:
                continue
            seen.add(each)
            value = self.kernel.body[each]
            if each in self._kept:
                cost += 1
                continue
            is_gathered = (
                isinstance(value, Load) and load_access(self.kernel, self.vectors, value) is Access.LANES
            )
            cost += self.lanes if is_gathered else cost_of(value)
            pending += value.args
        return cost > _MAX_RECOMPUTED_COST

    def _expression(self, number: int) -> str:
        value, type = self.kernel.body[number], self._type(number)
        if isinstance(value, Constant):
            return self.arguments.constant(number) or self.c.constant(value)
        if isinstance(value, Load):
            text = self.accesses.load(value, type.lanes)
            if number in self._narrow:
                narrow = self.library.type(memory_type(value.dtype, type.lanes))
                self._home(number).items.append(f"const {narrow} narrow{number} = {text};")
                text = f"narrow{number}"
            return self.c.loaded(text, value.dtype, type.lanes)
        if isinstance(value, Position):
            first = self.c.splat(self.offset(value.address, is_index=True), type)
            steps = (self.lane_offset(value.address, lane) for lane in range(type.lanes))
            return first if type.lanes == 1 else f"{first} + {self.vector(type, steps)}"
        operands = [self._widened(arg, type.lanes) for arg in value.args]
        return self.c.computed(value, self.kernel.body[value.args[-1]].dtype, type.lanes, operands)

    def _record_failure(self, number: int, check: Check) -> str:
        """Failures are gathered without a branch, and reported when the thread is done."""
        type = self._type(number)
        flags = type.of("flag")
        declaration = f"{self.library.type(flags)} failed{number} = {{0}}; {type} culprit{number} = {{0}};"
        if declaration not in self.preamble:
            self.preamble.append(declaration)
        operand, valid = (self._widened(arg, type.lanes) for arg in check.args)
        culprit = self.c.call("select({0}, {1}, {2})", type, valid, f"culprit{number}", operand)
        return f"failed{number} |= {self.c.call('invert({0})', flags, valid)}; culprit{number} = {culprit};"

    def report_failures(self) -> None:
        for number, value in enumerate(self.kernel.body):
            if isinstance(value, Check):
                lanes = self._type(number).lanes
                lane, field = "[l]" * (lanes > 1), "real" if value.dtype.is_floating_point else "whole"
                report = (
                    f"failure->{field} = culprit{number}{lane}; failure->check = {value.number + 1}; return;"
                )
                self.line(f"for (int l = 0; l < {lanes}; l++) if (failed{number}{lane}) {{ {report} }}")
