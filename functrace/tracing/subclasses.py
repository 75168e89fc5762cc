"""The class that a tracer shows, and the Python attributes of tensors, tracers or not."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator, MutableMapping, Sequence
from typing import Any

import torch

from functrace import torch_internals
from functrace.tracing.supported import require_plain

# A tracer keeps these in its `__dict__`, among the user's attributes.
OWN_ATTRIBUTES = frozenset({"_alias", "_class", "_is_argument", "_is_key"})
_PREFIX = "_functrace_"  # of the marks on real tensors
real_dict = vars(torch.Tensor)["__dict__"].__get__
_dict_of = operator.attrgetter("__dict__")  # twice as quick as `vars`, on every call of a jitted function
set_type = vars(object)["__class__"].__set__


class Attributes(MutableMapping[str, Any]):
    """A tensor's `__dict__` without functrace's own entries, so that copying it copies no identity."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._all: dict[str, Any] = real_dict(tensor)

    def __iter__(self) -> Iterator[str]:
        return iter([x for x in self._all if x not in OWN_ATTRIBUTES and not x.startswith(_PREFIX)])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, name: str) -> Any:
        return self._all[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self._all[name] = value

    def __delitem__(self, name: str) -> None:
        del self._all[name]

    def copy(self) -> dict[str, Any]:
        return dict(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return dict, (dict(self),)


def have_attributes(tensors: Sequence[torch.Tensor]) -> bool:
    return any(map(_dict_of, tensors)) and any(map(Attributes, tensors))


def reaches_results(cls: Any) -> bool:
    """Whether operators on a `cls` return one. Those on a Parameter do not."""
    return cls is not torch.Tensor and cls.__torch_function__ is not torch_internals.no_torch_function


@functools.lru_cache(maxsize=256)
def tracer_type(cls: Any, tracer: Any) -> type:
    """The type of the tracers for a plain subclass: it has its methods and properties, and its name."""
    require_plain(cls)

    def torch_function(_: type, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        shown = tuple(vars(x)["_class"] if issubclass(x, tracer) else x for x in types)
        return cls.__torch_function__(function, shown, args, kwargs)

    namespace = {
        "_class": cls,
        "__module__": cls.__module__,
        "__qualname__": cls.__qualname__,
        "__repr__": tracer.__repr__,
        "__dict__": vars(tracer)["__dict__"],
        "__torch_dispatch__": vars(tracer)["__torch_dispatch__"],
        "__torch_function__": classmethod(torch_function) if reaches_results(cls) else cls.__torch_function__,
    }
    metaclass: Any = type(cls)
    return metaclass(cls.__name__, (cls, tracer), namespace)
