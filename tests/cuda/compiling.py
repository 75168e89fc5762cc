"""Compiling kernels with NVRTC, which needs no GPU."""

import platform
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from functrace import backends
from functrace.backends.cpu.backend import CpuBackend
from functrace.backends.cuda import nvrtc
from functrace.backends.cuda.driver import stages_of
from functrace.backends.cuda.layout import Properties
from functrace.backends.cuda.source import joined_source
from functrace.compiler.kernel_builder import Launch
from functrace.ir.strides import contiguous_strides
from tests.cuda.placement import as_if_on_gpu

# Where pyproject.toml installs CuPy and NVRTC. There, their absence is a failure.
HAS_WHEELS = sys.platform == "linux" and platform.machine() in ("x86_64", "aarch64")
needs_nvrtc = pytest.mark.skipif(not HAS_WHEELS, reason="CuPy and NVRTC have no wheels for this platform")
_BATCH = 50
_SAMPLE = 20


def kernels_of(program, strides, results=None):
    """By name, the CUDA functions that a program on CPU tensors would have on a GPU."""
    kernels = {}
    for step in backends.plan_for(as_if_on_gpu(program), strides, "cuda", results).steps:
        if isinstance(step, Launch):
            kernels.update({kernel.name: kernel for kernel in stages_of(step, Properties()).kernels})
        else:
            for body in step.equation.subprograms:
                kernels.update(kernels_of(body, [contiguous_strides(var.shape) for var in body.inputs]))
    return kernels


def collect_kernels(monkeypatch, kernels):
    """For the rest of a test, each program that the cpu backend compiles adds its CUDA functions to `kernels`."""

    class Collecting(CpuBackend):
        def plan(self, program, strides, results=None, given=()):
            kernels.update(kernels_of(program, strides, results))
            return super().plan(program, strides, results, given)

    monkeypatch.setitem(backends.BACKENDS, "cpu", Collecting())


def assert_all_compile(kernels):
    """All for sm_90, and a sample for sm_80. Many to a file, since starting NVRTC takes longer than most kernels."""

    def compile_batch(architecture, batch):
        log = nvrtc.compile_source(joined_source(batch), architecture).log
        assert all(kernel.name in log for kernel in batch)

    with ThreadPoolExecutor(2) as pool:
        jobs = [
            pool.submit(compile_batch, architecture, chosen[first : first + _BATCH])
            for architecture, chosen in ((90, kernels), (80, kernels[::_SAMPLE]))
            for first in range(0, len(chosen) * HAS_WHEELS, _BATCH)
        ]
    for job in jobs:
        job.result()
