"""The trees of a program's arguments and results in a file, with stand-ins for the classes that the reader lacks.

A leaf is null. A container is its kind, its class's name, its keys, its context and its children.
"""

from __future__ import annotations

import collections
import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import optree
import torch

from functrace.errors import UnsupportedError
from functrace.functions.signatures import context_of
from functrace.ir.origin import located
from functrace.staging import pytrees

Kind = optree.PyTreeKind
_KINDS = {
    Kind.NONE: "none",
    Kind.TUPLE: "tuple",
    Kind.LIST: "list",
    Kind.DICT: "dict",
    Kind.ORDEREDDICT: "ordered_dict",
    Kind.DEQUE: "deque",
    Kind.NAMEDTUPLE: "named_tuple",
    Kind.STRUCTSEQUENCE: "return_type",
    Kind.CUSTOM: "class",
}


def write_tree(node: pytrees.Tree, write: Callable[[Any], Any]) -> Any:
    if node.is_leaf():
        return None
    name = node.type.__name__
    is_foreign = node.kind is Kind.STRUCTSEQUENCE and vars(torch.return_types).get(name) is not node.type
    if is_foreign or node.kind not in _KINDS or node.type.__module__.startswith("functrace.staging"):
        message = "The program cannot be saved: it takes or returns an object that a file cannot describe"
        advice = "Use tuples, lists, dicts, named tuples and dataclasses."
        raise UnsupportedError(located(f"{message}, in {node}.", advice=advice))
    children = [write_tree(child, write) for child in node.children()]
    return [_KINDS[node.kind], name, write(tuple(node.entries())), write(context_of(node)), children]


class _StandIn:
    """For a dataclass, or a class of torch's pytree. Its children are its items, and by name its attributes."""

    __slots__ = ("__dict__", "_context")

    def __getitem__(self, key: Any) -> Any:
        return vars(self)[key]

    def __iter__(self) -> NoReturn:
        raise TypeError(
            f"This only stands in for a {type(self).__name__}. Pass the class in load's definitions."
        )

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{key}={x!r}' for key, x in vars(self).items())})"


def _stand_in(cls: Any, keys: tuple[Any, ...], context: Any, children: Any) -> Any:
    instance = cls()
    instance._context = context
    vars(instance).update(zip(keys, children, strict=True))
    return instance


@functools.cache
def _stand_in_class(name: str, keys: tuple[Any, ...]) -> type:
    cls = type(name, (_StandIn,), {"__slots__": ()})
    pytrees.register(
        cls,
        lambda x: ([vars(x)[key] for key in keys], x._context, keys),
        functools.partial(_stand_in, cls, keys),
    )
    return cls


@functools.cache
def _named_tuple_class(name: str, fields: tuple[str, ...]) -> type:
    """`collections.namedtuple` would put the names into source code, and run that."""
    if not all(field.isidentifier() and not field.startswith("_") for field in fields):
        raise ValueError(f"{fields} are not the fields of a named tuple")
    members = {
        "__slots__": (),
        "__new__": lambda cls, *items: tuple.__new__(cls, items),
        "__repr__": lambda x: f"{name}({', '.join(f'{key}={y!r}' for key, y in x._asdict().items())})",
        "_fields": fields,
        "_make": classmethod(tuple.__new__),
        "_asdict": lambda x: dict(zip(fields, x, strict=True)),
        "_replace": lambda x, **new: x._make((x._asdict() | new).values()),
    }
    return type(
        name, (tuple,), members | {key: property(operator.itemgetter(i)) for i, key in enumerate(fields)}
    )


def _sample(node: Any, read: Callable[[Any], Any], classes: Mapping[str, type]) -> Any:
    """A tree of that structure."""
    if node is None:
        return 0
    kind, name, keys, context = node[0], node[1], read(node[2]), read(node[3])
    children = [_sample(child, read, classes) for child in node[4]]
    cls: Any = classes.get(name)
    match kind:
        case "none":
            return None
        case "tuple" | "list":
            return tuple(children) if kind == "tuple" else children
        case "dict" | "ordered_dict":
            return (dict if kind == "dict" else collections.OrderedDict)(zip(keys, children, strict=True))
        case "deque":
            return collections.deque(children, context)
        case "return_type" if optree.is_structseq_class(cls := vars(torch.return_types)[name]):
            return cls(children)
        case "named_tuple" if cls is None or getattr(cls, "_fields", None) == context:
            cls = cls or _named_tuple_class(name, context)
            return cls._make(children)
        case "class" if cls is None:
            return _stand_in(_stand_in_class(name, keys), keys, context, children)
        case "class" if _has_fields(cls, keys):
            rules: Any = optree.register_pytree_node.get(cls, namespace=pytrees._NAMESPACE)
            return rules.unflatten_func(context, children)
    raise ValueError(
        f"its {name} is not the class that was given" if cls else f"a container is of the kind {kind}"
    )


def _has_fields(cls: type, keys: tuple[Any, ...]) -> bool:
    """Whether it is a container that can be made from children with these keys."""
    pytrees._register_if_node(cls)
    is_by_position = keys == tuple(range(len(keys))) and keys
    names = () if is_by_position else getattr(cls, "__dataclass_fields__", ())
    return optree.register_pytree_node.get(cls, namespace=pytrees._NAMESPACE) is not None and (
        issubclass(cls, dict) or set(keys).issuperset(names)
    )


def read_tree(node: Any, read: Callable[[Any], Any], classes: Mapping[str, type]) -> pytrees.Tree:
    return pytrees.flatten(_sample(node, read, classes))[1]
