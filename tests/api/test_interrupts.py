"""Ctrl-C or an exception at any point leaves torch and functrace working."""

import gc
import itertools
import os
import signal
import sys
import threading

import pytest
import torch
import torch.nn.functional as F

import functrace as ft
from functrace.backends.cpu import native
from tests.support.eager import assert_same

X = torch.linspace(0, 1, 8).view(2, 4)
pytestmark = pytest.mark.skipif(
    threading.current_thread() is not threading.main_thread(), reason="only the main thread gets signals"
)


def torch_state():
    keys = torch._C._dispatch_tls_local_exclude_set(), torch._C._dispatch_tls_local_include_set()
    modes = torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()
    switches = torch.is_grad_enabled(), torch.is_autocast_cache_enabled(), gc.isenabled()
    patched = torch.compiler.is_compiling, dict(vars(torch.autograd.Function.__base__))
    return str(keys), modes, switches, patched, signal.getsignal(signal.SIGINT)


@pytest.fixture(autouse=True)
def _both_still_work():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    before = torch_state()
    yield
    assert torch_state() == before
    signal.signal(signal.SIGINT, previous)
    x = X.clone().requires_grad_()
    x.sin().sum().backward()
    assert_same([x.grad, ft.jit(ft.grad(lambda x: x.sin().sum()))(X)], [X.cos()] * 2)


def loss(x):
    y = F.normalize(x)
    return ft.vmap(torch.sin)(y.flatten() if y.sum() > 0 else y).sum()


def test_ctrl_c_at_any_point_of_a_trace():
    f = ft.grad(loss)
    expected, before = f(X), torch_state()

    def press(frame, event, _):
        """Python runs a signal's handler as a function starts, and as a call returns."""
        if event in ("call", "c_return") and next(countdown) == 0:
            signal.getsignal(signal.SIGINT)(signal.SIGINT, frame)

    for moment in itertools.count(0, 31):
        countdown = itertools.count(moment, -1)
        try:
            sys.setprofile(press)
            f(X)
        except KeyboardInterrupt:
            assert torch_state() == before
        else:
            break
        finally:
            sys.setprofile(None)
    assert moment > 1000 and next(countdown) >= 0, "a Ctrl-C was lost"
    assert_same(f(X), expected)


def test_ctrl_c_in_the_function_s_own_code_is_immediate():
    reached = []

    def f(x):
        signal.raise_signal(signal.SIGINT)
        reached.append(x)

    with pytest.raises(KeyboardInterrupt):
        ft.jit(f)(X)
    assert not reached


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt, MemoryError])
@pytest.mark.parametrize("stage", ["trace", "compile"])
def test_a_failed_first_call_is_not_remembered(stage, error, monkeypatch):
    def fail(*_):
        raise error

    def g(x):
        with torch.no_grad(), torch.autocast("cpu"):
            return ft.scan(lambda total, row: (total + activation(row), None), x[0], x)[0]

    ft.clear_caches()
    f, activation = ft.jit(g, backend="torch"), fail if stage == "trace" else torch.sin
    with monkeypatch.context() as patch, pytest.raises(error):
        patch.setattr("functrace.backends.interface.plan_within_budgets", fail)
        f(X)
    activation = torch.sin
    assert_same(f(X), X[0] + X.sin().sum(0))


def test_ctrl_c_stops_the_compiler_and_leaves_no_files(tmp_path, monkeypatch):
    pressed, script, cache = tmp_path / "pid", tmp_path / "cc", tmp_path / "cache"
    first_time = f"echo $$ > '{pressed}'; sleep 0.2; kill -INT {os.getpid()}; exec sleep 60"
    script.write_text(f"#!/bin/sh\nif [ ! -e '{pressed}' ]; then {first_time}; fi\nexec cc \"$@\"\n")
    script.chmod(0o755)
    f = ft.jit(lambda x: x.cos() - x, backend="cpu")
    with monkeypatch.context() as patch:
        patch.setenv("CC", str(script))
        patch.setenv("FUNCTRACE_CACHE_DIR", str(cache))
        with pytest.raises(KeyboardInterrupt):
            f(X)
        with pytest.raises(ProcessLookupError):
            os.kill(int(pressed.read_text()), 0)
        assert not os.listdir(cache)
        assert_same(f(X), X.cos() - X)


def counting(length):
    return lambda x: ft.scan(lambda c, _: (c + 1, None), x, length=length)[0]


LOOPS = {
    "native scan": (counting(10**10), "call"),
    "native scan in a scan": (
        lambda x: ft.scan(lambda c, _: (counting(10**5)(c), None), x, length=10**5)[0],
        "call",
    ),
    "native while_loop": (lambda x: ft.while_loop(lambda c: c.sum() > -1, lambda c: c.sin(), x), "call"),
    "a call of torch's": (lambda x: ft.while_loop(lambda c: c.sum() > -1, lambda c: c.sort()[0], x), "run"),
}


@pytest.mark.parametrize("name", LOOPS)
def test_ctrl_c_stops_a_long_loop_and_nothing_is_written(name):
    loop, running = LOOPS[name]

    def press(number, frame):
        if frame.f_code.co_name == running and frame.f_code.co_filename.startswith((native.__file__, "<")):
            raise KeyboardInterrupt

    x, previous = X.clone(), signal.signal(signal.SIGVTALRM, press)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.01, 0.01)
        with pytest.raises(KeyboardInterrupt):
            ft.jit(lambda x: x.copy_(loop(x)), backend="cpu")(x)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)
    assert_same([x, ft.jit(counting(5), backend="cpu")(x)], [X, X + 5])
