"""A plan on GPUs: kernels are launched between torch's calls, on torch's memory and streams."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence

import torch

from functrace.backends.cuda.codegen import Stages, generate
from functrace.backends.cuda.device import Gpu
from functrace.backends.cuda.failures import Failures, FailuresByDevice, is_debugging
from functrace.backends.cuda.launcher import Launcher
from functrace.backends.cuda.layout import Properties
from functrace.backends.cuda.multi_tensor import multi_tensor_stages
from functrace.backends.driver import Driver, Executable, NestedCompiler
from functrace.backends.journal import undo_if_raised
from functrace.compiler.kernel_builder import Launch
from functrace.compiler.plan import Call, Plan, Step
from functrace.ir import CPU, Atom, Effect, Fusion
from functrace.ir.program import dependents
from functrace.ir.strides import is_dense
from functrace.ir.types import INEXACT


def stages_of(launch: Launch, device: Properties) -> Stages:
    if launch.parts or launch.reuses:
        return multi_tensor_stages(launch, device)
    by_value = frozenset(buffer for buffer, var in enumerate(launch.reads) if var.device == CPU)
    return generate(launch.kernel, device, by_value)


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if is_dense(tuple(tensor.shape), tensor.stride()) else tensor.contiguous()


class CudaDriver(Driver):
    joins_native_steps = False

    def __init__(
        self,
        plan: Plan,
        compile_nested: NestedCompiler,
        gpu_for: Callable[[torch.device], Gpu],
        failures: FailuresByDevice,
    ) -> None:
        super().__init__(plan, compile_nested)
        self._gpu_for, self._by_device = gpu_for, failures
        self._launchers: dict[tuple[Gpu, int], tuple[str, Stages]] = {}
        launches = [step for step in plan.steps if isinstance(step, Launch)]
        devices = {launch.device for launch in launches}
        # With kernels on one device, the whole call is inside its `run`. Otherwise each launch is.
        self._only_gpu = gpu_for(*devices) if len(devices) == 1 else None
        for device in devices:
            gpu = self._gpu_for(device)
            here = [stages_of(launch, gpu.properties) for launch in launches if launch.device == device]
            gpu.load(kernel for stages in here for kernel in stages.kernels)

    def _failures(self, device: torch.device) -> Failures:
        return self._by_device.of(self._gpu_for(device))

    def parameters(self) -> list[str]:
        return ["stream", *super().parameters()] if self._only_gpu else super().parameters()

    def _empty(self, gpu: Gpu, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> str:
        """An expression for a new tensor."""
        if self._only_gpu:
            layout = f"{self.numerals(shape)}, {self.numerals(strides)}"
            return f"{self.constant(gpu.empty_strided)}({layout}, {self.constant(dtype)})"
        allocate = functools.partial(torch.empty_strided, shape, strides, dtype=dtype, device=gpu.device)
        return f"{self.constant(allocate)}()"

    def _launcher(self, gpu: Gpu, stages: Stages) -> str:
        """Like layers share one, since with symbolic sizes it is made anew for each set of values."""
        is_on_stream = bool(self._only_gpu)

        def make() -> Callable[..., None]:
            launcher = Launcher(gpu, stages.kernels, stages.unaligned)
            return launcher.on_stream if is_on_stream else launcher

        if (key := (gpu, id(stages))) not in self._launchers:
            name = self.for_each_call_size(make) if self.plan.is_symbolic else self.constant(make())
            self._launchers[key] = name, stages
        return self._launchers[key][0]

    def write_call(self, call: Call) -> None:
        if call.equation.primitive.fusion is Fusion.CHECK and not call.writes[0].type.numel:
            # Every other check is in a kernel. torch would wait for the device to learn that nothing failed.
            self.line(f"{self.name(call.writes[0])} = {self.name(call.reads[0])}.clone()")
        else:
            super().write_call(call)

    def write_native(self, steps: Sequence[Step]) -> None:
        for step in steps:
            assert isinstance(step, Launch)
            self._write_launch(step)

    def _write_launch(self, launch: Launch) -> None:
        gpu = self._gpu_for(launch.device)
        stages = stages_of(launch, gpu.properties)
        empty = functools.partial(self._empty, gpu)
        for var in launch.writes:
            if not self.reuse(var):
                self.line(f"{self.name(var)} = {empty(var.shape, self.plan.places[var].strides, var.dtype)}")
        operands = [self.name(var) for var in launch.reads + launch.writes]
        operands += [empty((count,), (1,), dtype) for count, dtype in stages.partials]
        if launch.checks:
            failures = self._failures(launch.device)
            operands += map(self.constant, (failures.flag, failures.record, failures.site(launch.checks)))
        if launch.is_guarded:
            operands.append(self.constant(self._failures(launch.device).flag))
        self.line(f"{self._launcher(gpu, stages)}({'stream, ' * bool(self._only_gpu)}{', '.join(operands)})")

    @functools.cached_property
    def _checked_results(self) -> dict[Failures, list[int]]:
        """For each device with checks, the positions of the float results that depend on one."""
        program = self.plan.program
        checked = [x for e in program.equations if Effect.CHECK in e.effects for x in e.outputs]
        affected = dependents(program.equations, [x for x in checked if x.device.type == "cuda"])
        affected -= self.plan.written_in_place
        return {
            self._failures(device): [
                position
                for position, x in enumerate(program.outputs)
                if x in affected and x.device == device and x.dtype in INEXACT and x.type.numel
            ]
            for device in {x.device for x in checked if x.device.type == "cuda"}
        }

    def finish_results(self, still_read: Collection[Atom]) -> dict[Atom, str]:
        renamed = super().finish_results(still_read)
        for failures, positions in self._checked_results.items():
            names = [
                renamed.get(x) or self.name(x) for x in (self.plan.program.outputs[i] for i in positions)
            ]
            for position, name in zip(positions, names, strict=True):
                if self.plan.result_strides[position] is None:
                    self.line(f"{name} = {self.constant(_dense)}({name})")
            self.line(f"{self.constant(failures.poison)}([{', '.join(names)}])")
            if self.journaled:
                self.line(f"{self.constant(undo_if_raised)}({self.constant(failures.flag)}, journal)")
        return renamed

    def build(self) -> Executable:
        run, checked = super().build(), list(self._checked_results)
        poll, gpu = self._by_device.poll, self._only_gpu

        def execute(*operands: torch.Tensor) -> list[torch.Tensor]:
            poll()
            results = gpu.run(run, operands) if gpu else run(*operands)
            if checked and is_debugging():
                for failures in checked:
                    failures.wait()
            return results

        return execute
