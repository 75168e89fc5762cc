"""Finding the Python state that a function refers to.

The walk runs no user code. It goes from the function to its closure cells and globals, and on through plain
functions, containers, modules, and the attributes that their code names.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import io
import itertools
import os
import random
import sys
import sysconfig
import threading
import types
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from functrace.ir.origin import is_library_file
from functrace.jitting.bytecode import globals_and_imports, names_in
from functrace.torch_internals import MODULE_STATE, global_module_hooks

MAX_ITEMS = 4096  # longer containers are guarded by their length alone
MISSING = object()
VALUES = (bool, int, float, complex, str, bytes)
_MAX_OBJECTS = 20_000
_GLOBAL_HOOKS = global_module_hooks()
_ALWAYS_FOLLOWED = frozenset(
    {"forward", "backward", "setup_context", "__call__", "__wrapped__", "__getitem__", "__getattr__"}
)
_READ_ALL_FIELDS = frozenset({"vars", "__dict__", "asdict", "astuple"})
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_LIBRARIES = sys.stdlib_module_names | {"torch", "functrace", "numpy", "optree"}
_NUMPY = os.path.dirname(np.__file__) + os.sep


class Name(NamedTuple):
    """What code calls a value. `codes` may use the name; None stands for all the code that was found."""

    kind: str
    text: str
    codes: list[types.CodeType] | None = None

    def __str__(self) -> str:
        return f"the {self.kind} `{self.text}`" if self.text else f"the {self.kind}"


def _is_users_file(file: str) -> bool:
    standard = file.startswith((_STANDARD_LIBRARY, "<frozen")) and "site-packages" not in file
    return not (standard or is_library_file(file) or file.startswith(_NUMPY))


def _is_users_class(cls: type) -> bool:
    return str(cls.__module__).partition(".")[0] not in _LIBRARIES


def contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def items_of(container: Any) -> list[Any]:
    return (
        [*dict.keys(container), *dict.values(container)] if isinstance(container, dict) else list(container)
    )


class Reachable:
    """The places that `roots` refer to, each with its name."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self.codes: list[types.CodeType] = []
        self.entries: list[tuple[Any, Name]] = []  # a namespace, and a name in it
        self.cells: list[tuple[types.CellType, Name]] = []
        self.slots: list[tuple[Any, str, Name]] = []
        self.containers: list[tuple[Any, Name]] = []
        self.arrays: list[tuple[np.ndarray, Name]] = []
        self.attributes: list[Any] = []  # namespaces in which a new name may hide another
        self.absent: dict[int, tuple[dict[str, Any], set[str]]] = {}  # a new global may hide a builtin
        self.tensors: list[torch.Tensor] = []
        self.generators: list[Any] = []  # of random numbers, Python's and NumPy's
        self.iterators: list[Name] = []
        self._records: list[dict[str, Any]] = []
        self._queue = collections.deque((root, Name("object that it was given", "")) for root in roots)
        self._seen: dict[int, Any] = {}
        self._guarded: dict[tuple[int, str], Name] = {}
        self._names = set(_ALWAYS_FOLLOWED)
        self._namespaces: list[Any] = []
        self._walk()

    def _walk(self) -> None:
        while self._queue and len(self._seen) < _MAX_OBJECTS:
            while self._queue and len(self._seen) < _MAX_OBJECTS:
                value, name = self._queue.popleft()
                if id(value) not in self._seen and type(value) not in VALUES:
                    self._seen[id(value)] = value
                    self._visit(value, name)
            # Code found later may name an attribute of an object found earlier.
            for namespace in self._namespaces:
                self._guard(namespace, self._names.intersection(namespace))
            for record in self._records if self._names & _READ_ALL_FIELDS else ():
                self._guard(record, list(record))
        if id(np) in self._seen and "random" in self._names:
            self.generators.append(np.random)

    def _follow(self, values: Iterable[Any], name: Name) -> None:
        self._queue += [(value, name) for value in values]

    def _guard(self, namespace: Any, texts: Iterable[str], reader: types.CodeType | None = None) -> None:
        """With a `reader`, the namespace is its globals."""
        for text in texts:
            name = self._guarded.get((id(namespace), text))
            if name is None:
                name = Name("global", text, []) if reader else Name("attribute", text)
                self._guarded[id(namespace), text] = name
                self.entries.append((namespace, name))
                self._queue.append((namespace.get(text), name))
            if reader and name.codes is not None:
                name.codes.append(reader)

    def _visit(self, value: Any, name: Name) -> None:
        kind = type(value)
        if kind is types.FunctionType:
            self._visit_function(value, name)
        elif kind is types.MethodType:
            self._follow((value.__func__, value.__self__), name)
        elif kind is types.BuiltinMethodType:
            self._follow([value.__self__], name)
        elif kind is functools.partial:
            self._follow((value.func, value.args, value.keywords), name)
        elif kind in (staticmethod, classmethod, property):
            self._follow([value.fget if kind is property else value.__func__], name)
        elif issubclass(kind, types.ModuleType):
            if value is random or vars(value).get("__name__") == "numpy.random":
                self.generators.append(value)
            elif _is_users_file(vars(value).get("__file__") or ("<frozen" if value.__spec__ else "")):
                self._namespaces.append(vars(value))
        elif issubclass(kind, type):
            namespaces = list(map(vars, filter(_is_users_class, value.__mro__)))
            self._namespaces += namespaces
            self.attributes += namespaces
        elif issubclass(kind, torch.Tensor):
            self.tensors.append(value)
        elif issubclass(kind, np.ndarray):
            self.arrays += [(value, name)] * (value.size <= MAX_ITEMS)
        elif kind is random.Random or str(kind.__module__).startswith("numpy.random."):
            self.generators.append(value)
        else:
            self._visit_object(value, name)

    def _visit_function(self, function: types.FunctionType, name: Name) -> None:
        self._follow([vars(function).get("__wrapped__")], name)
        code, space = function.__code__, function.__globals__
        if not _is_users_file(code.co_filename):
            return
        variables, imports = globals_and_imports(code)
        self.codes.append(code)
        self._names |= names_in(code)
        self._guard(space, variables.intersection(space), code)
        if absent := variables.difference(space):
            self.absent.setdefault(id(space), (space, set()))[1].update(absent)
        if vars(function):
            self._namespaces.append(vars(function))
        # A notebook's %autoreload puts the new definition into the old function.
        self.slots.append((function, "__code__", Name("function", function.__name__, [])))
        if "-packages" not in code.co_filename:  # an installed library's imports lead to thousands more
            self._follow(map(sys.modules.get, imports), name)
        for text, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            variable = self._guarded.get((id(cell), text))
            if variable is None:
                variable = self._guarded[id(cell), text] = Name("closure variable", text, [])
                self.cells.append((cell, variable))
                self._queue.append((contents(cell), variable))
            assert variable.codes is not None
            variable.codes.append(code)
        parameters = reversed(code.co_varnames[: code.co_argcount])
        defaults = dict(zip(parameters, reversed(function.__defaults__ or ()), strict=False))
        for text, default in {**defaults, **(function.__kwdefaults__ or {})}.items():
            self._queue.append((default, Name("default of", text, [code])))
        for slot in ("__defaults__", "__kwdefaults__"):
            if getattr(function, slot):
                self.slots.append((function, slot, Name("defaults of", function.__name__, [])))

    def _visit_object(self, value: Any, name: Name) -> None:
        kind = type(value)
        if issubclass(kind, dict | list | tuple | set | collections.deque):
            if not issubclass(kind, tuple):
                self.containers.append((value, name))
            self._follow(items_of(value) if len(value) <= MAX_ITEMS else (), name)
        if hasattr(kind, "__next__") and not issubclass(kind, io.IOBase | itertools.count):
            self.iterators.append(name)
        self._follow([kind], name)
        for base in filter(_is_users_class, kind.__mro__):
            for text, member in vars(base).items() if "__slots__" in vars(base) else ():
                if isinstance(member, types.MemberDescriptorType):
                    self.slots.append((value, text, Name("attribute", text)))
                    self._queue.append((getattr(value, text, None), self.slots[-1][2]))
        if issubclass(kind, threading.local):  # each thread has attributes of its own
            for text, held in vars(value).items():
                self.slots.append((value, text, Name("attribute", text)))
                self._queue.append((held, self.slots[-1][2]))
        elif kind.__dictoffset__ and kind.__module__ != "logging":
            attributes = object.__getattribute__(value, "__dict__")
            self._namespaces.append(attributes)
            self.attributes.append(attributes)
            if issubclass(kind, torch.nn.Module):
                self._visit_module(kind, attributes)
            elif dataclasses.is_dataclass(kind) or kind.__name__.endswith("Namespace"):
                self._records.append(attributes)

    def _visit_module(self, kind: type, attributes: dict[str, Any]) -> None:
        """Torch's code is not walked, so all that a layer of torch's may read is guarded, like Dropout.p."""
        is_layer = any(x is not torch.nn.Module and x.__module__.startswith("torch.") for x in kind.__mro__)
        self._guard(attributes, [n for n in attributes if n in MODULE_STATE or (is_layer and n[0] != "_")])
        self._follow(_GLOBAL_HOOKS, Name("hooks of all modules", ""))
