"""Pytrees, and the forms that their leaves may take."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import optree
import torch

from functrace import torch_internals
from functrace.errors import StructureError
from functrace.ir import TensorType
from functrace.ir.origin import located
from functrace.ir.substitution import is_symbolic, substituted
from functrace.runtime.arrays import from_numpy
from functrace.staging.wrapped import Wrapped, as_node, rebuild
from functrace.tracing.floats import FloatTracer
from functrace.tracing.tracer import type_of
from functrace.tracing.wrappers.kinds import kind_of

# An optree.PyTreeSpec, whose own annotations make every rebuilt tree unusable to a type checker.
Tree = Any
_NAMESPACE = "functrace"
_NUMBERS = (bool, int, float, complex, np.number, np.bool_)
_PLAIN_TENSORS = frozenset({torch.Tensor, torch.nn.Parameter})
_PLAIN_LEAVES = _PLAIN_TENSORS | {float, int, bool, str}

# Functions can see a dict's order, so it is part of the structure. This holds in our namespace only.
_dict_order = optree.dict_insertion_ordered(True, namespace=_NAMESPACE)
_dict_order.__enter__()


def register(cls: type, flatten: Callable[..., Any], unflatten: Callable[..., Any], **options: Any) -> None:
    with contextlib.suppress(ValueError):  # another thread was first
        optree.register_pytree_node(cls, flatten, unflatten, namespace=_NAMESPACE, **options)


register(Wrapped, lambda node: (node.parts, node.outline), rebuild)


def _register_dataclass(cls: type) -> None:
    """One that is also a dict, as a model's output often is, has items that mirror its attributes."""
    names = [field.name for field in dataclasses.fields(cls)]
    mapping: Any = next((kind for kind in (OrderedDict, dict) if issubclass(cls, kind)), None)

    def flatten(instance: Any) -> Any:
        present = tuple(vars(instance) if hasattr(instance, "__dict__") else names)
        values = [getattr(instance, name) for name in present]
        items = dict(mapping.items(instance)) if mapping else {}
        own = tuple(key for key, x in items.items() if key not in present or x is not getattr(instance, key))
        return values + [items[key] for key in own], (present, own, tuple(items)), present + own

    def unflatten(structure: Any, values: Any) -> Any:
        present, own, keys = structure
        # Without __init__: __post_init__ has already run, and the instance may be frozen.
        instance = cls.__new__(cls)  # type: ignore[call-overload]
        for name, value in zip(present, values, strict=False):
            object.__setattr__(instance, name, value)
        if keys:
            items = dict(zip(present + own, values, strict=True))
            for key in keys:
                mapping.__setitem__(instance, key, items[key])
        return instance

    register(cls, flatten, unflatten, path_entry_type=optree.GetAttrEntry)


def _register_if_node(cls: type) -> bool:
    # torch's own rule for a Size rebuilds it as a plain tuple.
    if cls in _PLAIN_LEAVES or issubclass(cls, torch.Tensor | torch.Size):
        return False
    is_dataclass = dataclasses.is_dataclass(cls) and not issubclass(cls, torch.nn.Module)
    rules = torch_internals.pytree_rules(cls)
    # The constructor of a dataclass that is a dict may inspect its leaves, which need not be tensors here.
    if rules and not (is_dataclass and issubclass(cls, dict)):
        register(cls, rules[0], lambda context, values: rules[1](list(values), context))
    elif is_dataclass:
        _register_dataclass(cls)
    return is_dataclass or rules is not None


def flatten(tree: Any) -> tuple[list[Any], Tree]:
    leaves, structure = optree.tree_flatten(tree, namespace=_NAMESPACE)
    if _PLAIN_LEAVES.issuperset(map(type, leaves)):
        return leaves, structure
    registered = [cls for cls in set(map(type, leaves)) if _register_if_node(cls)]
    return flatten(tree) if registered else (leaves, structure)


def nodes(tree: Any) -> list[Any]:
    """The containers in a tree that has been flattened before, outermost first."""
    seen: list[Any] = []
    leaves = set(map(id, optree.tree_leaves(tree, seen.append, namespace=_NAMESPACE)))  # type: ignore[arg-type]
    return [node for node in seen if id(node) not in leaves]


def static_parts(structure: Tree) -> list[Any]:
    """The classes of a tree's containers, and what those keep besides their leaves, such as a dict's keys."""
    parts: list[Any] = []

    def note(cls: type, data: Any, _: Any) -> None:
        parts.extend([cls, *data] if type(data) is list else [cls, data])  # such a list is a copy

    structure.walk(range(structure.num_leaves), note)
    return parts


def with_sizes_fixed(structure: Tree) -> Tree:
    """With an int for each symbolic size among its `static_parts`."""
    if not is_symbolic(static_parts(structure)):
        return structure

    def fixed(part: Any) -> Any:
        if type(part) is dict:
            return dict(map(fixed, part.items()))
        return type(part)(map(fixed, part)) if type(part) in (tuple, list) else substituted(part, int)

    result: Any = optree.PyTreeSpec.__new__(optree.PyTreeSpec)
    result.__setstate__(fixed(structure.__getstate__()))
    return result


