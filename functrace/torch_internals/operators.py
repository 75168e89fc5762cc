"""Schemas and definitions of ATen operators."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.utils._pytree

_C: Any = torch._C
# An ATen operator overload, such as torch.ops.aten.add.Tensor.
Op = Any


def is_operator(function: object) -> bool:
    """Whether it is from `torch.ops`, with or without an overload's name."""
    return isinstance(function, torch._ops.OpOverload | torch._ops.OpOverloadPacket)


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


def batch_norm_uses_library(
    x: Any, weight: Any, bias: Any, mean: Any, var: Any, training: bool, eps: float
) -> bool:
    """Whether eager would call cuDNN or MIOpen. It asks no more of the statistics than whether they exist."""
    if weight is None or bias is None:
        return False
    statistics = (weight, weight) if mean is None else (mean, var)
    return _C._select_batch_norm_backend(x, weight, bias, *statistics, training, eps).name != "Native"


# How torch.distributions validates its arguments.
is_all_true = getattr(torch, "_is_all_true", None)


HigherOrderOperator = torch._ops.HigherOrderOperator
# The order of leaves that those use.
tree_flatten = torch.utils._pytree.tree_flatten


def standard_gamma_slope(concentration: torch.Tensor, draw: torch.Tensor) -> torch.Tensor:
    """The derivative that `Gamma.rsample` has."""
    return torch._standard_gamma_grad(*torch.broadcast_tensors(concentration, draw))
