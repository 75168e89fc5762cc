"""What a tensor has besides its elements, on the way into and out of a traced function."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from functrace.runtime.autograd.freed import with_freed_graph
from functrace.staging import pytrees
from functrace.tracing.subclasses import Attributes, have_attributes, reaches_results, real_dict
from functrace.tracing.tracer import Tracer, set_class


class _WithAttributes:
    """A node that makes a tensor's attributes leaves of the tree. Unflattening sets them on the tensor."""

    def __init__(self, tensor: torch.Tensor, attributes: dict[str, Any], role: str | int) -> None:
        # For a tensor that has occurred before, the role is which of the distinct tensors it is.
        self.tensor, self.attributes, self.role = tensor, attributes, role


def _set_attributes(role: str | int, parts: Any) -> Any:
    tensor, attributes = parts
    if isinstance(tensor, torch.Tensor if role == "result" else Tracer):  # a static argument has its own
        Attributes(tensor).update(attributes)
    return tensor


pytrees.register(_WithAttributes, lambda x: ((x.tensor, x.attributes), x.role), _set_attributes)


def _expanded(leaves: Iterable[Any], role: str, seen: dict[int, int]) -> list[Any]:
    def expand(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        if role == "result" and (not isinstance(leaf, Tracer) or leaf.is_argument()):
            return leaf
        if id(leaf) in seen:
            return leaf if role == "result" else _WithAttributes(leaf, {}, seen[id(leaf)])
        seen[id(leaf)] = len(seen)
        if not (attributes := dict(Attributes(leaf))):
            return leaf
        inner, tree = pytrees.flatten(attributes)
        return _WithAttributes(leaf, tree.unflatten(_expanded(inner, role, seen)), role)

    return list(map(expand, leaves))


def with_attributes(leaves: list[Any], tree: pytrees.Tree) -> tuple[list[Any], pytrees.Tree]:
    """Flattened arguments, with the attributes of their tensors as further leaves.

    The structure also says which tensors are the same. Where there is nothing to add, it is `tree` itself.
    """
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    if len(set(map(id, tensors))) == len(tensors) and not have_attributes(tensors):
        return leaves, tree
    return _refined(leaves, tree, "argument")


def _may_be_more(leaf: Any) -> bool:
    """A quick test for a tensor that has more than its elements. Most tracers have only their alias."""
    if type(leaf) is Tracer:
        return len(real_dict(leaf)) > 1 or leaf._alias.leaf is not None or leaf._alias.retains_grad
    return isinstance(leaf, torch.Tensor)


def result_with_attributes(leaves: list[Any], tree: pytrees.Tree) -> tuple[list[Any], pytrees.Tree]:
    if not any(_may_be_more(leaf) and Attributes(leaf) for leaf in leaves):
        return leaves, tree
    return _refined(leaves, tree, "result")


def _refined(leaves: list[Any], tree: pytrees.Tree, role: str) -> tuple[list[Any], pytrees.Tree]:
    expanded = _expanded(leaves, role, {})
    if not any(type(leaf) is _WithAttributes for leaf in expanded):
        return leaves, tree
    parts = list(map(pytrees.flatten, expanded))
    subtrees = (subtree for _, subtree in parts)
    return [leaf for inner, _ in parts for leaf in inner], tree.transform(None, lambda _: next(subtrees))


class Appearance(NamedTuple):
    """What a result has in Python, and an output of a program lacks."""

    cls: type
    attributes: dict[str, Any]
    is_new_leaf: bool
    retains_grad: bool = False
    is_freed: bool = False  # it has a graph that the function has used up

    @staticmethod
    def of_each(leaves: list[Any], with_attributes: bool) -> dict[int, Appearance]:
        """By position, for the tensors that are more than plain."""
        tensors = ((i, leaf) for i, leaf in enumerate(leaves) if _may_be_more(leaf))
        return {i: found for i, leaf in tensors if (found := Appearance.of(leaf, with_attributes))}

    @staticmethod
    def of(tensor: torch.Tensor, with_attributes: bool) -> Appearance | None:
        cls, is_new_leaf = tensor.__class__, False
        if isinstance(tensor, Tracer):
            is_new_leaf = bool(tensor._alias.leaf) and not tensor.is_argument()
        is_given = not isinstance(tensor, Tracer) or tensor.is_argument()
        if is_given and not reaches_results(cls):
            cls = torch.Tensor  # a copy of a Parameter is none
        attributes = dict(Attributes(tensor)) if with_attributes else {}
        retains_grad = isinstance(tensor, Tracer) and tensor._alias.retains_grad
        is_plain = cls is torch.Tensor and not (attributes or is_new_leaf or retains_grad)
        return None if is_plain else Appearance(cls, attributes, is_new_leaf, retains_grad)

    def given_to(self, output: Any) -> Any:
        if not isinstance(output, torch.Tensor):
            return output
        if self.is_new_leaf:
            output = output.detach().requires_grad_()
        if self.is_freed:
            output = with_freed_graph(output)
        if self.retains_grad and output.requires_grad:
            output.retain_grad()
        Attributes(output).update(self.attributes)
        return set_class(output, self.cls)


def static_attributes(tensor: torch.Tensor) -> dict[str, Any]:
    """Those that hold no traced value, and so mean the same outside the body that has set them."""

    def is_traced(leaf: Any) -> bool:
        return isinstance(leaf, Tracer) or pytrees.is_traced_float(leaf)

    items = Attributes(tensor).items() if _may_be_more(tensor) else ()
    return {name: value for name, value in items if not any(map(is_traced, pytrees.flatten(value)[0]))}


def agreed(ours: dict[str, Any], theirs: dict[str, Any]) -> dict[str, Any]:
    """The attributes of a tensor that may have come from either of two places."""

    def is_same(a: Any, b: Any) -> bool:
        (left, tree), (right, other) = pytrees.flatten(a), pytrees.flatten(b)
        return tree == other and all(
            x is y or (type(x) is type(y) and type(x) in (int, float, str) and x == y)
            for x, y in zip(left, right, strict=True)
        )

    return {name: value for name, value in ours.items() if name in theirs and is_same(value, theirs[name])}


def given_attributes(
    tensors: Sequence[torch.Tensor], attributes: Iterable[dict[str, Any]]
) -> Sequence[torch.Tensor]:
    """Sets those of the first `tensors`."""
    for tensor, own in zip(tensors, attributes, strict=False):
        Attributes(tensor).update(own)
    return tensors


def of_same_class(tensor: Any, model: torch.Tensor) -> Any:
    """`tensor`, a new value in the place of `model`, with the class that operators would have passed on."""
    is_plain = isinstance(tensor, torch.Tensor) and tensor.__class__ is torch.Tensor
    return set_class(tensor, model.__class__) if is_plain and reaches_results(model.__class__) else tensor
