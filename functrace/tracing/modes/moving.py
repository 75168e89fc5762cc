"""Showing torch a captured tensor on the device that it stands for, and an absent device by its full name."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from functrace import torch_internals
from functrace.ir import TensorType
from functrace.tracing.devices import StandIns
from functrace.tracing.trace import current_trace
from functrace.tracing.tracer import Tracer, set_class


class MovingMode(TorchFunctionMode):
    """Autocast and composite operators look at a tensor's device before any dispatch mode gets the call."""

    def __init__(self, stand_ins: StandIns) -> None:
        super().__init__()
        self._stand_ins, self._absent = stand_ins, stand_ins.absent

    def _indexed(self, value: Any) -> Any:
        """Otherwise torch would ask the device's driver which one is current."""
        is_bare = isinstance(value, str | torch.device) and str(value) in self._absent
        return torch.device(str(value), 0) if is_bare else value

    def _named_in(self, tensor_type: Any) -> torch.device | None:
        """The absent device of a type such as `torch.cuda.FloatTensor`, or of its name."""
        return next((torch.device(x, 0) for x in self._absent if f"torch.{x}." in str(tensor_type)), None)

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        originals: dict[int, torch.Tensor] = {}

        def moved(value: Any) -> Any:
            if type(value) in (list, tuple):
                return type(value)(map(moved, value))
            if not isinstance(value, torch.Tensor) or isinstance(value, Tracer):
                return value
            with torch_internals.without_torch_function():
                if self._stand_ins.type_of(value) == TensorType.of(value):
                    return value
                tracer = Tracer.over(current_trace().alias(value), value.requires_grad, tracked=False)
            originals[id(tracer)] = value
            return set_class(tracer, type(value))

        args, kwargs = moved(tuple(args)), {key: moved(value) for key, value in (kwargs or {}).items()}
        if function is torch.Tensor.to:
            args = tuple(map(self._indexed, args))
        elif (
            len(args) == 1 and not kwargs.get("device") and getattr(function, "__name__", "") in self._absent
        ):
            kwargs["device"] = torch.device(function.__name__, 0)  # as in `x.cuda()`
        elif function is torch.Tensor.new_tensor:
            kwargs["device"] = kwargs.get("device") or args[0].device
        elif function is torch.Tensor.type and len(args) > 1 and (device := self._named_in(args[1])):
            args = (args[0].to(device), *args[1:])
        if "device" in kwargs:
            kwargs["device"] = self._indexed(kwargs["device"])
        result = function(*args, **kwargs)
        return originals.get(id(result), result)
