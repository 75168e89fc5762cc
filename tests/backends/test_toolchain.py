"""Finding a compiler, and the disk cache."""

import os
import subprocess
import sys
import warnings

import pytest
import torch

import functrace as ft
from functrace import backends
from functrace.backends.cpu import toolchain
from tests.support.eager import assert_same

X = torch.linspace(-1, 1, 50)
SCRIPT = """
import torch, functrace as ft
print(ft.jit(ft.grad(lambda x: x.sin().sum()), backend="cpu")(torch.zeros(9)).sum())
"""


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    """Sets CC to a shell script with the given body, and gives it an empty cache."""

    def install(body):
        script = tmp_path / "my cc"
        script.write_text(f"#!/bin/sh\n{body}\n")
        script.chmod(0o755)
        monkeypatch.setenv("CC", f"'{script}'")
        monkeypatch.setenv("FUNCTRACE_CACHE_DIR", str(tmp_path / "the cache"))
        ft.clear_caches()

    yield install
    ft.clear_caches()


def run_script():
    assert (
        subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True).stdout
        == "tensor(9.)\n"
    )


@pytest.mark.parametrize("fault", ["missing", "failing", "hanging"])
def test_without_a_working_compiler_auto_warns_once_and_cpu_raises(fault, compiler, monkeypatch, tmp_path):
    compiler("sleep 60" if fault == "hanging" else "echo broken >&2; exit 1")
    monkeypatch.setattr(toolchain, "_TIMEOUT_SECONDS", 0.5)
    if fault == "missing":
        monkeypatch.setenv("CC", str(tmp_path / "nothing"))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_same([ft.jit(torch.sin)(X), ft.jit(torch.cos)(X)], [X.sin(), X.cos()])
    assert len(caught) == 1 and "torch ops" in str(caught[0].message)
    with pytest.raises(ft.errors.BackendError, match=r"(?i)compil"):
        ft.jit(torch.sin, backend="cpu")(X)


def test_a_warm_cache_runs_no_compiler_and_a_corrupt_entry_is_rebuilt(compiler, tmp_path):
    log = tmp_path / "log"
    compiler(f"echo >> '{log}'; exec cc \"$@\"")
    run_script()
    cold = log.stat().st_size
    run_script()
    assert log.stat().st_size == cold > 0
    assert (tmp_path / "the cache").stat().st_mode & 0o777 == 0o700
    for entry in (tmp_path / "the cache").iterdir():
        entry.write_bytes(entry.read_bytes()[:2000])
    run_script()
    assert log.stat().st_size == 2 * cold


def test_a_cache_that_others_can_write_to_is_not_used(tmp_path, monkeypatch):
    tmp_path.chmod(0o777)
    monkeypatch.setenv("FUNCTRACE_CACHE_DIR", str(tmp_path))
    with pytest.warns(RuntimeWarning, match="other users"):
        assert_same(ft.jit(lambda x: x.tan() * x, backend="cpu")(X), X.tan() * X)
    assert os.listdir(tmp_path) == []


def test_new_numbers_need_no_new_kernel(compiler, tmp_path):
    log = tmp_path / "log"
    compiler(f"echo >> '{log}'; exec cc \"$@\"")
    f = ft.jit(lambda x, rate, step, scale: x * rate + step / scale)
    f(X, 0.5, 1, torch.tensor(2.0))
    cold = log.stat().st_size
    assert_same(f(X, 0.25, 7, torch.tensor(4.0)), X * 0.25 + 1.75)
    assert log.stat().st_size == cold


def test_only_programs_that_repay_it_are_compiled_without_jit():
    def chosen(size, device="cpu"):
        return backends.choose(
            ft.make_ir(ft.grad(lambda x: x.sin().sum()))(torch.empty(size, device=device)), "auto"
        )

    assert (chosen(100), chosen(1 << 22), chosen(1 << 22, "meta")) == ("torch", "cpu", "torch")
    assert ft.explain(torch.sin, X).backend == "cpu"


def test_the_environment_overrides_auto_only(monkeypatch):
    monkeypatch.setenv("FUNCTRACE_BACKEND", "torch")
    assert ft.explain(torch.sin, X).backend == "torch"
    assert ft.explain(ft.jit(torch.sin, backend="cpu"), X).backend == "cpu"
    monkeypatch.setenv("FUNCTRACE_BACKEND", "tpu")
    with pytest.raises(ValueError, match="tpu"):
        ft.jit(torch.sin)(X)
