"""`jit` of an `nn.Module`."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from functrace.errors import UnsupportedError
from functrace.ir.origin import located
from functrace.staging import pytrees
from functrace.staging.objects import Snapshot, Store
from functrace.staging.wrappers import Function
from functrace.tracing.trace import state

# `jit` with its options, for a plain function.
Compile = Callable[[Function], Function]


class _Jit:
    """`module.forward`, compiled, with its assignments of tensors to attributes carried out after each run."""

    def __init__(self, module: nn.Module, compile: Compile) -> None:
        @compile
        @functools.wraps(module.forward)
        def traced(*args: Any, **kwargs: Any) -> tuple[Any, list[Store]]:
            snapshot = Snapshot([module, *pytrees.flatten((args, kwargs))[0]])
            try:
                result = module.forward(*args, **kwargs)
            finally:
                stores = snapshot.take_back_tracers()
            return result, stores

        @functools.wraps(module.forward)
        def forward(*args: Any, **kwargs: Any) -> Any:
            if state.trace is not None:
                return module.forward(*args, **kwargs)
            result, stores = traced(*args, **kwargs)
            for store in stores:
                store.apply()
            return result

        self.module, self.compile, self.traced, self.forward = module, compile, traced, forward


class _Forward:
    """Stands for `forward`. It has `__set__`, so that it also hides a `forward` set on the instance."""

    def __get__(self, instance: JittedModule | None, owner: type) -> Any:
        return owner.__bases__[1].forward if instance is None else instance._jit.forward  # type: ignore[attr-defined]

    def __set__(self, instance: JittedModule, forward: Function) -> None:
        raise AttributeError("The forward of a jitted module cannot be replaced. Replace it before jit.")


class JittedModule:
    """A module that shares its state with the original: it derives from its class and has the very same `__dict__`.

    So parameters, hooks, modes, `state_dict` keys and overridden methods need no forwarding.
    """

    __slots__ = ()
    _jit: _Jit
    forward = _Forward()

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """For code that makes another module of its own class, as slicing a Sequential does."""
        return cls.__bases__[1](*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._jit.compile, (self._jit.module,)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Module:
        return jit_module(copy.deepcopy(self._jit.module, memo), self._jit.compile)


def jit_module(module: nn.Module, compile: Compile) -> nn.Module:
    if isinstance(module, JittedModule):
        module = module._jit.module
    if any(map(nn.parameter.is_lazy, (*module.parameters(), *module.buffers()))):
        message = "functrace cannot jit a module whose lazy parameters have no shape yet."
        raise UnsupportedError(located(message, advice="Call it once first."))
    base = type(module)
    # Libraries look a model's class up by these names, and write them into checkpoints.
    namespace = {"__slots__": ("_jit",), "__module__": base.__module__, "__qualname__": base.__qualname__}
    metaclass: Any = type(base)
    jitted: nn.Module = object.__new__(metaclass(base.__name__, (JittedModule, base), namespace))
    object.__setattr__(jitted, "__dict__", vars(module))
    object.__setattr__(jitted, "_jit", _Jit(module, compile))
    return jitted


def jitted_function(f: Function) -> Function:
    """For a jitted module, the jitted function behind it. Anything else as it is."""
    return f._jit.traced if isinstance(f, JittedModule) else f
