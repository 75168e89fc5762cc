"""Running two copies of a world, one in eager and one with `jit`."""

import collections
import functools
import importlib
import random

import numpy as np
import torch

import functrace as ft
from fuzz import eager
from fuzz.rounding import Mismatch, Outcome

_MODULES = """argparse array collections contextlib dataclasses functools itertools operator random threading
types weakref"""


def _tagged(holder, **attributes):
    for name, value in attributes.items():
        setattr(holder, name, value)
    return holder


def _with_buffer(tensor):
    module = torch.nn.Module()
    module.register_buffer("buffer", tensor)
    return module


def _entered(context):
    with context as value:
        return value


def _plain(value):
    """A copy that compares by value and by type. The arithmetic is correctly rounded, so bits must agree."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return type(value).__name__, str(value.dtype), value.tolist()
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | collections.deque):
        return list(map(_plain, value))
    return sorted(value) if isinstance(value, set) else value


def _history(source, control, jit):
    """For each call, its result and the state after it."""
    alive = []
    names = eager.namespace(control) | {name: importlib.import_module(name) for name in _MODULES.split()}
    names |= {"__name__": "program", "np": np, "nn": torch.nn, "jit": jit}
    names |= {"tagged": _tagged, "with_buffer": _with_buffer, "entered": _entered}
    names["vjp"] = ft.vjp if control else lambda f, x: [f(x)]
    names["kept"] = lambda x: alive.append(x) or x
    exec(compile(source, "<program>", "exec"), names)
    random.seed(0)
    np.random.seed(0)
    return (repr(_plain(observed)) for observed in names["world"]())


class State:
    """Each call of `jit(f)` gives eager's result, and leaves eager's state."""

    def __init__(self, trial, backend):
        self.trial, self.backend = trial, backend

    def outcome(self):
        expected = list(_history(self.trial.source, None, lambda f: f))
        actual = _history(self.trial.source, ft, functools.partial(ft.jit, backend=self.backend))
        try:
            for call, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
                if got != wanted:
                    raise Mismatch(f"the result and the state after call {call} are\n{got}, not\n{wanted}")
        except ft.errors.FunctraceError:
            if not self.trial.option:
                raise
            return Outcome("refuses a loop or a branch that changes state")
        return Outcome("exact", 2 * len(expected))
