"""A kernel's loops, and its values placed in them."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager

from functrace.backends.c.expression import Expressions, register_type
from functrace.backends.c.library import CType
from functrace.backends.cpu.accesses import Accesses, offset_of
from functrace.backends.cpu.library import CpuLibrary
from functrace.backends.cpu.vectorize import Access, choose_vectors, cost_of, load_access
from functrace.compiler.kernel import Check, Constant, Kernel, Load, Position

# A value that a later pass over the row needs is kept if it costs more than this to compute again,
_CHEAPER_THAN_KEEPING = 4
# and while all that is kept for one row stays within the cache.
_MAX_KEPT_BYTES = 1 << 19


class Block:
    """A C block. A value lives in the outermost block whose loops fix all the axes that it depends on."""

    def __init__(self, header: str, axes: Iterable[int] = ()) -> None:
        self.header = header
        self.axes = frozenset(axes)
        self.items: list[str | Block] = []
        self.values: set[int] = set()

    def render(self, indent: str = "") -> Iterator[str]:
        yield f"{indent}{self.header} {{"
        for item in self.items:
            yield from item.render(indent + "  ") if isinstance(item, Block) else [f"{indent}  {item}"]
        yield f"{indent}}}"


class Loops:
    """Writes into nested blocks. Value n is `xn`, buffer n is `bn`, and axis n is at `in` on its trip `tn`."""

    def __init__(self, kernel: Kernel, in_place: bool) -> None:
        self.kernel = kernel
        self.library = CpuLibrary()
        self.c = Expressions(self.library)
        self.vectors = choose_vectors(kernel)
        self.vector_axis, self.lanes = self.vectors
        self.accesses = Accesses(self, in_place)
        self.outer, self.inner = (
            sorted(axes, key=lambda axis: axis == self.vector_axis)
            for axes in (kernel.outer_axes, kernel.inner_axes)
        )
        self.blocks = [Block("")]
        # Declarations for the top of the function, and the bytes of the thread's work area that they use.
        self.preamble: list[str] = []
        self.work_bytes = 0
        self._kept: set[int] = set()
        self._kept_bytes = 0
        self._computed_in: dict[int, Block] = {}
        self.library.type(CType("i64"))

    def trips(self, axes: Iterable[int]) -> int:
        return math.prod(self.vectors.trips(self.kernel, axis) for axis in axes)

    def trip_number(self, axes: Sequence[int]) -> str:
        """The count of the trips so far of a nest of loops."""
        # Off the vector axis a trip is a position, and a leading outer axis has only that.
        trips = (f"{'t' if axis == self.vector_axis else 'i'}{axis}" for axis in axes)
        return " + ".join(f"{trip} * {self.trips(axes[i + 1 :])}" for i, trip in enumerate(trips)) or "0"

    def lanes_over(self, axes: Collection[int]) -> int:
        return self.lanes if self.vector_axis in axes else 1

    def reserve(self, nbytes: int) -> int:
        offset = self.work_bytes
        self.work_bytes += -(-nbytes // 64) * 64 + 64
        return offset

    def array(self, name: str, type: CType, count: int) -> None:
        """A thread's own array. A short one is a local, which the compiler may hold in registers."""
        element = self.library.type(type)
        if count <= 8:
            self.preamble.append(f"{element} {name}[{count}];")
        else:
            self.preamble.append(
                f"{element} *restrict {name} = ({element} *)(work + {self.reserve(count * type.nbytes)});"
            )

    def line(self, text: str) -> None:
        self.blocks[-1].items.append(text)

    @contextmanager
    def block(self, header: str, axes: Iterable[int] = ()) -> Iterator[None]:
        block = Block(header, axes)
        self.blocks.append(block)
        yield
        self.blocks.pop()
        self.blocks[-1].items.append(block)  # only now, so that what was hoisted out of it comes first

    def loop_header(self, axis: int) -> str:
        return f"for (i64 t{axis} = 0; t{axis} < {self.trips([axis])}; t{axis}++)"

    def position(self, axis: int) -> str:
        """The statement that defines the position on `axis` from its trip."""
        size, position = self.kernel.sizes[axis], f"t{axis}"
        if axis == self.vector_axis:
            position = f"t{axis} * {self.lanes}"
            if size % self.lanes:
                position = f"{position} < {size - self.lanes} ? {position} : {size - self.lanes}"
        return f"const i64 i{axis} = {position};"

    @contextmanager
    def over_row(self, depth: int = 0) -> Iterator[None]:
        """The loops over the inner axes. Inside them, `m` counts their trips."""
        if depth == len(self.inner):
            self.line(f"const i64 m = {self.trip_number(self.inner)};")
            yield
            return
        axis = self.inner[depth]
        with self.block(self.loop_header(axis), [axis]):
            self.line(self.position(axis))
            with self.over_row(depth + 1):
                yield

    def fresh_lanes(self) -> str | None:
        """The mask of the lanes that the previous vector has not covered, if vectors can overlap."""
        axis = self.vector_axis
        if axis is None or self.kernel.sizes[axis] % self.lanes == 0:
            return None
        type = CType("i32", self.lanes)
        return self.c.call("le(k({0}), {1})", type, f"t{axis} * {self.lanes} - i{axis}", self._ramp(type, 1))

    def _ramp(self, type: CType, step: int) -> str:
        return f"({self.library.type(type)}){{{', '.join(str(lane * step) for lane in range(type.lanes))}}}"

    def value(self, number: int, lanes: int) -> str:
        """Value `number` with `lanes` lanes, after computing whatever it still lacks."""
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

    def block_for(self, axes: Iterable[int]) -> Block:
        """The outermost open block that fixes all of `axes`."""
        return next(
            (block for block in reversed(self.blocks) if not block.axes.isdisjoint(axes)), self.blocks[0]
        )

    def _widened(self, number: int, lanes: int) -> str:
        type = self._type(number)
        return f"x{number}" if type.lanes == lanes else self.c.splat(f"x{number}", CType(type.element, lanes))

    def _keeps(self, number: int) -> bool:
        """Whether an earlier pass over the row leaves this value behind, deciding that now if need be."""
        if number in self._kept or number not in self._computed_in:
            return number in self._kept
        type, count = self._type(number), self.trips(self.inner)
        if self._kept_bytes + count * type.nbytes > _MAX_KEPT_BYTES or not self._is_dear(number):
            return False
        self._kept.add(number)
        self._kept_bytes += count * type.nbytes
        self.array(f"kept{number}", type, count)
        self._computed_in[number].items.append(f"kept{number}[m] = x{number};")
        return True

    def _is_dear(self, number: int) -> bool:
        cost, pending, seen = 0, [number], set()
        while pending and cost <= _CHEAPER_THAN_KEEPING:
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
        return cost > _CHEAPER_THAN_KEEPING

    def _expression(self, number: int) -> str:
        value, type = self.kernel.body[number], self._type(number)
        if isinstance(value, Constant):
            return self.c.constant(value)
        if isinstance(value, Load):
            return self.c.loaded(self.accesses.load(value, type.lanes), value.dtype, type.lanes)
        if isinstance(value, Position):
            first = self.c.splat(offset_of(value.address), type)
            step = self.vectors.step(value.address)
            return first if type.lanes == 1 else f"{first} + {self._ramp(type, step)}"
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
