"""The dispatcher: its modes and keys, and what else may be intercepting operators."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from functrace.torch_internals.autocast import autocast_enabled

_C: Any = torch._C
# Something true while the Python frames that start now would be compiled by `torch.compile`.
dynamo_callback = getattr(_C._dynamo.eval_frame, "get_eval_frame_callback", lambda: None)
no_torch_function = getattr(_C, "_disabled_torch_function_impl", None)
is_profiling: Any = getattr(torch.autograd, "_profiler_enabled", None)


def make_wrapper(
    cls: type, shape: Any, strides: Any, offset: int, dtype: Any, device: Any, requires_grad: bool
) -> Any:
    """A tensor of class `cls` with metadata and no memory."""
    wrap: Any = torch.Tensor._make_wrapper_subclass
    return wrap(cls, shape, strides, offset, None, dtype, torch.strided, device, False, requires_grad)


def without_autograd() -> Any:
    """Autograd records nothing, and composite operators reach a dispatch mode whole."""
    return _C._AutoDispatchBelowADInplaceOrView()


@contextmanager
def with_autograd() -> Iterator[None]:
    """Undo `without_autograd`."""
    keys, excluded = _C.DispatchKey, _C._SetExcludeDispatchKeyGuard
    with excluded(keys.AutogradFunctionality, False), excluded(keys.ADInplaceOrView, False):
        yield


def is_shallow_copy() -> bool:
    """In a handler of `detach`: whether C++ is copying a tensor's handle, and no operator was called."""
    return not _C._dispatch_tls_is_dispatch_key_excluded(_C.DispatchKey.PythonTLSSnapshot)


def with_python_kernels() -> Any:
    """Operators prefer their kernels in Python, which take symbolic sizes where those in C++ may not."""
    return _C._EnablePythonDispatcher()


def without_torch_function() -> Any:
    return _C.DisableTorchFunction()


def without_subclass_functions() -> Any:
    """Torch calls on a subclass give plain tensors. Function modes still see them."""
    return _C.DisableTorchFunctionSubclass()


def dispatches_plainly() -> bool:
    """In the function mode's handler: whether nothing else would see a call before our dispatch mode does."""
    if _C._len_torch_function_stack() or _C._len_torch_dispatch_stack() != 1:
        return False
    return not autocast_enabled() and bypasses_autograd()


def default_device() -> torch.device | None:
    """The device of an enclosing `torch.device(...)` or `set_default_device`, which are function modes."""
    return torch.get_default_device() if _C._len_torch_function_stack() else None


def bypasses_autograd() -> bool:
    """Whether operators now skip autograd and reach a dispatch mode, as those of traced code do."""
    excluded = _C._dispatch_tls_is_dispatch_key_excluded
    return excluded(_C.DispatchKey.AutogradFunctionality) and not excluded(_C.DispatchKey.Python)


def has_dynamo() -> bool:
    """Whether `torch.compile` may have been used, found without the seconds that importing it takes."""
    return hasattr(sys.modules.get("torch._dynamo"), "set_stance")


def is_being_recorded() -> bool:
    """Whether torch.jit.trace, make_fx, torch.export or fake tensors are at work. They cannot see a kernel."""
    if not _C._len_torch_dispatch_stack():
        return _C._is_tracing()
    keys = _C._TorchDispatchModeKey
    return _C._is_tracing() or any(map(_C._get_dispatch_mode, (keys.FAKE, keys.PROXY, keys.FUNCTIONAL)))


def is_functorch_wrapper(tensor: torch.Tensor) -> bool:
    return _C._functorch.is_functorch_wrapped_tensor(tensor)


def inside_torch_func() -> bool:
    return _C._are_functorch_transforms_active()


@contextmanager
def untraced() -> Iterator[None]:
    """Torch calls run for real, even in the middle of a trace."""
    with _C.DisableTorchFunction(), _C._DisableTorchDispatch(), _C._DisableAutocast():
        yield


@contextmanager
def dispatching_to(mode: Any) -> Iterator[None]:
    """Send this thread's operators to `mode.__torch_dispatch__`.

    TorchDispatchMode would also set process-wide flags, and import dynamo.
    """
    _C._push_on_torch_dispatch_stack(mode)
    try:
        yield
    finally:
        _C._pop_torch_dispatch_stack(None)


@contextmanager
def redispatching_to(mode: Any) -> Iterator[None]:
    """From inside a handler, dispatch again as the caller did, with its autocast state."""
    with _C._RestorePythonTLSSnapshot(), dispatching_to(mode):
        yield
