"""A status line for a long compile, where somebody is watching: on a terminal, or in a notebook."""

from __future__ import annotations

import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from functrace.ir.notebook import shell

_DELAY_SECONDS = 2.0
_REFRESH_SECONDS = 0.5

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


_state = _State()


def _report(show: Show, name: str, activities: list[str], done: threading.Event) -> None:
    start = time.monotonic()
    if done.wait(_DELAY_SECONDS):
        return
    with suppress(OSError, ValueError):  # the terminal has gone
        while True:
            show(
                ", ".join(
                    [f"functrace: compiling {name}", *activities[-1:], f"{time.monotonic() - start:.0f} s"]
                )
            )
            if done.wait(_REFRESH_SECONDS):
                break
        show("")


@contextmanager
def compiling(name: str) -> Iterator[None]:
    """If this takes long, show what it is doing. One inside another counts as part of that."""
    show = _audience() if _state.activities is None else None
    if show is None:
        yield
        return
    done = threading.Event()
    _state.activities = []
    reporter = threading.Thread(target=_report, args=(show, name, _state.activities, done), daemon=True)
    try:
        reporter.start()
        yield
    finally:
        _state.activities = None
        done.set()
        if reporter.is_alive():
            reporter.join()


@contextmanager
def doing(activity: str) -> Iterator[None]:
    activities = [] if _state.activities is None else _state.activities
    activities.append(activity)
    try:
        yield
    finally:
        activities.pop()
