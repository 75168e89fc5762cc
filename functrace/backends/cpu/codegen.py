"""A kernel as C.

It becomes a function that computes a range of rows, which runtime.c calls once on each thread, and, if it
accumulates across rows, a second function that combines the threads' totals.
"""

from __future__ import annotations

import functools
import itertools
import re
import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from functrace.backends import cache
from functrace.backends.c.arguments import Argument
from functrace.backends.c.expression import memory_type, register_type
from functrace.backends.cpu.loop_nest import Block
from functrace.backends.cpu.loops import Loops
from functrace.backends.cpu.reductions import BLOCK, Accumulation, RowReduction
from functrace.backends.cpu.vectorize import cost_of
from functrace.compiler.kernel import Check, Kernel, Reduce
from functrace.ir import sizes

_FAILURE = "typedef struct { long long check, whole; double real; } Failure;"
# About the cycles that it takes to hand work to another thread, in units of one operation on one element.
_WORK_PER_THREAD = 100_000
_NAME = "@"  # until the source, which the name comes from, is known


class CpuKernel(NamedTuple):
    """Its numbers may be symbolic. Only the first four fields are compiled."""

    name: str
    declarations: dict[str, str]
    functions: str
    imports: dict[str, int]
    trips: int  # of the outer loops, which the threads divide among them
    max_threads: int
    work_bytes: int  # for each thread
    combines: bool
    arguments: tuple[Argument, ...] = ()

    @property
    def settings(self) -> list[int]:
        """The arguments as the integers that follow the buffers. A float is passed as its bits."""
        return [
            struct.unpack("iq"[dtype == torch.float64], struct.pack("fd"[dtype == torch.float64], value))[0]
            if isinstance(value, float)
            else value
            for _, value, dtype in self.arguments
        ]

    @property
    def source(self) -> str:
        return joined_source([self])


def joined_source(kernels: Iterable[CpuKernel]) -> str:
    """One translation unit, which needs no header."""
    kernels = list(kernels)
    declarations = {name: text for kernel in kernels for name, text in kernel.declarations.items()}
    return "\n".join([_FAILURE, *declarations.values(), *(f"\n{kernel.functions}" for kernel in kernels), ""])


class _Task(NamedTuple):
    """Something to do at each position on `axes`, once `stage` passes over the row are complete."""

    axes: frozenset[int]
    stage: int
    write: Callable[[], object]


