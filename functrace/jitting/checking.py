"""FUNCTRACE_CHECK_GUARDS=1: each call that could reuse a trace is traced again, and the two are compared."""

from __future__ import annotations

import copy
import dataclasses
import difflib
import os
import threading
import types
from typing import Any

import torch

from functrace.errors import FunctraceError
from functrace.ir import Effect
from functrace.ir.origin import located
from functrace.staging.staged import Staged
from functrace.state import attributes
from functrace.state.files import is_installed
from functrace.state.opening import open_escaped
from functrace.state.places import ATOMS, Contents, Place
from functrace.state.reach import Reach

_MOST_NAMES = 5
_MOST_PLACES = 5_000


def is_checking_guards() -> bool:
    return os.environ.get("FUNCTRACE_CHECK_GUARDS", "") not in ("", "0")


def _fingerprint(place: Place, value: Any) -> list[Any]:
    items = value if type(place) is Contents or type(value) is tuple else [value]
    return [repr(item) if type(item) in ATOMS else id(item) for item in items]


def _is_library(value: Any) -> bool:
    """A module, its globals, or a class."""
    if attributes.is_class(value):
        return is_installed(attributes.class_namespace(value))
    namespace = vars(value) if issubclass(type(value), types.ModuleType) else value
    return type(namespace) is dict and "__spec__" in namespace and is_installed(namespace)


class _Neighbourhood(Reach):
    """It only supplies names for a message. So it stops short of the libraries, through which all is connected."""

    def escape(self, value: Any) -> None:
        if len(self.places) < _MOST_PLACES and not _is_library(value):
            super().escape(value)


class Snapshot:
    """The state near a function, whether or not its code names it. It keeps none of the values alive."""

    def __init__(self, near: Reach) -> None:
        reach = _Neighbourhood()
        reach.read_everything()
        for value, label in list(near.known.values()):
            reach.add(value, label)
        open_escaped(reach)
        places = {**reach.places, **{key: copy.copy(x) for key, x in near.places.items()}}
        self._places = [(place, _fingerprint(place, place.read())) for place in places.values()]
        for place in places.values():
            place.value = None
        reach.close()

    def changed(self) -> list[str]:
        return [place.label for place, then in self._places if _fingerprint(place, place.read()) != then]


def comparable(staged: Staged, captured: list[torch.Tensor], drop_stores: bool) -> Staged:
    count = staged.result_tree.child(0).num_leaves if drop_stores else None
    return dataclasses.replace(staged, captured=captured, result_leaves=staged.result_leaves[:count])


def may_have_read_other_draws(fresh: Staged) -> bool:
    """Than the guards did just before, since threads share the generator."""
    equations = (equation for guard in fresh.guards for equation in guard.equations)
    return threading.active_count() > 1 and any(Effect.RANDOM in x.effects for x in equations)


def missed_change(name: str, cached: Staged, fresh: Staged, suspects: list[str]) -> FunctraceError:
    found = (
        " or ".join(list(dict.fromkeys(suspects))[:_MOST_NAMES])
        or "something outside Python, such as a clock, a file or an extension module"
    )
    before, after = [repr(staged.program).splitlines() for staged in (cached, fresh)]
    lines = [line for line in difflib.unified_diff(before, after, n=0) if line[:2] in ("- ", "+ ")]
    message = f"jit would have reused a stale trace of `{name}`. Its guards missed a change to {found}."
    return FunctraceError(located(message, advice="\n".join(lines[:_MOST_NAMES])))
