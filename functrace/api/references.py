"""Guards on the Python state that a jitted function refers to.

The state is found by walking, without running any user code, from the function to its closure cells and
globals, and on through plain functions, containers, modules, and the attributes that their code names.
"""

from __future__ import annotations

import collections
import functools
import itertools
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
from functrace.tracing.floats import FloatTracer
from functrace.tracing.torch_internals import MODULE_STATE, global_module_hooks
from functrace.tracing.tracer import Tracer

_MAX_OBJECTS = 20_000
_MAX_ITEMS = 4096  # longer containers are guarded by their length alone
_MISSING = object()
_VALUES = (bool, int, float, complex, str, bytes)
_TRACED = frozenset({Tracer, FloatTracer})
_GLOBAL_HOOKS = global_module_hooks()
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
    return (
        [*dict.keys(container), *dict.values(container)] if isinstance(container, dict) else list(container)
    )


class References:
    """A snapshot of everything that `roots` refer to.

    A model has thousands of these values, so each kind is read by a loop that runs in C.
    """

    def __init__(self, roots: Iterable[Any]) -> None:
        self._cells: list[types.CellType] = []
        self._namespaces: list[Any] = []
        self._names: list[str] = []
        self._slots: list[tuple[Any, str]] = []
        self._containers: list[Any] = []
        self._attributes: list[dict[str, Any]] = []
        _Walk(self).run(roots)
        self._sized = self._containers + self._attributes
        self.accept_changes()

    def accept_changes(self) -> None:
        self._lengths = list(map(len, self._sized))
        filled = [x for x in self._containers if 0 < len(x) <= _MAX_ITEMS]
        self._views = [
            view for x in filled for view in ((dict.keys(x), dict.values(x)) if isinstance(x, dict) else (x,))
        ]
        self._snapshot = self._read()
        # The function assigned a traced value to an attribute, which a call that skips it would not do.
        self._was_assigned = not _TRACED.isdisjoint(map(type, self._snapshot))

    def _read(self) -> list[Any]:
        try:
            values = list(map(operator.getitem, self._namespaces, self._names))
        except KeyError:
            values = [
                space.get(name, _MISSING) for space, name in zip(self._namespaces, self._names, strict=True)
            ]
        values += map(_contents, self._cells)
        values += [getattr(owner, name, _MISSING) for owner, name in self._slots]
        values += itertools.chain.from_iterable(self._views)
        return values

    def unchanged(self) -> bool:
        if self._was_assigned or list(map(len, self._sized)) != self._lengths:
            return False
        now, then = self._read(), self._snapshot
        return all(map(operator.is_, now, then)) or all(map(_equivalent, now, then))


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
                self._references._namespaces.append(namespace)
                self._references._names.append(name)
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
            self._queue += _items(value) if len(value) <= _MAX_ITEMS else ()
        self._queue.append(kind)
        for name in vars(kind).get("__slots__", ()) if _is_users_class(kind) else ():
            if isinstance(vars(kind).get(name), types.MemberDescriptorType):
                self._references._slots.append((value, name))
                self._queue.append(getattr(value, name, None))
        if kind.__dictoffset__ and kind.__module__ != "logging":
            attributes = object.__getattribute__(value, "__dict__")
            self._namespaces.append(attributes)
            self._references._attributes.append(attributes)
            if issubclass(kind, torch.nn.Module):
                self._visit_module(kind, attributes)

    def _visit_module(self, kind: type, attributes: dict[str, Any]) -> None:
        """Torch's code is not walked, so all that a layer of torch's may read is guarded, like Dropout.p."""
        is_layer = any(x is not torch.nn.Module and x.__module__.startswith("torch.") for x in kind.__mro__)
        self._guard(attributes, [n for n in attributes if n in MODULE_STATE or (is_layer and n[0] != "_")])
        self._queue += _GLOBAL_HOOKS
