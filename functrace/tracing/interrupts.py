"""Holding Ctrl-C back while functrace's or torch's own code runs in a trace.

That code switches torch's thread-local modes on and off many times for each operator. A KeyboardInterrupt
between a switch and its `try` would leave autograd off for the rest of the process.
"""

from __future__ import annotations

import _signal as signal  # type: ignore[import-not-found]  # `signal` adds 20 us of enum look-ups
import os
import threading
from types import FrameType
from typing import Any

from functrace.ir.origin import is_library_file

# "<string>" is where the methods of named tuples and dataclasses come from.
_PYTHONS_OWN = (os.path.dirname(os.__file__) + os.sep, "<frozen", "<string>")


def _is_in_library(frame: FrameType | None) -> bool:
    """Whether torch or functrace is running, or has called the part of Python that is."""
    while frame is not None:
        file = frame.f_code.co_filename
        if "-packages" in file or not file.startswith(_PYTHONS_OWN):
            return is_library_file(file)
        frame = frame.f_back
    return False


class Interrupts:
    """Around an outermost trace. Ctrl-C takes effect at the next operator, or at once if it is pressed again."""

    def __init__(self) -> None:
        self.pending = False
        self._handler: Any = None
        self._is_open = False

    def __enter__(self) -> Interrupts:
        if threading.current_thread() is threading.main_thread():
            self._handler = signal.getsignal(signal.SIGINT)
            if callable(self._handler):
                self._is_open = True
                signal.signal(signal.SIGINT, self._receive)
        return self

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if self._is_open and not self.pending and _is_in_library(frame):
            self.pending = True
        else:
            self.deliver(frame)

    def deliver(self, frame: FrameType | None = None) -> None:
        self.pending = False
        self._handler(signal.SIGINT, frame)

    def __exit__(self, *_: object) -> None:
        if self._is_open:
            installed = signal.signal(signal.SIGINT, self._handler)
            if installed != self._receive:  # the function has set a handler of its own
                signal.signal(signal.SIGINT, installed)
            self._is_open = False
            if self.pending:
                self.deliver()


class Uninterrupted(Interrupts):
    """Around changes that must all be made, or none. Ctrl-C takes effect after them, however often it is pressed."""

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if self._is_open:
            self.pending = True
        else:
            self.deliver(frame)
