"""Guards on the Python state that a jitted function refers to.

The state is found by walking, without running any user code, from the function to its closure cells and
globals, and on through plain functions, containers, modules, and the attributes that their code names.
"""

from __future__ import annotations

import collections
import functools
import operator
import os
import sys
import sysconfig
import types
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from functrace.ir.origin import is_library_file

_MAX_OBJECTS = 20_000
_MAX_ITEMS = 4096  # longer containers are guarded by their length alone
_MISSING = object()
_VALUES = (bool, int, float, complex, str, bytes)
_MODULE_STATE = frozenset(
    {"training", "_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks"}
)
_ALWAYS_FOLLOWED = frozenset(
    {"forward", "backward", "setup_context", "__call__", "__wrapped__", "__getitem__", "__getattr__"}
)
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_LIBRARIES = sys.stdlib_module_names | {"torch", "functrace", "numpy", "optree"}
_NUMPY = os.path.dirname(np.__file__) + os.sep


def _is_users_file(file: str) -> bool:
    standard = file.startswith((_STANDARD_LIBRARY, "<frozen")) and "site-packages" not in file
    return not (standard or is_library_file(file) or file.startswith(_NUMPY))


def _is_users_class(cls: type) -> bool:
    return str(cls.__module__).partition(".")[0] not in _LIBRARIES


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> frozenset[str]:
    nested = (_names_in(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    texts = (constant for constant in code.co_consts if isinstance(constant, str))  # for getattr(x, "name")
    return frozenset(code.co_names).union(texts, *nested)


def _equivalent(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and type(a) in _VALUES and repr(a) == repr(b))


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


def _items(container: Any) -> list[Any]:
    if len(container) > _MAX_ITEMS:
        return [len(container)]
    return (
        [*dict.keys(container), *dict.values(container)] if isinstance(container, dict) else list(container)
    )


class References:
    """A snapshot of everything that `roots` refer to."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self._cells: list[types.CellType] = []
        self._entries: list[tuple[Any, str]] = []
        self._slots: list[tuple[Any, str]] = []
        self._containers: list[Any] = []
        _Walk(self).run(roots)
        self.accept_changes()

    def accept_changes(self) -> None:
        self._snapshot = self._read()

    def _read(self) -> list[Any]:
        values = [namespace.get(name, _MISSING) for namespace, name in self._entries]
        values += map(_contents, self._cells)
        for owner, name in self._slots:
            values.append(getattr(owner, name, _MISSING))
        for container in self._containers:
            values += _items(container)
            values.append(_MISSING)
        return values

    def unchanged(self) -> bool:
        now, then = self._read(), self._snapshot
        return len(now) == len(then) and (
            all(map(operator.is_, now, then)) or all(map(_equivalent, now, then))
        )


class _Walk:
    def __init__(self, references: References) -> None:
        self._references = references
        self._queue: collections.deque[Any] = collections.deque()
        self._seen: dict[int, Any] = {}
        self._guarded: set[tuple[int, str]] = set()
        self._names = set(_ALWAYS_FOLLOWED)
        self._namespaces: list[Any] = []

    def run(self, roots: Iterable[Any]) -> None:
        self._queue.extend(roots)
        while self._queue and len(self._seen) < _MAX_OBJECTS:
            while self._queue and len(self._seen) < _MAX_OBJECTS:
                value = self._queue.popleft()
                if id(value) not in self._seen and type(value) not in _VALUES:
                    self._seen[id(value)] = value
                    self._visit(value)
            # Code found later may name an attribute of an object found earlier.
            for namespace in self._namespaces:
                self._guard(namespace, self._names.intersection(namespace))

    def _guard(self, namespace: Any, names: Iterable[str]) -> None:
        for name in names:
            if (id(namespace), name) not in self._guarded:
                self._guarded.add((id(namespace), name))
                self._references._entries.append((namespace, name))
                self._queue.append(namespace[name])

    def _visit(self, value: Any) -> None:
        kind = type(value)
        if kind is types.FunctionType:
            self._visit_function(value)
        elif kind is types.MethodType:
            self._queue += (value.__func__, value.__self__)
        elif kind is functools.partial:
            self._queue += (value.func, value.args, value.keywords)
        elif kind in (staticmethod, classmethod, property):
            self._queue.append(value.fget if kind is property else value.__func__)
        elif issubclass(kind, types.ModuleType):
            if _is_users_file(vars(value).get("__file__") or ("<frozen" if value.__spec__ else "")):
                self._namespaces.append(vars(value))
        elif issubclass(kind, type):
            self._namespaces += map(vars, filter(_is_users_class, value.__mro__))
        elif not issubclass(kind, torch.Tensor | np.ndarray):
            self._visit_object(value)

    def _visit_function(self, function: types.FunctionType) -> None:
        self._queue.append(vars(function).get("__wrapped__"))
        if not _is_users_file(function.__code__.co_filename):
            return
        names = _names_in(function.__code__)
        self._names |= names
        self._guard(function.__globals__, names.intersection(function.__globals__))
        self._references._cells += function.__closure__ or ()
        self._queue += map(_contents, function.__closure__ or ())
        self._queue += (function.__defaults__, function.__kwdefaults__)

    def _visit_object(self, value: Any) -> None:
        kind = type(value)
        if issubclass(kind, dict | list | tuple | set | collections.deque):
            if not issubclass(kind, tuple):
                self._references._containers.append(value)
            self._queue += _items(value)
        self._queue.append(kind)
        for name in vars(kind).get("__slots__", ()) if _is_users_class(kind) else ():
            if isinstance(vars(kind).get(name), types.MemberDescriptorType):
                self._references._slots.append((value, name))
                self._queue.append(getattr(value, name, None))
        if kind.__dictoffset__ and kind.__module__ != "logging":
            attributes = object.__getattribute__(value, "__dict__")
            self._namespaces.append(attributes)
            if issubclass(kind, torch.nn.Module):
                settings = kind.__module__.startswith(
                    "torch."
                )  # such as Dropout.p, read by code we do not walk
                self._guard(
                    attributes, [n for n in attributes if n in _MODULE_STATE or (settings and n[0] != "_")]
                )
