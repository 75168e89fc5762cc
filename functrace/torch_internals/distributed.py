"""DTensor and FSDP2. Nothing here imports them: they are of no interest until the user has."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

_API = "torch.distributed.tensor._api"
_FSDP = "torch.distributed.fsdp._fully_shard._fsdp_state"
_STATES = "torch.distributed._composable_state"


def _loaded(module: str, name: str) -> Any:
    return getattr(sys.modules.get(module), name, None)


def process_group(group: Any) -> Any:
    """The one that a functional collective was given, itself or by name."""
    c10d: Any = torch.distributed.distributed_c10d
    return c10d._resolve_process_group(group) if type(group) is str else group


def is_dtensor_class(cls: type) -> bool:
    return cls is _loaded(_API, "DTensor")


def is_pending_class(cls: type) -> bool:
    """Whether it is that of a functional collective's result, which waits at its first use."""
    return cls is _loaded("torch.distributed._functional_collectives", "AsyncCollectiveTensor")


def awaited(tensor: Any) -> torch.Tensor:
    if not is_pending_class(type(tensor)):
        return tensor
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction(), torch.no_grad():
        tensor.trigger_wait()
    return tensor.elem


def local_of(dtensor: Any) -> torch.Tensor:
    return dtensor._local_tensor


def spec_of(dtensor: Any) -> Any:
    """Its `mesh`, `placements`, and the `shape` and `stride` of the whole."""
    return dtensor._spec


def dtensor_class() -> Any:
    return _loaded(_API, "DTensor")


def make_dtensor(local: torch.Tensor, spec: Any, requires_grad: bool) -> Any:
    """With no history."""
    return dtensor_class()(local, spec, requires_grad=requires_grad)


def dtensor_method_of(function: type) -> str | None:
    """The method of DTensor that an autograd.Function carries out."""
    names = {"_FromTorchTensor": "from_local", "_ToTorchTensor": "to_local", "Redistribute": "redistribute"}
    return (
        names.get(function.__name__) if function.__module__.startswith("torch.distributed.tensor.") else None
    )


def dtensor_settings() -> tuple[int, bool]:
    """What `loss_parallel` and `implicit_replication` change."""
    dispatcher = dtensor_class()._op_dispatcher
    return len(dispatcher._custom_op_handlers), dispatcher._allow_implicit_replication


def patch_sharding_propagation(around: Callable[[], AbstractContextManager[Any]]) -> Callable[[], None]:
    """DTensor is to work out where an operator's results go inside `around()`."""
    if (dtensor := dtensor_class()) is None:
        return lambda: None
    owner, name = type(dtensor._op_dispatcher), "_propagate_op_sharding_dispatch_slow_path"
    original = getattr(owner, name)

    def propagate(*args: Any, **kwargs: Any) -> Any:
        with around():
            return original(*args, **kwargs)

    setattr(owner, name, propagate)
    return lambda: setattr(owner, name, original)


def fsdp_state(module: torch.nn.Module) -> Any:
    """None unless it was given to `fully_shard`."""
    find = _loaded(_FSDP, "_get_module_fsdp_state")
    return find and find(module)


def set_fsdp_state(module: torch.nn.Module, state: Any) -> None:
    _loaded(_STATES, "_insert_module_state")(module, state)


def is_fsdp_group(state: Any) -> bool:
    """Whether `fully_shard` was given a list of modules."""
    return len(state._modules) > 1


def sharded_count() -> int:
    """It goes up with each call of `fully_shard`."""
    states = sys.modules.get(_STATES)
    return len(states._module_state_mapping) if states else 0


def patch_fsdp(applies: Callable[[], bool], error: Callable[[], Exception]) -> Callable[[], None]:
    """Where `applies()`, the hook that gathers a module's parameters raises, and leaves its state as it was."""
    if (owner := _loaded(_FSDP, "FSDPState")) is None:
        return lambda: None
    original = owner._root_pre_forward

    def pre_forward(state: Any, *args: Any, **kwargs: Any) -> Any:
        if applies():
            state._training_state = type(state._training_state).IDLE
            raise error()
        return original(state, *args, **kwargs)

    owner._root_pre_forward = pre_forward
    return lambda: setattr(owner, "_root_pre_forward", original)
