"""Every private torch name that functrace relies on. Nothing else in the package may use one."""

from __future__ import annotations

import functools
import operator
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any, NamedTuple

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
    "_C._RestorePythonTLSSnapshot",
    "_C._push_on_torch_dispatch_stack",
    "_C._pop_torch_dispatch_stack",
    "_C._dispatch_has_kernel_for_dispatch_key",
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
    "_C._FunctionBase._register_hook_dict",
    "autograd._is_checkpoint_valid",
    "autograd.graph._engine_run_backward",
    "autograd.function._SingleLevelFunction",
    "utils.checkpoint._checkpoint_without_reentrant_generator",
    "_C._functorch.is_functorch_wrapped_tensor",
    "_C._are_functorch_transforms_active",
    "Tensor._backward_hooks",
    "autograd.forward_ad._current_level",
    "autograd._profiler_enabled",
    "utils._pytree.SUPPORTED_NODES",
    "nn.Module._apply",
    "nn.utils.parametrize._cache",
    "nn.utils.parametrize._cache_enabled",
    "nn.utils.stateless._functional_call",
    "nn.parallel.DistributedDataParallel._pre_forward",
    "Tensor._make_wrapper_subclass",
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


_C: Any = torch._C
# An ATen operator overload, such as torch.ops.aten.add.Tensor.
Op = Any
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


def run_backward(roots: Any, cotangents: Any, leaves: Any) -> tuple[torch.Tensor | None, ...]:
    """`torch.autograd.grad` on this thread, with the formulas that are meant to be differentiated again."""
    engine: Any = torch.autograd.Variable._execution_engine
    with torch.autograd.set_multithreading_enabled(False):
        return engine.run_backward(
            tuple(roots), tuple(cotangents), True, True, tuple(leaves), True, accumulate_grad=False
        )


def is_shallow_copy() -> bool:
    """In a handler of `detach`: whether C++ is copying a tensor's handle, and no operator was called."""
    return not _C._dispatch_tls_is_dispatch_key_excluded(_C.DispatchKey.PythonTLSSnapshot)


def without_torch_function() -> Any:
    return _C.DisableTorchFunction()


def without_subclass_functions() -> Any:
    """Torch calls on a subclass give plain tensors. Function modes still see them."""
    return _C.DisableTorchFunctionSubclass()


def swap_contents(a: torch.Tensor, b: torch.Tensor) -> None:
    """Exchange all but their identities, classes and attributes. `swap_tensors` refuses weakly held ones."""
    _C._swap_tensor_impl(a, b)


def without_autocast() -> Any:
    return _C._DisableAutocast()


def autocast_enabled() -> bool:
    return _C._is_any_autocast_enabled()


def caller_autocast_dtype(device: torch.device) -> torch.dtype | None:
    """From inside a handler, where autocast is always off, the dtype that the caller was casting to."""
    with _C._RestorePythonTLSSnapshot():
        enabled = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
        return torch.get_autocast_dtype(device.type) if enabled else None


def dispatches_plainly() -> bool:
    """In the function mode's handler: whether nothing else would see a call before our dispatch mode does."""
    if _C._len_torch_function_stack() or _C._len_torch_dispatch_stack() != 1:
        return False
    return not _C._is_any_autocast_enabled() and bypasses_autograd()


def default_device() -> torch.device | None:
    """The device of an enclosing `torch.device(...)` or `set_default_device`, which are function modes."""
    return torch.get_default_device() if _C._len_torch_function_stack() else None


def bypasses_autograd() -> bool:
    """Whether operators now skip autograd and reach a dispatch mode, as those of traced code do."""
    excluded = _C._dispatch_tls_is_dispatch_key_excluded
    return excluded(_C.DispatchKey.AutogradFunctionality) and not excluded(_C.DispatchKey.Python)


def inside_dual_level() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def is_lazy(tensor: torch.Tensor) -> bool:
    """Whether its memory does not hold its values. Some of autograd's zero gradients have none at all."""
    return tensor.is_neg() or tensor.is_conj() or tensor._is_zerotensor()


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


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks)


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


class Signature(NamedTuple):
    namespace: str
    name: str
    overload: str
    arguments: tuple[str, ...]
    outs: tuple[str, ...]  # the keyword arguments that receive results
    written: tuple[str, ...]  # every argument that the schema says is written
    returns: int
    returns_alias: bool
    composite: bool


def _composite_key(op: Op) -> Any:
    """Where torch keeps a definition of `op` in other operators. That of a `_foreach_` one is a loop."""
    # These take a view and clone it. narrow_copy has a kernel of its own.
    if torch.Tag.view_copy in op.tags and not op._schema.is_mutable and "narrow" not in op.name():
        return _C.DispatchKey.CompositeExplicitAutogradNonFunctional
    loops = op.name().startswith("aten::_foreach_")
    return _C.DispatchKey.CompositeExplicitAutograd if loops else _C.DispatchKey.CompositeImplicitAutograd


