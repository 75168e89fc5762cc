"""The calls that no mode sees: `Function.apply`, `checkpoint`, `is_compiling`, and `DistributedDataParallel`.

They are replaced only while some thread is tracing, and the replacements defer to torch on every other.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointFunction

from functrace import torch_internals
from functrace.errors import UnsupportedError
from functrace.ir.origin import located
from functrace.ir.sizes import Size
from functrace.torch_internals import distributed
from functrace.torch_internals import patches as private
from functrace.tracing.modes.functions import Interceptor
from functrace.tracing.modes.optimizer_math import REPLACEMENTS, patch_optimizer_math
from functrace.tracing.trace import current_trace, state
from functrace.tracing.wrappers.operators import method_of, planning


def _is_traced() -> bool:
    return state.trace is not None and torch_internals.bypasses_autograd()


def _apply(otherwise: Interceptor, function: type, /, *args: Any, **kwargs: Any) -> Any:
    if method := method_of(function):
        return method(*args, **kwargs)
    if function is CheckpointFunction:
        checkpointed, _, *arguments = args
        with current_trace().region():
            return checkpointed(*arguments)
    return otherwise(function, *args, **kwargs)


def _checkpoint(context_fn: Callable[[], tuple[Any, Any]]) -> Iterator[None]:
    """The generator that a non-reentrant checkpoint advances before its function runs, and again after."""
    context = context_fn()[0]
    # A dispatch mode here is selective checkpointing, which chooses what to save and changes no value.
    with (
        current_trace().region(),
        contextlib.nullcontext() if hasattr(context, "__torch_dispatch__") else context,
    ):
        yield


def _patch_is_compiling() -> Callable[[], None]:
    """Libraries ask this before they read a mask to take a shortcut, which under vmap they cannot."""
    original = torch.compiler.is_compiling

    def is_compiling() -> bool:
        return (state.trace is not None and not state.trace.has_single_values) or original()

    torch.compiler.is_compiling = is_compiling
    return lambda: setattr(torch.compiler, "is_compiling", original)


def _patch_compile() -> Callable[[], None]:
    """`torch.cond` and its like compile a wrapper of their operator on every call. A trace wants only the operator."""
    original = torch.compile

    def compile(model: Any = None, **options: Any) -> Any:
        is_wrapper = type(model) is types.FunctionType and model.__module__.startswith("torch.")
        return model if is_wrapper and _is_traced() else original(model, **options)

    torch.compile = compile
    return lambda: setattr(torch, "compile", original)


def _patch_backward_hook(traced: type) -> Callable[[], None]:
    """A module makes one in each call if it has backward hooks. torch's own needs a `grad_fn`."""
    owner: Any = torch.nn.modules.module
    original = owner.BackwardHook
    owner.BackwardHook = lambda *args: (traced if _is_traced() else original)(*args)
    return lambda: setattr(owner, "BackwardHook", original)


def _refuse_data_parallel() -> None:
    """Its forward arms the reduction of gradients, so the ranks would drift apart on each call that skips it."""
    if _is_traced():
        advice = "Put it outermost, as in DistributedDataParallel(functrace.jit(module))."
        raise UnsupportedError(located("functrace cannot trace DistributedDataParallel.", advice=advice))


def _fsdp_error() -> UnsupportedError:
    message = "functrace cannot trace the hooks by which fully_shard gathers and frees parameters."
    advice = (
        "Transform modules and not a function that calls them: functrace.jit(model), or "
        "fully_shard(functrace.remat(block, budget=...)) for each block. Call backward() outside."
    )
    return UnsupportedError(located(message, advice=advice))


def _patch_to_call(owner: Any, name: str, before: Callable[[], None]) -> Callable[[], None]:
    original = getattr(owner, name)

    def patched(*args: Any, **kwargs: Any) -> Any:
        if _is_traced():
            before()
        return original(*args, **kwargs)

    setattr(owner, name, patched)
    return lambda: setattr(owner, name, original)


def _refuse_event() -> None:
    """The function's work is queued only after it returns, and later calls would not come here at all."""
    advice = "Order streams outside the function. It runs on the stream that is current when it is called."
    raise UnsupportedError(located("functrace cannot trace CUDA events, or a stream's wait.", advice=advice))


def _note_synchronization() -> None:
    current_trace().reader.require("its call of torch.cuda.synchronize", lambda: False)


def _note_seeding(device_type: str) -> None:
    if state.trace is not None:
        state.trace.reader.seeding.note_seeding(device_type)


def _is_jitted() -> bool:
    return _is_traced() and current_trace().training.caller is not None


def _step_unless(found_inf: list[torch.Tensor], step: Callable[[], Any]) -> Any:
    caller = current_trace().training.caller
    assert caller is not None
    return caller.run_unless(torch.stack([x.to(found_inf[0].device) for x in found_inf]).any(), step)


def _without_dynamo() -> Any:
    """A function that `torch.compile` has wrapped is traced as it is written."""
    return (
        torch.compiler.set_stance("force_eager") if torch_internals.has_dynamo() else contextlib.nullcontext()
    )


class Patches:
    """A context that any number of threads may be in. `apply_function` stands for `Function.apply`."""

    def __init__(self, apply_function: Interceptor, backward_hook: type) -> None:
        self._backward_hook = backward_hook
        self._apply = functools.partial(_apply, apply_function)
        self._lock = threading.Lock()
        self._users = 0
        self._undo = contextlib.ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._undo.enter_context(_without_dynamo())
                self._undo.callback(_patch_compile())
                self._undo.callback(private.patch_function_apply(_is_traced, self._apply))
                self._undo.callback(private.patch_checkpoint(_is_traced, _checkpoint))
                self._undo.callback(private.patch_functional_call(_is_traced))
                self._undo.callback(private.patch_flatten_parameters(_is_traced))
                self._undo.callback(_patch_is_compiling())
                self._undo.callback(_patch_backward_hook(self._backward_hook))
                self._undo.callback(private.patch_data_parallel(_refuse_data_parallel))
                self._undo.callback(distributed.patch_sharding_propagation(planning))
                self._undo.callback(distributed.patch_fsdp(_is_traced, _fsdp_error))
                self._undo.callback(private.patch_device_seeding(_note_seeding))
                self._undo.callback(private.patch_operator_lookup())
                self._undo.callback(_patch_to_call(torch.cuda.Event, "record", _refuse_event))
                self._undo.callback(_patch_to_call(torch.cuda.Event, "wait", _refuse_event))
                self._undo.callback(_patch_to_call(torch.cuda, "synchronize", _note_synchronization))
                self._undo.callback(private.patch_symbolic_ints(Size.take_over))
                self._undo.callback(private.patch_grad_scaler(_is_jitted, _step_unless))
                self._undo.callback(patch_optimizer_math())
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._undo.close()


def is_patch(value: Any) -> bool:
    """Whether `value` stands in for something of torch's, and only while some thread is tracing."""
    if any(value is replacement for _, replacement in REPLACEMENTS.values()):
        return True
    function = value.__func__ if type(value) is classmethod else value
    is_closure = type(function) is types.FunctionType and function.__closure__ is not None
    return is_closure and function.__code__.co_filename in (__file__, private.__file__, distributed.__file__)
