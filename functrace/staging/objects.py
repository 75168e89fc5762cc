"""Tracers inside objects that are not pytrees, such as a key-value cache, a distribution or a module."""

from __future__ import annotations

import copy
import gc
import types
from collections.abc import Container, Iterable, Iterator
from typing import Any

import torch

from functrace.errors import UnsupportedError
from functrace.ir.origin import located
from functrace.ir.sizes import Size
from functrace.staging import pytrees
from functrace.tracing.counts import STAND_INS
from functrace.tracing.trace import state
from functrace.tracing.tracer import Tracer
from functrace.tracing.wrappers.kinds import kind_of

_NOT_ENTERED = (torch.Tensor, Size, type, types.ModuleType, types.FrameType, types.CodeType)
_ATOMS = frozenset({bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device})


def reachable(roots: Iterable[Any], old: Container[int] = ()) -> Iterator[Any]:
    """What `roots` hold, found without running their code. Classes, globals and the ids in `old` are left out."""
    stack, seen = list(roots), set()
    while stack:
        value = stack.pop()
        kind = type(value)
        if kind in _ATOMS or id(value) in seen or id(value) in old:
            continue
        seen.add(id(value))
        yield value
        if kind is types.FunctionType:
            stack += (value.__closure__, value.__defaults__)
        elif wrapping := kind_of(value):
            stack += wrapping.parts(value)[0]
        elif not issubclass(kind, _NOT_ENTERED):
            stack += gc.get_referents(value)


def holds_tracers(value: Any) -> bool:
    """Whether a tracer of the current trace can be reached from `value`."""
    return any(map(_is_traced, reachable([value])))


def _is_traced(value: Any) -> bool:
    return issubclass(type(value), Tracer) and value._alias.storage.trace is state.trace


def _hides_tracers(leaf: Any) -> bool:
    return not (isinstance(leaf, torch.Tensor) or pytrees.is_traced_float(leaf)) and holds_tracers(leaf)


def _varies(leaf: Any) -> bool:
    """Whether each run must make its own. `Staged.results` itself fills in a size, a shape and a slice."""
    trace, kind = state.trace, type(leaf)
    if trace is None or issubclass(kind, torch.Tensor) or kind in (*STAND_INS, Size, torch.Size, slice):
        return False
    return any(_is_traced(x) or _is_symbolic(x) for x in reachable([leaf], trace.old_objects))


def _is_symbolic(value: Any) -> bool:
    return type(value) is Size or (type(value) is torch.Size and Size in map(type, value))


def _refusal(leaf: Any, why: str) -> UnsupportedError:
    message = f"The function returned a {type(leaf).__name__} that holds traced tensors, {why}."
    advice = "Return the tensors themselves, or register the class with torch's pytree."
    return UnsupportedError(located(message, advice=advice))


class _Recipe:
    """An object as `__reduce_ex__` describes it. Flattening this, and unflattening, gives the object."""

    def __init__(self, make: Any, parts: Iterable[Any]) -> None:
        self.make, self.parts = make, list(parts)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.make, *self.parts


pytrees.register(
    _Recipe, lambda recipe: (recipe.parts, recipe.make), lambda make, parts: copy.copy(_Recipe(make, parts))
)


def flatten_result(result: Any, enclosing: tuple[int, ...] = ()) -> tuple[list[Any], pytrees.Tree]:
    """`pytrees.flatten`, which also enters each object that holds tracers or sizes. Unflattening copies those."""
    leaves, tree = pytrees.with_parts(*pytrees.flatten(result), is_result=True)
    if not any(map(_varies, leaves)):
        return leaves, tree
    parts = [_flatten_object(x, enclosing) if _varies(x) else pytrees.flatten(x) for x in leaves]
    subtrees = (subtree for _, subtree in parts)
    return [leaf for inner, _ in parts for leaf in inner], tree.transform(None, lambda _: next(subtrees))


def _flatten_object(value: Any, enclosing: tuple[int, ...]) -> tuple[list[Any], pytrees.Tree]:
    if id(value) in enclosing:
        raise _refusal(value, "and that refers to itself")
    try:
        make, *parts = value.__reduce_ex__(4)
    except TypeError:
        raise _refusal(value, "and that cannot be copied") from None
    parts[2:4] = [items and list(items) for items in parts[2:4]]  # these two are iterators
    return flatten_result(_Recipe(make, parts), (*enclosing, id(value)))


def require_no_hidden_tracers(leaves: Iterable[Any], transform: str) -> None:
    for leaf in filter(_hides_tracers, leaves):
        raise _refusal(leaf, f"which {transform} cannot look into")
