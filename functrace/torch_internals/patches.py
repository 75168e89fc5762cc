"""Replacing private functions of torch. Each `patch_` returns what undoes it."""

from __future__ import annotations

import inspect
import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.utils._pytree
import torch.utils.checkpoint


def patch_function_apply(applies: Callable[[], bool], handler: Callable[..., Any]) -> Callable[[], None]:
    """Where `applies()`, send an autograd.Function's `apply` to `handler(cls, *arguments)`. Returns the undo."""
    if not isinstance(vars(torch.autograd.Function)["apply"], classmethod):
        return _patch_native_apply(applies, handler)
    base: Any = torch.autograd.function._SingleLevelFunction

    def apply(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        return handler(cls, *args, **kwargs) if applies() else super(base, cls).apply(*args, **kwargs)

    base.apply = classmethod(apply)
    return lambda: delattr(base, "apply")


def _patch_native_apply(applies: Callable[[], bool], handler: Callable[..., Any]) -> Callable[[], None]:
    """From torch 2.14 `apply` is written in C++, so one bound earlier, as by `f = F.apply`, cannot be replaced.

    It does ask the class for `_backward_cls`, and then for `forward`. There it is handed the handler.
    """
    function: Any = torch.autograd.Function
    metaclass: Any = type(function)
    native, pending = vars(function)["apply"], threading.local()

    def takes_context(cls: Any) -> bool:
        return cls.setup_context is function.setup_context

    def apply(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not applies():
            return native.__get__(None, cls)(*args, **kwargs)
        if not takes_context(cls):
            bound = inspect.signature(cls.forward).bind(*args, **kwargs)
            bound.apply_defaults()
            args, kwargs = bound.args, bound.kwargs
        return handler(cls, *args, **kwargs)

    def attribute(cls: Any, name: str) -> Any:
        if name == "_backward_cls" and applies():
            pending.call = cls, torch.is_grad_enabled()
        elif name == "forward" and getattr(pending, "call", [None])[0] is cls:
            grad_mode = vars(pending).pop("call")[1]

            def forward(*args: Any, **kwargs: Any) -> Any:
                with torch.set_grad_enabled(grad_mode):
                    return handler(cls, *args[takes_context(cls) :], **kwargs)

            return forward
        return type.__getattribute__(cls, name)

    def undo() -> None:
        function.apply = native
        del metaclass.__getattribute__

    function.apply, metaclass.__getattribute__ = classmethod(apply), attribute
    return undo


def patch_checkpoint(applies: Callable[[], bool], handler: Callable[..., Any]) -> Callable[[], None]:
    """Where `applies()`, make `handler(context_fn)` the generator behind a non-reentrant checkpoint."""
    module, name = torch.utils.checkpoint, "_checkpoint_without_reentrant_generator"
    name += "_impl" * hasattr(module, f"{name}_impl")
    original = getattr(module, name)

    def generator(*args: Any, **kwargs: Any) -> Any:
        if not applies():
            return original(*args, **kwargs)
        return handler(kwargs["context_fn"] if name.endswith("_impl") else args[2])

    setattr(module, name, generator)
    return lambda: setattr(module, name, original)


def patch_functional_call(applies: Callable[[], bool]) -> Callable[[], None]:
    """Where `applies()`, have `functional_call` also restore the list in which an RNN caches its weights.

    torch leaves the given tensors there until the next forward, and a trace that stores tensors is not reused.
    """
    module: Any = torch.nn.utils.stateless
    original = module._functional_call

    def functional_call(root: Any, *args: Any, **kwargs: Any) -> Any:
        layers = [x for x in root.modules() if isinstance(x, torch.nn.RNNBase)] if applies() else []
        caches = [{name: vars(x)[name] for name in ("_flat_weights", "_flat_weight_refs")} for x in layers]
        try:
            return original(root, *args, **kwargs)
        finally:
            for layer, cache in zip(layers, caches, strict=True):
                vars(layer).update(cache)

    module._functional_call = functional_call
    return lambda: setattr(module, "_functional_call", original)


def patch_flatten_parameters(applies: Callable[[], bool]) -> Callable[[], None]:
    """Where `applies()`, an RNN leaves its weights where they are. On a GPU it would move them into one buffer."""
    owner: Any = torch.nn.RNNBase
    original = owner.flatten_parameters

    def flatten_parameters(self: Any) -> None:
        if not applies():
            original(self)

    owner.flatten_parameters = flatten_parameters
    return lambda: setattr(owner, "flatten_parameters", original)


def patch_data_parallel(before: Callable[[], None]) -> Callable[[], None]:
    """Call `before` as a DistributedDataParallel's forward starts, even one that was bound earlier."""
    owner: Any = torch.nn.parallel.DistributedDataParallel
    original = owner._pre_forward

    def pre_forward(*args: Any, **kwargs: Any) -> Any:
        before()
        return original(*args, **kwargs)

    owner._pre_forward = pre_forward
    return lambda: setattr(owner, "_pre_forward", original)


def patch_device_seeding(before: Callable[[str], None]) -> Callable[[], None]:
    """Call `before(device type)` as `torch.cuda.manual_seed` or the like starts, even one that was bound earlier.

    Calls from `torch.manual_seed` and `fork_rng` are left out. Those set the CPU's generator too, which shows.
    """
    helpers = {
        "cuda": (torch.cuda.random, "_lazy_call"),
        "xpu": (torch.xpu.random, "_lazy_call"),
        "mps": (torch.mps, "_get_default_mps_generator"),
    }
    originals = {device_type: getattr(*helper) for device_type, helper in helpers.items()}

    def announcing(device_type: str) -> Callable[..., Any]:
        def helper(*args: Any, **kwargs: Any) -> Any:
            caller: Any = sys._getframe(1)
            sets = "seed" in caller.f_code.co_name or caller.f_code.co_name == "set_rng_state"
            if sets and caller.f_back.f_code.co_filename != torch.random.__file__:
                before(device_type)
            return originals[device_type](*args, **kwargs)

        return helper

    def undo() -> None:
        for device_type, (module, name) in helpers.items():
            setattr(module, name, originals[device_type])

    for device_type, (module, name) in helpers.items():
        setattr(module, name, announcing(device_type))
    return undo


def patch_operator_lookup() -> Callable[[], None]:
    """Make the first look-up of an operator in `torch.ops` atomic.

    Two threads can each create its object, and the second replaces and frees the first. The dispatcher may
    have cached a borrowed pointer to that one, and then crashes on the way to a dispatch mode.
    """
    owners: Any = torch._ops._OpNamespace, torch._ops.OpOverloadPacket
    originals, lock = {owner: owner.__getattr__ for owner in owners}, threading.RLock()

    def locked(original: Callable[[Any, str], Any]) -> Callable[[Any, str], Any]:
        def look_up(self: Any, name: str) -> Any:
            with lock:
                return vars(self)[name] if name in vars(self) else original(self, name)

        return look_up

    def undo() -> None:
        for owner, original in originals.items():
            owner.__getattr__ = original

    for owner, original in originals.items():
        owner.__getattr__ = locked(original)
    return undo


def patch_symbolic_ints(made: Callable[[Any, Any], None]) -> Callable[[], None]:
    """Call `made(it, its node)` for each `SymInt` that C++ hands to Python."""
    original = torch.SymInt.__init__

    def init(self: Any, node: Any) -> None:
        original(self, node)
        made(self, node)

    torch.SymInt.__init__ = init  # type: ignore[method-assign]
    return lambda: setattr(torch.SymInt, "__init__", original)


def patch_grad_scaler(
    applies: Callable[[], bool], step_unless: Callable[[list[torch.Tensor], Callable[[], Any]], Any]
) -> Callable[[], None]:
    """Where `applies()`, a scaler steps by `step_unless(flags, step)`. Returns the undo.

    It also empties its table of optimizers where it would replace it, so that a whole step changes no Python state.
    """
    owner: Any = torch.amp.GradScaler
    originals = {name: vars(owner)[name] for name in ("_maybe_opt_step", "update")}

    def maybe_step(self: Any, optimizer: Any, state: Any, *args: Any, **kwargs: Any) -> Any:
        if not applies():
            return originals["_maybe_opt_step"](self, optimizer, state, *args, **kwargs)
        return step_unless(
            list(state["found_inf_per_device"].values()), partial(optimizer.step, *args, **kwargs)
        )

    def update(self: Any, *args: Any, **kwargs: Any) -> None:
        table = vars(self).get("_per_optimizer_states")
        originals["update"](self, *args, **kwargs)
        if table is not None and applies():
            table.clear()
            self._per_optimizer_states = table

    def undo() -> None:
        for name, original in originals.items():
            setattr(owner, name, original)

    owner._maybe_opt_step, owner.update = maybe_step, update
    return undo
