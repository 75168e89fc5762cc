"""`jit` and `remat` of an `nn.Module`."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any, cast

from torch import nn

from functrace.errors import UnsupportedError
from functrace.ir.origin import located
from functrace.jitting.delegation import delegating_methods
from functrace.jitting.function import Jitted
from functrace.jitting.sharded import jit_blocks, share_sharding
from functrace.staging.wrappers import Function
from functrace.torch_internals.distributed import fsdp_state, sharded_count

# `jit` or `remat` with its options, for a plain function.
Compile = Callable[[Function], Function]


class _Jit:
    def __init__(self, module: nn.Module, compile: Compile, compile_part: Compile) -> None:
        @compile
        @functools.wraps(module.forward)
        def forward(*args: Any, **kwargs: Any) -> Any:
            return module.forward(*args, **kwargs)

        self.module, self.compile, self.transformed = module, compile, forward
        self.forward: Function = forward  # or what has been assigned, such as a wrapper for mixed precision
        self._sharded = 0
        self.compile_part = compile_part  # for a module inside, whose `forward` has other parameters
        self.parts: dict[int, nn.Module] = {}  # those so far, by the ids of the originals

    def current(self) -> Function:
        """`fully_shard` may come before `jit` or after it."""
        if self._sharded != (count := sharded_count()):
            self._sharded = count
            is_jitted = self.forward is self.transformed and isinstance(self.forward, Jitted)
            if is_jitted and jit_blocks(self.module, self.compile_part):
                self.forward = self.transformed = self.module.forward
        return self.forward


class _Forward:
    """Stands for `forward`. It has `__set__`, so that it also hides a `forward` set on the instance."""

    def __get__(self, instance: JittedModule | None, owner: type) -> Any:
        return owner._original.forward if instance is None else instance._jitted.current()  # type: ignore[attr-defined]

    def __set__(self, instance: JittedModule, forward: Function) -> None:
        """The original's `__dict__` is left alone, since the transformed function calls its `forward`."""
        replaced = copy.copy(instance._jitted)  # a new object, which the guards of an outer trace notice
        replaced.forward = forward
        object.__setattr__(instance, "_jitted", replaced)

    def __delete__(self, instance: JittedModule) -> None:
        self.__set__(instance, instance._jitted.transformed)


class JittedModule:
    """A module that shares its state with the original: it derives from its class and has the very same `__dict__`.

    So parameters, hooks, modes, `state_dict` keys and overridden methods need no forwarding.
    """

    __slots__ = ()
    _jitted: _Jit
    _original: Any  # the class
    forward = _Forward()

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """For code that makes another module of its own class, as slicing a Sequential does."""
        return cls._original(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._jitted.compile, (self._jitted.module,)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Module:
        own = self._jitted
        return jit_module(copy.deepcopy(own.module, memo), own.compile, own.compile_part)


def _jit_part(wrapper: JittedModule, part: nn.Module) -> nn.Module:
    """`part`, under each `jit` and `remat` that `wrapper` is under."""
    own = wrapper._jitted
    if isinstance(part, JittedModule):  # it has options of its own
        return part
    if id(part) not in own.parts:
        inner = _jit_part(own.module, part) if isinstance(own.module, JittedModule) else part
        own.parts[id(part)] = cast(nn.Module, own.compile_part(inner))
    return own.parts[id(part)]


def jit_module(module: nn.Module, compile: Compile, compile_part: Compile | None = None) -> nn.Module:
    if any(map(nn.parameter.is_lazy, (*module.parameters(), *module.buffers()))):
        message = "functrace cannot transform a module whose lazy parameters have no shape yet."
        raise UnsupportedError(located(message, advice="Call it once first."))
    base = module._original if isinstance(module, JittedModule) else type(module)
    # Libraries look a model's class up by these names, and write them into checkpoints.
    namespace = {"__module__": base.__module__, "__qualname__": base.__qualname__, "_original": base}
    # A jitted module's class may have been extended since, as by `fully_shard`.
    bases = (type(module),) if isinstance(module, JittedModule) else (JittedModule, base)
    namespace["__slots__"] = () if isinstance(module, JittedModule) else ("_jitted",)
    if not isinstance(module, JittedModule):
        namespace |= delegating_methods(module, _jit_part)
    metaclass: Any = type(base)
    jitted: nn.Module = object.__new__(metaclass(base.__name__, bases, namespace))
    object.__setattr__(jitted, "__dict__", vars(module))
    object.__setattr__(jitted, "_jitted", _Jit(module, compile, compile_part or compile))
    share_sharding(module, jitted)
    return jitted


def jitted_function(f: Function) -> Function:
    """For a jitted module, the jitted function behind it. Anything else as it is."""
    return f._jitted.forward if isinstance(f, JittedModule) else f


def without_jit(module: nn.Module) -> nn.Module:
    """A second `jit` replaces the first, but no `remat` and no assigned `forward`."""
    if isinstance(module, JittedModule) and isinstance(module._jitted.forward, Jitted):
        if fsdp_state(module) is not fsdp_state(module._jitted.module):  # it has been sharded since
            return module
        return module._jitted.module if module._jitted.forward is module._jitted.transformed else module
    return module