def signature_of(op: Op) -> Signature:
    schema = op._schema
    namespace, name = schema.name.split("::")
    written = [
        argument for argument in schema.arguments if argument.alias_info and argument.alias_info.is_write
    ]
    try:
        composite = _C._dispatch_has_kernel_for_dispatch_key(op.name(), _composite_key(op))
    except RuntimeError:  # operators outside the dispatcher, such as prim::device
        composite = False
    return Signature(
        namespace,
        name,
        schema.overload_name,
        tuple(argument.name for argument in schema.arguments),
        tuple(argument.name for argument in written if argument.kwarg_only),
        tuple(argument.name for argument in written),
        len(schema.returns),
        any(result.alias_info and not result.alias_info.is_write for result in schema.returns),
        composite and "sobol" not in name,  # those kernels work on raw memory
    )


def python_derivative_of(op: Op) -> Callable[[], Any] | None:
    """For an operator from `torch.library.custom_op`: gives what `register_autograd` last gave it."""
    definition = torch._library.custom_ops.OPDEFS.get(op.name())
    return definition and (lambda: (definition._backward_fn, definition._setup_context_fn))


def run_composite(op: Op, args: Any, kwargs: Any) -> Any:
    """Run torch's own definition of `op` in terms of other operators."""
    return op._op_dk(_composite_key(op), *args, **kwargs)


# The count of writes that autograd checks.
VERSION_ATTRIBUTE = "_version"
version_of: Callable[[torch.Tensor], int] = operator.attrgetter(VERSION_ATTRIBUTE)


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that autograd takes `tensor` for a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def is_frozen_view(tensor: torch.Tensor) -> bool:
    """Whether it is a view that autograd allows no write to, such as a piece of a `chunk`."""
    kinds = _C._autograd.CreationMeta
    return tensor._base is not None and _C._autograd._get_creation_meta(tensor) != kinds.DEFAULT


def negated_view(tensor: torch.Tensor) -> torch.Tensor:
    return torch._neg_view(tensor)