class _Generator:
    def __init__(self, kernel: Kernel, in_place: bool) -> None:
        self.loops = loops = Loops(kernel, in_place)
        self.kernel = kernel = loops.kernel
        self._in_place = in_place
        reductions = {number: value for number, value in enumerate(kernel.body) if isinstance(value, Reduce)}
        self._rows = {number: value for number, value in reductions.items() if kernel.reduces_row(value)}
        self.accumulations = {
            n: Accumulation(loops, n, value) for n, value in reductions.items() if n not in self._rows
        }
        stages = kernel.stages
        self._tasks = [
            _Task(
                kernel.dependencies[number],
                stages[number],
                functools.partial(loops.value, number, loops.lanes),
            )
            for number, value in enumerate(kernel.body)
            if isinstance(value, Check)
        ]
        for number, accumulation in self.accumulations.items():
            axes = range(len(kernel.sizes) if accumulation.value.per_column else kernel.outer)
            self._tasks.append(_Task(frozenset(axes), stages[number], accumulation.step))
        if in_place:  # every load precedes every store
            self._tasks += [
                _Task(x.address.axes, 0, functools.partial(loops.value, x.value, loops.lanes))
                for x in kernel.stores
            ]
        self._tasks += [
            _Task(store.address.axes, stages[store.value], functools.partial(loops.store, *store))
            for store in kernel.stores
            if store.value not in self.accumulations
        ]

    def rows_function(self, name: str) -> Block:
        kernel, loops = self.kernel, self.loops
        if kernel.outer:
            self._outer_loops()
            once = [task for task in self._tasks if not task.axes]
            if once:
                with loops.block("if (begin == 0)"):
                    for task in once:
                        task.write()
        else:
            self._row(self._tasks)
        loops.report_failures()
        written = {store.buffer for store in kernel.stores}
        star = "*" if self._in_place else "*restrict "
        pointers = [
            f"{'const ' * (number not in written)}{loops.library.type(memory_type(dtype))} {star}b{number}"
            for number, dtype in enumerate(kernel.buffers)
        ]
        function = loops.blocks[0]
        function.header = (
            f"void {name}(void *const *buffers, i64 begin, i64 end, char *work, Failure *failure)"
        )
        function.items[:0] = [
            f"{pointer} = buffers[{number}];" for number, pointer in enumerate(pointers)
        ] + loops.preamble
        return function

    def _outer_loops(self) -> None:
        """Rows are numbered across all divided axes. The last of those runs in a tight loop of its own."""
        loops = self.loops
        *leading, last = loops.divided
        trips = loops.count([last])
        # A division is slow, so only the first row is found by dividing.
        counters = {f"t{axis}": loops.count([axis]) for axis in leading} | {"first": trips}
        if leading:
            loops.line("i64 rest = begin;")
        for counter, count in list(counters.items())[:0:-1]:
            loops.line(f"i64 {counter} = rest % {count}; rest /= {count};")
        loops.line(f"i64 {next(iter(counters))} = {'rest' if leading else 'begin'};")
        with loops.block("for (i64 row = begin, unflushed = 0; row < end;)", leading):
            for axis in leading:
                loops.line(loops.position(axis))
            loops.line(f"i64 count = end - row < {trips} - first ? end - row : {trips} - first;")
            if self.accumulations:
                loops.line(f"if (count > {2 * BLOCK}) count = {2 * BLOCK};")
            position = self._position_in_run(last)
            with loops.block(f"for (i64 t{last} = first; t{last} < first + count; t{last}++)", [last]):
                loops.line(position)
                with self._undivided_loop():
                    self._row([task for task in self._tasks if task.axes])
            loops.line("row += count, first += count;")
            for higher, counter in reversed(list(itertools.pairwise(counters))):
                loops.line(f"if ({counter} == {counters[counter]}) {counter} = 0, {higher}++;")
            if self.accumulations:
                with loops.block(f"if ((unflushed += count) >= {BLOCK} || row == end)"):
                    loops.line("unflushed = 0;")
                    for accumulation in self.accumulations.values():
                        accumulation.flush()

    def _position_in_run(self, axis: int) -> str:
        """A vector that overlaps its neighbour gets a run of its own, so that addresses advance evenly in each."""
        loops, lanes = self.loops, self.loops.lanes
        if axis != loops.vector_axis or axis in loops.arguments.fixed or not loops.stale_lanes():
            return loops.position(axis)
        whole, last = (
            loops.arguments.named(f"whole{axis}", self.kernel.sizes[axis] // lanes),
            loops.last(axis),
        )
        loops.line(f"if (first < {whole} && count > {whole} - first) count = {whole} - first;")
        loops.line(f"const i64 overlap = first < {whole} ? 0 : first * {lanes} - {last};")
        return f"const i64 i{axis} = t{axis} * {lanes} - overlap;"

    @contextmanager
    def _undivided_loop(self) -> Iterator[None]:
        loops, axis = self.loops, self.loops.outer[-1]
        if axis in loops.divided:
            yield
            return
        header = f'_Pragma("GCC unroll {loops.count([axis])}") ' * loops.unrolls + loops.loop_header(axis)
        with loops.block(header, [axis]):
            loops.line(loops.position(axis))
            yield

    def _row(self, tasks: list[_Task]) -> None:
        kernel, loops = self.kernel, self.loops
        along = [task for task in tasks if not task.axes.isdisjoint(kernel.inner_axes)]
        passes: list[Block] = []
        for stage in range(max(kernel.stages) + 1):
            reductions = [
                RowReduction(loops, n, value)
                for n, value in self._rows.items()
                if kernel.stages[n] == stage + 1
            ]
            # Branches come last, since GCC merges no equal FMAs across one, such as those of silu and sigmoid.
            steps: list[Callable[[], object]] = [x.term if x.may_branch else x.step for x in reductions]
            steps += [task.write for task in along if task.stage == stage]
            steps += [x.step for x in reductions if x.may_branch]
            if steps:
                with loops.over_row():
                    passes.append(loops.blocks[-1])
                    for step in steps:
                        step()
            for reduction in reductions:
                reduction.finish()
        for task in tasks:
            if task not in along:
                task.write()
        loops.accesses.write_tiles()
        if len(passes) > 1 or (passes and loops.vector_axis in kernel.outer_axes):
            costliest = max(passes, key=lambda block: sum(cost_of(kernel.body[n]) for n in block.values))
            costliest.items += loops.accesses.prefetches()

    def combine_function(self, name: str) -> Block:
        function = Block(f"void {name}(void *const *buffers, i64 threads, char *work, i64 pitch)")
        self.loops.blocks = [function]
        for store in self.kernel.stores:
            if store.value in self.accumulations:
                self.accumulations[store.value].combine_threads(store)
        return function

    def read_arguments(self, function: Block) -> None:
        """Declare those that `function` uses. They follow the buffers."""
        loops, words = self.loops, set(re.findall(r"\w+", "\n".join(function.render())))
        lines = []
        for position, (name, _, dtype) in enumerate(loops.arguments, len(self.kernel.buffers)):
            type, text = register_type(dtype), f"(i64)buffers[{position}]"
            if dtype.is_floating_point:
                text = loops.c.call("from_bits({0})", type, text)
            lines += [f"const {loops.library.type(type)} {name} = {text};"] * (name in words)
        function.items[:0] = lines


@sizes.cached(1024)
def generate(kernel: Kernel, in_place: bool = False) -> CpuKernel:
    """With `in_place`, a pointwise kernel may be given the same memory to read and to write."""
    generator = _Generator(kernel, in_place)
    functions = [generator.rows_function(_NAME)]
    if generator.accumulations:
        functions.append(generator.combine_function(f"{_NAME}_combine"))
    for function in functions:
        generator.read_arguments(function)
    loops = generator.loops
    text = "\n\n".join("\n".join(function.render()) for function in functions)
    name = f"{kernel.schedule}_{cache.key_of(text)[:16]}"
    trips = loops.trips(loops.divided)
    work = kernel.rows * kernel.row_length * (sum(map(cost_of, kernel.body)) + len(kernel.stores))
    return CpuKernel(
        name,
        loops.library.declarations,
        text.replace(_NAME, name),
        loops.library.imports,
        trips,
        sizes.maximum(1, sizes.minimum(trips, work // _WORK_PER_THREAD)),
        loops.work_bytes,
        bool(generator.accumulations),
        tuple(loops.arguments),
    )
