"""torch's state in Python, and its quick tests of whether something has changed."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.utils._pytree

_C: Any = torch._C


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


# The Python code that torch runs only to dispatch an operator, number a hook, or keep its own tables.
MACHINERY_FILES = (
    "overrides.py",
    "_ops.py",
    "_library/simple_registry.py",
    "utils/hooks.py",
    "_dynamo/mutation_guard.py",
    "_dynamo/utils.py",
    "_functorch/predispatch.py",
)
# Where a module keeps what its `__getattr__` gives.
MODULE_TABLES = ("_parameters", "_buffers", "_modules")


@contextlib.contextmanager
def calls_redirected(module: torch.nn.Module, twin: torch.nn.Module) -> Iterator[None]:
    """Calls of `module` go to `twin`, as `Module.compile` arranges it, unless they go elsewhere already."""
    call, attributes = twin._call_impl, vars(module)
    is_ours = attributes.setdefault("_compiled_call_impl", call) is call
    try:
        yield
    finally:
        if is_ours:
            del attributes["_compiled_call_impl"]


def is_scratch(value: object) -> bool:
    """Whether it is state that torch replaces after each use, and that tells nothing of earlier ones.

    The count of `autograd.Function` classes only names them. `torch.masked` defines one in each call.
    """
    if value is getattr(torch.autograd.function, "AUTOGRAD_FUNCTION_COUNTER", ...):
        return True
    parametrize = torch.nn.utils.parametrize
    return type(value).__name__ == "DynamoStance" or (
        value is parametrize._cache and not parametrize._cache_enabled
    )
