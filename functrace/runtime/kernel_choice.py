"""The backend for a transform outside `jit`: kernels only for the programs that come back."""

from __future__ import annotations

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from functrace import backends
from functrace.compiler.budget import has_budget
from functrace.ir import Program
from functrace.ir.origin import Location
from functrace.runtime.executables import derived
from functrace.runtime.floor import Debt, Floor

_MAX_SITES = 256
_MAX_PROGRAMS = 64  # with kernels, for one site


class _State(threading.local):
    is_in_plain_call = False


_state = _State()


@contextmanager
def in_place_of_jit() -> Iterator[None]:
    """A jitted function is running plainly. A budget that its kernels met may be too small for torch ops."""
    before, _state.is_in_plain_call = _state.is_in_plain_call, True
    try:
        yield
    finally:
        _state.is_in_plain_call = before


class _Site:
    """The programs that one function has given, by their hashes."""

    def __init__(self) -> None:
        self._floor = Floor(_MAX_PROGRAMS, 1)
        self._compiled: dict[int, Debt] = {}  # the last to be used last

    def admits(self, program: int) -> bool:
        floor, compiled = self._floor, self._compiled
        if debt := compiled.pop(program, None):
            floor.note_hit(program, debt)
            floor.repay(debt)
        elif not floor.admits(program, has_room=len(compiled) < _MAX_PROGRAMS):
            return False
        compiled[program] = debt or floor.spend()
        for oldest in list(compiled)[:-_MAX_PROGRAMS]:
            compiled.pop(oldest, None)
        return True


@functools.lru_cache(maxsize=_MAX_SITES)
def site_of(name: str, start: Location | None) -> _Site:
    """A transform is often made anew for each call, so a function is known by its name and its first line."""
    return _Site()


def _survey(program: Program) -> tuple[str, bool]:
    return backends.choose(program, "auto"), has_budget(program)


def backend_for(program: Program, name: str = "auto") -> str:
    """`name`, or what "auto" stands for. Ask once for each call of `program`."""
    name = backends.requested(name)
    if name != "auto":
        return name
    chosen, is_budgeted = derived(_survey, program)
    if is_budgeted:
        return backends.choose(program, backends.KERNELS) if _state.is_in_plain_call else chosen
    if chosen == "torch":
        return chosen
    site = site_of(program.name, program.equations[0].origin.location)
    return chosen if site.admits(hash(program)) else "torch"
