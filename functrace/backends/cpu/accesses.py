"""Moving a kernel's vectors from and to memory."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

from functrace.backends.c.expression import memory_type
from functrace.backends.cpu.loop_nest import LoopNest
from functrace.backends.cpu.transposition import QUAD
from functrace.backends.cpu.vectorize import Access, access_of, load_access, partner_of, tile_length
from functrace.compiler.kernel import Address, Load
from functrace.ir.sizes import at_least

# Prefetching pays for a tensor that does not fit the second-level cache, in rows that do.
_PREFETCHED_FROM = 2 << 20
_MAX_PREFETCHED_ROW = 1 << 18


class Accesses:
    def __init__(self, loops: LoopNest, in_place: bool) -> None:
        self._loops, self._kernel, self._vectors = loops, loops.kernel, loops.vectors
        self._in_place = in_place
        self._loads = {value for value in self._kernel.body if isinstance(value, Load)}
        # The element of a table or a tile that stands for each access.
        self._staged: dict[tuple[int, Address], str] = {}
        self._unwritten: list[str] = []
        # The vector for one half of each pair of stores, until that for the other is known.
        self._halves: dict[tuple[int, Address], str] = {}

    def load(self, load: Load, lanes: int) -> str:
        """An expression of the type in memory."""
        kind, key = load_access(self._kernel, self._vectors, load), (load.buffer, load.address)
        if kind not in (Access.TABLE, Access.TILE):
            return self._read(load, lanes, kind)
        if key not in self._staged:
            self._staged[key] = self._table(load) if kind is Access.TABLE else self._loaded_tile(load)
        return self._staged[key]

    def _read(self, load: Load, lanes: int, kind: Access) -> str:
        loops = self._loops
        type = loops.library.type(memory_type(load.dtype, lanes))
        scales = (loops.arguments.number("scale", scale) for scale in load.scales)
        terms = list(zip(load.args, scales, strict=True))
        varying = [term for term in terms if self._vectors.axis in self._kernel.dependencies[term[0]]]
        shared = (f"x{arg} * {scale}" for arg, scale in terms if (arg, scale) not in varying)
        offset = loops.offset(load.address, shared)

        def element(lane: int) -> str:
            chosen = (f"x{arg}[{lane}] * {scale}" for arg, scale in varying)
            return f"at[{' + '.join([loops.lane_offset(load.address, lane), *chosen])}]"

        def by_lanes(elements: Iterable[str]) -> str:
            start = f"const {memory_type(load.dtype)} *at = b{load.buffer} + {offset};"
            return f"({{ {start} ({type}){{{', '.join(elements)}}}; }})"

        whole = f"*(const {type} *)(b{load.buffer} + {offset})"
        if kind is Access.LANES:
            whole = by_lanes(map(element, range(lanes)))
        elif kind is Access.ALTERNATE:
            read = self._loops.library.function(self._alternate_reader(load), memory_type(load.dtype, lanes))
            whole = f"{read}(b{load.buffer} + {offset})"
        if not load.bounds:
            return whole
        otherwise = f"({type}){{0}}"
        if any(self._vectors.step(bound.position) for bound in load.bounds):
            edge = by_lanes(f"{self._inside(load, i, i)} ? {element(i)} : 0" for i in range(lanes))
            otherwise = f"{self._inside(load, lanes - 1, 0)} ? {edge} : {otherwise}"
        return f"({self._inside(load, 0, lanes - 1)} ? {whole} : {otherwise})"

    def _inside(self, load: Load, low: int, high: int) -> str:
        """The condition that lane `low` is past the start of each bound, and lane `high` is before its end."""
        loops, tests = self._loops, []
        for position, size in load.bounds:
            first, limit = loops.offset(position, is_index=True), loops.arguments.limit(position, size)
            start, end = (f"{first} + {loops.lane_offset(position, lane)}" for lane in (low, high))
            tests.append(f"{start} >= 0 && {end} < {limit}")
        return " && ".join(tests)

    def _table(self, load: Load) -> str:
        loops, axes, name = self._loops, sorted(load.address.axes), f"table{len(self._staged)}"
        loops.array(name, memory_type(load.dtype, loops.lanes), loops.trips(axes), axes)
        entry = f"{name}[{loops.trip_number(axes)}]"
        text = f"{entry} = {self._read(load, loops.lanes, Access.LANES)};"
        for axis in reversed(axes):
            text = f"{loops.loop_header(axis)} {{ {loops.position(axis)} {text} }}"
        loops.preamble.append(text)
        return entry

    def _tile(self, buffer: int, address: Address, transposer: str) -> tuple[str, str]:
        """A new tile's element at the current position, and the statement that transposes the whole."""
        loops, outer, name = self._loops, self._kernel.outer, f"tile{len(self._staged)}"
        type = memory_type(self._kernel.buffers[buffer], loops.lanes)
        length = tile_length(self._kernel, address)
        loops.array(name, type, length, loops.inner)
        rows = loops.offset(Address(address.strides[:outer], address.offset))
        column = loops.offset(Address((0,) * outer + address.strides[outer:]), is_index=True)
        function, pitch = loops.library.function(transposer, type), loops.lane_offset(address, 1)
        call = f"{function}({name} + c, b{buffer} + {rows} + c, {pitch});"
        last = f"const i64 c = q < {length - QUAD} ? q : {length - QUAD};"
        return f"{name}[{column}]", f"for (i64 q = 0; q < {length}; q += {QUAD}) {{ {last} {call} }}"

    def _loaded_tile(self, load: Load) -> str:
        element, statement = self._tile(load.buffer, load.address, "read_columns")
        self._loops.block_for(self._kernel.outer_axes).items.append(statement)
        return element

    def store(self, buffer: int, address: Address, text: str) -> None:
        """`text` is an expression of the type in memory."""
        loops, step = self._loops, self._vectors.step(address)
        dtype, lanes = self._kernel.buffers[buffer], loops.lanes_over(address.axes)
        kind = access_of(self._kernel, self._vectors, address, is_load=False)
        if kind is Access.TILE:
            self._staged[buffer, address], statement = self._tile(buffer, address, "write_columns")
            self._unwritten.append(statement)
            loops.line(f"{self._staged[buffer, address]} = {text};")
            return
        type = loops.library.type(memory_type(dtype, lanes))
        stale = self._in_place and lanes > 1 and loops.stale_lanes()
        if step == 2 and not stale and (partner := partner_of(self._kernel, buffer, address)):
            name = self._halves[buffer, address] = f"half{len(self._halves)}"
            loops.line(f"const {type} {name} = {text};")
            if (buffer, partner) in self._halves:
                even, odd = sorted((address, partner))
                write = loops.library.function("write_pairs", memory_type(dtype, lanes))
                halves = f"{self._halves[buffer, even]}, {self._halves[buffer, odd]}"
                loops.line(f"{write}(b{buffer} + {loops.offset(even)}, {halves});")
            return
        lanewise = " ".join(f"at[{loops.lane_offset(address, lane)}] = v[{lane}];" for lane in range(lanes))
        write = f"*({type} *)at = v;" if kind is Access.CONTIGUOUS else lanewise
        if stale:
            # The lanes that overlap the previous vector were computed from elements that it has overwritten.
            rest = f"for (i64 l = {stale}; l < {lanes}; l++) at[l * {loops.lane_offset(address, 1)}] = v[l];"
            write = f"if ({stale} == 0) {{ {write} }} else {rest}"
        loops.line(
            f"{{ {type} v = {text}; {memory_type(dtype)} *at = b{buffer} + {loops.offset(address)}; {write} }}"
        )

    def _alternate_reader(self, load: Load) -> str:
        """Where the elements in between are loaded too, both loads share two whole vectors."""
        for reader, shift in (("read_even", 1), ("read_odd", -1)):
            beside = load.address._replace(offset=load.address.offset + shift)
            if dataclasses.replace(load, address=beside) in self._loads:
                return reader
        return "read_alternate"

    def prefetches(self) -> list[str]:
        """For one pass over a row: fetching the next row of each large operand, and this row of each result.

        This overlaps memory traffic with the passes that only compute.
        """
        kernel, loops = self._kernel, self._loops
        loads = ((x.buffer, x.address) for x in kernel.body if isinstance(x, Load) and not x.args)
        accesses = dict.fromkeys(loads, True) | {(x.buffer, x.address): False for x in kernel.stores}
        calls, itemsize = [], 0
        for (buffer, address), is_load in accesses.items():
            if place := self._place_to_prefetch(buffer, address, is_load):
                calls.append(f"__builtin_prefetch(b{buffer} + {place}, {int(not is_load)}, 2);")
                itemsize = max(itemsize, kernel.buffers[buffer].itemsize)
        if not calls:
            return []
        row = kernel.row_length * itemsize
        is_large = at_least(kernel.rows * row, _PREFETCHED_FROM) * at_least(_MAX_PREFETCHED_ROW, row)
        # With the position hidden from it, GCC does not slow the loop down by keeping these addresses at hand.
        position = f"i{loops.inner[-1]}"
        hidden = f'i64 hidden = {position}; __asm__("" : "+r"(hidden)); const i64 {position} = hidden;'
        condition = f"__builtin_expect({loops.arguments.named('is_large', is_large)}, 0)"
        return [f"if ({condition}) {{ {hidden} {' '.join(calls)} }}"]

    def _place_to_prefetch(self, buffer: int, address: Address, is_load: bool) -> str | None:
        kernel, loops, step = self._kernel, self._loops, self._vectors.step(address)
        if not loops.outer or not address.axes.issuperset(loops.outer):
            return None
        stride = loops.arguments.stride(loops.outer[-1], address.strides[loops.outer[-1]])
        ahead = [f"{stride} * {loops.lanes_over(loops.outer)}"] * is_load
        if step == 1 and self._vectors.axis in kernel.inner_axes:
            return loops.offset(address, ahead)
        if (buffer, address) in self._staged and step == tile_length(kernel, address):
            outer, inner = address.strides[: kernel.outer], address.strides[kernel.outer :]
            in_order = (*outer, *(stride * loops.lanes for stride in inner))
            return loops.offset(Address(in_order, address.offset), ahead)
        return None

    def write_tiles(self) -> None:
        """Store the tiles that the passes over the row have filled."""
        while self._unwritten:
            self._loops.line(self._unwritten.pop(0))
