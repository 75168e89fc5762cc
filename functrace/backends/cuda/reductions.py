"""Reductions in CUDA. None uses atomics, so each combines its terms in one fixed order.

A thread combines its own terms, and then the threads of a block combine theirs. Where several blocks share
a reduction, each writes a partial result, and a second kernel combines those.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import torch

from functrace.backends.c.arguments import is_symbolic
from functrace.backends.c.expression import register_type
from functrace.backends.cuda.layout import WARP
from functrace.backends.cuda.loops import Loops
from functrace.backends.cuda.passes import OnlineSum, Rows
from functrace.compiler.kernel import Address, Constant, Convert, Kernel, Load, Reduce, Store, Value
from functrace.ir.strides import contiguous_strides

_ACCUMULATORS = {
    "flag": torch.bool,
    "i32": torch.int32,
    "i64": torch.int64,
    "f32": torch.float32,
    "f64": torch.float64,
}
# A thread that adds up more float32 terms than this does so in float64.
_LONG_SUM = 512


class Partials(NamedTuple):
    """A buffer of `shares` partial results for each position on `axes`."""

    buffer: int
    dtype: torch.dtype
    axes: range
    shares: int
    number: int


class _Reduction:
    """`kept` are the axes of the result. `shares` blocks or threads each give a part of it."""

    def __init__(self, loops: Loops, number: int, terms: int, kept: range, shares: int) -> None:
        self.loops, self.c, self.layout = loops, loops.c, loops.layout
        self.number, self.value = number, loops.passes.reductions[number]
        self.dtype = _ACCUMULATORS[register_type(self.value.dtype).element]
        self.is_vector = self.layout.vector_axis in kept
        combiner = self.value.combiner
        if self.dtype.is_floating_point:
            if combiner == "add" and terms * (1 if self.is_vector else self.layout.width) > _LONG_SUM:
                self.dtype = torch.float64
            combiner = f"ordered_{combiner}" if combiner in ("maximum", "minimum") else combiner
        self._combine = loops.library.function(combiner, register_type(self.dtype))
        self.type = loops.register(self.dtype)
        self.identity = self.c.constant(self.value.identity)
        self.name = f"sum{number}" + "[e]" * self.is_vector
        self._kept, self._shares = kept, shares
        self.partials: Partials | None = None
        # Whether threads of different warps combine their terms.
        self.uses_shared_memory = False

    @property
    def has_second_stage(self) -> bool:
        return is_symbolic(self._shares) or self._shares > 1

    def take_buffer(self, buffer: int) -> None:
        self.partials = Partials(buffer, self.dtype, self._kept, self._shares, self.number)

    def start(self) -> None:
        count = self.layout.width
        identities = f"{{{', '.join([f'({self.type}){self.identity}'] * count)}}}"
        self.loops.line(
            f"{self.type} sum{self.number}"
            + (f"[{count}] = {identities};" if self.is_vector else f" = {self.identity};")
        )

    def add(self, term: int, *conditions: str) -> None:
        self.loops.when(self._step(term), *conditions)

    def _step(self, term: int) -> str:
        return f"{self.name} = {self._combine}({self.name}, {self.loops.names[term]});"

    def _combine_threads(self, stride: int, count: int) -> None:
        if count > 1:
            self.uses_shared_memory = stride * count > WARP
            function = self.loops.library.template(
                "block_reduce" if self.uses_shared_memory else "warp_reduce"
            )
            shared = f", shared_{self.type}" * self.uses_shared_memory
            self.loops.line(
                f"{self.name} = {function}<{self.type}, {self._combine}, {stride}, {count}>({self.name}{shared});"
            )

    def _result(self) -> str:
        return self.c.convert(self.name, self.dtype, self.value.dtype, 1)

    def _partial(self, share: str) -> str:
        assert self.partials
        sizes = self.loops.kernel.sizes
        kept = tuple(sizes[axis] for axis in self._kept)
        strides = dict(zip(self._kept, contiguous_strides(kept), strict=True))
        address = Address(tuple(strides.get(axis, 0) for axis in range(len(sizes))))
        count = self.loops.arguments.number("results", math.prod(kept))
        return f"b{self.partials.buffer}[(long long)({share}) * {count} + {self.loops.offset(address)}]"

    def _write(self, share: str, owner: str) -> None:
        """The block's partial result, or the whole if there is no other block."""
        loops = self.loops
        if self.partials:
            loops.when(f"{self._partial(share)} = {self.c.stored(self.name, self.dtype, 1)};", owner)
            return
        for buffer, address, value in loops.kernel.stores:
            if value == self.number:
                text = self.c.stored(self._result(), self.value.dtype, 1)
                loops.when(f"b{buffer}[{loops.offset(address)}] = {text};", owner)


