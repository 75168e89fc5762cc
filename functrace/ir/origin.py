"""Where an equation came from: the user's line, and the remat regions around it."""

from __future__ import annotations

import functools
import linecache
import os
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import NamedTuple

import torch

from functrace.ir.notebook import cell_name
from functrace.ir.types import TensorType

_LIBRARY_FOLDERS = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
)


class Location(NamedTuple):
    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"{cell_name(self.file) or os.path.basename(self.file)}:{self.line}"

    def quote(self) -> str:
        """The line as error messages show it."""
        text = linecache.getline(self.file, self.line).strip()
        return f"  {self} in {self.function}" + (f":  {text}" if text else "")


class Value(NamedTuple):
    """What a `remat` policy is asked about: a result of `primitive`, and its names from `checkpoint_name`."""

    primitive: str
    type: TensorType
    names: frozenset[str]
    line: Location | None


Policy = Callable[[Value], bool]


def nothing_saveable(value: Value) -> bool:
    """Keep only the arguments."""
    return False


def everything_saveable(value: Value) -> bool:
    """Keep whatever would be kept without `remat`."""
    return True


class Region(NamedTuple):
    """One call of a `remat` function."""

    number: int
    policy: Policy = nothing_saveable
    budget: int | None = None
    # The bytes of the budget that a pullback or a grad_fn holds while this program runs.
    held: int = 0


class Origin(NamedTuple):
    location: Location | None = None
    regions: tuple[Region, ...] = ()
    # Set on the backward half of the outermost gradient, so the compiler can choose what crosses into it.
    backward: bool = False
    # Set on a copy of a forward equation, made so that its result need not be kept.
    recomputed: bool = False


@functools.lru_cache(maxsize=4096)
def is_library_file(file: str) -> bool:
    plumbing = file in (functools.__file__, threading.__file__) or file.endswith("contextlib.py")
    return plumbing or file.startswith(_LIBRARY_FOLDERS)


def user_location() -> Location | None:
    """The innermost line on the stack that belongs to neither torch nor functrace."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        if not is_library_file(code.co_filename):
            return Location(code.co_filename, frame.f_lineno, code.co_name)
        frame = frame.f_back
    return None


def located(message: str, location: Location | None = None, advice: str = "") -> str:
    """An error message followed by the user's line (by default the current one) and the way out."""
    location = location or user_location()
    return "\n".join(part for part in (message, location and location.quote(), advice) if part)
