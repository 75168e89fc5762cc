"""The state of objects that are written in C, which no attribute shows."""

from __future__ import annotations

import abc
import array
import contextvars
import functools
import gc
import inspect
import io
import itertools
import operator
import pickle
import queue
import random
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from functrace import torch_internals
from functrace.state import attributes
from functrace.state.places import ATOMS, is_equivalent

# Comparing more than this on each call would take longer than tracing again.
MAX_BYTES = 1 << 25
MEMOIZED = type(functools.cache(len))
# What they refer to is all that they are.
_HOLDERS: tuple[type, ...] = (
    *(types.MethodType, types.BuiltinFunctionType, types.MethodWrapperType, types.MappingProxyType),
    *(types.CellType, functools.partial, staticmethod, classmethod, property, slice, super),
    *(type({}.keys()), type({}.values()), type({}.items()), itertools.repeat),
)
_BY_ANY_NAME = {
    id(x)
    for x in (
        *(getattr, hasattr, vars, dir, operator.attrgetter, operator.methodcaller, pickle.dumps, pickle.dump),
        *(inspect.getmembers, inspect.getattr_static),
    )
}


def _count_of_writes(tensor: torch.Tensor) -> int | None:
    with torch_internals.without_torch_function():
        return None if tensor.is_inference() else torch_internals.version_of(tensor)


_LOCK: Any = type(threading.Lock())
# Members that only tell of their object's state, each with its class and what reads that state.
_ACCESSORS: dict[str, tuple[type, Callable[[Any], Any]]] = {
    "initial_seed": (torch.Generator, torch.Generator.initial_seed),
    "is_set": (threading.Event, threading.Event.is_set),
    "locked": (_LOCK, _LOCK.locked),
    "getvalue": (io.StringIO, io.StringIO.getvalue),
    "__subclasses__": (type, lambda cls: tuple(map(id, type.__subclasses__(cls)))),
    torch_internals.VERSION_ATTRIBUTE: (torch.Tensor, _count_of_writes),
}


def held_by(value: Any) -> list[Any]:
    """The objects that code can get out of `value` without naming an attribute."""
    kind = type(value)
    if kind in weakref.ProxyTypes:
        return _behind(value)
    if issubclass(kind, weakref.ref):
        return [weakref.ref.__call__(value)]
    if issubclass(kind, _HOLDERS):
        # A function of a module in C holds that module, and its state is in none of the module's attributes.
        skipped = types.ModuleType if issubclass(kind, types.BuiltinFunctionType) else None
        return [x for x in gc.get_referents(value) if type(x) is not skipped and x is not kind]
    if issubclass(kind, np.ndarray) and np.ndarray.dtype.__get__(value).kind == "O":
        return list(np.asarray(value).flat)
    if kind is MEMOIZED:
        return cached_results(value)
    owner = getattr(value, "__self__", None) if kind.__name__ == "cython_function_or_method" else None
    return [] if owner is None else [owner]


def _behind(proxy: Any) -> list[Any]:
    try:
        return [proxy.__sizeof__.__self__]
    except (ReferenceError, AttributeError):  # it is dead, or it stands for a class
        return []


def cached_results(memoized: Any) -> list[Any]:
    """What an `lru_cache` holds: its keys and results, and its function."""
    own = vars(memoized)
    held = [x for x in gc.get_referents(memoized) if x is not own and type(x) is not type]
    # The last dict is the table. A bounded cache has its entries before that, and an unbounded one in it.
    table = held.pop(max(position for position, x in enumerate(held) if type(x) is dict))
    return held + list(table.values())


def _array_state(value: Any) -> tuple[Any, ...]:
    plain = np.asarray(value)
    return plain.shape, plain.strides, plain.dtype.str, plain.tobytes()


