"""`jit` of an `nn.Module`."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from functrace.errors import UnsupportedError
from functrace.ir.origin import located
from functrace.staging.wrappers import Function

# `jit` with its options, for a plain function.
Compile = Callable[[Function], Function]


class _Jit:
    def __init__(self, module: nn.Module, compile: Compile) -> None:
        @compile
        @functools.wraps(module.forward)
        def forward(*args: Any, **kwargs: Any) -> Any:
            return module.forward(*args, **kwargs)

        self.module, self.compile, self.forward = module, compile, forward


class _Forward:
    """Stands for `forward`. It has `__set__`, so that it also hides a `forward` set on the instance."""

    def __get__(self, instance: JittedModule | None, owner: type) -> Any:
        return owner.__bases__[1].forward if instance is None else instance._jitted.forward  # type: ignore[attr-defined]

    def __set__(self, instance: JittedModule, forward: Function) -> None:
        raise AttributeError("The forward of a jitted module cannot be replaced. Replace it before jit.")


class JittedModule:
    """A module that shares its state with the original: it derives from its class and has the very same `__dict__`.

    So parameters, hooks, modes, `state_dict` keys and overridden methods need no forwarding.
    """

    __slots__ = ()
    _jitted: _Jit
    forward = _Forward()

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """For code that makes another module of its own class, as slicing a Sequential does."""
        return cls.__bases__[1](*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._jitted.compile, (self._jitted.module,)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Module:
        return jit_module(copy.deepcopy(self._jitted.module, memo), self._jitted.compile)


def jit_module(module: nn.Module, compile: Compile) -> nn.Module:
    if isinstance(module, JittedModule):
        module = module._jitted.module
    if any(map(nn.parameter.is_lazy, (*module.parameters(), *module.buffers()))):
        message = "functrace cannot jit a module whose lazy parameters have no shape yet."
        raise UnsupportedError(located(message, advice="Call it once first."))
    base = type(module)
    # Libraries look a model's class up by these names, and write them into checkpoints.
    namespace = {"__slots__": ("_jitted",), "__module__": base.__module__, "__qualname__": base.__qualname__}
    metaclass: Any = type(base)
    jitted: nn.Module = object.__new__(metaclass(base.__name__, (JittedModule, base), namespace))
    object.__setattr__(jitted, "__dict__", vars(module))
    object.__setattr__(jitted, "_jitted", _Jit(module, compile))
    return jitted


def jitted_function(f: Function) -> Function:
    """For a jitted module, the jitted function behind it. Anything else as it is."""
    return f._jitted.forward if isinstance(f, JittedModule) else f
