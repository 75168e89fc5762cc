"""Where Python looks for an object's attributes, found without running the object's own code."""

from __future__ import annotations

import gc
import operator
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from functrace import torch_internals
from functrace.state.bytecode import Steps
from functrace.state.places import MISSING, is_simple_key

_IMMUTABLE_TYPE = 1 << 8
mro_of: Callable[[type], tuple[type, ...]] = vars(type)["__mro__"].__get__
bases_of: Callable[[type], tuple[type, ...]] = vars(type)["__bases__"].__get__
_proxy_of = vars(type)["__dict__"].__get__
_flags_of = vars(type)["__flags__"].__get__


def is_class(value: Any) -> bool:
    return issubclass(type(value), type)


def is_mutable_class(cls: type) -> bool:
    return not _flags_of(cls) & _IMMUTABLE_TYPE


def is_ours(cls: type) -> bool:
    return str(_proxy_of(cls).get("__module__")).startswith("functrace.")


def class_namespace(cls: type) -> dict[str, Any]:
    """The dict behind `vars(cls)`, which is only for reading."""
    return gc.get_referents(_proxy_of(cls))[0]


def member_of(cls: type, name: str) -> Any:
    for base in mro_of(cls):
        if (member := _proxy_of(base).get(name, MISSING)) is not MISSING:
            return member
    return MISSING


def defines_in_python(cls: type, method: str) -> bool:
    member = member_of(cls, method)
    return member is not MISSING and type(member) is not types.WrapperDescriptorType


def is_descriptor(member: Any) -> bool:
    return member_of(type(member), "__get__") is not MISSING


def is_data_descriptor(member: Any) -> bool:
    return member_of(type(member), "__set__") is not MISSING


def _this_threads_namespace(local: Any) -> Any:
    return threading.local.__getattribute__(local, "__dict__")


def namespace_getter(cls: type) -> Callable[[Any], Any] | None:
    """What gives the `__dict__` of an instance, if it has one."""
    if issubclass(cls, threading.local):
        return _this_threads_namespace
    for base in () if issubclass(cls, type) else mro_of(cls):
        member = _proxy_of(base).get("__dict__")
        if type(member) in (types.GetSetDescriptorType, types.MemberDescriptorType):
            return member.__get__
    return None


def slots_of(cls: type) -> Iterator[tuple[str, Any]]:
    for base in mro_of(cls):
        members = _proxy_of(base)
        if "__slots__" in members:
            yield from ((name, x) for name, x in members.items() if type(x) is types.MemberDescriptorType)


def peek(value: Any, steps: Steps) -> Any:
    """What `steps` lead to now, or MISSING if only running code could tell."""
    for kind, key in steps:
        getter = namespace_getter(type(value))
        if kind == "attribute" and key == "__class__":
            value = type(value)
        elif kind == "attribute" and getter and not is_data_descriptor(member_of(type(value), key)):
            tables = [getter(value)]
            if issubclass(type(value), torch.nn.Module):
                tables += [tables[0].get(name, {}) for name in torch_internals.MODULE_TABLES]
            value = next((x[key] for x in tables if isinstance(x, dict) and key in x), MISSING)
        elif kind == "item" and type(value) in (dict, list, tuple) and is_simple_key(key):
            try:
                value = operator.getitem(value, key)
            except (LookupError, TypeError):
                return MISSING
        else:
            return MISSING
    return value
