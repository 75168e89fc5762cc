"""A plan on the CPU: each run of native steps is one native call, and temporaries live in an arena."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from functrace import primitives as p
from functrace.backends import progress
from functrace.backends.cpu import arena, recycling, toolchain
from functrace.backends.cpu.lodgers import Lodging, lodgings
from functrace.backends.cpu.native import Pointer, Steps, load_kernels
from functrace.backends.cpu.steps import NativePlan
from functrace.backends.driver import Driver, Executable, NestedCompiler
from functrace.compiler.buffers import Arena, lay_out_arena
from functrace.compiler.kinds import through_views
from functrace.compiler.plan import Call, Plan, Step
from functrace.ir import CPU, Atom, TensorType, Var
from functrace.ir.sizes import for_each_binding, value_of
from functrace.ir.strides import Strides, contiguous_strides
from functrace.ir.substitution import evaluator

_TINY_BYTES = 1 << 14
_ARENA_SLOT = 1


def _allocator(type: TensorType, strides: Strides, recycles: bool) -> Callable[[], torch.Tensor]:
    empty = functools.partial(torch.empty_strided, type.shape, strides, dtype=type.dtype, device=CPU)
    if type.nbytes <= _TINY_BYTES:  # the quickest way that torch has to allocate
        with torch.inference_mode(False):
            return functools.partial(torch.empty_like, empty())
    if not arena.wants_huge_pages(type.nbytes):
        return empty
    return (
        functools.partial(recycling.empty, type, strides)
        if recycles
        else lambda: arena.with_huge_pages(empty())
    )


class CpuDriver(Driver):
    def __init__(self, plan: Plan, compile_nested: NestedCompiler) -> None:
        super().__init__(plan, compile_nested)
        self._toolchain = toolchain.current()
        self._arena_views: dict[Var, int] = {}
        self._passes_whole_arena = False
        self._returned_as: dict[Atom, Atom] = {}
        self._skipped: set[Atom] = set()
        self._arena = Arena({}, 0)
        self._lodgings: dict[Var, Lodging] = {}

    def runs_natively(self, step: Step) -> bool:
        return self._native.is_native(step)

    def native_reads(self, step: Step) -> Sequence[Atom]:
        return [self._native.places[atom].base for atom in step.reads if isinstance(atom, Var)]

    def is_pooled(self, var: Var) -> bool:
        return var in self._arena.offsets or var in self._lodgings

    def parameters(self) -> list[str]:
        return ["arena", "views", *super().parameters()]

    def name(self, atom: Atom) -> str:
        if isinstance(atom, Var) and atom in self._arena.offsets:
            return f"views[{self._arena_views.setdefault(atom, len(self._arena_views))}]"
        return super().name(atom)

    def destination(self, var: Var) -> str | None:
        if not self.reuse(var) and var not in self._arena.offsets:
            if var.device != CPU:
                return None
            self.line(f"{self.name(var)} = {self._allocation(var)}")
        return self.name(var)

    def _allocation(self, var: Var) -> str:
        """An expression for a new tensor in the plan's layout."""
        result = self._returned_as.get(var)
        type = (result or var).type
        strides = contiguous_strides(type.shape) if result else self.plan.places[var].strides
        return f"{self.made(_allocator, type, strides, self.plan.recycles)}()"

    def _lodge_in_results(self) -> None:
        pooled = self._arena.offsets
        found = lodgings(self.plan, pooled, self.runs_natively) if self.joins_native_steps else {}
        if found:
            smaller = lay_out_arena(self.plan, lambda _, var: var in pooled and var not in found)
            if smaller.size < self._arena.size:
                self._arena = self._native.arena = smaller
                self._lodgings = found

    def _skip_last_reshapes(self) -> None:
        """A value that Python would only reshape and return is allocated in that shape, which spares two calls."""
        plan, producers = self.plan, self.plan.program.producers()
        reads = collections.Counter(
            x for step in plan.steps if not self.runs_natively(step) for x in step.reads
        )
        fresh = {var for step in plan.steps if self.runs_natively(step) for var in step.writes}
        fresh -= {
            *plan.overwrites,
            *plan.reused,
            *plan.written_in_place,
            *self._arena.offsets,
            *self._lodgings,
        }
        for output in plan.program.outputs:
            source, views = through_views(output, producers)
            if (
                views
                and source in fresh
                and all(view.primitive is p.reshape_p and reads[view.operands[0]] == 1 for view in views)
                and plan.places[source].strides == contiguous_strides(source.shape)
            ):
                self._returned_as[source] = output
                self._skipped.update(view.outputs[0] for view in views)
                self._names[output] = self.name(source)

    def write_call(self, call: Call) -> None:
        if self._skipped.isdisjoint(call.writes):
            super().write_call(call)

    def write_native(self, steps: Sequence[Step]) -> None:
        steps = [step for step in steps if id(step) not in self._native.views]
        if not steps:
            return
        for var in (var for step in steps for var in step.writes if not self.is_pooled(var)):
            self.destination(var)
        native = Steps(self._toolchain, self._libraries)
        slots: dict[Var, int] = {}
        inputs = set(self.plan.program.inputs)

        def locate(var: Var) -> Pointer:
            if var in self._lodgings:
                return locate(self._lodgings[var].host).plus(self._lodgings[var].offset)
            source = self.plan.reused.get(var, var)  # a temporary's own name may be gone by now
            return Pointer(
                slots.setdefault(source if source in inputs else var, _ARENA_SLOT + 1 + len(slots))
            )

        self._native.encode(steps, native, Pointer(_ARENA_SLOT), locate)
        if native.callbacks:
            self._passes_whole_arena, arguments = True, ["views[-1]", *map(self.name, slots)]
        else:
            arguments = ["arena", *(f"{self.name(var)}.data_ptr()" for var in slots)]
        make = functools.partial(native.callable, 1 + len(slots))
        function = self.for_each_call_size(make) if native.is_symbolic else self.constant(make())
        self.line(f"{function}({', '.join(arguments)})")

    def build(self) -> Executable:
        self._native = NativePlan(self.plan, is_profiled=self._label is not None)
        with progress.doing("building", len({kernel.name for kernel in self._native.kernels}), "kernel"):
            self._libraries = load_kernels(self._toolchain, self._native.kernels)
        self.plan, self._arena = self._native.plan, self._native.arena
        self._lodge_in_results()
        self._skip_last_reshapes()
        run = super().build()
        size, offsets = self._native.arena_bytes, self._arena.offsets
        if not offsets and not value_of(size):
            return functools.partial(run, 0, ())
        views = [(var.type, self.plan.places[var].strides, offsets[var]) for var in self._arena_views]
        views += [(TensorType((size,), torch.uint8, CPU), (1,), 0)] * self._passes_whole_arena
        if self.plan.is_symbolic:
            layout = evaluator((size, views))
            return for_each_binding(lambda: _in_arena(run, arena.ArenaLayout(*layout())))
        return _in_arena(run, arena.ArenaLayout(size, views))


def _in_arena(run: Executable, layout: arena.ArenaLayout) -> Executable:
    def execute(*operands: Any) -> list[torch.Tensor]:
        memory = arena.acquire(layout.size)
        try:
            return run(memory.address, layout.tensors and memory.tensors(layout), *operands)
        finally:
            arena.idle.append(memory)

    return execute
