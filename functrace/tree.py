"""Pytrees: the containers that the transforms accept.

Those are tuples, lists, dicts, named tuples, deques, dataclasses, and the classes that are registered with torch's
pytree. A dict keeps its order, and `None` is a container with no leaves. Anything else is a leaf, as is a `TensorType`.
"""

from __future__ import annotations

import builtins
from collections.abc import Callable, Iterable
from typing import Any

import optree
import torch

from functrace.errors import StructureError
from functrace.ir import TensorType
from functrace.ir.origin import located
from functrace.staging import pytrees

__all__ = ["flatten", "leaves", "map", "unflatten"]

IsLeaf = Callable[[Any], bool] | None


def flatten(tree: Any, is_leaf: IsLeaf = None) -> tuple[list[Any], Any]:
    """The leaves of `tree`, and its structure, which can be compared and hashed.

    A container for which `is_leaf` is true is taken as a leaf.
    """
    found, structure = pytrees.flatten(tree)  # which also registers the dataclasses in it
    if is_leaf is None and torch.dtype not in builtins.map(type, found):  # so it holds no TensorType
        return found, structure

    def stops(node: Any) -> bool:
        return type(node) is TensorType or bool(is_leaf and is_leaf(node))

    return optree.tree_flatten(tree, stops, namespace=pytrees._NAMESPACE)


def unflatten(structure: Any, leaves: Iterable[Any]) -> Any:
    """The tree that has `structure`, from `flatten`, and these leaves."""
    if not isinstance(structure, optree.PyTreeSpec):
        message = (
            f"tree.unflatten takes a structure and then the leaves, not a {type(structure).__name__} first."
        )
        raise TypeError(located(message))
    leaves = list(leaves)
    if len(leaves) != structure.num_leaves:
        raise StructureError(located(f"{structure} has {structure.num_leaves} leaves, not {len(leaves)}."))
    return structure.unflatten(leaves)


def leaves(tree: Any, is_leaf: IsLeaf = None) -> list[Any]:
    """The leaves of `tree`, in order."""
    return flatten(tree, is_leaf)[0]


def map(f: Callable[..., Any], tree: Any, *rest: Any, is_leaf: IsLeaf = None) -> Any:
    """`tree` with `f(leaf, *others)` for each leaf, where `others` are what the trees in `rest` have in its place."""
    found, structure = flatten(tree, is_leaf)
    others = [
        pytrees.match_leaves(structure, (), other, f"tree at position {position}", "the first")
        for position, other in enumerate(rest, 2)
    ]
    return structure.unflatten([f(*group) for group in zip(found, *others, strict=True)])
