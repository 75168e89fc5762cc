"""The cuda backend with the CPU for a device.

Programs are planned as if their tensors were on a GPU, and go through the backend's own driver, generator and
launcher. This shows nothing of a GPU's rounding, of races between blocks, or of speed.
"""

import copy
import itertools

import torch

import functrace as ft
from functrace import backends
from functrace.backends.cuda.backend import CudaBackend
from functrace.backends.cuda.device import Gpu
from functrace.backends.cuda.driver import CudaDriver
from functrace.backends.cuda.layout import Properties
from functrace.backends.cuda.placement import GPU, as_if_on_gpu
from functrace.backends.cuda.source import joined_source
from functrace.compiler.budget.tiles import Work
from functrace.compiler.plan import Call
from functrace.ir import CPU, Equation, Literal, TensorType, Var
from tests.cuda.emulator.machine import ORDERS, Module

_MODULES = {}


def extent(tensor):
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize


class EmulatedGpu(Gpu):
    """Unless `order` is set, launches take turns with the orders of warps."""

    def __init__(self, loaded):
        self._loaded = loaded
        self.device, self.properties = CPU, Properties()
        self.order, self._orders = None, itertools.cycle(ORDERS)
        self.last_blocks = None  # if set, only this many blocks at the end of each grid run
        self._operands = ()
        self.launched = []
        self.synchronizations = 0
        self.capturing = False

    def load(self, kernels):
        missing = {kernel.name: kernel for kernel in kernels if kernel.name not in _MODULES}
        if missing:
            _MODULES.update(dict.fromkeys(missing, Module(joined_source(missing.values()))))
        if self.properties.architecture == Properties().architecture:
            self._loaded.update(missing)

    def bind(self, kernel):
        launch = super().bind(kernel)

        def launch_with_bounds(operands):
            self._operands = operands
            launch(operands)
            self._operands = ()

        return launch_with_bounds

    def launch(self, kernel, arguments):
        self.launched.append(kernel)
        ranges = [
            (*extent(self._operands[each.operand]), each.kind == "written")
            for each in kernel.parameters
            if each.kind != "value"
        ]
        first = max(0, kernel.blocks - (self.last_blocks or kernel.blocks))
        order = self.order or next(self._orders)
        _MODULES[kernel.name].launch(
            kernel.name, kernel.blocks, kernel.threads, arguments, ranges, order, first
        )

    def pinned_zeros(self, count):
        return torch.zeros(count, dtype=torch.int64)

    def synchronize(self):
        self.synchronizations += 1

    def is_capturing(self):
        return self.capturing


def _on_cpu(value):
    if isinstance(value, TensorType):
        return value._replace(device=_on_cpu(value.device))
    if isinstance(value, Work):
        moved = copy.copy(value)
        vars(moved)["result_types"] = list(map(_on_cpu, value.result_types))
        return moved
    if type(value) is tuple:
        return tuple(map(_on_cpu, value))
    return CPU if isinstance(value, torch.device) and value == GPU else value


class _Driver(CudaDriver):
    """torch's share of the work is moved back to the CPU."""

    def __init__(self, plan, compile_nested, gpu_for, failures):
        def with_results_on_cpu(body):
            compiled = compile_nested(body)
            compiled.outputs = tuple(Var(_on_cpu(output.type)) for output in body.outputs)
            return compiled

        super().__init__(plan, with_results_on_cpu, gpu_for, failures)

    def name(self, atom):
        if isinstance(atom, Literal):
            atom = Literal(atom.value, _on_cpu(atom.type))
        return super().name(atom)

    def write_call(self, call):
        old = call.equation
        assert old.primitive.name != "check" or old.outputs[0].device != GPU or not old.outputs[0].type.numel
        params = {name: _on_cpu(value) for name, value in old.params.items()}
        super().write_call(
            Call(Equation(old.primitive, old.operands, old.outputs, params, old.origin), call.reads)
        )

    def constant(self, value):
        if getattr(value, "func", None) is torch.empty_strided:
            return super().constant(lambda: _garbage(value()))
        return super().constant(value)


def _garbage(tensor):
    """So that an element that no thread writes does not pass for the right one."""
    if tensor.nbytes < 1 << 26:
        tensor.untyped_storage().fill_(0x7F)
    return tensor


class EmulatedBackend(CudaBackend):
    def __init__(self, gpu):
        super().__init__(lambda device: gpu)
        self.failures.of(gpu)  # setting that up waits for the device once, which tests should not count

    def require(self):
        """It needs neither a GPU nor CuPy."""

    def plan(self, program, strides, results=None):
        return super().plan(as_if_on_gpu(program), strides, results)

    def driver(self, plan, compile_nested):
        return _Driver(plan, compile_nested, self.gpu_for, self.failures)


def emulate(monkeypatch, loaded):
    """Make "cuda" the backend for the rest of a test, with errors raised at once. Returns its device.

    Kernels are added to the dict `loaded`.
    """
    gpu = EmulatedGpu(loaded)
    monkeypatch.setitem(backends.BACKENDS, "cuda", EmulatedBackend(gpu))
    monkeypatch.setenv("FUNCTRACE_BACKEND", "cuda")
    monkeypatch.setenv("FUNCTRACE_CUDA_DEBUG", "1")
    ft.clear_caches()  # executables hold on to their device
    return gpu
