"""The private names that tracing cannot do without."""

from __future__ import annotations

import functools
import operator

import torch
import torch.utils._pytree
import torch.utils.checkpoint

from functrace.errors import BackendError

REQUIRED = (
    "_C._AutoDispatchBelowADInplaceOrView",
    "_C._DisableTorchDispatch",
    "_C._DisableAutocast",
    "_C._SetExcludeDispatchKeyGuard",
    "autograd.Variable._execution_engine",
    "_C.DisableTorchFunction",
    "_C.DisableTorchFunctionSubclass",
    "_C._swap_tensor_impl",
    "_C._EnablePythonDispatcher",
    "_C._RestorePythonTLSSnapshot",
    "_C._push_on_torch_dispatch_stack",
    "_C._pop_torch_dispatch_stack",
    "_C._dispatch_has_kernel_for_dispatch_key",
    "_C._dispatch_kernel_for_dispatch_key_is_fallthrough",
    "_C._dispatch_key_for_device",
    "_C._dispatch_key_parse",
    "_C._select_batch_norm_backend",
    "_C._autocast_supported_devices",
    "_C._disabled_torch_function_impl",
    "_C._is_any_autocast_enabled",
    "_C._len_torch_function_stack",
    "_C._len_torch_dispatch_stack",
    "_C._dispatch_tls_is_dispatch_key_excluded",
    "_C._get_dispatch_mode",
    "_C._is_tracing",
    "_library.custom_ops.OPDEFS",
    "_is_all_true",
    "Tensor._is_zerotensor",
    "Tensor._base",
    "Tensor._version",
    "_C._current_graph_task_id",
    "_C._will_engine_execute_node",
    "_C._FunctionBase._register_hook_dict",
    "autograd._is_checkpoint_valid",
    "autograd.graph._engine_run_backward",
    "autograd.function._SingleLevelFunction",
    "utils.checkpoint._checkpoint_without_reentrant_generator",
    "_C._functorch.is_functorch_wrapped_tensor",
    "_C._functorch._vmap_increment_nesting",
    "_C._functorch._vmap_decrement_nesting",
    "_C._functorch._add_batch_dim",
    "_C._functorch._remove_batch_dim",
    "_C._are_functorch_transforms_active",
    "Tensor._backward_hooks",
    "autograd.forward_ad._current_level",
    "autograd._profiler_enabled",
    "utils._pytree.SUPPORTED_NODES",
    "nn.Module._apply",
    "nn.Module._call_impl",
    "nn.Module._compiled_call_impl",
    "nn.utils.parametrize._cache",
    "nn.utils.parametrize._cache_enabled",
    "nn.utils.stateless._functional_call",
    "nn.parallel.DistributedDataParallel._pre_forward",
    "Tensor._make_wrapper_subclass",
    "_ops.OpOverload",
    "_ops.OpOverloadPacket.__getattr__",
    "_ops._OpNamespace.__getattr__",
)


def missing_names() -> list[str]:
    def exists(path: str) -> bool:
        try:
            operator.attrgetter(path)(torch)
        except AttributeError:
            return False
        return True

    return [f"torch.{path}" for path in REQUIRED if not exists(path)]


@functools.cache
def ensure_supported() -> None:
    if missing := missing_names():
        raise BackendError(
            f"functrace cannot trace with torch {torch.__version__}: it lacks {', '.join(missing)}."
        )
