"""Looking into the objects that have escaped: their attributes, their items, and what only C code shows."""

from __future__ import annotations

import builtins
import collections
import functools
import inspect
import sys
import threading
import types
from typing import Any

import torch

from functrace.state import attributes, hidden
from functrace.state.bytecode import Step, Use
from functrace.state.files import Kind, is_installed, kind_of
from functrace.state.places import (
    CONTAINERS,
    Contents,
    Field,
    is_simple_key,
    items_of,
)
from functrace.state.reach import CALLED_BY_US, MAX_ITEMS, Reach
from functrace.tracing.modes.patches import is_patch

_WITHOUT_ATTRIBUTES = (
    *(*CONTAINERS, collections.defaultdict, tuple, frozenset, classmethod, staticmethod, property),
    *(types.CellType, types.BuiltinFunctionType, types.MethodType),
)


def open_escaped(reach: Reach) -> None:
    """This is a loop, since they may be nested to any depth."""
    while reach.unopened:
        value = reach.unopened.pop()
        if len(reach.places) > MAX_ITEMS:
            reach.too_large.append("the state that it can reach")
            return reach.unopened.clear()
        if hidden.reads_any_attribute(value):
            reach.read_everything()
        if attributes.is_class(value):
            _open_class(reach, value)
        elif attributes.is_ours(type(value)):
            for name in ("__wrapped__", "module", *CALLED_BY_US):
                reach.add(attributes.peek(value, (Step("attribute", name),)), reach.label_of(value))
        else:
            _open_builtin_state(reach, value)
            _open_attributes(reach, value)
            reach.read_all_if_wanted(value)


def _open_class(reach: Reach, cls: type) -> None:
    for other in (*attributes.mro_of(cls)[1:], type(cls)):
        reach.add(other, "a class")
    if attributes.is_mutable_class(cls) and not attributes.is_ours(cls):
        namespace = attributes.class_namespace(cls)
        reach.offer_namespace(namespace, is_writable=False)
        reach.offer("__subclasses__", lambda: reach.accessed(cls, "__subclasses__"))
        if not is_installed(namespace):
            label = f"the bases of {reach.label_of(cls)}"
            reach.field(cls, "bases", hidden.lineage_getter(cls), label).uses |= Use.READ
            reach.offer("__dict__", lambda: reach.touch_all(cls, Use.READ))
        if namespace.get("_is_runtime_protocol"):  # `isinstance` looks for its members
            reach.read_anywhere(x for x in (*namespace, *inspect.get_annotations(cls)) if x[0] != "_")
        # Python calls these without any code naming them. Those of a tensor are operators, which hold no state.
        for name, member in () if cls is torch.Tensor else list(namespace.items()):
            is_special = name[:2] == "__" or name == "keys"
            if is_special and (callable(member) or type(member) in (classmethod, property)):
                reach.follow(reach.attribute(namespace, name, is_writable=False), (), Use.CALL)


def _has_no_attributes(value: Any) -> bool:
    """Nor is likely to gain any."""
    if type(value) is types.FunctionType:
        return not value.__dict__ and kind_of(value.__code__.co_filename) is not Kind.USERS
    return not vars(value) if type(value) is collections.OrderedDict else type(value) in _WITHOUT_ATTRIBUTES


def _open_attributes(reach: Reach, value: Any) -> None:
    cls = type(value)
    if _has_no_attributes(value):
        return
    if attributes.is_mutable_class(cls):
        reach.watch_class(value)
        reach.escape(cls)
    for name, member in attributes.slots_of(cls):
        reach.offer(name, functools.partial(reach.slot, value, name, member))
    for name in hidden.accessors_of(cls):
        reach.offer(name, functools.partial(reach.accessed, value, name))
    own = reach.namespace(value)
    if own:
        reach.offer_namespace(own.value, is_writable=True)
        if cls is not types.FunctionType and not (
            issubclass(cls, types.ModuleType) and is_installed(own.value)
        ):
            reach.offer("__dict__", lambda: own)


def _open_builtin_state(reach: Reach, value: Any) -> None:
    cls, label = type(value), reach.label_of(value)
    if cls is types.FunctionType:
        reach.functions[id(value.__code__)].append(value)
        if kind_of(value.__code__.co_filename) is Kind.UNRECORDED:
            for cell in value.__closure__ or ():
                # A patch of torch's may keep notes for each thread, which are gone after the trace.
                if not (is_patch(value) and isinstance(cell.cell_contents, threading.local)):
                    reach.add(cell, label)
    elif value is builtins.__import__:
        reach.add(sys.modules, "the imported modules")
    elif issubclass(cls, torch.Tensor):
        reach.tensors.append(value)
    elif issubclass(cls, tuple | frozenset):
        for item in items_of(value):
            reach.escape(item)
    elif issubclass(cls, CONTAINERS):
        _open_container(reach, value, label)
    elif hidden.is_too_large(value):
        reach.too_large.append(label)
    elif getter := hidden.draw_getter(value):
        reach.generators.append(Field(value, getter, label))
    else:
        _open_hidden(reach, value, label)


def _open_container(reach: Reach, container: Any, label: str) -> None:
    if container is vars(builtins):  # which is among any module's globals
        return
    if container is sys.modules:
        for module in list(container.values()):
            if type(module) is types.ModuleType and not is_installed(vars(module)):
                reach.add(module, "a module")
        return
    items = items_of(container)
    if len(items) > MAX_ITEMS:
        reach.too_large.append(label)
        return
    # With a place for each key, a tensor that the function replaces there can be told from other changes.
    keys = items[: len(items) // 2] if issubclass(type(container), dict) else None
    by_key = keys is not None and all(map(is_simple_key, keys))
    logged = reach.places.get((id(container), Contents, False))
    place = logged or reach.contents(container, keys_only=by_key)
    place.uses |= Use.READ
    for item in place.value:
        reach.add(item, place.label)
    for key in place.value if by_key and not logged else ():
        reach.follow(reach.item(container, key), (), Use.READ)
    if type(container) is collections.defaultdict:
        reach.add(container.default_factory, label)


def _open_hidden(reach: Reach, value: Any, label: str) -> None:
    if type(value) is hidden.MEMOIZED and _is_machinery(value.__wrapped__):  # as `typing` has for subscripts
        return
    if getter := hidden.state_getter(value):
        reach.follow(reach.field(value, "state", getter, f"the contents of {label}"), (), Use.READ)
    held = hidden.held_by(value)
    if type(value) is hidden.MEMOIZED:
        reach.memoized.append((value, held))
    elif hidden.is_iterator(value):
        position = hidden.position_getter(value)
        reach.iterators.append((value, Field(value, position, label) if position else None))
    if type(value) is functools.partial and _names_each_parameter(value.func):
        # The function's frame will tell what becomes of these.
        reach.learn((*value.args, *value.keywords.values()), label)
        reach.contents(value.keywords).uses |= Use.READ
        held = [value.func]
    for item in held:
        reach.add(item, label)


def _is_machinery(function: Any) -> bool:
    return type(function) is types.FunctionType and kind_of(function.__code__.co_filename) is Kind.UNRECORDED


def _names_each_parameter(function: Any) -> bool:
    if type(function) is not types.FunctionType or _is_machinery(function):
        return False
    return not function.__code__.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
