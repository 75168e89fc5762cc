"""A plan on the CPU: each run of kernels is one native call, and temporaries live in an arena."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from functrace.backends.cpu import arena, toolchain
from functrace.backends.cpu.codegen import generate
from functrace.backends.cpu.native import Pointer, Steps, load_kernels
from functrace.backends.driver import Driver, Executable, NestedCompiler
from functrace.compiler.buffers import lay_out_arena, writes_in_place
from functrace.compiler.kernel_builder import Launch
from functrace.compiler.plan import Plan, Step
from functrace.ir import CPU, Atom, Var

_ARENA_SLOT = 1


class CpuDriver(Driver):
    def __init__(self, plan: Plan, compile_nested: NestedCompiler) -> None:
        super().__init__(plan, compile_nested)
        self._toolchain = toolchain.current()
        kernels = (generate(step.kernel) for step in plan.steps if isinstance(step, Launch))
        self._libraries = load_kernels(self._toolchain, kernels)
        self._arena = lay_out_arena(plan, lambda step, var: writes_in_place(step) and var.device == CPU)
        self._windows: dict[Var, int] = {}

    def parameters(self) -> list[str]:
        return ["arena", "windows", *super().parameters()]

    def name(self, atom: Atom) -> str:
        if isinstance(atom, Var) and atom in self._arena.offsets:
            return f"windows[{self._windows.setdefault(atom, len(self._windows))}]"
        return super().name(atom)

    def destination(self, var: Var) -> str | None:
        if var not in self._arena.offsets:
            if var.device != CPU:
                return None
            shape, dtype, _ = var.type
            empty = functools.partial(
                torch.empty_strided, shape, self.plan.places[var].strides, dtype=dtype, device=CPU
            )
            made = f"{self.constant(empty)}()"
            if arena.wants_huge_pages(var.type.nbytes):
                made = f"{self.constant(arena.with_huge_pages)}({made})"
            self.line(f"{self.name(var)} = {made}")
        return self.name(var)

    def write_native(self, steps: Sequence[Step]) -> None:
        native = Steps(self._toolchain)
        slots: dict[Var, int] = {}

        def pointer(var: Var) -> Pointer:
            if var in self._arena.offsets:
                return Pointer(_ARENA_SLOT, self._arena.offsets[var])
            return Pointer(slots.setdefault(var, _ARENA_SLOT + 1 + len(slots)))

        for step in steps:
            assert isinstance(step, Launch)
            for var in step.writes:
                if var not in self._arena.offsets:
                    self.destination(var)
            kernel = generate(step.kernel)
            native.launch(
                kernel,
                self._libraries[kernel.name],
                [pointer(var) for var in step.reads + step.writes],
                step.checks,
            )
        addresses = "".join(f", {self.name(var)}.data_ptr()" for var in slots)
        self.line(f"{self.constant(native.callable(1 + len(slots)))}(arena{addresses})")

    def build(self) -> Executable:
        run = super().build()
        size, offsets = self._arena.size, self._arena.offsets
        if not offsets:
            return functools.partial(run, 0, ())
        windows = arena.Windows(
            size, [(var.type, self.plan.places[var].strides, offsets[var]) for var in self._windows]
        )

        def execute(*operands: Any) -> list[torch.Tensor]:
            memory = arena.acquire(size)
            try:
                return run(memory.address, windows.tensors and memory.tensors(windows), *operands)
            finally:
                arena.idle.append(memory)

        return execute
