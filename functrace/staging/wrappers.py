"""What a transform returns: a callable that passes for the function that it wraps."""

from __future__ import annotations

import functools
import operator
import sys
import types
from collections.abc import Callable
from typing import Any, TypeVar

from functrace.ir.origin import located
from functrace.staging.tracebacks import user_facing

Function = Callable[..., Any]
Wrapping = TypeVar("Wrapping", bound=Function)


def name_of(function: Function) -> str:
    name = getattr(function, "__name__", type(function).__name__)
    return name if name.isidentifier() else "fn"


def wraps(function: Function) -> Callable[[Wrapping], Wrapping]:
    """`functools.wraps`, without copying the attributes of a module or of another wrapper."""
    if not callable(function):
        raise TypeError(located(f"Expected a function to transform, got {type(function).__name__}."))
    return functools.wraps(function, updated=())  # type: ignore[return-value]


class Wrapper:
    """Has the function's name, docstring and signature, binds as a method, and can be pickled and copied."""

    __name__: str
    __qualname__: str
    __wrapped__: Function

    def __init__(self, f: Function, transform: Callable[[Function], Any]) -> None:
        self.__name__ = self.__qualname__ = name_of(f)  # a module or a partial has none to copy
        wraps(f)(self)  # type: ignore[type-var]
        self._transform = transform

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)  # type: ignore[arg-type]

    def __reduce__(self) -> Any:
        """A decorator takes over its function's name, by which pickle would look for that function."""
        try:
            named = operator.attrgetter(self.__qualname__)(sys.modules[self.__module__])
        except (AttributeError, KeyError):
            named = None
        return self.__qualname__ if named is self else (self._transform, (self.__wrapped__,), self._rules())

    def _rules(self) -> dict[str, Any] | None:
        """The attributes that a copy needs, beyond those that the transform gives it."""
        return None

    def __repr__(self) -> str:
        return f"<functrace transform of {self.__wrapped__!r}>"


class Transformed(Wrapper):
    def __init__(self, f: Function, transform: Callable[[Function], Any], call: Function) -> None:
        super().__init__(f, transform)
        self._call = call

    @user_facing
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)


def stands_for(transform: Function, f: Function, **options: Any) -> Callable[[Function], Function]:
    """Decorates the function that carries out `transform(f, **options)`."""
    return functools.partial(Transformed, f, functools.partial(transform, **options))