def with_parts(leaves: list[Any], structure: Tree, is_result: bool = False) -> tuple[list[Any], Tree]:
    """A flattened tree, with the plain tensors that a wrapper holds in its place."""
    if not any(map(kind_of, leaves)):
        return leaves, structure
    nodes: dict[int, Any] = {}  # so that a wrapper has the same parts wherever it occurs
    for leaf in leaves:
        if id(leaf) not in nodes:
            nodes[id(leaf)] = as_node(leaf, is_result)
    parts = [optree.tree_flatten(nodes[id(leaf)], namespace=_NAMESPACE) for leaf in leaves]
    subtrees = (subtree for _, subtree in parts)
    return [leaf for inner, _ in parts for leaf in inner], structure.transform(None, lambda _: next(subtrees))


def flatten_arguments(tree: Any) -> tuple[list[Any], Tree]:
    """Like `flatten`, with NumPy arrays as tensors, and wrappers taken apart."""
    leaves, structure = flatten(tree)
    if _PLAIN_LEAVES.issuperset(map(type, leaves)):
        return leaves, structure
    return with_parts([from_numpy(leaf) if is_numeric_array(leaf) else leaf for leaf in leaves], structure)


@functools.cache
def _positional(count: int) -> Tree:
    return flatten(((0,) * count, {}))[1]


def flatten_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[Any], Tree]:
    """`flatten_arguments((args, kwargs))`, and much quicker for positional tensors and numbers."""
    if not kwargs and _PLAIN_LEAVES.issuperset(map(type, args)):
        return [*args], _positional(len(args))
    return flatten_arguments((args, kwargs))


def flatten_to_types(tree: Any) -> tuple[list[Any], Tree]:
    """Like `flatten`, with each `TensorType`, which is a tuple, as a leaf."""
    flatten(tree)  # registers its dataclasses
    return optree.tree_flatten(tree, lambda node: type(node) is TensorType, namespace=_NAMESPACE)


def is_numeric_array(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc"


def as_tensor(leaf: Any, dtype: torch.dtype | None = None) -> Any:
    """A number as a 0-dim tensor, of `dtype` or else of torch's choice. Other leaves as they are."""
    if type(leaf) in _PLAIN_TENSORS:
        return leaf
    if type(leaf) is FloatTracer:
        return leaf.tensor.to(dtype or torch.get_default_dtype())
    if is_number(leaf):
        return torch.tensor(leaf, dtype=dtype, device="cpu")
    return leaf


def is_differentiable(leaf: Any) -> bool:
    if isinstance(leaf, torch.Tensor):
        return leaf.dtype.is_floating_point or leaf.dtype.is_complex
    return isinstance(leaf, float | complex | np.inexact)


def leaf_paths(structure: Tree, root: str) -> list[str]:
    return [accessor.codify(root) for accessor in structure.accessors()]


def match_leaves(
    structure: Tree, types: Sequence[TensorType | None], given: Any, name: str, of: str, advice: str = ""
) -> list[Any]:
    """The leaves of `given`, which must mirror `structure` and have `types` where those are not None."""
    found, outline = flatten(given)  # which also registers its dataclasses
    if types and any(map(kind_of, found)):
        given = outline.unflatten(map(as_node, found))
    try:
        leaves: list[Any] = structure.flatten_up_to(given)
    except ValueError as error:
        message = (
            f"The {name} does not have the structure of {of}: expected {structure}, got {flatten(given)[1]}."
        )
        raise StructureError(located(message, advice=advice)) from error
    for position, wanted in enumerate(types):
        if wanted is None:
            continue
        leaf = leaves[position]
        if isinstance(leaf, np.ndarray):
            leaf = from_numpy(leaf)
        elif is_number(leaf):
            leaf = as_tensor(leaf, wanted.dtype).to(wanted.device)
        actual = type_of(leaf) if isinstance(leaf, torch.Tensor) else type(leaf).__name__
        if actual != wanted:
            path = leaf_paths(structure, name)[position]
            message = f"{path} is {actual}, but it must be {wanted} to match {of}."
            raise StructureError(located(message, advice=advice))
        leaves[position] = leaf
    return leaves


def broadcast_prefix(prefix: Any, tree: Any, name: str, of: str) -> list[Any]:
    """For each leaf of `tree`, the leaf of `prefix` at or above it. None is a leaf of `prefix`."""
    flatten(prefix)  # registers its dataclasses
    values, outline = optree.tree_flatten(prefix, lambda node: node is None, namespace=_NAMESPACE)
    structure = flatten(tree)[1]
    try:
        parts = [flatten(part)[1] for part in outline.flatten_up_to(tree)]
    except ValueError as error:
        message = f"{name}={prefix} does not fit the structure of {of}, {structure}."
        raise StructureError(located(message)) from error
    filled = [part.unflatten([value] * part.num_leaves) for part, value in zip(parts, values, strict=True)]
    return structure.flatten_up_to(outline.unflatten(filled))


def is_number(leaf: Any) -> bool:
    return isinstance(leaf, _NUMBERS)


def is_traced_float(leaf: Any) -> bool:
    """Also a traced count."""
    return issubclass(type(leaf), FloatTracer)


def detached(tree: Any) -> Any:
    leaves, structure = flatten(tree)
    return structure.unflatten([leaf.detach() if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves])
