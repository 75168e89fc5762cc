"""Tracebacks without the frames of functrace and torch, so that they end at the user's line."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable
from types import TracebackType
from typing import ParamSpec, TypeVar

import torch

from functrace import torch_internals
from functrace.backends.driver import GENERATED_FILE
from functrace.ir.origin import is_library_file
from functrace.tracing.trace import state

P = ParamSpec("P")
T = TypeVar("T")

_SWITCH = "FUNCTRACE_FULL_TRACEBACKS"
_NOTE = f"(Frames of functrace and torch are hidden. {_SWITCH}=1 shows them.)"


def hide_library_frames(error: Exception) -> None:
    """Follow this with a bare `raise`, which unlike `raise error` does not add the caller's frame again."""
    if state.trace is not None or os.environ.get(_SWITCH, "") not in ("", "0"):
        return  # inside a trace, the outermost call sees to it
    entries, entry = [], error.__traceback__
    while entry is not None:
        file = entry.tb_frame.f_code.co_filename
        if file != GENERATED_FILE and not is_library_file(file):
            entries.append(entry)
        entry = entry.tb_next
    kept = None
    for entry in reversed(entries):
        kept = TracebackType(kept, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    error.with_traceback(kept)
    if _NOTE not in getattr(error, "__notes__", ()):
        with contextlib.suppress(AttributeError):  # the user's class may be frozen
            error.add_note(_NOTE)


def user_facing(function: Callable[P, T]) -> Callable[P, T]:
    """`function`, whose errors have only the user's frames, and which `torch.compile` does not enter."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if torch.compiler.is_dynamo_compiling() or torch_internals.dynamo_callback():
            return torch.compiler.disable(call)(*args, **kwargs)
        try:
            return function(*args, **kwargs)
        except Exception as error:
            hide_library_frames(error)
            raise

    return call
