"""Getting float stand-ins past torch's argument parser, to the lowerings that can take them."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any

from functrace import torch_internals
from functrace.tracing.floats import FloatTracer, concrete
from functrace.tracing.lowerings import accepts_float_tracers
from functrace.tracing.lowerings.registry import FOR_EACH
from functrace.tracing.trace import current_trace


class SmuggledFloats:
    """Carries float stand-ins through torch's C++ bindings as NaNs with a numbered payload."""

    _FIRST = 0x7FF8_F00D_0000_0000

    def __init__(self, in_lists: bool) -> None:
        self._in_lists = in_lists
        self._floats: dict[bytes, FloatTracer] = {}

    def hide(self, value: Any) -> Any:
        if type(value) in (list, tuple) and self._in_lists:
            return type(value)(map(self.hide, value))
        if type(value) is not FloatTracer:
            return concrete(value)
        bits = struct.pack("Q", self._FIRST + len(self._floats))
        self._floats[bits] = value
        return struct.unpack("d", bits)[0]

    def restore(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        def find(value: Any) -> Any:
            return self._floats.get(struct.pack("d", value), value) if type(value) is float else value

        return [find(arg) for arg in args], {key: find(value) for key, value in kwargs.items()}

    def __bool__(self) -> bool:
        return bool(self._floats)


def call_with_floats(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    trace = current_trace()
    smuggled = SmuggledFloats(in_lists=getattr(function, "__name__", "").startswith(FOR_EACH))
    # The rules of torch.func may compute with a number before any operator gets it.
    hides = accepts_float_tracers(function) and not torch_internals.inside_torch_func()
    convert = smuggled.hide if hides else concrete
    args, kwargs = [convert(arg) for arg in args], {key: convert(value) for key, value in kwargs.items()}
    trace.pending_floats = smuggled if hides else None
    try:
        return function(*args, **kwargs)
    finally:
        trace.pending_floats = None
