"""The nested C blocks of a kernel, and the loops over its axes."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager

from functrace.backends.c.expression import Expressions
from functrace.backends.c.library import CType
from functrace.backends.cpu.library import CpuLibrary
from functrace.backends.cpu.vectorize import choose_vectors
from functrace.compiler.kernel import Kernel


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


class LoopNest:
    """Writes into nested blocks. On trip `t0` of its loop, axis 0 is at position `i0`, and so on."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.library = CpuLibrary()
        self.c = Expressions(self.library)
        self.vectors = choose_vectors(kernel)
        self.vector_axis, self.lanes = self.vectors
        self.outer, self.inner = (
            sorted(axes, key=lambda axis: axis == self.vector_axis)
            for axes in (kernel.outer_axes, kernel.inner_axes)
        )
        self.blocks = [Block("")]
        # Declarations for the top of the function, and the bytes of the thread's work area that they use.
        self.preamble: list[str] = []
        self.work_bytes = 0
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
            # Vector types are declared unaligned, yet GCC 12 may use aligned stores on a local array of them.
            self.preamble.append(f"_Alignas(64) {element} {name}[{count}];")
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
        return self.c.call("le(k({0}), {1})", type, f"t{axis} * {self.lanes} - i{axis}", self.ramp(type, 1))

    def ramp(self, type: CType, step: int) -> str:
        return f"({self.library.type(type)}){{{', '.join(str(lane * step) for lane in range(type.lanes))}}}"

    def block_for(self, axes: Iterable[int]) -> Block:
        """The outermost open block that fixes all of `axes`."""
        return next(
            (block for block in reversed(self.blocks) if not block.axes.isdisjoint(axes)), self.blocks[0]
        )
