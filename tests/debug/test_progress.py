import bdb
import io
import sys
import threading
import types

import pytest
import torch

import functrace as ft
from functrace.backends import progress
from functrace.backends.cpu import driver


class Stream(io.StringIO):
    def __init__(self, is_terminal):
        super().__init__()
        self.isatty = lambda: is_terminal


def wait_until(condition):
    for _ in range(3000):
        if condition() or threading.Event().wait(0.01):
            break


def slow_compile(monkeypatch, has_shown, error=None):
    """Compiles with no delay before the status, and a C compiler that lasts until that has been shown."""
    load_kernels = driver.load_kernels

    def slowly(*args):
        wait_until(has_shown)
        if error:
            raise error
        return load_kernels(*args)

    def model(x):
        return x.sin()

    monkeypatch.setattr(progress, "_DELAY_SECONDS", 0)
    monkeypatch.setattr(progress, "_REFRESH_SECONDS", 0.001)
    monkeypatch.setattr(driver, "load_kernels", slowly)
    ft.clear_caches()
    ft.jit(model, backend="cpu")(torch.ones(3))


STATUS = " s (building 1 kernel)"


@pytest.mark.parametrize("error", [None, KeyboardInterrupt()])
def test_a_terminal_shows_a_line_and_is_left_as_it_was(monkeypatch, error):
    terminal, threads = Stream(True), threading.active_count()
    monkeypatch.setattr(sys, "stderr", terminal)
    try:
        slow_compile(monkeypatch, lambda: STATUS in terminal.getvalue(), error)
    except KeyboardInterrupt as caught:
        assert caught is error
    *_, last, blank, end = terminal.getvalue().split("\r")
    assert STATUS in terminal.getvalue() and "\n" not in terminal.getvalue()
    assert last.startswith("functrace: compiling model for ")
    assert blank == " " * len(last.rstrip()) and not end
    assert threading.active_count() == threads


def test_a_notebook_gets_outputs_that_are_updated_and_end_empty(monkeypatch):
    shown, handles = [], []

    def display(bundle, **_):
        handles.append(types.SimpleNamespace(update=lambda bundle, **_: shown.append(bundle["text/plain"])))
        return handles[-1]

    monkeypatch.setattr(progress, "shell", lambda: types.SimpleNamespace(kernel=None))
    monkeypatch.setitem(sys.modules, "IPython.display", types.SimpleNamespace(display=display))
    slow_compile(monkeypatch, lambda: any(STATUS in text for text in shown))
    assert (
        any(STATUS in text for text in shown) and shown[-1] == "" and len(handles) <= 2
    )  # tracing, compiling


def test_a_pipe_gets_nothing_and_no_thread_starts(monkeypatch):
    pipe, counts = Stream(False), [threading.active_count()]
    monkeypatch.setattr(sys, "stderr", pipe)
    slow_compile(monkeypatch, lambda: not counts.append(threading.active_count()))
    assert pipe.getvalue() == "" and counts == counts[:1] * 2


def test_nothing_shows_before_the_delay(monkeypatch):
    terminal = Stream(True)
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 3600)
    ft.clear_caches()
    ft.jit(torch.sin, backend="torch")(torch.ones(3))
    assert terminal.getvalue() == ""


def test_a_long_trace_shows_too_until_a_debugger_stops_in_it(monkeypatch):
    terminal, threads = Stream(True), threading.active_count()

    class Debugger(bdb.Bdb):
        def user_line(self, frame):
            wait_until(lambda: threading.active_count() == threads)
            self.saw = terminal.getvalue()
            self.set_continue()

    def model(x):
        wait_until(lambda: "(tracing)" in terminal.getvalue())
        debugger.set_trace()
        return x

    debugger = Debugger()
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 0)
    monkeypatch.setattr(progress, "_REFRESH_SECONDS", 0.001)
    ft.jit(model, backend="torch")(torch.ones(3))
    assert "(tracing)" in debugger.saw and debugger.saw.endswith(" \r")