def state_getter(value: Any) -> Callable[[Any], Any] | None:
    """What reads the state of `value`, if it has one that can be compared."""
    kind = type(value)
    if issubclass(kind, np.ndarray):
        return None if issubclass(kind, np.memmap) else _array_state  # a file
    if kind is np.void:  # a record, which is a view of its array
        return _array_state
    if setting := torch_internals.SETTING_GETTERS.get(id(value)):
        return lambda _: setting()
    if kind in (bytearray, array.array, memoryview):
        return bytes
    if kind is queue.SimpleQueue:
        return queue.SimpleQueue.qsize
    if kind is contextvars.ContextVar:
        return contextvars.ContextVar.get
    if issubclass(kind, weakref.ref):
        return _is_alive
    return None


def accessors_of(cls: type) -> list[str]:
    """The attributes that only C code can read, and whose getters may tell of an instance's state."""
    names = [name for name, (kind, _) in _ACCESSORS.items() if issubclass(cls, kind)]
    # torch's and Python's own have dozens, which other guards cover.
    if not issubclass(cls, torch.Tensor | types.FunctionType | types.BuiltinFunctionType | type):
        members = (
            item for base in attributes.mro_of(cls) for item in attributes.class_namespace(base).items()
        )
        names += [name for name, x in members if type(x) is types.GetSetDescriptorType and name[:2] != "__"]
    return names


def accessor(value: Any, name: str) -> Callable[[Any], Any] | None:
    """What reads such an attribute, unless it fails or makes a new object each time."""
    kind = type(value)
    if name in _ACCESSORS and issubclass(kind, _ACCESSORS[name][0]):
        return _ACCESSORS[name][1]
    member = attributes.member_of(kind, name)
    if type(member) is not types.GetSetDescriptorType or issubclass(kind, torch.Tensor):
        return None
    try:
        return member.__get__ if is_equivalent(member.__get__(value), member.__get__(value)) else None
    except Exception:
        return None


def lineage_getter(cls: type) -> Callable[[Any], Any]:
    """What reads the bases of a class, and for an interface, whether any class has been registered since."""
    if abc.ABC in attributes.bases_of(cls):
        return lambda x: (attributes.bases_of(x), abc.get_cache_token())
    return attributes.bases_of


def _is_alive(reference: Any) -> bool:
    return weakref.ref.__call__(reference) is not None


def is_too_large(value: Any) -> bool:
    return issubclass(type(value), np.ndarray) and np.asarray(value).nbytes > MAX_BYTES


def draw_getter(value: Any) -> Callable[[Any], Any] | None:
    """What reads the state of a generator of random numbers, Python's or NumPy's."""
    kind = type(value)
    if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        return lambda generator: hash(random.Random.getstate(generator)[1])
    return pickle.dumps if str(kind.__module__).startswith("numpy.random.") else None


def is_iterator(value: Any) -> bool:
    """Whether it is a built-in one. An iterator in Python keeps its position in attributes."""
    kind = type(value)
    advance = next((vars(base)["__next__"] for base in kind.__mro__ if "__next__" in vars(base)), None)
    is_native = type(advance) is types.WrapperDescriptorType and kind not in weakref.ProxyTypes
    return is_native and not issubclass(kind, io.IOBase)


def position_getter(iterator: Any) -> Callable[[Any], Any] | None:
    if type(iterator) is itertools.count:
        return repr
    return operator.length_hint if hasattr(type(iterator), "__length_hint__") else None


def reads_any_attribute(value: Any) -> bool:
    """Whether calling it may read an attribute whose name is nowhere in the code."""
    if type(value) is types.MethodWrapperType:
        return value.__name__ == "__getattribute__"
    return id(value) in _BY_ANY_NAME or id(type(value)) in _BY_ANY_NAME


def is_immutable(value: Any) -> bool:
    if type(value) in (tuple, frozenset):
        return all(map(is_immutable, value))
    return type(value) in ATOMS or issubclass(type(value), type | types.FunctionType | types.ModuleType)
