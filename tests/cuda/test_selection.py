"""When the cuda backend is chosen, and what it hands to CuPy."""

import json
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch

import functrace as ft
from functrace import backends
from functrace.backends import selection
from functrace.backends.cuda import nvrtc
from functrace.errors import BackendError
from tests.cuda.compiling import needs_nvrtc


def python(*arguments):
    done = subprocess.run(
        [sys.executable, *arguments], cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def on_gpu(f, *args):
    return ft.make_ir(f)(*[ft.TensorType(x.shape, x.dtype, "cuda") for x in args])


def test_it_is_the_default_for_cuda_tensors(gpu):
    small, large = (on_gpu(torch.sin, torch.empty(size)) for size in (4, 1 << 22))
    checked = on_gpu(lambda x, index: x[index], torch.empty(4), torch.tensor([0]))
    assert [backends.choose(program, "auto") for program in (small, large, checked)] == [
        "torch",
        "cuda",
        "cuda",
    ]
    assert backends.choose(small, backends.KERNELS) == "cuda"


def test_without_cupy_auto_warns_once_and_naming_the_backend_raises(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setattr(nvrtc, "_imported", nvrtc._imported.__wrapped__)
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    selection._warn_once.cache_clear()
    command, program = "pip install cupy-cuda12x", on_gpu(torch.sin, torch.ones(4))
    with pytest.warns(RuntimeWarning, match=command):
        assert backends.choose(program, backends.KERNELS) == "torch"
    with warnings.catch_warnings(action="error"):
        assert backends.choose(program, backends.KERNELS) == "torch"
    with pytest.raises(BackendError, match=command):
        ft.jit(torch.sin, backend="cuda")(torch.ones(4))


@needs_nvrtc
def test_naming_the_backend_raises_without_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(BackendError, match="needs a GPU"):
        ft.jit(torch.cos, backend="cuda")(torch.ones(4))


def test_cupy_is_not_imported_to_run_on_the_cpu_or_to_explain():
    script = """import sys, torch, functrace as ft
ft.jit(torch.sin)(torch.ones(4))
print(ft.explain(torch.sin, torch.ones(4), backend="cuda").kernels[0].source, "cupy" in sys.modules)"""
    output = python("-c", script)
    assert "__global__" in output and output.split()[-1] == "False"


@needs_nvrtc
def test_cupy_launches_on_the_tensors_device_and_torchs_stream_with_arguments_of_the_right_types():
    seen = json.loads(python("-m", "tests.cuda.cupy_launch"))
    arguments = [seen["address"], 1.5, torch.tensor(0.1).item(), 1, -(2**40)]
    launches = [["launch", 1, [70000, 1, 1, 128, 1, 1, 0], stream, arguments] for stream in (0, 2**40 + 8)]
    assert seen["events"] == [["load", 1, "ELF"], *launches]
    assert seen["device"] == 0


@needs_nvrtc
def test_the_benchmark_of_calls_runs_on_its_stubs():
    table = python("-m", "benchmarks.calls", "--processes=1", "--rounds=1")
    assert "a launch" in table and table.count("with .backward()") == 2
