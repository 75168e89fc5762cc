"""Noticing code that may ask for a number's exact type, which is the one thing that a stand-in cannot imitate."""

from __future__ import annotations

import types
from typing import Any

from functrace.ir.sizes import Size
from functrace.state import attributes
from functrace.state.bytecode import Path, Scope, Summary, TypeTest, Variable
from functrace.state.files import Kind, kind_of, standard_module
from functrace.state.places import MISSING
from functrace.tracing.counts import STAND_INS

_NUMBERS = (int, float, Size, *STAND_INS)


def peek_at_start(frame: types.FrameType, summary: Summary, path: Path) -> Any:
    """What `path` gives throughout this frame, as far as can be told at its start. Otherwise MISSING."""
    root = path.root
    if root is None or any(type(key) is Variable for _, key in path.steps):
        return MISSING
    if root.scope is Scope.GLOBAL:
        value = frame.f_globals.get(root.name, frame.f_builtins.get(root.name, MISSING))
    else:
        value = frame.f_locals.get(root.name, MISSING) if root.name in summary.constant_locals else MISSING
    return attributes.peek(value, path.steps)


class TypeTests:
    def __init__(self) -> None:
        self.place: str | None = None  # the first function that may have made one
        self.is_sure = False  # whether one is known to be about a stand-in

    def on_start(self, frame: types.FrameType, summary: Summary) -> None:
        code = frame.f_code
        if code.co_name == "iterencode" and standard_module(code.co_filename) == "json":  # it tests in C
            self.place = self.place or "json"
        for test in summary.type_tests:
            if self._may_be_of_a_number(frame, summary, test):
                self.place = self.place or f"`{code.co_qualname}`"

    def _may_be_of_a_number(self, frame: types.FrameType, summary: Summary, test: TypeTest) -> bool:
        subject, other = (peek_at_start(frame, summary, path) for path in test)
        if subject is not MISSING and type(subject) not in _NUMBERS:
            return False
        if attributes.is_class(other) and other is not int and other is not float:
            return False
        code = frame.f_code
        names_numbers = not {"int", "float"}.isdisjoint(code.co_names)
        kind = kind_of(code.co_filename)
        # Libraries take the types of all sorts of values, to look up containers. torch's know of symbolic sizes.
        if kind is Kind.FOUNDATION or (kind is Kind.INSTALLED and not names_numbers):
            return False
        self.is_sure |= type(subject) in (Size, *STAND_INS) or other is int or other is float
        return True
