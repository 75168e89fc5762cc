"""Whose code a file holds."""

import enum
import functools
import os
import sys
from typing import Any

import numpy as np
import optree
import torch

from functrace import torch_internals
from functrace.tracing.monitoring import PACKAGE

_STANDARD = os.path.dirname(os.__file__) + os.sep
_FOLDERS = tuple(os.path.dirname(module.__file__ or "") + os.sep for module in (torch, np, optree))
# These keep caches, locks and registries of their own, and compute nothing from the user's state.
_MACHINERY = frozenset(
    {"abc", "importlib", "inspect", "linecache", "logging", "re", "threading", "traceback", "typing"}
    | {"warnings", "zipimport", "_py_warnings"}
)
_TORCH_MACHINERY = tuple(
    os.path.join(_FOLDERS[0], *path.split("/")) for path in torch_internals.MACHINERY_FILES
)


class Kind(enum.Enum):
    UNRECORDED = enum.auto()  # functrace, and machinery
    FOUNDATION = enum.auto()  # the libraries that functrace calls too
    INSTALLED = enum.auto()
    USERS = enum.auto()


@functools.lru_cache(maxsize=4096)
def standard_module(file: str) -> str | None:
    """The package or module of the standard library that `file` belongs to."""
    is_standard = file.startswith((_STANDARD, "<frozen "))
    path = file.removeprefix(_STANDARD).removeprefix("<frozen ").rstrip(">")
    name = path.partition(os.sep)[0].partition(".")[0]
    return name if is_standard and name in sys.stdlib_module_names else None


@functools.lru_cache(maxsize=4096)
def kind_of(file: str) -> Kind:
    if file.startswith((PACKAGE, *_TORCH_MACHINERY)) or standard_module(file) in _MACHINERY:
        return Kind.UNRECORDED
    if standard_module(file) or file.startswith(_FOLDERS):
        return Kind.FOUNDATION
    return Kind.INSTALLED if "-packages" in file else Kind.USERS


def is_installed(namespace: dict[str, Any]) -> bool:
    """Whether these are the globals of a library's module, or the members of one of its classes."""
    if (
        type(module := namespace.get("__module__")) is str
        and "__doc__" in namespace
        and "__name__" not in namespace
    ):
        namespace = getattr(sys.modules.get(module), "__dict__", {})
    file = namespace.get("__file__")
    return kind_of(file) is not Kind.USERS if type(file) is str else namespace.get("__spec__") is not None
