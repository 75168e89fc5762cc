"""A kernel as CUDA: one function, and a second stage for reductions that several blocks share."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from typing import NamedTuple

import torch

from functrace.backends.c.expression import register_type
from functrace.backends.cuda.layout import Layout, Properties, choose_layout
from functrace.backends.cuda.loops import Loops
from functrace.backends.cuda.passes import Rows, closure
from functrace.backends.cuda.reductions import Columns, Partials, RowReduction, Total, second_stage
from functrace.backends.cuda.source import CudaKernel, Parameter, cuda_kernel, joined_source
from functrace.compiler.kernel import Apply, Check, Constant, Kernel, Load, Reduce, Store
from functrace.ir import sizes


class Stages(NamedTuple):
    """Functions to launch in order.

    Their operands are the kernel's buffers, then a buffer for each of `partials`, and then, if the kernel
    has checks, the device's flag, the host's record and the number of the launch's site (see failures.py).
    `unaligned` gives functions with the same layout, and so the same bits, in which no access is a vector.
    """

    kernels: tuple[CudaKernel, ...]
    partials: tuple[tuple[int, torch.dtype], ...]
    unaligned: Callable[[], tuple[CudaKernel, ...]] | None = None

    @property
    def source(self) -> str:
        return joined_source(self.kernels) + "".join(kernel.launch_comment for kernel in self.kernels)


class _Generator:
    def __init__(self, layout: Layout, device: Properties, by_value: Collection[int], aligned: bool) -> None:
        self.layout, self.kernel, self.passes = layout, layout.kernel, layout.passes
        self.loops = loops = Loops(layout, device.architecture, by_value, aligned)
        self._by_value = by_value
        self._rows = {number: RowReduction(loops, number) for number in self.passes.row_reductions}
        self._columns = {number: Columns(loops, number) for number in self.passes.columns}
        self._totals = {
            number: Total(loops, number)
            for number, value in self.passes.reductions.items()
            if self.kernel.accumulates(value) and not value.per_column
        }
        self._reductions = [*self._rows.values(), *self._columns.values(), *self._totals.values()]
        unfinished = [reduction for reduction in self._reductions if reduction.has_second_stage]
        for buffer, reduction in enumerate(unfinished, len(self.kernel.buffers)):
            reduction.take_buffer(buffer)
        self.partials = [reduction.partials for reduction in unfinished if reduction.partials]
        self._checks = {n: value for n, value in enumerate(self.kernel.body) if isinstance(value, Check)}
        # The other stores are made by their reductions.
        apart = {*self._columns, *self._totals, *(each.number for each in self.partials)}
        self._stores = [store for store in self.kernel.stores if store.value not in apart]

    def function(self, kind: str) -> CudaKernel:
        loops, layout = self.loops, self.layout
        accumulations: list[Columns | Total] = [*self._columns.values(), *self._totals.values()]
        loops.locate_thread()
        for number, check in self._checks.items():
            loops.line(f"bool failed{number} = false; {loops.register(check.dtype)} culprit{number} = 0;")
        for accumulation in accumulations:
            accumulation.start()
        with loops.over_rows():
            for stage in range(len(self.passes.roots)):
                self._between_passes(stage)
                if self.passes.roots[stage]:
                    self._pass(stage)
        for accumulation in accumulations:
            accumulation.finish()
        self._report_failures()
        types = dict.fromkeys(each.type for each in self._reductions if each.uses_shared_memory)
        shared = [f"  __shared__ {type} shared_{type}[{layout.threads}];" for type in types]
        blocks = layout.groups * layout.splits
        return cuda_kernel(
            kind,
            loops.library,
            self._parameters(),
            shared + loops.lines,
            blocks,
            layout.threads,
            loops.arguments,
        )

    def _stores_of(self, stage: int, along_row: bool) -> list[Store]:
        return [
            store
            for store in self._stores
            if self.passes.stages[store.value] == stage
            and store.address.axes.isdisjoint(self.kernel.inner_axes) != along_row
        ]

    def _between_passes(self, stage: int) -> None:
        """Whatever is the same for a whole row is done as early as it can be."""
        passes, loops = self.passes, self.loops
        ready = [
            number
            for number, value in enumerate(self.kernel.body)
            if passes.stages[number] == stage
            and not isinstance(value, Reduce)
            and not passes.along_row(number)
        ]
        with loops.computing(ready, self._stores_of(stage, along_row=False)):
            for number, total in self._totals.items():
                if passes.stages[number] == stage and number not in passes.folded.values():
                    total.add(total.value.args[0], *loops.owner())

    def _pass(self, stage: int) -> None:
        passes, loops, layout = self.passes, self.loops, self.layout
        rows = {n: reduction for n, reduction in self._rows.items() if passes.stages[n] == stage + 1}
        online = {n: passes.online[n] for n in rows if n in passes.online}
        for reduction in rows.values():
            reduction.start()
        kept = [number for number, (first, _) in sorted(passes.kept.items()) if first == stage]
        for number in kept:
            type = loops.register(self.kernel.body[number].dtype)
            loops.line(
                f"{type} kept{number}[{layout.trips}][{layout.width if loops.is_vector(number) else 1}];"
            )
        with loops.over_row():
            self._skip_if_unselected(stage)
            with loops.computing(passes.roots[stage], self._stores_of(stage, along_row=True)):
                for number, each in online.items():
                    rows[number].add_online(each, rows[each.peak])
                for number, reduction in rows.items():
                    if number not in online:
                        reduction.add(reduction.value.args[0])
                for number, total in passes.folded.items():
                    if passes.stages[number] == stage + 1:
                        self._totals[total].add(self.kernel.body[number].args[0])
                for number, columns in self._columns.items():
                    if passes.stages[number] == stage:
                        columns.add(columns.value.args[0])
        loops.names.update({number: loops.kept(number) for number in kept})
        for number, each in online.items():
            rows[number].remember_peak(rows[each.peak])
        for number, reduction in rows.items():
            if number in online:
                reduction.rescale(online[number])
            reduction.finish()

    def _skip_if_unselected(self, stage: int) -> None:
        """A pass that only picks elements out of a long row need not read the others."""
        body, loops, roots = self.kernel.body, self.loops, self.passes.roots[stage]
        if self.layout.rows is not Rows.STREAMED or len(roots) > 1:
            return
        term = body[roots[0]]
        users = [each.value for each in self._rows.values() if each.value.args[0] == roots[0]]
        if not users or not isinstance(term, Apply) or term.expression != "select({0}, {1}, {2})":
            return
        chosen, otherwise = term.args[0], body[term.args[2]]
        needed = closure(self.kernel, [chosen], loops.names.__contains__)
        if (
            isinstance(otherwise, Constant)
            and otherwise == users[0].identity
            and not any(isinstance(body[number], Load) for number in needed)
        ):
            names = dict(loops.names)
            loops.line("bool selected = false;")
            with loops.block(""), loops.computing([chosen]):
                loops.line(f"selected |= {loops.names[chosen]};")
            loops.names = names
            loops.line("if (!selected) continue;")

    def _report_failures(self) -> None:
        loops = self.loops
        for number, check in self._checks.items():
            culprit = f"culprit{number}"
            if check.dtype.is_floating_point:
                culprit = loops.c.call("bits({0})", register_type(torch.float64), culprit)
            report = loops.library.template("report")
            loops.line(f"if (failed{number}) {report}(failed, record, site, {check.number}, {culprit});")

    def _parameters(self) -> list[Parameter]:
        dtypes = [*self.kernel.buffers, *(each.dtype for each in self.partials)]
        unfinished = {each.number for each in self.partials}
        written = {store.buffer: store.value not in unfinished for store in self.kernel.stores}
        written.update({each.buffer: True for each in self.partials})
        parameters = [
            Parameter(
                f"b{buffer}",
                buffer,
                dtype,
                "value" if buffer in self._by_value else "written" if buffer in written else "read",
                self.loops.alignments.get(buffer, 1),
            )
            for buffer, dtype in enumerate(dtypes)
            if written.get(buffer, True)
        ]
        parameters += (
            Parameter(f"b{x.buffer}_imag", x.buffer, x.dtype, "value", part="imag")
            for x in self.kernel.body
            if isinstance(x, Load) and x.buffer in self._by_value and x.address.offset
        )
        if self._checks:
            parameters += (
                Parameter("failed", len(dtypes), torch.int32, "written"),
                Parameter("record", len(dtypes) + 1, torch.int64, "written"),
                Parameter("site", len(dtypes) + 2, torch.int32, "value"),
            )
        return parameters


@sizes.cached(1024)
def generate(kernel: Kernel, device: Properties, by_value: frozenset[int] = frozenset()) -> Stages:
    """The buffers `by_value` are passed as numbers."""
    first = _Generator(choose_layout(kernel, device), device, by_value, aligned=True)
    functions = [first.function(kernel.schedule)]
    by_shape: dict[tuple[range, int], list[Partials]] = {}
    for each in first.partials:
        by_shape.setdefault((each.axes, each.shares), []).append(each)
    for partials in by_shape.values():
        second, buffers = second_stage(first.kernel, partials)
        layout = choose_layout(second, device, is_second_stage=True)
        function = _Generator(layout, device, (), aligned=True).function("combine")
        parameters = tuple(each._replace(operand=buffers[each.operand]) for each in function.parameters)
        functions.append(function._replace(parameters=parameters))
    main, shape = first.layout, first.kernel.sizes

    @sizes.cached(1)
    def unaligned() -> tuple[CudaKernel, ...]:
        return _Generator(main, device, by_value, aligned=False).function(kernel.schedule), *functions[1:]

    counts = ((x.shares * math.prod(shape[axis] for axis in x.axes), x.dtype) for x in first.partials)
    return Stages(tuple(functions), tuple(counts), unaligned)
