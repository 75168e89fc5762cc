"""Which tensors are wrappers, and of what kind."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from functrace.torch_internals import distributed
from functrace.torch_internals.wrappers import is_wrapper_class
from functrace.tracing.trace import Trace
from functrace.tracing.wrappers.dtensors import DTENSORS
from functrace.tracing.wrappers.protocol import Kind, Run


class _Pending(Kind):
    """The result of a collective that ran in eager. It is waited for, and is then a plain tensor."""

    def parts(self, wrapper: Any) -> tuple[list[torch.Tensor], Any]:
        return [distributed.awaited(wrapper)], None

    def build(self, outline: Any, parts: Sequence[torch.Tensor], requires_grad: bool) -> torch.Tensor:
        return parts[0]

    def build_gradient(self, outline: Any, gradients: Sequence[torch.Tensor | None]) -> torch.Tensor | None:
        return gradients[0]

    def check_differentiable(self, wrapper: Any) -> None:
        pass

    def call(self, trace: Trace, run: Run, operands: Sequence[Any], written: Sequence[Any]) -> Any:
        return run(operands)


ANY, PENDING = Kind(), _Pending()


def kind_of(value: Any) -> Kind | None:
    """None for what is no wrapper."""
    cls: Any = type(value)
    if not is_wrapper_class(cls) or value.layout is not torch.strided:
        return None
    return (
        DTENSORS
        if distributed.is_dtensor_class(cls)
        else PENDING
        if distributed.is_pending_class(cls)
        else ANY
    )