def as_base(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor`, which has no history, as one that autograd does not take for a view."""
    return tensor if tensor._base is None else tensor.detach()


def unchecked_alias(tensor: torch.Tensor) -> torch.Tensor:
    """The memory and the present history of `tensor`, with a count of writes of its own."""
    return torch.ops.aten._unsafe_view.default(tensor, tensor.shape) if tensor.requires_grad else tensor.data


def version_counter_of(tensor: torch.Tensor) -> torch.Tensor:
    """An empty tensor that shares the count of writes of `tensor`."""
    counter = tensor.detach()
    counter.data = _empty_on(tensor.device)
    return counter


@functools.cache
def _empty_on(device: torch.device) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.empty(0, device=device)


def with_history_of(model: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    """The memory of `value`, with the present history of `model`."""
    with torch.inference_mode(False), torch.enable_grad():
        tensor = unchecked_alias(model)
    tensor.data = value
    return tensor


def with_weak_history_of(model: torch.Tensor, value: torch.Tensor) -> Callable[[], torch.Tensor | None]:
    """Gives `with_history_of(model, value)` while that history lives, or None before torch 2.12."""
    if not hasattr(_C._autograd, "_make_saved_tensor"):
        return lambda: None
    with torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: value):
        return _C._autograd._make_saved_tensor(model, is_output=True, is_inplace_on_view=True).unpack


def direct_apply(function: Any) -> Any:
    """`function.apply`, without the Python in front of it that only torch.func needs."""
    if _C._are_functorch_transforms_active():
        return function.apply
    return super(torch.autograd.Function, function).apply


def with_direct_backward(function: Any) -> Any:
    """Has autograd call a Function's `backward` without first choosing, each time, between that and `vjp`."""
    function._backward_cls.apply = function.backward
    return function


def backward_pass_id() -> int:
    return _C._current_graph_task_id()


def keep_for_backward_pass(value: object) -> None:
    """Keep `value` alive until the backward pass that is running ends, even by an error."""
    engine: Any = torch.autograd.Variable._execution_engine
    engine.queue_callback(lambda: value)


def requested_nodes() -> Callable[[Any], bool]:
    """A test for the nodes whose outputs may be among the `inputs` of the backward pass that is running.

    The engine does not tell those from the nodes on the way to them. So they are read from the frame that
    started it, which is on another thread if the node runs on a GPU.
    """
    if torch.autograd._is_checkpoint_valid():  # there are no `inputs`
        return lambda _: False
    code, calls = torch.autograd.graph._engine_run_backward.__code__, []
    frame: Any
    for frame in sys._current_frames().values():
        while frame is not None:
            if frame.f_code is code:
                calls.append(frame.f_locals["args"])
            frame = frame.f_back
    if not calls:  # started from C++
        return lambda _: True
    inputs = [x for _, _, _, requested, *_ in calls for x in requested]
    return {x.grad_fn if isinstance(x, torch.Tensor) else x.node for x in inputs}.__contains__


def told_of_hooks(function: Any) -> Any:
    """Has an autograd.Function's `before_hook(ctx, output)` called for a hook on an output, or on its node."""

    def notifying(register: Callable[..., Any]) -> Callable[..., Any]:
        def method(node: Any, argument: Any) -> Any:
            function.before_hook(node, argument if isinstance(argument, torch.Tensor) else None)
            return register(node, argument)

        return method

    for name in ("_register_hook_dict", "register_hook", "register_prehook"):
        setattr(function._backward_cls, name, notifying(getattr(function._backward_cls, name)))
    return function


def storage_identity(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def storage_use_count(storage: torch.UntypedStorage) -> int:
    """The references to the storage in C++. It is not in REQUIRED, so callers must allow for an AttributeError."""
    return _C._storage_Use_Count(storage._cdata)


# The CPU generator's state is a Mersenne Twister: seed (8 bytes), words left (4), a flag (4), position (8),
# and the words. Only the top bit of the first word ever reaches a number that is still to be drawn.
_TWISTER_BYTES, _POSITION, _FIRST_WORD = 5056, slice(16, 24), slice(24, 27)


def is_newly_seeded(state: bytes) -> bool:
    """Whether a CPU generator in `state` has drawn nothing since it was seeded, and bears no stamp."""
    return len(state) == _TWISTER_BYTES and not any(state[_POSITION]) and state[_FIRST_WORD] == state[:3]


def stamped_state(state: bytes, stamp: int) -> bytes:
    """A state that gives the same numbers as `state`, but can be told from it. Only the CPU's has room."""
    if len(state) != _TWISTER_BYTES:
        return state
    word = int.from_bytes(state[_FIRST_WORD], "little") ^ (stamp % 0xFFFFFF + 1)
    return state[: _FIRST_WORD.start] + word.to_bytes(3, "little") + state[_FIRST_WORD.stop :]


def tensor_guard(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """A quick test that distinct tensors have the classes, dispatch keys and metadata that these have now.

    It may say no when the answer is yes, as it always does where torch lacks it.
    """
    try:
        return _C._dynamo.guards.TensorGuards(
            *tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
        ).check
    except (AttributeError, TypeError):
        return lambda *_: False


def dict_versions(dicts: Iterable[dict[str, Any]]) -> list[Any]:
    """For each dict that is not empty, a value that any change alters. Where torch lacks it, it always differs."""
    try:
        return list(map(_C._dynamo.guards.dict_version, dicts))
    except AttributeError:
        return [object() for _ in dicts]


_SETTING = re.compile(
    r"_get_(cudnn|mkldnn|onednn|cublas|deterministic|float32|\w+_sdp)_\w+|_get_warnAlways"
    r"|get_num_(interop_)?threads|is_anomaly_\w+"
)
# What reads each global setting, such as those of `torch.backends`, by the id of a function that gets or sets it.
SETTING_GETTERS: dict[int, Callable[[], Any]] = {
    id(vars(_C).get(either, getter)): getter
    for name, getter in vars(_C).items()
    if _SETTING.fullmatch(name)
    for either in (name, name.replace("get_", "set_"))
}


def pytree_rules(cls: type) -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    """The functions that flatten and unflatten `cls`, if it is registered with torch's pytree."""
    node = torch.utils._pytree.SUPPORTED_NODES.get(cls)
    return node and (node.flatten_fn, node.unflatten_fn)


def _has_caller(matches: Callable[[CodeType], bool]) -> bool:
    frame: Any = sys._getframe(1)
    while frame is not None and not matches(frame.f_code):
        frame = frame.f_back
    return frame is not None


def is_converting_module() -> bool:
    """Whether this call comes from `module.to(...)`, `module.double()` or the like."""
    return _has_caller(lambda code: code is torch.nn.Module._apply.__code__)


# What makes `isinstance` take a tensor of any class for a Parameter.
PARAMETER_FLAG = "_is_param"


def parameter_being_made(frame: FrameType) -> type | None:
    """The class that `frame` is to make, if it is that of Parameter's constructor."""
    return frame.f_locals["cls"] if frame.f_code is torch.nn.Parameter.__new__.__code__ else None


def lists_module_tensors(frame: FrameType) -> bool:
    """Whether `frame` is torch's, and hashes a module's tensors only to list each of them once."""
    return frame.f_code.co_filename.startswith(_MODULE_LISTERS)


_MODULE_LISTERS = (torch.nn.modules.module.__file__, torch.nn.utils.stateless.__file__)


def is_checking_constraint() -> bool:
    """Whether this call comes from a constraint of torch.distributions."""
    return _has_caller(lambda code: code.co_filename == torch.distributions.constraints.__file__)


# The Python code that torch runs only to dispatch an operator, or to number a hook.
MACHINERY_FILES = ("overrides.py", "_ops.py", "_library/simple_registry.py", "utils/hooks.py")
# Where a module keeps what its `__getattr__` gives.
MODULE_TABLES = ("_parameters", "_buffers", "_modules")


def is_scratch(value: object) -> bool:
    """Whether it is state that torch replaces after each use, and that tells nothing of earlier ones."""
    parametrize = torch.nn.utils.parametrize
    return type(value).__name__ == "DynamoStance" or (
        value is parametrize._cache and not parametrize._cache_enabled
    )


# How torch.distributions validates its arguments.
is_all_true = getattr(torch, "_is_all_true", None)