class RowReduction(_Reduction):
    def __init__(self, loops: Loops, number: int) -> None:
        super().__init__(loops, number, loops.layout.trips, loops.kernel.outer_axes, loops.layout.splits)

    def add(self, term: int, *_: str) -> None:
        self.loops.within_row(self._step(term))

    def add_online(self, online: OnlineSum, peak: RowReduction) -> None:
        """The sum is relative to the thread's running maximum, which must not have seen the term yet."""
        loops, term, weight = self.loops, self.loops.names[online.term], f"weight{self.number}"
        decay = self.c.call("decay({0}, {1})", register_type(self.value.dtype), term, peak.name)
        loops.line(f"const {peak.type} {weight} = {decay};")
        loops.within_row(
            f"{self.name} = {term} > {peak.name} ? {self.name} * {weight} + 1 : {self.name} + {weight};"
        )

    def remember_peak(self, peak: RowReduction) -> None:
        """Before the threads' maxima are combined."""
        self.loops.line(f"{peak.type} peak{self.number}[{self.layout.width}];")
        with self.loops.over_vector():
            self.loops.line(f"peak{self.number}[{'e' if self.is_vector else 0}] = {peak.name};")

    def rescale(self, online: OnlineSum) -> None:
        loops = self.loops
        with loops.computing([online.shift]):
            own = f"peak{self.number}[{'e' if self.is_vector else 0}]"
            factor = self.c.call(
                "exp({0} - {1})", register_type(self.value.dtype), own, loops.names[online.shift]
            )
            loops.line(f"if ({self.name} != 0) {self.name} *= {factor};")

    def finish(self) -> None:
        loops, layout = self.loops, self.layout
        if self.is_vector and not self.partials:
            loops.declare(self.number)
        with loops.over_vector():
            self._combine_threads(1 if layout.along else layout.slots, layout.lanes)
            if self.partials:
                self._write("split", "lane == 0")
            else:
                loops.define(self.number, self._result())


class Total(_Reduction):
    """A reduction to one number."""

    def __init__(self, loops: Loops, number: int) -> None:
        layout = loops.layout
        terms = layout.turns * (layout.trips if number in loops.passes.folded.values() else 1)
        super().__init__(loops, number, terms, range(0), layout.groups * layout.splits)

    def finish(self) -> None:
        self._combine_threads(1, self.layout.threads)
        self._write("blockIdx.x", "threadIdx.x == 0")


class Columns(_Reduction):
    """A reduction across rows at each inner position. A thread has the same columns in every row."""

    def __init__(self, loops: Loops, number: int) -> None:
        layout = loops.layout
        # Too many columns for registers are added up in the buffer of partial results.
        self._in_memory = layout.rows is Rows.STREAMED
        shares = layout.groups * (layout.slots if self._in_memory else 1)
        super().__init__(loops, number, layout.turns, loops.kernel.inner_axes, shares)
        self.name = f"sum{number}[trip][{'e' if self.is_vector else 0}]"

    @property
    def has_second_stage(self) -> bool:
        return self._in_memory or super().has_second_stage

    def start(self) -> None:
        loops, layout = self.loops, self.layout
        if self._in_memory:
            self.name = self._partial(f"group * {layout.slots} + slot")
        else:
            loops.line(
                f"{self.type} sum{self.number}[{layout.trips}][{layout.width if self.is_vector else 1}];"
            )
        with self._each_column():
            (loops.when if self._in_memory else loops.line)(f"{self.name} = {self.identity};")

    def finish(self) -> None:
        layout = self.layout
        if not self._in_memory:
            with self._each_column():
                self._combine_threads(layout.lanes if layout.along else 1, layout.slots)
                self._write("group", "slot == 0")

    @contextmanager
    def _each_column(self) -> Iterator[None]:
        with self.loops.over_row(), self.loops.over_vector() if self.is_vector else nullcontext():
            yield


def second_stage(kernel: Kernel, partials: Sequence[Partials]) -> tuple[Kernel, list[int]]:
    """A kernel that combines partial results of one shape, and the first stage's numbers for its buffers."""
    axes, count = partials[0].axes, partials[0].shares
    kept = tuple(kernel.sizes[axis] for axis in axes)
    source = Address((*contiguous_strides(kept), math.prod(kept)))
    buffers = [(each.buffer, each.dtype) for each in partials]
    body: list[Value] = []
    stores = []
    for position, each in enumerate(partials):
        value = kernel.body[each.number]
        assert isinstance(value, Reduce)
        identity = Constant(each.dtype, (), value.identity.text)
        body.append(Load(each.dtype, (), position, source, ()))
        body.append(Reduce(each.dtype, (len(body) - 1,), value.combiner, identity, (len(kept),)))
        body.append(Convert(value.dtype, (len(body) - 1,)))
        for buffer, address, number in kernel.stores:
            if number == each.number:
                target = Address((*(address.strides[axis] for axis in axes), 0), address.offset)
                stores.append(Store(len(buffers), target, len(body) - 1))
                buffers.append((buffer, value.dtype))
    dtypes = tuple(dtype for _, dtype in buffers)
    return Kernel((*kept, count), len(kept), dtypes, tuple(body), tuple(stores)), [n for n, _ in buffers]
