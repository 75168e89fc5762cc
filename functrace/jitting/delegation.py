"""The methods that a wrapper passes on to a module inside it, as a peft model does with `generate`.

Such a method never calls the wrapper's `forward`. So while it runs, calls of that inner module are jitted, as they
would be for `jit(inner).generate`. No module is replaced, since code may compare them by identity.
"""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import nn

from functrace.staging.wrappers import Function
from functrace.torch_internals.state import calls_redirected
from functrace.tracing.trace import state

# (a jitted module, one of the modules inside it) -> that one, jitted alike
JitPart = Callable[[Any, nn.Module], nn.Module]


def _methods(cls: type) -> dict[str, Function]:
    """The public ones that a plain module lacks."""
    members = {name: x for owner in reversed(cls.__mro__) for name, x in vars(owner).items()}
    functions = ((name, x) for name, x in members.items() if type(x) is types.FunctionType)
    return {name: x for name, x in functions if not name.startswith("_") and not hasattr(nn.Module, name)}


def _inner(module: nn.Module) -> list[nn.Module]:
    return list(module.modules())[1:]


@contextlib.contextmanager
def _jitting(wrapper: Any, parts: Iterable[nn.Module], jit_part: JitPart) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for part in parts:
            stack.enter_context(calls_redirected(part, jit_part(wrapper, part)))
        yield


def _passing_on(name: str, method: Function, jit_part: JitPart) -> Function:
    @functools.wraps(method)
    def passing_on(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if state.trace is not None:
            return method(self, *args, **kwargs)
        with _jitting(self, (x for x in _inner(self) if hasattr(type(x), name)), jit_part):
            return method(self, *args, **kwargs)

    return passing_on


def _looking_up(look_up: Function, jit_part: JitPart) -> Function:
    def __getattr__(self: nn.Module, name: str) -> Any:
        found = look_up(self, name)
        owner: Any = found.__self__ if type(found) is types.MethodType and state.trace is None else None
        if owner is None or not any(owner is x for x in _inner(self)):
            return found

        @functools.wraps(found)
        def passing_on(*args: Any, **kwargs: Any) -> Any:
            with _jitting(self, [owner] if state.trace is None else [], jit_part):
                return found(*args, **kwargs)

        return passing_on

    return __getattr__


def delegating_methods(module: nn.Module, jit_part: JitPart) -> dict[str, Function]:
    """Overrides for the methods that an inner module has a version of, and for a `__getattr__` that gives theirs."""
    cls: Any = type(module)
    inner = [_methods(kind) for kind in set(map(type, _inner(module)))]
    overrides = {
        name: _passing_on(name, method, jit_part)
        for name, method in _methods(cls).items()
        if any(methods.get(name, method) is not method for methods in inner)
    }
    if cls.__getattr__ is not nn.Module.__getattr__:
        overrides["__getattr__"] = _looking_up(cls.__getattr__, jit_part)
    return overrides
