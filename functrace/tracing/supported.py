"""Which tensors a trace can stand in for."""

from __future__ import annotations

from typing import Any

import torch

from functrace import torch_internals
from functrace.errors import UnsupportedError
from functrace.ir.origin import located
from functrace.torch_internals.wrappers import is_wrapper_class


def _overrides_operators(cls: Any) -> bool:
    plain: Any = torch.Tensor
    function = getattr(cls.__torch_function__, "__func__", cls.__torch_function__)
    usual = function is plain.__torch_function__.__func__ or function is torch_internals.no_torch_function
    return not usual or cls.__torch_dispatch__ is not plain.__torch_dispatch__


def require_plain(cls: type) -> None:
    if is_wrapper_class(cls):  # operators, arguments and results take these apart
        message = f"functrace cannot take the subclass {cls.__name__} here."
        raise UnsupportedError(
            located(message, advice="Do this outside the function, or with a plain tensor.")
        )
    if _overrides_operators(cls) or cls.__basicsize__ != torch.Tensor.__basicsize__:
        message = f"functrace cannot trace the tensor subclass {cls.__name__}."
        # The contents of one that dispatches may lie in other tensors.
        has_contents = cls.__torch_dispatch__ is torch.Tensor.__torch_dispatch__  # type: ignore[attr-defined]
        advice = (
            "Pass tensor.as_subclass(torch.Tensor)."
            if has_contents
            else "Pass the plain tensors that it holds, or give it __tensor_flatten__ and __tensor_unflatten__."
        )
        raise UnsupportedError(located(message, advice=advice))


def check_supported(tensor: torch.Tensor) -> None:
    """Refuse tensors that are more than a strided block of memory."""
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        kind = "quantized" if tensor.is_quantized else "nested" if tensor.is_nested else str(tensor.layout)
        raise UnsupportedError(located(f"functrace takes dense tensors only, not {kind} ones."))
    if type(tensor) is not torch.Tensor:
        require_plain(type(tensor))
    if torch_internals.is_functorch_wrapper(tensor):
        advice = "Use functrace's own transforms on the outside too."
        raise UnsupportedError(located("functrace cannot run inside a torch.func transform.", advice=advice))
