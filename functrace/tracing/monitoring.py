"""Hearing of each Python frame that starts on this thread, beside any profiler or debugger."""

from __future__ import annotations

import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any, ParamSpec, Protocol, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


class Listener(Protocol):
    def on_start(self, frame: FrameType) -> bool:
        """A frame outside functrace starts or resumes. Returns whether `on_call` is wanted for it."""

    def on_call(self, frame: FrameType, offset: int) -> None:
        """The instruction at `offset` may be about to call a builtin."""

    def on_gap(self) -> None:
        """Some frames could not be reported."""

    def on_setting(self, label: str, getter: Callable[[], Any]) -> None:
        """A lowering depends on a global setting of torch's."""

    def on_object(self, value: object, label: str) -> None:
        """functrace's own code uses an object from before the trace, on the function's behalf."""


class _State(threading.local):
    listeners: tuple[Listener, ...] = ()


_state = _State()


def _start(frame: FrameType) -> bool:
    return any([listener.on_start(frame) for listener in _state.listeners])  # noqa: C419 (each must hear)


def _call(frame: FrameType, offset: int) -> None:
    for listener in _state.listeners:
        listener.on_call(frame, offset)


def note_setting(label: str, getter: Callable[[], Any]) -> None:
    for listener in _state.listeners:
        listener.on_setting(label, getter)


def note_object(value: object, label: str) -> None:
    for listener in _state.listeners:
        listener.on_object(value, label)


def _gap() -> None:
    for listener in _state.listeners:
        listener.on_gap()


if sys.version_info >= (3, 12):

    class _Tool:
        """Our turn at `sys.monitoring`, which lasts while any thread listens."""

        def __init__(self) -> None:
            self._lock = threading.Lock()
            self._users = 0
            self._id: int | None = None
            self._watched: list[CodeType] = []

        def _on_start(self, code: CodeType, _: int) -> Any:
            if code.co_filename.startswith(PACKAGE):
                return sys.monitoring.DISABLE
            wants_calls = _state.listeners and _start(sys._getframe(1))
            if wants_calls and self._id and not sys.monitoring.get_local_events(self._id, code):
                self._watched.append(code)
                sys.monitoring.set_local_events(self._id, code, sys.monitoring.events.CALL)
            return None

        def _open(self) -> None:
            monitoring, events = sys.monitoring, sys.monitoring.events
            # The other ids are set aside for debuggers, coverage, profilers and optimizers.
            self._id = next((number for number in (4, 3) if monitoring.get_tool(number) is None), None)
            if self._id:
                monitoring.use_tool_id(self._id, "functrace")
                monitoring.register_callback(self._id, events.PY_START, self._on_start)
                monitoring.register_callback(self._id, events.PY_RESUME, self._on_start)
                monitoring.register_callback(
                    self._id, events.CALL, lambda _, offset, *__: _call(sys._getframe(1), offset)
                )
                monitoring.set_events(self._id, events.PY_START | events.PY_RESUME)

        def _close(self, number: int) -> None:
            sys.monitoring.set_events(number, 0)
            while self._watched:
                sys.monitoring.set_local_events(number, self._watched.pop(), 0)
            sys.monitoring.free_tool_id(number)

        def __enter__(self) -> None:
            with self._lock:
                if not self._users:
                    self._open()
                self._users += 1
            if not self._id:
                _gap()

        def __exit__(self, *_: object) -> None:
            with self._lock:
                self._users -= 1
                if self._id and not self._users:
                    self._close(self._id)

    _TOOL = _Tool()

    def _hooked() -> _Tool:
        return _TOOL

    def unobserved(function: Callable[P, T]) -> Callable[P, T]:
        return function

else:
    _BY_NAME = frozenset(map(id, (getattr, hasattr, setattr, delattr)))

    def _profile(frame: FrameType, event: str, callee: Any) -> None:
        if event == "call":
            if not frame.f_code.co_filename.startswith(PACKAGE):
                _start(frame)
        elif event == "c_call" and id(callee) in _BY_NAME:
            _call(frame, frame.f_lasti)

    def _trace(frame: FrameType, event: str, _: Any) -> Any:
        if event == "opcode":
            _call(frame, frame.f_lasti)
        elif event == "call":
            if frame.f_code.co_filename.startswith(PACKAGE) or not _start(frame):
                return None
            frame.f_trace_opcodes = True
        return _trace

    @contextmanager
    def _hooked() -> Iterator[None]:
        """A thread has one hook for profilers and one for debuggers. This takes whichever is free."""
        slots: list[Any] = [(sys.getprofile, sys.setprofile, _profile), (sys.gettrace, sys.settrace, _trace)]
        get, install, hook = next((slot for slot in slots if slot[0]() in (None, slot[2])), slots[0])
        before = get()
        if before is None:
            install(hook)
        try:
            yield
        finally:
            if get() is not hook:
                _gap()
            elif before is None:
                install(None)

    def unobserved(function: Callable[P, T]) -> Callable[P, T]:
        """For busy code of functrace's that calls none of the user's, and that a profile hook would slow down."""

        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> T:
            if sys.getprofile() is not _profile:
                return function(*args, **kwargs)
            sys.setprofile(None)
            try:
                return function(*args, **kwargs)
            finally:
                sys.setprofile(_profile)

        return call


def listeners() -> Sequence[Listener]:
    """This thread's, for another thread that does part of its trace."""
    return _state.listeners


@contextmanager
def unrecorded() -> Iterator[None]:
    outer, _state.listeners = _state.listeners, ()
    try:
        yield
    finally:
        _state.listeners = outer


@contextmanager
def listening(*added: Listener) -> Iterator[None]:
    outer = _state.listeners
    _state.listeners += added
    try:
        with _hooked():
            yield
    finally:
        _state.listeners = outer
