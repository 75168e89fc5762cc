"""A status line for a long compile, where somebody is watching: on a terminal, or in a notebook."""

from __future__ import annotations

import shutil
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from functrace.ir.notebook import shell
from functrace.ir.wording import quantity

_DELAY_SECONDS = 2.0
_REFRESH_SECONDS = 0.5
_HANDOVER_SECONDS = 0.5

# Replaces what it last showed with this text. An empty one leaves nothing behind.
Show = Callable[[str], None]


def _on_terminal(stream: Any) -> Show:
    width = 0

    def show(text: str) -> None:
        nonlocal width
        text = text[: shutil.get_terminal_size().columns - 1]  # a line that wraps cannot be overwritten
        stream.write(f"\r{text:<{width}}" + "\r" * (not text))
        stream.flush()
        width = len(text)

    return show


def _in_notebook() -> Show:
    handle: Any = None

    def show(text: str) -> None:
        nonlocal handle
        if handle is None:
            handle = sys.modules["IPython.display"].display({"text/plain": text}, raw=True, display_id=True)
        else:
            handle.update({"text/plain": text}, raw=True)

    return show


def _audience() -> Show | None:
    if hasattr(shell(), "kernel"):
        return _in_notebook()
    with suppress(AttributeError, ValueError):  # there is no stream, or it is closed
        if sys.stderr.isatty():
            return _on_terminal(sys.stderr)
    return None


class _State(threading.local):
    # What the compile on this thread is doing, the innermost part last.
    activities: list[str] | None = None
    # When the last trace began and ended. The compile that follows it goes on with its clock.
    traced: tuple[float, float] | None = None


_state = _State()


def _is_in_debugger(thread: int) -> bool:
    """A breakpoint in a function that is being traced must have the terminal to itself."""
    stack = traceback.walk_stack(sys._current_frames()[thread])
    return any(frame.f_globals.get("__name__") == "bdb" for frame, _ in stack)


def _report(
    show: Show, name: str, activities: list[str], start: float, thread: int, done: threading.Event
) -> None:
    pause, is_shown = start + _DELAY_SECONDS - time.monotonic(), False
    with suppress(OSError, ValueError):  # the terminal has gone
        while not done.wait(pause) and not _is_in_debugger(thread):
            detail = "".join(f" ({activity})" for activity in activities[-1:])
            show(f"functrace: compiling {name} for {time.monotonic() - start:.0f} s{detail}")
            pause, is_shown = _REFRESH_SECONDS, True
        if is_shown:
            show("")


@contextmanager
def compiling(name: str) -> Iterator[None]:
    """If this takes long, show what it is doing. One inside another counts as part of that."""
    show = _audience() if _state.activities is None else None
    if show is None:
        yield
        return
    start, done = time.monotonic(), threading.Event()
    if _state.traced and start - _state.traced[1] < _HANDOVER_SECONDS:
        start = _state.traced[0]
    _state.activities, _state.traced = [], None
    arguments = show, name, _state.activities, start, threading.get_ident(), done
    reporter = threading.Thread(target=_report, args=arguments, daemon=True)
    try:
        reporter.start()
        yield
    finally:
        _state.activities = None
        done.set()
        if reporter.is_alive():
            reporter.join()


@contextmanager
def doing(verb: str, count: int | None = None, noun: str = "") -> Iterator[None]:
    activities = [] if _state.activities is None else _state.activities
    activities.append(verb if count is None else f"{verb} {quantity(count, noun)}")
    try:
        yield
    finally:
        activities.pop()


@contextmanager
def tracing(name: str) -> Iterator[None]:
    start, _state.traced = time.monotonic(), None
    with compiling(name), doing("tracing"):
        yield
    _state.traced = start, time.monotonic()
