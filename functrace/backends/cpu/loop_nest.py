"""The nested C blocks of a kernel, and the loops over its axes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager

from functrace.backends.c.arguments import Arguments, ceil_div, estimate, is_short, is_symbolic
from functrace.backends.c.expression import Expressions
from functrace.backends.c.library import CType
from functrace.backends.cpu.blocking import blocked
from functrace.backends.cpu.library import CpuLibrary
from functrace.backends.cpu.vectorize import Access, access_of, choose_vectors, cost_of, load_access
from functrace.compiler.kernel import Address, Kernel, Load, Reduce

# A pointwise kernel's last loop is not divided among threads if it is this short, and runs this often.
_SHORT_LOOP, _MANY_RUNS = 16, 256
# The most values in an unrolled loop.
_MAX_UNROLLED = 400
# In a body that costs no more than this, counting the trips takes as long as the work, so it runs several at a time.
_CHEAP, _TRIPS_AT_ONCE = 4, 4


class Block:
    """A C block. A value lives in the outermost block whose loops fix all the axes that it depends on."""

    def __init__(self, header: str, axes: Iterable[int] = ()) -> None:
        self.header = header
        self.axes = frozenset(axes)
        self.items: list[str | Block] = []
        self.values: set[int] = set()
        # For a loop that is written as several with one body: the header and the first line of each.
        self.openings: Sequence[tuple[str, ...]] = ()

    def render(self, indent: str = "") -> Iterator[str]:
        for header, *first in self.openings or [(self.header,)]:
            yield f"{indent}{header} {{"
            for item in (*first, *self.items):
                yield from item.render(indent + "  ") if isinstance(item, Block) else [f"{indent}  {item}"]
            yield f"{indent}}}"


class LoopNest:
    """Writes into nested blocks. On trip `t0` of its loop, axis 0 is at position `i0`, and so on."""

    def __init__(self, kernel: Kernel, in_place: bool) -> None:
        self.vectors = choose_vectors(kernel)
        # Blocks that overlap would read what has been overwritten.
        kernel, self._blocking = (kernel, None) if in_place else blocked(kernel, self.vectors)
        self.kernel = kernel
        self.library = CpuLibrary()
        self.c = Expressions(self.library)
        self.vector_axis, self.lanes = self.vectors
        self.outer, self.inner = (
            sorted(axes, key=lambda axis: axis == self.vector_axis)
            for axes in (kernel.outer_axes, kernel.inner_axes)
        )
        # The axes whose trips the threads divide. A short last loop is quicker when it runs whole.
        self.divided = self.outer[:-1] if self._has_short_last_loop() else self.outer
        # Unrolling that loop lets the C compiler settle the bounds of loads.
        self.unrolls = (
            self.divided != self.outer
            and self.trips(self.outer[-1:]) * len(kernel.body) <= _MAX_UNROLLED
            and any(isinstance(value, Load) and value.bounds for value in kernel.body)
        )
        self.arguments = Arguments(kernel, self._fixed_axes())
        in_row = (not self.inner or not axes.isdisjoint(self.inner) for axes in kernel.dependencies)
        self.is_cheap = sum(map(cost_of, itertools.compress(kernel.body, in_row))) <= _CHEAP
        self.blocks = [Block("")]
        # Declarations for the top of the function, and the bytes of the thread's work area that they use.
        self.preamble: list[str] = []
        self.work_bytes = 0
        self.library.type(CType("i64"))

    def _has_short_last_loop(self) -> bool:
        last = self.trips(self.outer[-1:])
        return (
            not any(isinstance(value, Reduce) for value in self.kernel.body)
            and not self._blocking
            and not is_symbolic(last)
            and last <= _SHORT_LOOP
            and estimate(self.trips(self.outer[:-1])) >= _MANY_RUNS
        )

    def _fixed_axes(self) -> list[int]:
        """The innermost loops, if they are short, unrolled or transposed in tiles."""
        kernel, vectors = self.kernel, self.vectors
        kinds = [load_access(kernel, vectors, value) for value in kernel.body if isinstance(value, Load)]
        kinds += (access_of(kernel, vectors, store.address, is_load=False) for store in kernel.stores)
        innermost = self.inner or self.outer[1:][-1:]
        if self.unrolls or Access.TILE in kinds:
            return innermost
        return [axis for axis in innermost if is_short(kernel.sizes[axis])]

    def trips(self, axes: Iterable[int]) -> int:
        return math.prod(self.vectors.trips(self.kernel, axis) for axis in axes)

    def count(self, axes: Sequence[int]) -> str:
        """`trips` as C."""
        counts = (self.arguments.size(f"trips{axis}", self.trips([axis]), [axis]) for axis in axes)
        return str(self.trips(axes)) if self.arguments.fixed.issuperset(axes) else " * ".join(counts)

    def offset(self, address: Address, extra: Iterable[str] = (), is_index: bool = False) -> str:
        positions = (f"i{axis}" for axis in range(len(address.strides)))
        return " + ".join([*self.arguments.terms(address, positions, is_index), *extra]) or "0"

    def lane_offset(self, address: Address, lane: int) -> str:
        """How far a lane is from the first."""
        if self.vector_axis is None or not lane:
            return "0"
        step = self.vectors.step(address)
        return (
            str(lane * step)
            if is_short(step)
            else f"{lane} * {self.arguments.stride(self.vector_axis, step)}"
        )

    def trip_number(self, axes: Sequence[int]) -> str:
        """The count of the trips so far of a nest of loops."""
        # Off the vector axis a trip is a position, and a leading outer axis has only that.
        stepped = self.vector_axis, self._blocking and self._blocking.axis
        trips = (f"{'t' if axis in stepped else 'i'}{axis}" for axis in axes)
        return " + ".join(f"{trip} * {self.count(axes[i + 1 :])}" for i, trip in enumerate(trips)) or "0"

    def lanes_over(self, axes: Collection[int]) -> int:
        return self.lanes if self.vector_axis in axes else 1

    def reserve(self, name: str, nbytes: int) -> str:
        """The offset of a new part of the work area."""
        is_first = not is_symbolic(self.work_bytes) and not self.work_bytes
        offset = "0" if is_first else self.arguments.named(f"{name}_at", self.work_bytes)
        self.work_bytes += ceil_div(nbytes, 64) * 64 + 64
        return offset

    def array(self, name: str, type: CType, count: int, axes: Iterable[int]) -> None:
        """A thread's own array, along `axes`. A short one is a local, which the compiler may hold in registers."""
        element = self.library.type(type)
        if self.arguments.fixed.issuperset(axes) and count <= 8:
            # Vector types are declared unaligned, yet GCC 12 may use aligned stores on a local array of them.
            self.preamble.append(f"_Alignas(64) {element} {name}[{count}];")
        else:
            offset = self.reserve(name, count * type.nbytes)
            self.preamble.append(f"{element} *restrict {name} = ({element} *)(work + {offset});")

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
        return f"for (i64 t{axis} = 0; t{axis} < {self.count([axis])}; t{axis}++)"

    def last(self, axis: int) -> str:
        """The position of the last vector."""
        return self.arguments.size(f"last{axis}", self.kernel.sizes[axis] - self.lanes, [axis])

    def position(self, axis: int) -> str:
        """The statement that defines the position on `axis` from its trip."""
        position = f"t{axis}"
        if axis == self.vector_axis:
            position = f"t{axis} * {self.lanes}"
            if self.vectors.may_overlap(self.kernel):
                last = self.last(axis)
                position = f"{position} < {last} ? {position} : {last}"
        elif self._blocking and axis == self._blocking.axis:
            last = self.arguments.named(f"last{axis}", self._blocking.last)
            position = f"t{axis} * {self._blocking.length}"
            position = f"{position} < {last} ? {position} : {last}"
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
            position = self.position(axis)
            if self.is_cheap and axis == self.vector_axis and axis not in self.arguments.fixed:
                self._unroll_before_last(axis, position)
            else:
                self.line(position)
            with self.over_row(depth + 1):
                yield

    def _unroll_before_last(self, axis: int, position: str) -> None:
        """The open loop keeps its last trips. An unrolled one, in which no vector overlaps, takes the others."""
        loop, trip, count, many = self.blocks[-1], f"t{axis}", self.count([axis]), _TRIPS_AT_ONCE
        most = f"({count} - 1) / {many} * {many}"
        groups = f"for (i64 group = 0; group < {most}; group += {many})"
        turns = f'_Pragma("GCC unroll {many}") for (int turn = 0; turn < {many}; turn++)'
        loop.openings = [
            (f"{groups} {turns}", f"const i64 {trip} = group + turn, i{axis} = {trip} * {self.lanes};"),
            (f"for (i64 {trip} = {most}; {trip} < {count}; {trip}++)", position),
        ]

    def stale_lanes(self) -> str | None:
        """How many lanes the previous vector has covered, if vectors can overlap."""
        axis = self.vector_axis
        return f"t{axis} * {self.lanes} - i{axis}" if self.vectors.may_overlap(self.kernel) else None

    def vector(self, type: CType, elements: Iterable[object]) -> str:
        return f"({self.library.type(type)}){{{', '.join(map(str, elements))}}}"

    def block_for(self, axes: Iterable[int]) -> Block:
        """The outermost open block that fixes all of `axes`."""
        return next(
            (block for block in reversed(self.blocks) if not block.axes.isdisjoint(axes)), self.blocks[0]
        )
