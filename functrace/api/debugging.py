"""`debug.print` and `debug.nans`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from functrace.errors import UnsupportedError
from functrace.functions.printing import print_formatted
from functrace.ir.origin import located
from functrace.runtime.executables import watching_nans
from functrace.staging.tracebacks import user_facing
from functrace.tracing.trace import state


@contextmanager
def nans(enabled: bool = True) -> Iterator[None]:
    """A context in which a call whose results hold a NaN raises FloatingPointError at the line that made it.

    That covers forward and backward passes, and functions that are already compiled. Programs run as torch
    ops meanwhile, one at a time and outside any memory budget. The setting holds for all threads.
    """
    if not isinstance(enabled, bool):
        raise TypeError(located("debug.nans takes a bool.", advice="As a decorator, write @debug.nans()."))
    if state.trace is not None:
        message = "debug.nans watches programs run, and this function is only being traced."
        raise UnsupportedError(located(message, advice="Put it around the call of the outermost transform."))
    with watching_nans(enabled):
        yield


@user_facing
def print(format_string: str, /, *args: Any, **kwargs: Any) -> None:
    """Print `format_string.format(*args, **kwargs)` when the function runs, with the values of that run.

    The arguments are tensors, pytrees or anything else. Prints keep their order, and each happens once, also
    where `remat` computes its values again. Under `vmap`, batched values print a line for each example.
    """
    print_formatted(format_string, args, kwargs)
