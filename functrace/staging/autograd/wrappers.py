"""`backward`, `.grad` and `autograd.grad` of wrappers such as DTensor, in terms of those of their one part."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from functrace.errors import UnsupportedError
from functrace.ir.origin import located
from functrace.staging import pytrees
from functrace.tracing.modes.functions import INTERCEPTORS, Interceptor
from functrace.tracing.wrappers.gradients import require_alike
from functrace.tracing.wrappers.kinds import kind_of
from functrace.tracing.wrappers.links import is_traced, put_together, taken_apart


def _part(tensor: Any) -> Any:
    """Of a tensor whose gradient is wanted."""
    if (kind := kind_of(tensor)) is None:
        return tensor
    kind.check_differentiable(tensor)
    return taken_apart(kind, tensor)[0][0]


def _like(tensor: Any, gradient: torch.Tensor | None) -> torch.Tensor | None:
    if gradient is None or (kind := kind_of(tensor)) is None:
        return gradient
    return put_together(kind, kind.parts(tensor)[1], [gradient])


def _refusal(what: str, tensor: torch.Tensor) -> UnsupportedError:
    message = f"functrace cannot {what} a {type(tensor).__name__}."
    return UnsupportedError(located(message, advice="Do this outside the function, or use functrace.grad."))


def _mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    leaves, structure = pytrees.flatten(tree)
    return structure.unflatten(map(function, leaves))


def _roots(outputs: Any, cotangents: Any) -> tuple[Any, Any]:
    leaves, structure = pytrees.flatten(outputs)
    if not any(map(kind_of, leaves)):
        return outputs, cotangents
    roots = [kind.as_result(x, True) if (kind := kind_of(x)) else x for x in leaves]
    given = cotangents if isinstance(cotangents, tuple | list) else [cotangents] * len(roots)
    for root, cotangent in zip(roots, given, strict=False):
        if cotangent is None and root.numel() != 1:
            raise RuntimeError(located("grad can be implicitly created only for scalar outputs"))
        kind = kind_of(root)
        if kind and cotangent is not None and not (kind_of(cotangent) and kind.is_like(root, cotangent)):
            message = (
                f"functrace cannot start from a gradient that is placed unlike its {type(root).__name__}."
            )
            raise UnsupportedError(located(message, advice="Redistribute it first."))
    return structure.unflatten(map(_part, roots)), _mapped(_part, cotangents)


def taking_wrappers(interceptors: dict[Any, Interceptor]) -> dict[Any, Interceptor]:
    """`interceptors`, with those of autograd extended."""
    attribute: Any = torch.Tensor.grad

    def get_grad(function: Any, tensor: torch.Tensor) -> torch.Tensor | None:
        if kind_of(tensor) and not tensor.requires_grad and function(tensor) is None:
            return None
        return _like(tensor, interceptors[attribute.__get__](function, _part(tensor)))

    def set_grad(function: Any, tensor: torch.Tensor, value: Any = None) -> None:
        if kind_of(tensor) and value is not None:
            require_alike(tensor, value)
        interceptors[attribute.__set__](function, _part(tensor), _part(value))

    def backward(
        function: Any, tensors: Any, grad_tensors: Any = None, inputs: Any = None, **options: Any
    ) -> None:
        inner = interceptors[torch.autograd.backward]
        inner(function, *_roots(tensors, grad_tensors), inputs=_mapped(_part, inputs), **options)

    def tensor_backward(function: Any, tensor: torch.Tensor, gradient: Any = None, **options: Any) -> None:
        backward(function, tensor, gradient, **options)

    def grad(function: Any, outputs: Any, inputs: Any, grad_outputs: Any = None, **options: Any) -> Any:
        outputs, grad_outputs = _roots(outputs, grad_outputs)
        parts = tuple(map(_part, inputs))
        found = interceptors[torch.autograd.grad](function, outputs, parts, grad_outputs, **options)
        return tuple(map(_like, inputs, found))

    def set_requires_grad(function: Any, tensor: torch.Tensor, requires_grad: bool = True) -> Any:
        if kind_of(tensor) and requires_grad != tensor.requires_grad:
            raise _refusal("change requires_grad of", tensor)
        return INTERCEPTORS[function](function, tensor, requires_grad)

    def get_history(function: Any, tensor: torch.Tensor) -> Any:
        if (kind := kind_of(tensor)) and tensor.requires_grad and is_traced(kind.parts(tensor)[0]):
            raise _refusal("tell the grad_fn or is_leaf of", tensor)
        return INTERCEPTORS[function](function, tensor)

    plain: Any = torch.Tensor
    return interceptors | {
        plain.requires_grad_: set_requires_grad,
        plain.requires_grad.__set__: set_requires_grad,
        plain.grad_fn.__get__: get_history,
        plain.is_leaf.__get__: get_history,
        attribute.__get__: get_grad,
        attribute.__set__: set_grad,
        attribute.__delete__: set_grad,
        torch.autograd.backward: backward,
        torch.Tensor.backward: tensor_backward,
        torch.autograd.grad: grad,
    }
